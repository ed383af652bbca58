"""Decides by replay what the graph expects of the weights that are not plainly the reference's.

A converter may store a norm plus 1, or fold a scale in. The same change is a fault where the graph
does not expect it, and so is its absence where the graph does.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from ggnb._analysis.identity import Key
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare import fitting, tolerances as tol
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.numbers import simplest
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.weights.deviations import SHUFFLED
from ggnb._diagnose.compare.weights.forms import CUSTOMS, PLAIN, Form
from ggnb._diagnose.compare.weights.judging import Pair
from ggnb._diagnose.compare.weights.names import family
from ggnb._diagnose.compare.weights.pairing import Pairing

# A form of the reference's values, or None for the weight as it is, changed in some unknown way.
Choice = dict[Tensor, Form | None]


class Probe(Protocol):
    """The segments that some weights go into, replayed anew at each call."""

    def measure(self) -> tuple[float, bool]:
        """Their error, and whether all of them fit."""

    def residual(self) -> Array | None: ...


class Conversions:
    """Gives one evaluation's replay its weights. `decided` lasts for the run."""

    def __init__(
        self,
        replay: Replay,
        pairing: Pairing,
        pairs: Mapping[Tensor, Pair],
        decided: dict[Key, Form | None],
    ) -> None:
        self.replay, self.pairing, self.pairs, self.decided = replay, pairing, pairs, decided
        self.loaded: Choice = {}
        self.open: list[Tensor] = []
        for leaf, pair in pairs.items():
            form = decided.get(replay.keys[leaf], pairing.usual_form(pair))
            if replay.keys[leaf] not in decided and not pair.form == form == PLAIN:
                self.open.append(leaf)
            elif form:
                pairing.expect(pair, form)
            self.load({leaf: form})

    def keeps_module(self, leaf: Tensor) -> bool:
        """Whether the weight's node is sure to take and give just what its module does."""
        form = self.loaded[leaf]
        if form is None or form.scale != 1:
            return False
        return leaf not in self.open or len(leaf.shape) == 1

    def load(self, choice: Choice) -> None:
        for leaf, form in choice.items():
            self.loaded[leaf] = form
            self.replay.leaves[leaf] = _Values(self.pairs[leaf], form, self.pairing)
            inexact = form is None and leaf.type != "f32"
            self.replay.noise[leaf] = self.pairs[leaf].fit.noise if inexact else 0.0

    def decide(self, leaves: Sequence[Tensor], probe: Probe) -> list[Tensor]:
        """Settle the open weights of some segments. Gives those that are faulty."""
        start: Choice = {leaf: self._refined(leaf) for leaf in leaves}
        trial = _Trial(self, probe, start)
        choice = trial.guessed() or trial.refined() or trial.fitted() or trial.nearest()
        faulty = []
        for leaf, form in choice.items():
            pair = self.pairs[leaf]
            if form and form not in (PLAIN, *self._confirmed(leaf)) and trial.fits(choice):
                makes_no_difference = trial.fits(choice | {leaf: PLAIN})
                if makes_no_difference and not self.is_customary(form):
                    form = choice[leaf] = PLAIN
                elif makes_no_difference and pair.form and pair.form.near(form):
                    continue  # as a query does to a single token; a later evaluation may tell
            self.decided[self.replay.keys[leaf]] = form
            if form and self.pairing.expect(pair, form):
                faulty.append(leaf)
        self.open = [leaf for leaf in self.open if leaf not in choice]
        self.load(choice)
        return faulty

    def is_customary(self, form: Form | None) -> bool:
        return form is not None and form.is_customary(self.pairing.folded)

    def alternatives(self, leaf: Tensor) -> list[Form]:
        pair = self.pairs[leaf]
        forms = [*self._confirmed(leaf), PLAIN, pair.form, pair.held_form]
        forms += [other.form for other in self.pairing.siblings(pair)]
        if leaf.layout.size <= tol.SMALL_WEIGHT:
            forms += CUSTOMS
        return list(dict.fromkeys(filter(None, forms)))

    def _confirmed(self, leaf: Tensor) -> list[Form]:
        """What the graph has turned out to expect in other layers."""
        own = family(self.replay.keys[leaf].name)
        return [form for key, form in self.decided.items() if form and family(key.name) == own]

    def _refined(self, leaf: Tensor) -> Form | None:
        usual = self.loaded[leaf]
        return next((form for form in self._confirmed(leaf) if usual and form.near(usual)), usual)


class _Values:
    def __init__(self, pair: Pair, form: Form | None, pairing: Pairing) -> None:
        self.pair, self.form, self.catalogue = pair, form, pairing.catalogue

    def __call__(self) -> Array:
        pair, form = self.pair, self.form
        # A scale is only known to seven digits, and an f32 weight has it in full.
        if form is None or (form != PLAIN and form == pair.form and pair.weight.type == "f32"):
            return values_of(pair.weight).reshape(-1)
        return pair.right(self.catalogue, form).reshape(-1)


