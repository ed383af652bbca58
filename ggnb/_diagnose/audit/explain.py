"""What is wrong with a result that no arithmetic gives: where, and by which mistake."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggnb._base.words import plural
from ggnb._core import counted, listed
from ggnb._diagnose.audit.causes import Cause, cause_of, is_cut_short
from ggnb._diagnose.audit.causes.results import BOUNDS, UNWRITTEN
from ggnb._diagnose.audit.memory import overlap
from ggnb._diagnose.audit.miss import RECOGNISED, SEARCHED, Miss
from ggnb._diagnose.audit.pattern import Extent
from ggnb._diagnose.audit.precision import lower_precisions
from ggnb._diagnose.kinds import AuditKind as Kind
from ggnb._diagnose.wording import number, place
from ggnb.ops import _traits as traits

_SAME_FACTOR = 0.05  # how far two factors' distances from 1 may be apart, as a share
_SLACK = 1e-6  # of an element, for the rounding of what a factor or offset gave
_PRECISE = 300  # times its noise, from which a factor's distance from 1 is given to three digits
_LARGE = 0.1  # a distance from 1 for which the factor itself is rounded
_FOREIGN = (
    "Look for memory that the kernel reads but that is not its input: uninitialised scratch, "
    "padding, or the old destination. Multiplying it by 0 does not help, as 0 × NaN is NaN."
)


class Explanation(NamedTuple):
    kind: Kind
    text: str  # follows the node's name
    fix: str | None = None
    # Explains another node, if that has the same cause. None if there is no cause.
    holds: Callable[[Miss], "Lazy | None"] | None = None
    is_complete: bool = False  # a mistake reproduces the whole result


Lazy = Callable[[], Explanation]  # the words take longer than the test


def explain(miss: Miss, *, search: bool = True) -> Explanation:
    """Without `search`, only what shows at once is said."""
    if overlapping := _overlapping(miss):
        return overlapping
    if _is_zeroed(miss):
        return _zeroed(miss)
    uniform = _uniform(miss)
    # A wrong sum or parameter, or a sum in f16, changes a normalised row by one factor.
    if not search or (uniform and miss.node.op not in traits.NORM | traits.ATTENTION):
        return uniform or _unexplained(miss, searched=False)
    # Attention's long sums in f16 are the commonest cause. Only one that is reproduced has a fix.
    precision = functools.cache(lambda: next(_precisions(miss), None))
    if miss.node.op in traits.FLASH_ATTENTION and (loss := precision()) and loss[1]:
        return _imprecise(miss, *loss)
    cause = cause_of(miss.suspect())
    # The few largest of many small errors may seem to share a factor.
    is_slight = uniform or miss.pattern.extent is Extent.SCATTERED
    if cause and not (is_slight and cause.mistake.is_literal and not cause.is_complete):
        return uniform if uniform and cause.mistake.is_literal else _caused(miss, cause)
    if loss := precision():
        return _imprecise(miss, *loss)
    return uniform or _unexplained(miss, searched=True)


def where(miss: Miss) -> str:
    """A sentence that follows the node's name."""
    pattern, example = miss.pattern, _example(miss)
    if pattern.extent is Extent.ELEMENT:
        return f"has one wrong element ({example})."
    if pattern.extent is Extent.PART:
        detail = f" That is {pattern.detail}." if pattern.detail else ""
        return f"is wrong in {pattern.region} ({example}).{detail}{_experts(miss)}"
    share = f"{pattern.wrong or pattern.size:,} of {counted(pattern.size, 'element')}"
    return f"is not what its inputs give, in {share} ({example})."


def _experts(miss: Miss) -> str:
    """Kernels gather the rows of each expert, so a fault may follow the experts and their loads."""
    ids, rows = miss.node.get(2), miss.pattern.rows
    if miss.node.op not in traits.ROUTING or ids is None or not rows:
        return ""
    chosen = ids.numpy().reshape(-1)
    if not len(rows) < len(chosen) or max(rows) >= len(chosen):
        return ""
    experts = np.unique(chosen[list(rows)])
    loads = sorted({int((chosen == expert).sum()) for expert in experts})
    each = " or ".join(map(str, loads))
    return (
        f" Those rows go to {plural('expert', len(experts))} {listed(experts)}, with {each} rows."
    )


