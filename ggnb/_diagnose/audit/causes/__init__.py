"""The mistakes that kernels make. A cause is one that reproduces the wrong elements.

A family is a function that yields `Mistake`s for a `Suspect`. None knows an op by name: they change
its operands, its parameters, or the sums inside its own formula.
"""

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggnb._diagnose.audit.causes import (
    formulas,
    indices,
    layouts,
    operands,
    parameters,
    quants,
    results,
    terms,
)
from ggnb._diagnose.audit.causes.suspect import Match, Mistake, Suspect

Family = Callable[[Suspect], Iterator[Mistake]]

# Where several mistakes give the same values, the first is named, so the plainest come first.
FAMILIES: tuple[Family, ...] = (
    results.stale,
    layouts.contiguous,
    layouts.offsets,
    indices.sharing,
    operands.ignored,
    parameters.other_ops,
    parameters.settings,
    operands.numbers,
    indices.stuck,
    formulas.divisors,
    terms.ends,
    terms.solved,
    terms.lanes,
    terms.overruns,
    quants.decodings,
    quants.quantisers,
    formulas.online,
    formulas.arguments,
    operands.confused,
    indices.maps,
    layouts.strides,
    parameters.overflows,
    parameters.fitted,
    indices.learned,
    indices.looked_up,
    results.altered,
)
# About a thousand mistakes are tried, so with odds of e^11, a node with a single wrong value has
# one chance in fifty at most of a false cause. Most real causes have thousands of nats.
_CONVINCING = 11.0
_MOST_WORK = 2**27  # elements, which take a few seconds


class Cause(NamedTuple):
    mistake: Mistake
    family: Family
    is_complete: bool  # if not, it was made only where the result is wrong

    def in_another(self, other: Suspect) -> "Cause | None":
        """The same mistake in another node. Being expected, it needs no evidence."""
        own = self.mistake
        if own.slips.counts and (match := other.match(own)):  # a sum of the same length
            return Cause(own, self.family, match.is_complete)
        for mistake, match in _matches(other, self.family, set(own.rules)):
            return Cause(mistake, self.family, match.is_complete)
        return None


def cause_of(suspect: Suspect) -> Cause | None:
    """The first mistake that gives the whole result, or else the first to give its wrong part."""
    partial = vague = None
    for cause in _causes(suspect):
        if vague and cause.is_complete:
            text = f"{cause.mistake.text}, or is not applied at all: it {vague.mistake.text}"
            return cause._replace(mistake=replace(cause.mistake, text=text))
        if cause.is_complete and cause.mistake.is_vague:
            vague = cause
        elif cause.is_complete or cause.family is results.stale:  # the very bits that were there
            return cause
        partial = partial or cause
    return vague or partial


def is_cut_short(suspect: Suspect) -> bool:
    return suspect.work > _MOST_WORK


def _causes(suspect: Suspect) -> Iterator[Cause]:
    seen = suspect.seen
    # Many mistakes give NaN, and nothing tells one NaN from another.
    has_numbers = np.isfinite(seen.actual[seen.wrong]).any()
    for family in FAMILIES if has_numbers else (results.stale, parameters.overflows):
        for mistake, match in _matches(suspect, family):
            if match.evidence >= _CONVINCING:
                yield Cause(mistake, family, match.is_complete)


def _matches(
    suspect: Suspect, family: Family, rules: Collection[Hashable] | None = None
) -> Iterator[tuple[Mistake, Match]]:
    """A family that fails costs the finding its cause at most, and the finding says so."""
    try:
        for mistake in family(suspect):
            if rules is None and is_cut_short(suspect):
                return
            is_wanted = rules is None or any(rule in rules for rule in mistake.rules)
            if is_wanted and (match := suspect.match(mistake)):
                yield mistake, match
    except Exception as error:
        suspect.mishaps.append(error)
