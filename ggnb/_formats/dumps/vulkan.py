"""The report of GGML_VULKAN_CHECK_RESULTS, which runs each node on the CPU too."""

from collections.abc import Iterator, Sequence

import numpy as np

from ggnb._core import LEAF, Corners, Four, Gap, Layout, Tensor, Trace, counted, listed, trimmed
from ggnb._formats.dumps.lines import Lines, plain
from ggnb._formats.dumps.log import Log
from ggnb._formats.dumps.outline import SHAPELESS, Outline, padded
from ggnb._formats.dumps.vulkan_parser import (
    COLUMNS,
    Block,
    Element,
    Operand,
    Parser,
    is_known,
    may_fail as may_fail,
)

_BACKEND = "Vulkan"
_HINTS = (
    "avg_err=",
    "ERROR:",
    "TENSOR",
    "tensor->name",
    "error:",
    "nb3=",
    "gpu=",
    "vk_check_results",
)
_GAP = Gap(
    "Vulkan's report holds no node's inputs, so ggnb can check nothing itself",
    "Run the program under `ggnb diagnose -- COMMAND`.",
)
_SIDES = "Result", "Correct"
_PAIRS_QUOTED = 4


def starts(line: str) -> bool:
    return any(hint in line for hint in _HINTS) and is_known(plain(line))


def read(lines: Lines) -> Sequence[Trace]:
    parsed = Parser(lines)
    outline = Outline("Vulkan's report", f"prints at most {COLUMNS} × {COLUMNS} of a result", _GAP)
    for block in parsed.blocks:
        _add(outline, block, lines)
    for passed in () if parsed.blocks else parsed.passed:
        node = outline.node(passed.name, passed.op, SHAPELESS, backend=_BACKEND)
        outline.reasons[node] = "Vulkan's check prints no shape or values of a node that passes"
    if not outline.nodes:
        cause = "its lines on the node are missing. Paste it from the line that starts with ERROR"
        if parsed.missing_op:
            cause = (
                f"it gave up at {parsed.missing_op}, for which it has no code, and judged no node"
            )
        raise lines.error(f"this is from Vulkan's check of results, but {cause}")
    return [outline.trace(lines.title, [*_summary(parsed, outline), *lines.notes])]


def add_to_log(lines: Lines, log: Log) -> None:
    """The backend aborts at a node that fails, before the callback can print it."""
    failed = [block for block in Parser(lines).blocks if _has_failed(block)]

    def add(outline: Outline) -> None:
        for block in failed:
            _add(outline, block, lines)

    if failed:
        log.end_with(
            add, f"Line {failed[0].line}: Vulkan's own check fails, in the last evaluation."
        )


def _summary(parsed: Parser, outline: Outline) -> Iterator[str]:
    if outline.failures:
        nodes = listed(f"{node.name} ({node.op})".strip() for node in outline.failures)
        yield f"Vulkan's own check fails at {nodes}."
    if worst := parsed.worst:
        passed = f"Vulkan's check passed {counted(parsed.passes, 'node')}"
        yield f"{passed}, with avg_err={worst.average} at most, in {worst.name} ({worst.op})."
    if not parsed.blocks and parsed.passes > len(parsed.passed):
        yield f"These are the last {len(parsed.passed):,} of them."
    if parsed.missing_op:
        yield f"It gave up at {parsed.missing_op}, for which it has no code. That is no failure."


def _add(outline: Outline, block: Block, lines: Lines) -> None:
    src: list[Tensor | None] = [None] * (max(block.sources, default=-1) + 1)
    for slot, (name, op, layout) in sorted(block.sources.items()):
        name = f"src{slot}" if name is None else name
        is_leaf = op == LEAF
        source = (
            outline.leaf(name, layout)
            if is_leaf
            else outline.node(name, op, layout, padded(op, ()))
        )
        src[slot], outline.reasons[source] = source, "Vulkan's report only describes it"
    name, _, layout = block.node or Operand("unnamed", "", SHAPELESS)
    node = outline.node(name or "", block.op or "?", layout, padded(block.op, src))
    result, correct = (_corners(block, side, lines) for side in _SIDES)
    if result:
        outline.printed[node] = result
    if correct:
        outline.printed[outline.leaf(f"{name or 'the node'} (correct)", layout)] = correct
    if _has_failed(block):
        outline.failures[node] = " ".join(_quotation(block, result, correct))
    elif block.average:
        lines.note(f"{name} passed, with avg_err={block.average}", block.line)
    else:
        lines.note("the report's first line is missing, so its verdict is not known", block.line)