class _Trial:
    """Ways to choose the forms of a few weights, from the likeliest to the last resort."""

    def __init__(self, conversions: Conversions, probe: Probe, start: Choice) -> None:
        self.conversions, self.probe, self.start = conversions, probe, start
        self._results: dict[tuple[Form | None, ...], tuple[float, bool]] = {}
        # Those that no converter is known to make come first.
        self._forms = sorted(
            ((leaf, form) for leaf, form in start.items() if form),
            key=lambda entry: self._is_trusted(entry[0]),
        )

    def fits(self, choice: Choice) -> bool:
        # Rounded values widen the limit, so they must also do much better.
        error, fits = self._measure(choice)
        rounded = None in choice.values()
        return fits and (not rounded or error < self._measure(self.start)[0] / tol.MUCH_BETTER)

    def guessed(self) -> Choice | None:
        return next(filter(self.fits, self._guesses()), None)

    def refined(self) -> Choice | None:
        """With the exact scales of quantised weights, whose values give them only roughly."""
        rough = {leaf: form for leaf, form in self._forms if form.slack > tol.EXACT_FIT}
        if not rough:
            return None

        def at(values: Sequence[float]) -> Choice:
            rest = iter(values)
            return {leaf: f.scaled([next(rest) for _ in f.scales]) for leaf, f in rough.items()}

        found = self._least_squares(at, [s for form in rough.values() for s in form.scales])
        return found if found and all(f.near(found[t] or f) for t, f in rough.items()) else None

    def fitted(self) -> Choice | None:
        """With another factor on one weight. If it looks right, only a stated one."""
        fitting_ones = []
        for leaf, form in self._forms:
            unit = form.times(1 / form.scales[0])
            for base in dict.fromkeys((form, unit, unit.times(-1))):
                if found := self._least_squares(_Rescaling(leaf, base), [1.0]):
                    if self.conversions.is_customary(found[leaf]):
                        return found
                    if not self._is_trusted(leaf):
                        fitting_ones.append(found)
                    break
        return next(iter(fitting_ones), None)

    def nearest(self) -> Choice:
        """Something else is wrong too. A change is then a fault, unless it clearly helps."""
        choice = dict(self.start)
        for leaf, form in self._forms:
            if self._may_be_meant(leaf):
                choice[leaf] = None
                continue
            trusted = self.conversions.is_customary(form)
            default, gain = (form, tol.COLLAPSED) if trusted else (PLAIN, tol.BETTER)
            others = [*self.conversions.alternatives(leaf), *self._as_held(leaf)]
            errors = {f: self._measure(choice | {leaf: f})[0] for f in (default, *others)}
            best = min(errors, key=errors.__getitem__)
            choice[leaf] = (
                best if errors[best] < min(errors[default] / gain, tol.UNRELATED) else default
            )
        return choice

    def _may_be_meant(self, leaf: Tensor) -> bool:
        """Whether every layer has the reference's values in some order that is not known."""
        pair = self.conversions.pairs[leaf]
        others = self.conversions.pairing.siblings(pair)
        shuffled = all(p.deviation and p.deviation.detail == SHUFFLED for p in (pair, *others))
        return shuffled and bool(others) and not pair.follows_weight

    def _is_trusted(self, leaf: Tensor) -> bool:
        return self.conversions.is_customary(self.conversions.pairs[leaf].form)

    def _as_held(self, leaf: Tensor) -> list[None]:
        return [None] if self.conversions.pairs[leaf].form is None else []

    def _guesses(self) -> Iterator[Choice]:
        yield self.start
        for leaf, _ in self._forms:
            yield from (self.start | {leaf: f} for f in self.conversions.alternatives(leaf))
        odd = [leaf for leaf, form in self._forms if not self.conversions.is_customary(form)]
        yield self.start | dict.fromkeys(odd, PLAIN)
        if unknown := [leaf for leaf in self.start if self._as_held(leaf)]:
            yield self.start | dict.fromkeys(unknown)

    def _least_squares(self, at: "_Chooser", values: list[float]) -> Choice | None:
        def residual(values: list[float]) -> Array | None:
            self.conversions.load(self.start | at(values))
            rest = self.probe.residual()
            return rest if rest is not None and np.isfinite(rest).all() else None

        found = self.start | at(fitting.least_squares(residual, values))
        short = {leaf: form and _shortened(form) for leaf, form in found.items()}
        return next(filter(self.fits, (short, found)), None)

    def _measure(self, choice: Choice) -> tuple[float, bool]:
        forms = tuple(choice[leaf] for leaf in self.start)
        if forms not in self._results:
            self.conversions.load(choice)
            error, fits = self.probe.measure()
            self._results[forms] = math.inf if math.isnan(error) else error, fits
        return self._results[forms]


class _Chooser(Protocol):
    def __call__(self, values: Sequence[float], /) -> Choice: ...


class _Rescaling:
    def __init__(self, leaf: Tensor, base: Form) -> None:
        self.leaf, self.base = leaf, base

    def __call__(self, values: Sequence[float]) -> Choice:
        return {self.leaf: self.base.times(values[0])}


def _shortened(form: Form) -> Form:
    def short(value: float) -> float:
        return simplest(value, abs(value) * tol.EXACT_FIT)

    return Form(tuple(map(short, form.scales)), short(form.offset), form.function, form.starts)