def _overlapping(miss: Miss) -> Explanation | None:
    if (found := overlap(miss.trace, miss.tensor)) is None:
        return None

    def holds(other: Miss) -> Lazy | None:
        same = _overlapping(other)
        return (lambda: same) if same else None

    text = f"{found.text.removesuffix('.')} ({_example(miss)})."
    return Explanation(found.kind, text, found.fix, holds, is_complete=True)


def _caused(miss: Miss, cause: Cause) -> Explanation:
    mistake, pattern = cause.mistake, miss.pattern
    is_confined = pattern.extent in (Extent.ELEMENT, Extent.PART)
    if cause.is_complete or pattern.extent is Extent.ALL:
        text = f"{mistake.text} ({_example(miss)})."
        if is_confined and (region := pattern.detail or pattern.region):
            text += f" That shows in {region}.{_experts(miss)}"
    else:
        text = f"{where(miss)} There it {mistake.text}."
        if mistake.kind is Kind.WRONG_INDEX:  # its advice is for an index that is always wrong
            mistake = replace(mistake, fix=None)

    def holds(other: Miss) -> Lazy | None:
        for size in (RECOGNISED, SEARCHED):
            if same := cause.in_another(other.suspect(size)):
                return functools.partial(_caused, other, same)
        return _unwritten_too(miss, other) if UNWRITTEN in mistake.rules else None

    return Explanation(mistake.kind, text, mistake.fix, holds, cause.is_complete)


def _unwritten_too(miss: Miss, other: Miss) -> Lazy | None:
    """What a node's memory held before is not always known, but then the place is the same."""
    mine, theirs = miss.pattern, other.pattern
    if (mine.extent, mine.shape) != (theirs.extent, theirs.shape):
        return None
    if _is_zeroed(other):
        return functools.partial(_zeroed, other)
    if mine.extent is not Extent.PART:
        return None
    label = miss.trace.graph.index.label(miss.tensor)
    text = f"{where(other)} The same part of {label} was never written."
    return lambda: Explanation(
        Kind.NOT_WRITTEN, text, BOUNDS, functools.partial(_unwritten_too, miss)
    )


def _is_zeroed(miss: Miss) -> bool:
    is_unwritten = 0 < miss.nearest.wrong == miss.nearest.unwritten
    is_region = is_unwritten and miss.pattern.extent in (Extent.PART, Extent.ALL)
    return is_region and miss.node.op not in traits.SELECTION | traits.SOFTMAX


def _zeroed(miss: Miss) -> Explanation:
    pattern, guess = miss.pattern, "the kernel seems not to have written there"
    text = f"is 0 where its inputs give other values; {guess} ({_example(miss)})."
    if pattern.extent is Extent.PART:
        text = f"is wrong in {pattern.region}; {guess}, for it holds 0 ({_example(miss)})."
        text += f" That is {pattern.detail}." if pattern.detail else ""
    return Explanation(Kind.NOT_WRITTEN, text, BOUNDS, functools.partial(_unwritten_too, miss))


def _uniform(miss: Miss) -> Explanation | None:
    """A constant factor, which the slope shows even below the noise of single elements."""
    if (factor := _factor(miss)) is None:
        return None
    digits = 3 if abs(factor - 1) > _PRECISE * miss.nearest.slope_noise else 1
    change = float(f"{factor - 1:.{digits}g}")
    told = number(factor, 4) if abs(change) > _LARGE else number(1 + change, 9)
    reach = _SAME_FACTOR * abs(factor - 1) + miss.nearest.slope_noise
    is_one_row = miss.result.layout.size == miss.result.layout.ne[0]

    def holds(other: Miss) -> Lazy | None:
        if (theirs := _uniform(other)) is None:
            return None
        is_same = abs(other.nearest.slope - factor) <= reach + other.nearest.slope_noise
        # The factor of a normalised row depends on its values.
        return (lambda: theirs) if is_same or (is_one_row and miss.node.op in traits.NORM) else None

    text = f"is {told} times what its inputs give ({_example(miss)})."
    return Explanation(Kind.SCALED_RESULT, text, None, holds, is_complete=True)