def _has_failed(block: Block) -> bool:
    """Without its first line, by what only a failure prints."""
    if block.failed is not None:
        return block.failed
    named = any(source.name is not None for source in block.sources.values())
    return named or _far_off(block) is not None


def _far_off(block: Block) -> Element | None:
    return block.first_error if block.first_error and min(block.first_error.at) >= 0 else None


def _plane(block: Block, ne: Four) -> tuple[int, int] | None:
    """Where on axes 2 and 3 the tables lie: at the invalid value, or else at the first error."""
    if ne[2:] == (1, 1) or block.failed is False:
        return 0, 0
    element = block.invalid if block.is_invalid else block.first_error if block.failed else None
    if element is None or element.at[2] >= ne[2] or element.at[3] >= ne[3]:
        return None
    return max(element.at[2], 0), max(element.at[3], 0)


def _corners(block: Block, side: str, lines: Lines) -> Corners | None:
    window = block.windows.get(side)
    if not (block.node and window and window.rows):
        return None
    ne, first = block.node.layout.ne, window.first
    if first is None or (plane := _plane(block, ne)) is None:
        lines.note(f"a line is missing that says where its {side} table lies", block.line)
        return None
    columns = range(first, min(first + COLUMNS, ne[1]))
    rows = sorted(n for n, row in window.rows.items() if len(row) == len(columns) and n < ne[0])
    if not rows or len(rows) < min(COLUMNS, ne[0] - rows[0]):
        lines.note(f"its {side} table is cut off or damaged", block.line)
    if not rows:
        return None
    values = np.array([window.rows[n] for n in rows]).T[None, None]
    indices = np.array(plane[1:]), np.array(plane[:1]), np.array(columns), np.array(rows)
    return Corners(indices, values, None, None)


def _quotation(block: Block, result: Corners | None, correct: Corners | None) -> Iterator[str]:
    """All that the report says of a failure, in sentences."""
    own = "Vulkan's own check against the CPU (GGML_VULKAN_CHECK_RESULTS)"
    if block.is_invalid:
        yield f"{own} found an invalid value{_both(block.invalid)}."
    elif block.average:
        check = f", in check {block.check}" if block.check else ""
        yield f"{own} failed with avg_err={block.average}{check}."
    else:
        yield f"{own} printed this node, in a report whose first line is missing or cut off."
    if element := _far_off(block):
        yield f"Its first error is{_both(element)}."
    if result and correct:
        yield from _differences(result, correct)
    if block.node:
        yield f"The result is {_described(block.node.layout)}."
    for slot, (name, op, layout) in sorted(block.sources.items()):
        what = " ".join(filter(None, (name and name.strip(), "" if op == LEAF else f"({op})")))
        yield f"src{slot}{f' {what}' if what else ''} is {_described(layout)}."


def _both(element: Element | None) -> str:
    if element is None:
        return ""
    return f" at {_place(element.at)}: {element.result} on Vulkan, {element.correct} on the CPU"


def _place(at: Sequence[int]) -> str:
    return " ".join(f"i{axis}={index}" for axis, index in enumerate(at))


def _differences(result: Corners, correct: Corners) -> Iterator[str]:
    common = [np.intersect1d(*axis) for axis in zip(result.indices, correct.indices, strict=True)]
    a, b = (
        side.values[np.ix_(*map(np.searchsorted, side.indices, common))]
        for side in (result, correct)
    )
    if not a.size:
        return
    differing = np.argwhere((a != b) & ~(np.isnan(a) & np.isnan(b)))
    printed = f"Of the {counted(a.size, 'value')} that it prints of both"
    if not len(differing):
        yield f"{printed}, none differs in two decimals."
        return
    start = [int(axis[n]) for axis, n in zip(common, differing[0], strict=True)][::-1]
    pairs = (f"{a[tuple(at)]:.2f} for {b[tuple(at)]:.2f}" for at in differing)
    verb = "differs" if len(differing) == 1 else "differ"
    quoted = listed(pairs, _PAIRS_QUOTED)
    yield f"{printed}, {len(differing)} {verb}, from {_place(start)} on: {quoted}."


def _described(layout: Layout) -> str:
    strides = "" if layout.contiguous else f" nb={layout.nb}"
    offset = f" at offset {layout.offset}" if layout.offset else ""
    return f"{layout.type.name} ne={trimmed(layout.ne)}{strides}{offset}"
