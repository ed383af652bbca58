"""Tries hypotheses, cheapest first, until a segment's error collapses. It knows none by name."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._core import Array, Error, Tensor
from ggnb._diagnose.compare import fitting, tolerances as tol
from ggnb._diagnose.compare.hypotheses import (
    PLAIN,
    Change,
    Failure,
    Hypothesis,
    Parameter,
    hypotheses,
)
from ggnb._diagnose.compare.replay import Segment
from ggnb.ops import _traits as traits

# A search is limited by counting, not by the clock, so that it ends alike on every machine.
_WORK = 4e10  # about how many operations it may spend
_FEWEST, _MOST = 300, 3000  # trials
_PER_NODE, _PER_ELEMENT, _PER_OPERAND = 1e5, 20, 10  # operations, besides those of products
_PAIRED_CHANGES, _PAIRED_PARAMETERS = 3, 5  # the best few alone are tried with a second one


class Outcome(NamedTuple):
    changes: Sequence[Change]  # none if nothing brings the error down to noise
    error: float  # that remains
    tried: Sequence[str] = ()  # if none does: the families that were searched to their end
    exhausted: bool = False  # whether the budget ran out before the others


class _Attempt(NamedTuple):
    hypothesis: Hypothesis
    option: Change | Parameter
    value: float
    error: float

    @property
    def change(self) -> Change:
        return self.option.at(self.value)


class Search:
    """Remembers what has worked, since most faults recur in every layer."""

    def __init__(self) -> None:
        self._known: dict[Hypothesis, dict[Hashable, list[float]]] = {}  # values by recipe
        self.dropped: dict[str, str] = {}  # the families that have raised, and what

    def explain(self, failure: Failure, *, thorough: bool) -> Outcome:
        """One change or two that make the segment fit."""
        trials, familiar = Trials(failure, self.dropped), list[Change]()
        for hypothesis, known in self._known.items():
            with trials.guarded(hypothesis):
                for option in hypothesis.propose(failure):
                    familiar += map(option.at, known.get(option.recipe, ()))
        for changes in (c for count in (1, 2) for c in itertools.combinations(familiar, count)):
            if trials.settles(error := trials.error(changes)):
                return Outcome(changes, error)
        if not thorough:
            return Outcome((), trials.start)
        found = trials.first([h for h in hypotheses() if h.cost < PLAIN or not trials.faint], ())
        solution = [found] if found else [] if trials.faint else _two(trials)
        for step in solution:
            known = self._known.setdefault(step.hypothesis, {})
            known.setdefault(step.option.recipe, []).append(step.value)
        if solution:
            return Outcome([step.change for step in solution], solution[-1].error)
        left = {h.about for h in hypotheses() if h not in trials.finished}
        tried = dict.fromkeys(step.hypothesis.about for step in trials.attempts)
        return Outcome(
            (), trials.start, [about for about in tried if about not in left], trials.budget <= 0
        )


class Trials:
    """Replays of one segment under changes, within a budget."""

    def __init__(self, failure: Failure, dropped: dict[str, str]) -> None:
        self.failure, self.point, self.dropped = failure, failure.point, dropped
        self.finished: list[Hypothesis] = []
        self.start = self.point.distance(failure.segment.result())  # the error without any change
        self.faint = self.start <= tol.MARGIN * self.point.limit  # it may well be rounding
        self.budget = min(max(_WORK / sum(map(_work, failure.segment.nodes)), _FEWEST), _MOST)
        self.attempts: list[_Attempt] = []
        self._segments = {frozenset[Tensor](): failure.segment}

    def settles(self, error: float) -> bool:
        """Much would fit under a wide limit, as of rounded weights, or from just above one."""
        gain = tol.COLLAPSED if self.faint or self.point.limit > tol.GROSS else tol.MUCH_BETTER
        return error <= min(self.point.limit, self.start / gain)

    def error(self, changes: Sequence[Change]) -> float:
        values = self._result(changes)
        return math.inf if values is None else self.point.distance(values)

    def first(self, some: Sequence[Hypothesis], given: Sequence[Change]) -> _Attempt | None:
        """The first change that settles it."""
        for hypothesis in some:
            with self.guarded(hypothesis):
                if found := self._of(hypothesis, given):
                    return found
                if self.budget > 0:
                    self.finished.append(hypothesis)
        return None

    @contextlib.contextmanager
    def guarded(self, hypothesis: Hypothesis) -> Iterator[None]:
        """A fault in one hypothesis must not cost the user the others."""
        try:
            yield
        except Exception as error:
            self.dropped.setdefault(hypothesis.about, repr(error))
            self.attempts = [step for step in self.attempts if step.hypothesis is not hypothesis]

    def _of(self, hypothesis: Hypothesis, given: Sequence[Change]) -> _Attempt | None:
        """A likely value beats an odd one."""
        odd = None
        options = hypothesis.propose(self.failure)
        for option in itertools.takewhile(lambda _: self.budget > 0, options):
            if isinstance(option, Parameter):
                start = self._best_start(given, option) if hypothesis.far else option.start
                (value,), error, likely = self.fitted(given, [option], [start])
            else:
                value, error, likely = 0.0, self.error([*given, option]), True
            self.attempts.append(attempt := _Attempt(hypothesis, option, value, error))
            if self.settles(error) and likely:
                return attempt
            if self.settles(error) and not self.failure.wary:
                odd = odd or attempt
        return odd

    def fitted(
        self, given: Sequence[Change], free: Sequence[Parameter], starts: list[float]
    ) -> tuple[list[float], float, bool]:
        """The parameters' best values, the error there, and whether all of them are likely ones."""

        def changes(values: list[float]) -> list[Change]:
            return [*given, *(p.at(value) for p, value in zip(free, values, strict=True))]

        def residual(values: list[float]) -> Array | None:
            result = self._result(changes(values))
            rest = None if result is None else self.point.residual(result)
            return rest if rest is not None and np.isfinite(rest).all() else None

        values = fitting.least_squares(residual, starts)
        error, likely = self.error(changes(values)), True
        if not error < tol.IMPROVED * self.start:
            return values, error, likely
        for place, parameter in enumerate(free):
            near_noise = min(tol.MARGIN * error + tol.FIT_FLOOR, self.point.limit)
            stated = self.failure.reference.numbers
            simpler = fitting.simpler(values[place], parameter.start, parameter.likely, stated)
            for value, named in simpler.items():
                others = [*values[:place], value, *values[place + 1 :]]
                if (again := self.error(changes(others))) <= max(tol.FIT_GAIN * error, near_noise):
                    values, error, likely = others, again, likely and named
                    break
        return values, error, likely

    def _best_start(self, given: Sequence[Change], parameter: Parameter) -> float:
        starts = fitting.starts(parameter.start, parameter.likely, self.failure.reference.numbers)
        return min(starts, key=lambda value: self.error([*given, parameter.at(value)]))

    def _result(self, changes: Sequence[Change]) -> Array | None:
        self.budget -= 1
        through = frozenset[Tensor]().union(*(change.through for change in changes))
        if through not in self._segments:
            self._segments[through] = Segment(self.failure.replay, self.point.node, through)
        nodes = {node for change in changes for node in change.edits}
        edits = {node: [c.edits[node] for c in changes if node in c.edits] for node in nodes}
        try:
            values = self._segments[through].result(edits)
        except (Error, ValueError, IndexError, ArithmeticError):
            return None  # the change makes no sense here: an index out of range, say
        return values if values.size == self.point.expected.size else None


