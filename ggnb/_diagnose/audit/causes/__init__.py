"""The mistakes that kernels make. A cause is one that reproduces the wrong elements.

A family is a function that yields `Mistake`s for a `Suspect`. None knows an op by name: they change
its operands, its parameters, or the sums inside its own formula.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ggnb._diagnose.audit.causes import (
    indices,
    layouts,
    operands,
    parameters,
    quants,
    results,
    terms,
)
from ggnb._diagnose.audit.causes.suspect import Mistake, Suspect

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
    terms.ends,
    terms.solved,
    terms.lanes,
    terms.overruns,
    quants.decodings,
    operands.confused,
    indices.maps,
    layouts.strides,
    parameters.overflows,
    parameters.fitted,
    indices.learned,
    results.altered,
)
# About a thousand mistakes are tried, so with odds of e^11, a node with a single wrong value has
# one chance in fifty at most of a false cause. Most real causes have thousands of nats.
_CONVINCING = 11.0


class Cause(NamedTuple):
    mistake: Mistake
    family: Family
    is_complete: bool  # if not, it was made only where the result is wrong

    def in_another(self, other: Suspect) -> "Cause | None":
        """The same mistake in another node. Being expected, it needs no evidence."""
        rules = set(self.mistake.rules)
        for mistake in self.family(other):
            if rules.intersection(mistake.rules) and (match := other.match(mistake)):
                return Cause(mistake, self.family, match.is_complete)
        return None


def cause_of(suspect: Suspect) -> Cause | None:
    """The first mistake that gives the whole result, or else the first to give its wrong part."""
    partial, seen = None, suspect.seen
    # Many mistakes give NaN, and nothing tells one NaN from another.
    has_numbers = np.isfinite(seen.actual[seen.wrong]).any()
    for family in FAMILIES if has_numbers else (results.stale, parameters.overflows):
        for mistake in family(suspect):
            match = suspect.match(mistake)
            if match is None or match.evidence < _CONVINCING:
                continue
            if match.is_complete:
                return Cause(mistake, family, True)
            partial = partial or Cause(mistake, family, False)
        if partial and family is results.stale:  # the very bits that were there before
            break
    return partial
