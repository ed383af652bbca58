"""`ggml_graph_dump_dot`'s files. They are read by line: with names unescaped, they are not DOT."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ggnb._core.layout import Layout
from ggnb._core.tensor import LEAF, Tensor
from ggnb._core.trace import Trace
from ggnb._formats.dumps.lines import Lines
from ggnb._formats.dumps.outline import UNSTATED, Outline, layout_of, own_name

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
# The ops whose symbol is not their name in lower case, followed by operands.
_SYMBOLS = {
    "x": "DUP",
    "x+y": "ADD",
    "x[i]+y": "ADD_ID",
    "view(x,nb,offset)+=y->x": "ACC",
    "x-y": "SUB",
    "x*y": "MUL",
    "x/y": "DIV",
    "x^2": "SQR",
    "√x": "SQRT",
    "Σx": "SUM",
    "Σx_k": "SUM_ROWS",
    "Σx/n": "MEAN",
    "X*Y": "MUL_MAT",
    "X[i]*Y": "MUL_MAT_ID",
    "x*v": "SCALE",
    "y-\\>view(x)": "SET",
    "x-\\>y": "CPY",
    "A X = B, A triangular, solve X": "SOLVE_TRI",
    "map_custom(x)": "MAP_CUSTOM1",
    "map_custom(x,y)": "MAP_CUSTOM2",
    "map_custom(x,y,z)": "MAP_CUSTOM3",
    "adamw(x)": "OPT_STEP_ADAMW",
    "sgd(x)": "OPT_STEP_SGD",
}
_NOTE = "A DOT dump gives three axes of a node and two of a leaf, and no values."
_GRADIENT_NOTE = "It draws a tensor and its gradient as one box, so gradients' edges are inferred."


class _Box(NamedTuple):
    name: str
    layout: Layout
    number: int  # among the nodes, or among the leaves
    op: str | None  # None for a leaf
    gradient: str | None  # the op of its gradient, which has no box of its own
    param: bool


class _Edge(NamedTuple):
    slot: int
    box: str
    port: str | None  # "x" for the box's tensor and "g" for its gradient; newer dumps do not say
    line: int


_Node = tuple[str, bool]  # a box's id, and whether its gradient is meant


def starts(line: str) -> bool:
    return "digraph" in line and re.search(r"digraph\s++\w*+\s*+\{", line) is not None


def read(lines: Lines) -> Sequence[Trace]:
    boxes: dict[str, _Box] = {}
    edges: dict[_Node, list[_Edge]] = {}  # in the order of execution, as ggml writes them
    for line in lines:
        text = line[:_MAX_LINE].strip()
        if (box := _BOX.search(text)) and (label := _LABEL.match(box[3])):
            lines.found_tensor()
            name, type, leaf, number, ne, symbol, gradient = label.groups()
            layout = layout_of(lines, type, ne)
            op = None if leaf else _op(symbol or "?")
            param = box[2] == "yellow"
            boxes[box[1]] = _Box(own_name(name), layout, int(number), op, _op(gradient), param)
        elif edge := _EDGE.search(text):
            lines.found_tensor()
            label_text = edge[5]
            slot = "xy".find(label_text) if len(label_text) == 1 else int(label_text[-1])
            slot += 2 * label_text.startswith("opt")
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
    notes = [_NOTE, *[_GRADIENT_NOTE] * bool(outline.gradients), *lines.notes]
    return [outline.trace(lines.title, notes)]


def _op(symbol: str | None) -> str | None:
    if symbol is None:
        return None
    return _SYMBOLS.get(symbol.strip()) or symbol.partition("(")[0].strip().upper() or "?"


def _assemble(boxes: dict[str, _Box], edges: dict[_Node, list[_Edge]], lines: Lines) -> Outline:
    outline = Outline("a DOT dump", "has none")
    made: dict[_Node, Tensor] = {}
    for id, box in boxes.items():
        if box.op is None:
            made[id, False] = outline.leaf(box.name, box.layout)
    # A gradient that is a leaf, as the loss's is, has a box, but its edges start at its parent.
    linked = {edge.box for incoming in edges.values() for edge in incoming}
    spare = (made[node] for node in list(made) if node[0] not in linked)
    for id, box in boxes.items():
        if box.gradient == LEAF and (leaf := next(spare, None)):
            made[id, True] = leaf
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
        op = _product((box.gradient if is_gradient else box.op) or "?", box.layout, src)
        name = "" if is_gradient else box.name
        made[node] = outline.node(name, op, box.layout, src, param=box.param and not is_gradient)
        if is_gradient or not backward.isdisjoint(src):
            backward.add(made[node])
    outline.gradients = {made[id, False]: t for (id, gradient), t in made.items() if gradient}
    return outline


def _in_order(boxes: dict[str, _Box], edges: dict[_Node, list[_Edge]]) -> list[_Node]:
    """Boxes carry their numbers; gradients fill the gaps, in the order of their edges."""
    hidden = [node for node in edges if node[1] and node[0] in boxes and boxes[node[0]].gradient]
    hidden.reverse()
    order: list[_Node] = []
    for number, id in sorted((box.number, id) for id, box in boxes.items() if box.op):
        while hidden and len(order) < number:
            order.append(hidden.pop())
        order.append((id, False))
    return order + hidden[::-1]


def _product(op: str, result: Layout, src: Sequence[Tensor | None]) -> str:
    """MUL_MAT and OUT_PROD have one symbol, so only the shapes tell them apart."""
    if op == "MUL_MAT" and len(src) == 2 and (a := src[0]) and (b := src[1]):
        inner = a.ne[0] == b.ne[0] and result.ne[:2] == (a.ne[1], b.ne[1])
        if not inner and result.ne[:2] == (a.ne[0], b.ne[0]):
            return "OUT_PROD"
    return op