def _two(alone: Trials) -> list[_Attempt]:
    """Two changes that settle it together, starting from those that did best alone."""
    ranked = sorted(alone.attempts, key=lambda step: step.error)
    fixed = [step for step in ranked if isinstance(step.option, Change)]
    chosen = [step for step in fixed if step.hypothesis.combines][:_PAIRED_CHANGES]
    for first in dict.fromkeys((*fixed[:1], *chosen)):
        trials = Trials(alone.failure, alone.dropped)
        promising = first is fixed[0] and first.error < trials.start / tol.BETTER
        some = [h for h in hypotheses() if promising or h.cost < PLAIN]
        if second := trials.first(some, [first.change]):
            return [first, second]
    free = (s for s in ranked[::-1] if s.hypothesis.combines and isinstance(s.option, Parameter))
    best = sorted({s.option.recipe: s for s in free}.values(), key=lambda step: step.error)
    for pair in itertools.combinations(best[:_PAIRED_PARAMETERS], 2):
        trials = Trials(alone.failure, alone.dropped)
        options = [step.option for step in pair if isinstance(step.option, Parameter)]
        with trials.guarded(pair[1].hypothesis):
            values, error, _ = trials.fitted((), options, [pair[0].value, options[1].start])
            if trials.settles(error) and not alone.failure.wary:
                return [s._replace(value=v, error=error) for s, v in zip(pair, values, strict=True)]
    return []


def _work(node: Tensor) -> float:
    sizes = [x.layout.size for x in node.src if x and node.op not in traits.SCATTER]
    if node.op in traits.PRODUCT and node.src[0]:
        return node.layout.size * node.src[0].ne[0] + _PER_OPERAND * sum(sizes)
    if node.op in traits.FLASH_ATTENTION and node.src[1]:
        return 4 * node.layout.size * node.src[1].ne[1]
    return _PER_NODE + _PER_ELEMENT * (sizes[0] if sizes and node.op not in traits.LOOKUP else 0)
