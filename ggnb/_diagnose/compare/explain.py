"""Tries single changes to a stretch until its difference from the reference collapses."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ggnb._diagnose.compare import orders, settings, wiring
from ggnb._diagnose.compare.changes import Change, Dial, Scene
from ggnb._diagnose.compare.trials import Trials

Tier = Callable[[Scene], Iterable[Change | Dial]]

# Likeliest and plainest first, since one fault can often be undone in several ways. The flag
# says whether a dial is turned from the best of many starts, or only from where it stands.
_SETTINGS: list[tuple[Tier, bool]] = [
    (orders.oddities, False),
    (settings.choices, False),
    (wiring.operands, False),
    (settings.dials, False),
    (settings.masks, False),
]
_TIERS: list[tuple[Tier, bool]] = [
    *_SETTINGS,
    (orders.arrangements, False),
    (settings.rotations, False),
    (settings.dials, True),
    (wiring.factors, False),
    (wiring.omissions, False),
    (wiring.misplacements, False),
]


class Explanation(NamedTuple):
    changes: Sequence[Change]
    error: float  # that remains


class _Try(NamedTuple):
    tier: Tier
    option: Change | Dial
    value: float  # of the dial
    error: float

    @property
    def change(self) -> Change:
        return self.option.change(self.value) if isinstance(self.option, Dial) else self.option


class Explainer:
    """Remembers what has worked, since most faults recur in every layer."""

    def __init__(self) -> None:
        self._known: dict[Tier, dict[Any, list[float]]] = {}  # recipes, and their dials' values

    def explain(self, scene: Scene, *, thorough: bool) -> Explanation | None:
        """One change or two that make the stretch fit, or else one that helps much."""
        trials, familiar = Trials(scene), list(self._familiar(scene))
        for count in (1, 2):
            for changes in itertools.combinations(familiar, count):
                if trials.settles(error := trials.error(changes)):
                    return Explanation(changes, error)
        if not thorough:
            return None
        tried: list[_Try] = []
        found = _first(trials, _TIERS, (), tried)
        solution = [found] if found else _two(scene, tried)
        for step in solution:
            known = self._known.setdefault(step.tier, {})
            known.setdefault(_recipe(step.option), []).append(step.value)
        if not solution:
            # With so many other tensors to try, one of them often comes nearer by chance.
            fair = (step for step in tried if step.tier is not wiring.misplacements)
            best = min(fair, key=lambda step: step.error, default=None)
            solution = [best] if best and best.error < min(trials.start, 1) / 10 else []
        return Explanation([s.change for s in solution], solution[-1].error) if solution else None

    def _familiar(self, scene: Scene) -> Iterator[Change]:
        for tier, known in self._known.items():
            for option in tier(scene):
                for value in known.get(_recipe(option), ()):
                    yield option.change(value) if isinstance(option, Dial) else option


def _recipe(option: Change | Dial) -> Any:
    return (option.change(option.start) if isinstance(option, Dial) else option).recipe


def _first(
    trials: Trials, tiers: list[tuple[Tier, bool]], given: Sequence[Change], tried: list[_Try]
) -> _Try | None:
    """The first change that settles it. Within a tier, a likely value beats an odd one."""
    for tier, widely in tiers:
        settling = []
        for option in itertools.takewhile(lambda _: trials.budget > 0, tier(trials.scene)):
            if isinstance(option, Dial):
                start = trials.best_start(given, option) if widely else option.start
                (value,), error, likely = trials.fitted(given, [option], [start])
            else:
                value, error, likely = 0.0, trials.error([*given, option]), True
            tried.append(_Try(tier, option, value, error))
            if trials.settles(error):
                if likely:
                    return tried[-1]
                settling.append(tried[-1])
        if settling:
            return settling[0]
    return None


def _two(scene: Scene, tried: list[_Try]) -> list[_Try]:
    """Two changes that settle it together, starting from those that did best alone."""
    ranked = sorted(tried, key=lambda step: step.error)
    fixed = [step for step in ranked if isinstance(step.option, Change)]
    chosen = [step for step in fixed if step.tier is settings.choices][:3]
    for first in {id(step): step for step in (*fixed[:1], *chosen)}.values():
        trials = Trials(scene)
        tiers = _TIERS if first.error < trials.start / 2 and first is fixed[0] else _SETTINGS
        if second := _first(trials, tiers, [first.change], []):
            return [first, second]
    dials = {_recipe(step.option): step for step in ranked[::-1] if step.tier is settings.dials}
    best = sorted(dials.values(), key=lambda step: step.error)[:5]
    for pair in itertools.combinations(best, 2):
        trials = Trials(scene)
        options = [step.option for step in pair if isinstance(step.option, Dial)]
        values, error, _ = trials.fitted((), options, [pair[0].value, options[1].start])
        if trials.settles(error):
            return [_Try(s.tier, s.option, v, error) for s, v in zip(pair, values, strict=True)]
    return []
