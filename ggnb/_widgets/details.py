"""One tensor as plain data for the browser."""

import dataclasses
import linecache
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ggnb._core import Array, Stats, blocks, printable
from ggnb._core.memory import Place
from ggnb._core.progress import ipython_shell
from ggnb._core.tensor import Origin
from ggnb._core.value import Value, stats_of, strided_of
from ggnb._formats.vocabulary import token_texts
from ggnb._render.field import first_plane
from ggnb._widgets.panels.axes import axes_of
from ggnb._widgets.scene import Json, number
from ggnb._widgets.session import Session

_SOURCES = {".c", ".cc", ".cpp", ".cxx", ".cu", ".h", ".hh", ".hpp", ".rs"}
_CALLERS = 5  # beyond these there is only the program's main loop


def describe(session: Session, index: int) -> Json:
    """Everything about a tensor but its elements."""
    value = session.trace[index]
    tensor, graph, store = value.tensor, session.trace.graph, session.trace.store
    complete = session.field(index) is not None
    decodable = tensor.layout.type.id >= 0
    stats = stats_of(value) if decodable else None
    printed = None if complete else store.corners(tensor)
    reference = session.reference if decodable else None
    error = reference.measure(value) if reference else None
    reported = (reference.reported or {}).get(index) if reference else None
    missing = store.why_missing(tensor) if decodable else "this ggnb cannot decode its type"
    shared = tensor.alias or tensor.over
    plane = first_plane(value.ne[::-1])
    if printed and printed.values.size:  # they may lie in no other plane
        first = (0 if n in plane[:2] else int(axis[0]) for n, axis in enumerate(printed.indices))
        plane = plane._replace(fixed=tuple(first))
    return {
        "index": index,
        "shape": list(value.ne[::-1]),
        "plane": plane._asdict(),
        "nb": list(tensor.nb),
        "offset": tensor.layout.offset,
        "contiguous": tensor.layout.contiguous,
        "block": tensor.layout.type.block,
        "integer": tensor.layout.type.integer,
        "params": {printable(k): printable(repr(v)) for k, v in tensor.params.items()},
        "flags": sorted(tensor.flags),
        "slots": [graph.index.of[source] if source else None for source in tensor.src],
        "shares": {"index": graph.index.of[shared], "writes": not tensor.alias} if shared else None,
        "gradient": graph.index.gradients.get(index),
        "origin": _origin(tensor.origin) if tensor.origin else None,
        "place": _place(place) if (place := store.place(tensor)) else None,
        "opaque": printable(tensor.opaque) if tensor.opaque else None,
        "seconds": store.seconds(tensor),
        "missing": None if complete else printable(missing),
        "stats": figures(stats) if stats else None,
        "corners": corners(printed.indices, printed.values, printed.sum) if printed else None,
        "compared": session.field(index, "difference") is not None,
        "error": None if error is None else number(error),
        "reported": None if reported is None else number(reported),
        **axes_of(session.trace, tensor),
        "python": _expression(session, value),
    }


def figures(stats: Stats) -> Json:
    return {name: number(figure) for name, figure in dataclasses.asdict(stats).items()}


def corners(indices: Sequence[Array], values: Array, total: float | None = None) -> Json:
    return {
        "indices": [axis.tolist() for axis in indices],
        "values": texts(values),
        "sum": None if total is None else number(total),
    }


def texts(numbers: Array) -> list[str]:
    """Each number in the fewest digits that tell it from its neighbours in f32 or its own type."""
    if numbers.dtype.kind not in "iu" and numbers.dtype != np.float64:
        numbers = numbers.astype(np.float32)
    return [str(x) for x in numbers.flat]


def block(session: Session, index: int, at: Sequence[int]) -> Json:
    """The quantised block that holds one element: value = scale * code + offset."""
    type = session.trace.graph[index].layout.type
    raw = strided_of(session.trace[index]).elements()[(*at[:3], at[3] // type.block)][None]
    scales, codes, offsets = blocks.unpack(np, type, raw)
    return {
        "start": at[3] // type.block * type.block,
        "scales": texts(scales),
        "offsets": None if offsets is None else texts(offsets),
        "codes": [f"{code:g}" for code in codes.astype(float).flat],
        "values": texts(blocks.decode(np, type, raw)),
        "bytes": raw.tobytes().hex(" "),
    }


def tokens(session: Session) -> list[str] | None:
    # Stepping changes no token, but an edit may.
    found = token_texts(session.edited)
    return None if found is None else [printable(text) for text in found]


def _place(place: Place) -> str:
    buffer = f"{printable(place.name)} buffer {place.buffer}" if place.name else "a context"
    return f"{place.address:#x} in {buffer}"


def _origin(origin: Origin) -> Json:
    in_cell = re.search(r"ipykernel_\d+|^<ipython-input", origin.file)
    # A recording may name any file, whose text would then go into an exported page.
    is_source = not origin.callers or Path(origin.file).suffix in _SOURCES
    code = linecache.getline(origin.file, origin.line) if is_source else ""
    return {
        "function": printable(origin.function),
        "callers": [printable(name) for name in origin.callers if name][:_CALLERS],
        "file": "a cell" if in_cell else printable(Path(origin.file).name),
        "line": origin.line,
        "code": printable(code.strip()),
    }


def _expression(session: Session, value: Value) -> str:
    """Python for this tensor, using the notebook's own variable names where it has them."""
    unique = len(value.trace.graph.index.by_name[value.name]) == 1
    key = f"[{value.name!r}]" if unique else f"[{value.index}]"
    paths = {id(value.trace): ""}
    if session.recording is not None and value.trace is session.source:
        paths[id(session.recording)] = f"[{value.trace.evaluation}]"
    if session.widget is not None:
        paths[id(session.widget)] = ".trace"
    for name, other in list(getattr(ipython_shell(), "user_ns", {}).items()):
        if not name.startswith("_") and id(other) in paths:
            return f"{name}{paths[id(other)]}{key}"
    return "trace" + key
