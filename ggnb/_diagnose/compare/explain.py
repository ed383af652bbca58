"""Tries single changes to a stretch until its difference from the reference collapses."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ggnb._core.errors import Error
from ggnb._core.tensor import Tensor
from ggnb._core.types import Array
from ggnb._diagnose.compare import orders, settings, wiring
from ggnb._diagnose.compare.changes import Change, Dial, Scene
from ggnb._diagnose.compare.replay import PRODUCTS, Stretch

# Likeliest and plainest first, since one fault can often be undone in several ways.
_TIERS: list[tuple[Callable[[Scene], Iterable[Change | Dial]], bool]] = [
    (orders.oddities, False),
    (settings.choices, False),
    (wiring.operands, False),
    (settings.dials, False),
    (settings.masks, False),
    (orders.arrangements, False),
    (settings.rotations, False),
    (settings.dials, True),
    (wiring.factors, False),
    (wiring.omissions, False),
    (wiring.misplacements, False),
]
_WORK = 4e10  # about how many operations one search may spend
_TRIALS = range(300, 4000)  # but at least and at most this many trials


class Outcome(NamedTuple):
    change: Change
    error: float
    dial: tuple[Any, float] | None = None  # its recipe at rest, and the value that was fitted


class Explainer:
    """Remembers what has worked, since most faults recur in every layer."""

    def __init__(self) -> None:
        self._tiers: dict[Callable[[Scene], Iterable[Change | Dial]], None] = {}
        self._recipes: set[Any] = set()
        self._values: dict[Any, float] = {}

    def explain(self, scene: Scene, *, thorough: bool) -> list[Outcome]:
        """One change or two that make the stretch fit, or one that helps much, or none."""
        search = _Search(scene, None)
        if found := self._again(search):
            return [found]
        if not thorough:
            return self._again_in_turn(search)
        if found := self._first(search):
            return [found]
        for first in search.promising():
            if second := self._first(_Search(scene, first.change)):
                self._learn(search.tiers[first.change], first)
                return [first, second]
        best = min(search.tried, key=lambda outcome: outcome.error, default=None)
        return [best] if best and best.error < search.error / 10 else []

    def _first(self, search: "_Search") -> Outcome | None:
        for tier, widely in _TIERS:
            if found := search.through(tier, widely):
                self._learn(tier, found)
                return found
        return None

    def _learn(self, tier: Callable[[Scene], Iterable[Change | Dial]], found: Outcome) -> None:
        self._tiers[tier] = None
        if found.dial:
            self._values[found.dial[0]] = found.dial[1]
        else:
            self._recipes.add(found.change.recipe)

    def _familiar(self, scene: Scene) -> Iterator[Change]:
        for option in itertools.chain.from_iterable(tier(scene) for tier in self._tiers):
            if isinstance(option, Dial):
                if (value := self._values.get(option.change(option.start).recipe)) is not None:
                    yield option.change(value)
            elif option.recipe in self._recipes:
                yield option

    def _again(self, search: "_Search") -> Outcome | None:
        tried = (Outcome(c, search.trial(c)) for c in self._familiar(search.scene))
        if found := next(filter(search.settles, tried), None):
            return found
        return None

    def _again_in_turn(self, search: "_Search") -> list[Outcome]:
        for first, second in itertools.combinations(self._familiar(search.scene), 2):
            outcome = Outcome(second, _Search(search.scene, first).trial(second))
            if search.settles(outcome):
                return [Outcome(first, search.trial(first)), outcome]
        return []


class _Search:
    """Trials on one stretch, on top of the change `given`."""

    def __init__(self, scene: Scene, given: Change | None) -> None:
        self.scene, self.given = scene, given
        self.stretches = {frozenset[Tensor](): scene.stretch}
        self.tried: list[Outcome] = []
        self.tiers: dict[Change, Any] = {}
        trials = _WORK / sum(map(_cost, scene.stretch.nodes))
        self.budget = min(max(trials, _TRIALS.start), _TRIALS.stop)
        self.error = scene.point.distance(scene.stretch.result())

    def settles(self, outcome: Outcome) -> bool:
        return outcome.error <= min(self.scene.point.limit, self.error / 4)

    def promising(self) -> list[Outcome]:
        """The changes most worth building on: the best that fits no number, and the best."""
        ranked = sorted(
            (o for o in self.tried if o.error < 0.9 * self.error), key=lambda o: o.error
        )
        return [o for o in ranked if not o.dial][:1] + [o for o in ranked[:1] if o.dial]

    def through(self, tier: Any, widely: bool) -> Outcome | None:
        """The first change of a tier that settles it; of fitted ones, one with a likely value."""
        fallback = None
        for option in tier(self.scene):
            if self.budget <= 0:
                break
            if isinstance(option, Dial):
                outcome, likely = self._fitted(option, widely)
            else:
                outcome, likely = Outcome(option, self.trial(option)), True
            self.tried.append(outcome)
            self.tiers[outcome.change] = tier
            if self.settles(outcome):
                if likely:
                    return outcome
                fallback = fallback or outcome
        return fallback

    def trial(self, change: Change) -> float:
        values = self._values(change)
        return math.inf if values is None else self.scene.point.distance(values)

    def _values(self, change: Change) -> Array | None:
        self.budget -= 1
        changes = [self.given, change] if self.given else [change]
        through = frozenset[Tensor]().union(*(c.through for c in changes))
        if through not in self.stretches:
            self.stretches[through] = Stretch(self.scene.replay, self.scene.point.node, through)
        nodes = {node for c in changes for node in c.edits}
        edits = {node: [c.edits[node] for c in changes if node in c.edits] for node in nodes}
        try:
            values = self.stretches[through].result(edits)
        except (Error, ValueError, IndexError, ArithmeticError):
            return None  # the change makes no sense here: an index out of range, say
        return values if values.size == self.scene.point.expected.size else None

    def _fitted(self, dial: Dial, widely: bool) -> tuple[Outcome, bool]:
        known = [*dial.likely, *self.scene.reference.numbers]
        known += [1 / n for n in self.scene.reference.numbers if n]
        start = dial.start
        if widely:
            ladder = [(start or 1) * 10.0**power for power in (-4, -2, -1, -0.5, 0.5, 1, 2, 4)]
            starts = dict.fromkeys([*ladder, *dial.likely, *self.scene.reference.numbers[:24], 0.0])
            start = min(starts, key=lambda value: self.trial(dial.change(value)))
        value = self._descended(dial, start)
        error = self.trial(dial.change(value))
        likely = False
        if error < 0.9 * self.error:
            # Of the values that fit as well, take one that the model names, or else a short one.
            named = sorted(
                (n for n in known if abs(n - value) <= 0.3 * abs(value) or not n),
                key=lambda n: abs(n - value),
            )
            roots = [
                math.copysign(round(abs(value) ** p) ** (1 / p), value)
                for p in (2, -2)
                if 1.5 < abs(value or 1) ** p < 1e6
            ]
            short = [float(f"{value:.{digits}g}") for digits in range(1, 8)]
            for other in dict.fromkeys([*named[:4], *short[:3], *roots, *short[3:]]):
                if (again := self.trial(dial.change(other))) <= 1.5 * error + 1e-15:
                    value, error, likely = float(f"{other:.7g}"), again, other in (*named, *roots)
                    break
        return Outcome(dial.change(value), error, (dial.change(dial.start).recipe, value)), likely

    def _descended(self, dial: Dial, value: float) -> float:
        """Gauss-Newton on the dial; on its logarithm, where it starts out positive."""

        def residual(at: float) -> Array | None:
            values = self._values(dial.change(at))
            rest = None if values is None else self.scene.point.residual(values)
            return rest if rest is not None and np.isfinite(rest).all() else None

        def moved(step: float) -> float:
            return value * math.exp(min(max(step, -3), 3)) if value > 0 else value + step

        now = residual(value)
        for _ in range(30):
            nudge = 1e-3 if value > 0 else 1e-3 * max(abs(value), 0.1)
            if now is None or (near := residual(moved(nudge))) is None:
                break
            slope = (near - now) / nudge
            along, energy = float(slope @ now), float(slope @ slope)
            if not energy or along**2 / energy < 0.02 * (now @ now):
                break
            step = -along / energy
            linear = [value * (1 + step)] if value > 0 and abs(step) > 0.1 else []
            for at in (*linear, moved(step), moved(step / 3), moved(step / 10)):
                if (after := residual(at)) is not None and after @ after < now @ now:
                    value, now = at, after
                    break
            else:
                break
        return value


def _cost(node: Tensor) -> float:
    sizes = [source.layout.size for source in node.src if source and node.op != "SET_ROWS"]
    if node.op in PRODUCTS and node.src[0]:
        return node.layout.size * node.src[0].ne[0] + 10 * sum(sizes)
    if node.op == "FLASH_ATTN_EXT" and node.src[1]:
        return 4 * node.layout.size * node.src[1].ne[1]
    return 1e5 + 20 * (sizes[0] if sizes and node.op != "GET_ROWS" else 0)
