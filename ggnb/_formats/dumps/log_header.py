"""The line with which an eval-callback log introduces a tensor."""

import math
import re
from typing import NamedTuple

from ggnb._core import Layout
from ggnb._formats.dumps.outline import UNSTATED, dense_layout, own_name

TORCH_OP = "MODULE"
MAX_HEADER = 1024  # characters

MARKER = re.compile(r"(ggml_debug|cb_eval)\w{0,32}+:")  # the name of the printing function
TYPE_AND_OP = re.compile(r"=\s*+\((\w{1,32})\)\s*+(?:(\w{1,64})\s?\(|\.\.\.\s*+=)")
_NE = r"\{(\d{1,19}(?:,\s*+\d{1,19}){3})\}"
_OPERANDS = re.compile(
    rf"(?:(.{{0,200}}?){_NE})?,\s?(?:(.{{0,200}}?){_NE})?\s*+\}}\)\s*+=\s*+{_NE}"
)
_TORCH_SHAPE = re.compile(r"\s*+\{torch\.Size\(\[(\d{1,19}(?:,\s*+\d{1,19}){2,3})\]\)\}")


class Reference(NamedTuple):
    """A source, of which a header gives the name and shape."""

    name: str
    layout: Layout


class Header(NamedTuple):
    name: str
    op: str
    layout: Layout
    sources: tuple[Reference | None, ...]
    old: bool  # printed by `ggml_debug`, whose sum may cover only the printed values


def parse_header(text: str) -> Header | None:
    """None if the text is no header; an Error if its shapes are impossible."""
    if not (middle := TYPE_AND_OP.search(text)):
        return None
    before, (type, op) = text[: middle.start()], middle.groups()
    marker = MARKER.search(before)
    name = own_name(before[marker.end() :] if marker else before.rpartition(": ")[2])
    if op is None:
        if not (shape := _TORCH_SHAPE.match(text, middle.end())):
            return None
        batch, rows, *flattened = _lengths(shape[1])
        layout = dense_layout(type, (math.prod(flattened), rows, batch))
        return Header(name, TORCH_OP, layout, (), old=False)
    if not (rest := _OPERANDS.match(text, middle.end())):
        return None
    sources = [
        Reference(own_name(source), dense_layout(UNSTATED, _lengths(ne))) if ne else None
        for source, ne in (rest.group(1, 2), rest.group(3, 4))
    ]
    while sources and sources[-1] is None:
        sources.pop()
    old = not marker or marker[1] == "ggml_debug"
    return Header(name, op, dense_layout(type, _lengths(rest[5])), tuple(sources), old)


def _lengths(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))