def _factor(miss: Miss) -> float | None:
    nearest, worst = miss.nearest, miss.worst
    actual, expected = worst.case.actual, worst.case.expected
    if nearest.not_finite or miss.result.layout.size == 1 or not actual.any():
        return None
    if miss.result.layout.type.integer or not nearest.scaled:
        return None
    slack = worst.limit * max(1, abs(nearest.slope)) + _SLACK * np.abs(actual)
    return nearest.slope if (np.abs(actual - nearest.slope * expected) <= slack).all() else None


def _precisions(miss: Miss) -> Iterator[tuple[str, str | None]]:
    return iter(lower_precisions(miss.node, miss.result, miss.backend))


def _imprecise(miss: Miss, text: str, fix: str | None) -> Explanation:
    def way(words: str) -> str:
        return re.sub(r"\b\d[\d,.e+-]*", "", words.partition(", which")[0])

    def holds(other: Miss) -> Lazy | None:
        # One without a fix is known only by its noise, which may be that of any other.
        found = ((t, f) for t, f in _precisions(other) if way(t) == way(text) or not (f and fix))
        same = next(found, None)
        return functools.partial(_imprecise, other, *same) if same else None

    return Explanation(Kind.LOW_PRECISION, f"{text} ({_example(miss)}).", fix, holds)


def _unexplained(miss: Miss, searched: bool) -> Explanation:
    worst, pattern = miss.worst, miss.pattern
    if miss.node.op in traits.SELECTION:
        actual, expected = _told_apart(worst.actual, worst.expected)
        bad = "an index that is out of range or repeated"
        chosen = bad if math.isnan(worst.actual) else f"the value {actual} where {expected} belongs"
        at = place(worst.at, miss.result.layout.ne)
        return Explanation(Kind.WRONG_RESULT, f"selects {chosen}, at {at}; ties do not explain it.")
    if math.isfinite(worst.expected) and not math.isfinite(worst.actual):
        stats = [operand.stats() for operand in miss.node.operands if operand]
        masks = ", but for the -Inf of its mask" if any(s.neg_inf for s in stats) else ""
        text = f"Its inputs are finite{masks}, and cannot explain that {number(worst.actual)}."
        return Explanation(Kind.UNEXPLAINED_NAN, f"{where(miss)} {text}", _FOREIGN)
    verdict = "No mistake that ggnb knows reproduces it." if searched else "No cause was sought."
    if searched and is_cut_short(miss.suspect()):
        verdict = "The node is too large for every mistake to be tried, and none that was fits."
    if searched and (mishaps := miss.suspect().mishaps):
        verdict += f" Trying some of them failed, which is a fault in ggnb: {mishaps[0]!r}."
    is_confined = pattern.extent in (Extent.ELEMENT, Extent.PART)
    kind = Kind.WRONG_ELEMENTS if is_confined else Kind.WRONG_RESULT
    return Explanation(kind, f"{where(miss)}{_by_rows(miss)} {verdict}")


def _by_rows(miss: Miss) -> str:
    """Errors that one number for each row describes point at what is worked out once a row."""
    actual, expected = miss.worst.case.actual, miss.worst.case.expected
    if actual.shape[-1] < 3 or miss.nearest.not_finite:
        return ""
    factors = (actual * expected).sum(-1, keepdims=True) / np.square(expected).sum(
        -1, keepdims=True
    )
    fitted = {
        "factor": np.nan_to_num(factors) * expected,
        "offset": expected + (actual - expected).mean(-1, keepdims=True),
    }
    for name, values in fitted.items():
        if (np.abs(actual - values) <= 2 * miss.worst.limit + _SLACK * np.abs(actual)).all():
            return f" Each wrong row is off by one {name} of its own."
    return ""


def _example(miss: Miss) -> str:
    worst = miss.worst
    actual, expected = _told_apart(worst.actual, worst.expected)
    example = f"{place(worst.at, miss.result.layout.ne)} is {actual}, not {expected}"
    if miss.node.op in traits.SELECTION:
        return f"it selects {actual} where {expected} belongs"
    return example if miss.nearest.not_finite else f"NMSE {miss.nearest.nmse:.0e}; {example}"


def _told_apart(a: float, b: float) -> tuple[str, str]:
    """Both numbers, with the fewest digits that show how they differ."""
    ratio = max(abs(a), abs(b)) / abs(a - b) if a != b and math.isfinite(a - b) else 1.0
    digits = min(max(math.ceil(math.log10(ratio)) + 1, 3), 9)
    return number(a, digits), number(b, digits)
