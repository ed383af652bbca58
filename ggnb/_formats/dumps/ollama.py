"""ollama's `ggml_debug`: a tensor after ">>>", then each of its sources after "??"."""

import re
from collections.abc import Sequence

import numpy as np

from ggnb._core.layout import Layout
from ggnb._core.store import Corners
from ggnb._core.tensor import Tensor
from ggnb._core.text.grid import ends
from ggnb._core.text.ollama import body
from ggnb._core.trace import Trace
from ggnb._formats.dumps.lines import Lines, undecorated
from ggnb._formats.dumps.outline import NUMBER, Outline, layout_of, number, own_name

_HEADER = re.compile(
    r"(>>>|\?\?)\s(?!>>>)(.{0,256})\s([A-Z]\w{0,63})\s\((\w{1,32})\):\s\[([\d\s]{7,80})\]"
)
_BODY = re.compile(r"[>|\s]*+((?:\[|\.\.\.\s\().*)")
_VALUE = re.compile(rf"(?<![(\d])({NUMBER})(?=[,\]])")


def starts(line: str) -> bool:
    return ">>>" in line and _HEADER.search(undecorated(line)) is not None


def read(lines: Lines) -> Sequence[Trace]:
    outline = Outline("ollama's debug print", "shows only corners")
    known: dict[tuple[str, str, Layout], Tensor] = {}
    bodies: dict[Tensor, tuple[int, list[str]]] = {}
    sources: list[Tensor] = []
    group: list[tuple[tuple[str, str, Layout], int, list[str]]] = []

    def close() -> None:
        """A node is printed before its sources, but is made after them."""
        sources.clear()
        for place, (key, line, text) in [*enumerate(group)][1:] + [*enumerate(group)][:1]:
            name, op, layout = key
            tensor = known.get(key)
            again = place == 0 and op != "NONE" and tensor is not None
            if tensor is None or (again and (tensor in bodies or tensor.src != tuple(sources))):
                src = () if place else sources
                tensor = (
                    outline.leaf(name, layout)
                    if op == "NONE"
                    else outline.node(name, op, layout, src)
                )
            known[key] = tensor
            sources.append(tensor)
            if text:
                bodies.setdefault(tensor, (line, text))
        group.clear()

    for line in lines:
        text = undecorated(line)
        if (header := _HEADER.search(text)) and len(ne := header[5].split()) == 4:
            lines.found_tensor()
            if header[1] == ">>>":
                close()
            layout = layout_of(lines, header[4], [int(length) for length in ne])
            group.append(((own_name(header[2]), header[3], layout), lines.number, []))
        elif group and (part := _BODY.match(text)):
            group[-1][2].append(part[1])
    close()
    if not known:
        raise lines.error("no tensor's header could be read")
    for tensor in known.values():
        outline.reasons[tensor] = "it was printed without them"
    for tensor, (start, parts) in bodies.items():
        outline.reasons.pop(tensor, None)
        if corners := _corners(tensor.layout, "".join(parts)):
            outline.printed[tensor] = corners
        elif tensor.layout.size:
            # The original nests the axes in the wrong order, which shows when they are unequal.
            outline.reasons[tensor] = "its rows are cut off, or do not fit its shape"
            lines.note(f"{tensor.name} has no values: {outline.reasons[tensor]}", start)
    return [outline.trace(lines.title, lines.notes)]


def _corners(layout: Layout, text: str) -> Corners | None:
    """The values, if the brackets and gaps around them are those of this shape."""
    a, b, c, d = (ends(length, 3) for length in layout.ne[::-1])
    count = a.size * b.size * c.size * d.size
    skeleton = body(["#"] * count, (a, b, c, d), layout.shape)
    if not count or not "".join(_VALUE.sub("#", text).split()).startswith(
        "".join(skeleton.split())
    ):
        return None
    values = np.array([number(cell) for cell in _VALUE.findall(text)[:count]])
    if values.size != count:
        return None
    return Corners((a, b, c, d), values.reshape(a.size, b.size, c.size, d.size), None, None)
