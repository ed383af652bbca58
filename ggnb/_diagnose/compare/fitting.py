"""Fits real parameters, and finds the round numbers that a fit stands for."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.wording import roundings

_STEPS = 30
_LONGEST_STEP = 3  # in e-folds
_NEARLY_LINEAR = 0.1  # for a shorter step, 1 + x is as good as eˣ
_DAMPINGS = (1, 3, 10)
_FACTORS = [10.0**power for power in (-4, -2, -1, -0.5, 0.5, 1, 2, 4)]  # of far starts
_STATED_STARTS = 24
_ROOTED = 1e-3, 1e3  # the values that may be √n or 1 / √n, as scales often are
_LEAST_SQUARE = 1.5  # below it, n would be 1


def starts(start: float, likely: Sequence[float], stated: Sequence[float]) -> list[float]:
    """Places far and near to fit from. `stated` are the numbers in the model's configuration."""
    ladder = [(start or 1) * factor for factor in _FACTORS]
    return list(dict.fromkeys([*ladder, *likely, *stated[:_STATED_STARTS], 0.0]))


def least_squares(
    residual: Callable[[list[float]], Array | None], values: list[float]
) -> list[float]:
    """Gauss-Newton, in which a positive value moves by factors. An invalid point gives None."""

    def moved(steps: Array, linear: bool = False) -> list[float]:
        factors = 1 + steps if linear else np.exp(steps.clip(-_LONGEST_STEP, _LONGEST_STEP))
        return list(np.where(np.greater(values, 0), values * factors, values + steps).tolist())

    now = residual(values)
    for _ in range(_STEPS):
        near = [residual(moved(tol.PROBE * unit)) for unit in np.eye(len(values))]
        if now is None or any(rest is None for rest in near):
            break
        slopes = (np.array(near) - now) / tol.PROBE
        if not np.isfinite(products := slopes @ np.vstack([slopes, now]).T).all():
            break
        steps = np.linalg.lstsq(products[:, :-1], -products[:, -1], tol.FLOOR)[0]
        if not np.square(steps @ slopes).sum() > tol.CONVERGED * (now @ now):
            break
        options = [moved(steps / damping) for damping in _DAMPINGS]
        if abs(steps).max() > _NEARLY_LINEAR:
            options.insert(0, moved(steps, linear=True))
        for at in options:
            if (after := residual(at)) is not None and after @ after < now @ now:
                values, now = at, after
                break
        else:
            break
    return values


def simpler(
    value: float, start: float, likely: Sequence[float], stated: Sequence[float]
) -> dict[float, bool]:
    """Numbers near a fitted value, best first, and whether each would be no coincidence."""
    known = {*likely, *stated, *(1 / n for n in stated if n)}
    reach = max(tol.NAMED_REACH * abs(value), tol.MOVED_REACH * abs(start - value))
    near = (n for n in known if n and abs(n - value) <= reach)
    named = sorted(near, key=lambda n: abs(n - value))[:3]
    if 0 in likely or abs(value) <= reach:
        named.append(0.0)
    size, short = abs(value), roundings(value)
    powers = (p for p in (2, -2) if _ROOTED[0] < size < _ROOTED[1] and size**p > _LEAST_SQUARE)
    roots = [math.copysign(round(size**p) ** (1 / p), value) for p in powers]
    options = (*named, *short[:3], *roots, *short[3:])
    return {roundings(n)[-1]: n in named or n in roots for n in options}
