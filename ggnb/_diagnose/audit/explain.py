"""What is wrong with a result that no arithmetic gives."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._core import Error, Layout, Strided, counted
from ggnb._diagnose.audit.judge import Fit, Worst, fit
from ggnb._diagnose.audit.precision import lower_precisions
from ggnb._diagnose.isolate import Isolated
from ggnb._diagnose.kinds import AuditKind as Kind
from ggnb._diagnose.pieces import pieces
from ggnb._diagnose.wording import number, place
from ggnb.ops import _traits as traits


class Explanation(NamedTuple):
    kind: Kind
    text: str  # follows the node's name
    fix: str | None = None


def explain(
    node: Isolated, result: Strided, nearest: Fit, backend: str, inputs: Sequence[str]
) -> Explanation:
    """The first hypothesis that accounts for the mismatch. `inputs` names the operands."""
    worst = nearest.worst
    assert worst is not None
    at = place(worst.at, result.layout.ne)
    actual, expected = _told_apart(worst.actual, worst.expected)
    if node.op in traits.SELECTION:
        bad = "an index that is out of range or repeated"
        chosen = bad if math.isnan(worst.actual) else f"the value {actual} where {expected} belongs"
        return Explanation(Kind.WRONG_RESULT, f"selects {chosen}, at {at}; ties do not explain it.")

    example = f"{at} is {actual}, not {expected}"
    if not nearest.not_finite:
        example = f"NMSE {nearest.nmse:.0e}; {example}"
    for guess in itertools.chain(
        _uniform(nearest, worst, result.layout.size),
        _misread(node, result, nearest, backend, inputs),
        _confined(nearest, result.layout),
        _coarse(node, result, nearest, backend),
    ):
        return guess._replace(text=f"{guess.text} ({example}).")
    share = f"{nearest.wrong:,} of {counted(result.layout.size, 'element')}"
    return Explanation(Kind.WRONG_RESULT, f"is not what its inputs give, in {share} ({example}).")


def _uniform(nearest: Fit, worst: Worst, size: int) -> Iterator[Explanation]:
    """A constant factor or offset."""
    actual, expected = worst.case.actual, worst.case.expected
    if nearest.not_finite or size == 1 or not actual.any():
        return
    slack = worst.limit * max(1, abs(nearest.slope)) + 1e-6 * np.abs(actual)
    if nearest.scaled and (np.abs(actual - nearest.slope * expected) <= slack).all():
        digits = 3 if abs(nearest.slope - 1) > 300 * nearest.slope_noise else 1
        change = float(f"{nearest.slope - 1:.{digits}g}")
        factor = number(nearest.slope, 4) if abs(change) > 0.1 else number(1 + change, 9)
        yield Explanation(Kind.SCALED_RESULT, f"is {factor} times what its inputs give")
    offset = float(np.median(actual - expected))
    if nearest.wrong > size // 2 and (np.abs(actual - expected - offset) <= slack).all():
        yield Explanation(Kind.WRONG_RESULT, f"is what its inputs give, plus {number(offset, 3)}")


def _misread(
    node: Isolated, result: Strided, nearest: Fit, backend: str, inputs: Sequence[str]
) -> Iterator[Explanation]:
    """Views that were read as if they were contiguous, or from the start of their buffer."""
    views = {slot: operand for slot, operand in enumerate(node.operands) if operand}
    flat = {
        slot: Strided(buffer, Layout.dense(layout.type, layout.ne, layout.offset))
        for slot, (buffer, layout) in views.items()
        if not layout.contiguous
    }
    flat = {slot: view for slot, view in flat.items() if view.layout.end <= view.buffer.size}

    def gives_result(operands: dict[int, Strided]) -> bool:
        misread = pieces(node.with_operands(operands), result)
        try:
            return fit(misread, nearest.arithmetic, backend, whole=False).ok
        except Error:  # what was misread as an index is out of range
            return False

    for slots in dict.fromkeys([*((slot,) for slot in flat), tuple(flat)]):
        if slots and gives_result({slot: flat[slot] for slot in slots}):
            names = " and ".join(inputs[slot] for slot in slots)
            yield Explanation(
                Kind.STRIDES_IGNORED,
                f"read {names} as if contiguous, ignoring the strides {views[slots[0]].layout.nb}",
                "Make the kernel follow nb, or put ggml_cont before the node.",
            )
    for slot, (buffer, layout) in views.items():
        if layout.offset and gives_result({slot: Strided(buffer, layout._replace(offset=0))}):
            text = f"read {inputs[slot]} without its offset of {counted(layout.offset, 'byte')}"
            yield Explanation(Kind.OFFSET_IGNORED, text)


def _confined(nearest: Fit, layout: Layout) -> Iterator[Explanation]:
    """One element, one row or one tile."""
    if not nearest.wrong:
        return
    low, high = np.min(nearest.corners, axis=0), np.max(nearest.corners, axis=0) + 1
    box = math.prod((high - low).tolist())
    unwritten = nearest.unwritten == nearest.wrong
    zeros = "; the kernel seems not to have written there" if unwritten else ""
    if box == layout.size and unwritten and nearest.wrong > box // 2:
        yield Explanation(Kind.WRONG_RESULT, f"is 0 where its inputs give other values{zeros}")
    if nearest.wrong == 1 < layout.size:
        yield Explanation(Kind.WRONG_ELEMENTS, "has one wrong element")
    if box < layout.size * 0.9 and nearest.wrong > box // 2:
        ranges = list(map(_span, low, high, layout.ne[::-1]))
        what = "row" if box == high[3] - low[3] == layout.ne[0] else "region"
        text = f"is wrong in one {what}, {place(ranges, layout.ne)}{zeros}"
        yield Explanation(Kind.WRONG_ELEMENTS, text)


def _span(start: int, stop: int, length: int) -> str:
    if stop - start == 1:
        return str(start)
    return ":" if stop - start == length else f"{start}:{stop}"


def _coarse(node: Isolated, result: Strided, nearest: Fit, backend: str) -> Iterator[Explanation]:
    """Precision that would be legitimate elsewhere."""
    for text, fix in lower_precisions(node, result, backend):
        yield Explanation(Kind.LOW_PRECISION, text, fix)


def _told_apart(a: float, b: float) -> tuple[str, str]:
    """Both numbers, with the fewest digits that show how they differ."""
    ratio = max(abs(a), abs(b)) / abs(a - b) if a != b and math.isfinite(a - b) else 1.0
    digits = min(max(math.ceil(math.log10(ratio)) + 1, 3), 9)
    return number(a, digits), number(b, digits)
