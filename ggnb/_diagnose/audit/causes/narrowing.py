"""Finds the number with which a mistake comes nearest to a wrong result."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.wording import roundings

_FINE = 8  # steps of each grid after the first
_HOPELESS = 0.7  # of the error. If the second grid still leaves so much, no finer one will help.
_STARTS = (0.0, -7.0, -2.0, 2.0, 7.0)  # logarithms of factors, far and near
_FARTHEST = 30.0
_NUDGE = 0.01  # far above the noise of a table or of f16
_SECANTS = 10
_AGREEING = 5  # one element in so many is enough to go by


def narrowed(miss: Callable[[int], float], low: int, high: int, steps: int = _FINE) -> int | None:
    """`miss` gives the share of the error that is left. The first grid has so many `steps`."""
    bounds = iter((math.inf, _HOPELESS))
    while True:
        grid = np.unique(np.linspace(low, high, steps + 1).round().astype(int)).tolist()
        misses = [miss(n) for n in grid]
        best = int(np.argmin(misses))
        if min(misses) == max(misses) != 0 or not misses[best] < next(bounds, _HOPELESS):
            return None
        if high - low <= steps:
            return int(grid[best])
        low, high, steps = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], _FINE


def roots(errors: Callable[[float], Array]) -> Iterator[float]:
    """Where the errors vanish, by the secant method. Each element gives an estimate, and the
    densest cluster of those counts: in other elements an angle may have wrapped around."""
    for start in _STARTS:
        (a, before), (b, now) = ((x, errors(x)) for x in (start, start + _NUDGE))
        for _ in range(_SECANTS):
            estimates = b - now * (b - a) / (now - before)
            estimates = np.sort(estimates[np.abs(estimates) < _FARTHEST])
            if not estimates.size:
                break
            span = estimates.size // _AGREEING
            densest = int(np.argmin(estimates[span:] - estimates[: estimates.size - span]))
            a, before, b = b, now, float(estimates[densest + span // 2])
            now = errors(b)
            if not np.median(np.abs(now)) < np.median(np.abs(before)) and abs(b - a) < _NUDGE:
                break
        if now.size and np.median(np.abs(now)) < _HOPELESS:
            yield b


def shortened(value: float) -> list[float]:
    """Each distinct rounding of a finite value."""
    return list(dict.fromkeys(roundings(value))) if math.isfinite(value) else []
