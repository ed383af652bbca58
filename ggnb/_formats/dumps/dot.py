"""`ggml_graph_dump_dot`'s files. They are read by line: with names unescaped, they are not DOT."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ggnb._core import LEAF, Layout, Tensor, Trace
from ggnb._formats.dumps.lines import Lines
from ggnb._formats.dumps.outline import UNSTATED, Outline, layout_of, own_name
from ggnb.ops._symbols import op_of_symbol

_MAX_LINE = 1024
_ID = r'"(\w{1,32})"'
_BOX = re.compile(
    rf'{_ID}\s*+\[.{{0,40}}fillcolor\s=\s(\w++);.{{0,40}}?label="(?:<x>)?(.*)";\s*+\]'
)
_LABEL = re.compile(
    r"(.*)\((\w{1,32})\)\s?\|(CONST\s)?(\d{1,19})\s\[(\d{1,19}(?:,\s\d{1,19}){1,3})\]"
    r"(?:\s\|\s<x>([^|]*+)(?:\|\s<g>(.*))?)?"
)
_EDGE = re.compile(
    rf'{_ID}(?::([xg]))?\s->\s{_ID}(?::[xg])?\s\[(.{{0,80}})label\s=\s"(src\s\d|opt\s\d|x|y)"'
)
_FIRST_SLOTS = {"src": 0, "x": 0, "y": 1, "opt": 2}  # older dumps have the last three
_NOTE = "A DOT dump gives three axes of a node and two of a leaf, and no values."
_GRADIENT_NOTE = "It draws a tensor and its gradient as one box, so gradients' edges are inferred."


class _Box(NamedTuple):
    name: str
    layout: Layout
    number: int  # among the nodes, or among the leaves
    symbol: str | None  # of its op; None for a leaf
    gradient: str | None  # the symbol of its gradient, which has no box of its own
    param: bool


class _Edge(NamedTuple):
    slot: int
    box: str
    port: str | None  # "x" for the box's tensor and "g" for its gradient; newer dumps do not say
    line: int


_Node = tuple[str, bool]  # a box's id, and whether its gradient is meant
_Edges = dict[_Node, list[_Edge]]


def starts(line: str) -> bool:
    return "digraph" in line and re.search(r"digraph\s++\w*+\s*+\{", line) is not None


def read(lines: Lines) -> Sequence[Trace]:
    boxes: dict[str, _Box] = {}
    edges: _Edges = {}  # in the order of execution, as ggml writes them
    for line in lines:
        text = line[:_MAX_LINE].strip()
        if (box := _BOX.search(text)) and (label := _LABEL.match(box[3])):
            lines.found_tensor()
            name, type, leaf, number, ne, symbol, gradient = label.groups()
            layout = layout_of(lines, type, ne)
            symbol = None if leaf else symbol or "?"
            param = box[2] == "yellow"
            boxes[box[1]] = _Box(own_name(name), layout, int(number), symbol, gradient, param)
        elif edge := _EDGE.search(text):
            lines.found_tensor()
            kind, place = edge[5][:3], edge[5][4:]
            slot = _FIRST_SLOTS[kind] + int(place or 0)
            node = edge[3], "dashed" in edge[4]
            edges.setdefault(node, []).append(_Edge(slot, edge[1], edge[2], lines.number))
        elif text.lstrip("> ") == "}":
            break
        elif ("label" in text or "->" in text) and line.endswith("\n"):
            raise lines.error("this is not a box or an edge as ggml_graph_dump_dot writes them")
    else:
        lines.note("the file is cut off, so edges may be missing")
    if not boxes:
        raise lines.error("this DOT file has none of ggml_graph_dump_dot's boxes")
    outline = _assemble(boxes, edges, lines)
    notes = [_NOTE, _GRADIENT_NOTE] if outline.gradients else [_NOTE]
    return [outline.trace(lines.title, notes + lines.notes)]


def _leaves(boxes: dict[str, _Box], edges: _Edges, outline: Outline) -> dict[_Node, Tensor]:
    made = {(id, False): outline.leaf(b.name, b.layout) for id, b in boxes.items() if not b.symbol}
    # A gradient that is a leaf, as the loss's is, has a box, but its edges start at its parent.
    linked = {edge.box for incoming in edges.values() for edge in incoming}
    spare = [leaf for (id, _), leaf in made.items() if id not in linked]
    parents = [
        (id, True)
        for id, box in boxes.items()
        if box.gradient and op_of_symbol(box.gradient, box.layout, ()) == LEAF
    ]
    return made | dict(zip(parents, spare, strict=False))


def _assemble(boxes: dict[str, _Box], edges: _Edges, lines: Lines) -> Outline:
    outline = Outline("a DOT dump", "has none")
    made = _leaves(boxes, edges, outline)
    backward: set[Tensor | None] = {tensor for (_, gradient), tensor in made.items() if gradient}

    for node in _in_order(boxes, edges):
        id, is_gradient = node
        box, incoming = boxes[id], [e for e in edges.get(node, ()) if (e.box, False) != node]
        src: list[Tensor | None] = [None] * max((edge.slot + 1 for edge in incoming), default=0)
        for edge in incoming:
            if edge.box not in boxes and (edge.box, False) not in made:  # a scheduler's copy
                made[edge.box, False] = outline.leaf("", layout_of(lines, UNSTATED, "1"))
            src[edge.slot] = made.get((edge.box, edge.port == "g"))
            if src[edge.slot] is None:
                raise lines.error("this edge starts at a node that is computed later", edge.line)
        # A node of the backward pass takes some gradient, most often as its last source.
        if (is_gradient or not box.gradient) and backward and backward.isdisjoint(src):
            unclear = [e for e in incoming if e.port is None and (e.box, True) in made]
            if unclear:
                src[unclear[-1].slot] = made[unclear[-1].box, True]
        op = op_of_symbol((box.gradient if is_gradient else box.symbol) or "?", box.layout, src)
        name = "" if is_gradient else box.name
        made[node] = outline.node(name, op, box.layout, src, param=box.param and not is_gradient)
        if is_gradient or not backward.isdisjoint(src):
            backward.add(made[node])
    outline.gradients = {made[id, False]: t for (id, gradient), t in made.items() if gradient}
    return outline


def _in_order(boxes: dict[str, _Box], edges: _Edges) -> list[_Node]:
    """Boxes carry their numbers; gradients fill the gaps, in the order of their edges."""
    hidden = [node for node in edges if node[1] and node[0] in boxes and boxes[node[0]].gradient]
    hidden.reverse()
    order: list[_Node] = []
    for number, id in sorted((box.number, id) for id, box in boxes.items() if box.symbol):
        while hidden and len(order) < number:
            order.append(hidden.pop())
        order.append((id, False))
    return order + hidden[::-1]
