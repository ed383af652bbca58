"""Replays a stretch under changes, and fits the numbers in them."""

import math
from collections.abc import Sequence

import numpy as np

from ggnb._core.errors import Error
from ggnb._core.tensor import Tensor
from ggnb._core.types import Array
from ggnb._diagnose.compare.changes import Change, Dial, Scene
from ggnb._diagnose.compare.replay import Stretch
from ggnb.ops import _traits as traits

# A search is limited by counting, not by the clock, so that it ends alike on every machine.
_WORK = 4e10  # about how many operations it may spend
_FEWEST, _MOST = 300, 3000  # trials


class Trials:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.start = scene.point.distance(scene.stretch.result())  # the error without any change
        self.budget = min(max(_WORK / sum(map(_cost, scene.stretch.nodes)), _FEWEST), _MOST)
        self._stretches = {frozenset[Tensor](): scene.stretch}

    def settles(self, error: float) -> bool:
        return error <= min(self.scene.point.limit, self.start / 4)

    def error(self, changes: Sequence[Change]) -> float:
        values = self._result(changes)
        return math.inf if values is None else self.scene.point.distance(values)

    def best_start(self, given: Sequence[Change], dial: Dial) -> float:
        ladder = [(dial.start or 1) * 10.0**power for power in (-4, -2, -1, -0.5, 0.5, 1, 2, 4)]
        starts = dict.fromkeys([*ladder, *dial.likely, *self.scene.reference.numbers[:24], 0.0])
        return min(starts, key=lambda value: self.error([*given, dial.change(value)]))

    def fitted(
        self, given: Sequence[Change], dials: Sequence[Dial], values: list[float]
    ) -> tuple[list[float], float, bool]:
        """The dials' best values, the error there, and whether all of them are likely ones."""
        values = self._descended(given, dials, values)
        error, likely = self.error(_turned(given, dials, values)), True
        for place, dial in enumerate(dials if error < 0.9 * self.start else ()):
            # The fit has also taken up some of the reference's rounding.
            enough = max(1.5 * error, min(10 * error + 3e-14, self.scene.point.limit))
            for value, named in self._simpler(dial, values[place]).items():
                others = [*values[:place], value, *values[place + 1 :]]
                if (again := self.error(_turned(given, dials, others))) <= enough:
                    values, error, likely = others, again, likely and named
                    break
        return values, error, likely

    def _simpler(self, dial: Dial, value: float) -> dict[float, bool]:
        """Values near a fitted one, best first, and whether each is one that the model names."""
        numbers = self.scene.reference.numbers
        known = [*dial.likely, *numbers, *(1 / n for n in numbers if n)]
        reach = max(0.3 * abs(value), 1e-2 * abs(dial.start - value))
        near = sorted(
            {n for n in known if n and abs(n - value) <= reach}, key=lambda n: abs(n - value)
        )
        named = [*near[:3], *[0.0] * (0 in dial.likely or abs(value) <= reach)]
        powers = (
            power for power in (2, -2) if 1e-3 < abs(value) < 1e3 and abs(value) ** power > 1.5
        )
        roots = [math.copysign(round(abs(value) ** p) ** (1 / p), value) for p in powers]
        short = [float(f"{value:.{digits}g}") for digits in range(1, 8)]
        options = (*named, *short[:3], *roots, *short[3:])
        return {float(f"{n:.7g}"): n in named or n in roots for n in options}

    def _descended(
        self, given: Sequence[Change], dials: Sequence[Dial], values: list[float]
    ) -> list[float]:
        """Gauss-Newton, in which a positive value moves by factors."""

        def residual(at: list[float]) -> Array | None:
            result = self._result(_turned(given, dials, at))
            rest = None if result is None else self.scene.point.residual(result)
            return rest if rest is not None and np.isfinite(rest).all() else None

        def moved(steps: Array, linear: bool = False) -> list[float]:
            factors = 1 + steps if linear else np.exp(steps.clip(-3, 3))
            return [
                float(v * f if v > 0 else v + s)
                for v, f, s in zip(values, factors, steps, strict=True)
            ]

        now = residual(values)
        for _ in range(30):
            near = [residual(moved(1e-3 * unit)) for unit in np.eye(len(dials))]
            if now is None or any(rest is None for rest in near):
                break
            slopes = (np.array(near) - now) / 1e-3
            steps = np.linalg.lstsq(slopes @ slopes.T, -slopes @ now, 1e-12)[0]
            if not np.square(steps @ slopes).sum() > 0.02 * (now @ now):
                break
            options = [moved(steps, linear=True)] * bool(abs(steps).max() > 0.1)
            for at in (*options, moved(steps), moved(steps / 3), moved(steps / 10)):
                if (after := residual(at)) is not None and after @ after < now @ now:
                    values, now = at, after
                    break
            else:
                break
        return values

    def _result(self, changes: Sequence[Change]) -> Array | None:
        self.budget -= 1
        through = frozenset[Tensor]().union(*(change.through for change in changes))
        if through not in self._stretches:
            self._stretches[through] = Stretch(self.scene.replay, self.scene.point.node, through)
        nodes = {node for change in changes for node in change.edits}
        edits = {node: [c.edits[node] for c in changes if node in c.edits] for node in nodes}
        try:
            values = self._stretches[through].result(edits)
        except (Error, ValueError, IndexError, ArithmeticError):
            return None  # the change makes no sense here: an index out of range, say
        return values if values.size == self.scene.point.expected.size else None


def _turned(given: Sequence[Change], dials: Sequence[Dial], values: list[float]) -> list[Change]:
    return [*given, *(dial.change(value) for dial, value in zip(dials, values, strict=True))]


def _cost(node: Tensor) -> float:
    sizes = [source.layout.size for source in node.src if source and node.op != "SET_ROWS"]
    if node.op in traits.PRODUCT and node.src[0]:
        return node.layout.size * node.src[0].ne[0] + 10 * sum(sizes)
    if node.op in traits.FLASH_ATTENTION and node.src[1]:
        return 4 * node.layout.size * node.src[1].ne[1]
    return 1e5 + 20 * (sizes[0] if sizes and node.op != "GET_ROWS" else 0)
