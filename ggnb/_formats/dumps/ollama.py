"""ollama's `ggml_debug`: a tensor after ">>>", then each of its sources after "??"."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggnb._core import LEAF, Corners, Layout, Tensor, Trace
from ggnb._core.text.grid import ends
from ggnb._core.text.ollama import body
from ggnb._formats.dumps.lines import Lines, undecorated
from ggnb._formats.dumps.outline import NOT_FINITE, Outline, layout_of, number, own_name

_MAX_HEADER = 512
_HEADER = re.compile(
    r"(>>>|\?\?)\s(?!>>>)(.{0,256})\s([A-Z]\w{0,63})\s\((\w{1,32})\):"
    r"\s\[(\d{1,19}(?:\s\d{1,19}){3})\]"
)
_BODY = re.compile(r"[>|\s]*+((?:\[|\.\.\.\s\().*)")
_VALUE = re.compile(rf"(?<![(\d])(-?(?:\d++(?:\.\d++)?+|{NOT_FINITE}))(?=[,\]])")


class _Print(NamedTuple):
    key: tuple[str, str, Layout]  # name, op and layout
    line: int
    body: list[str]


def starts(line: str) -> bool:
    return ">>>" in line and _HEADER.search(undecorated(line)[:_MAX_HEADER]) is not None


def read(lines: Lines) -> Sequence[Trace]:
    outline = Outline("ollama's debug print", "shows only corners")
    known: dict[tuple[str, str, Layout], Tensor] = {}

    def tensor_of(printed: _Print, src: tuple[Tensor, ...] | None) -> Tensor:
        """`src` is None for a source, whose own sources are not printed."""
        name, op, layout = printed.key
        tensor = known.get(printed.key)
        if tensor is None or (src and (tensor in outline.printed or tensor.src != src)):
            if op == LEAF:
                tensor = known[printed.key] = outline.leaf(name, layout)
            else:
                tensor = known[printed.key] = outline.node(name, op, layout, src or ())
            outline.reasons[tensor] = "it was printed without them"
        if printed.body and layout.size and tensor not in outline.printed:
            if corners := _corners(layout, "".join(printed.body)):
                outline.printed[tensor] = corners
                del outline.reasons[tensor]
            else:  # the original nests the axes in the wrong order, which shows if they differ
                outline.reasons[tensor] = "its rows are cut off, or do not fit its shape"
                lines.note(f"{name} has no values: {outline.reasons[tensor]}", printed.line)
        return tensor

    for node, *sources in _groups(lines):
        tensor_of(node, tuple(tensor_of(source, None) for source in sources))
    return [outline.trace(lines.title, lines.notes)]


def _groups(lines: Lines) -> list[list[_Print]]:
    """Each tensor that was printed, followed by its sources."""
    groups: list[list[_Print]] = []
    for line in lines:
        text = undecorated(line)
        if header := _HEADER.search(text[:_MAX_HEADER]):
            lines.found_tensor()
            if header[1] == ">>>" or not groups:
                groups.append([])
            key = own_name(header[2]), header[3], layout_of(lines, header[4], header[5])
            groups[-1].append(_Print(key, lines.number, []))
        elif groups and (part := _BODY.match(text)):
            groups[-1][-1].body.append(part[1])
    return groups


def _corners(layout: Layout, text: str) -> Corners | None:
    """The values, if the brackets and gaps around them are those of this shape."""
    a, b, c, d = (ends(length, 3) for length in layout.ne[::-1])
    count = a.size * b.size * c.size * d.size
    skeleton = body(["#"] * count, (a, b, c, d), layout.shape)
    fits = "".join(_VALUE.sub("#", text).split()).startswith("".join(skeleton.split()))
    values = np.array([number(cell) for cell in _VALUE.findall(text)[:count]])
    if not (count and fits and values.size == count):
        return None
    return Corners((a, b, c, d), values.reshape(a.size, b.size, c.size, d.size), None, None)
