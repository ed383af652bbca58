"""One tensor as plain data for the browser."""

import dataclasses
import linecache
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggnb._analysis.tokens import token_axes
from ggnb._core import blocks
from ggnb._core.errors import printable
from ggnb._core.tensor import Origin, Tensor
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.value import Value, stats_of, strided_of
from ggnb._formats.vocabulary import token_texts
from ggnb._render.field import Plane, first_plane
from ggnb._widgets.scene import Json, number
from ggnb._widgets.session import Session


def describe(session: Session, index: int) -> Json:
    """Everything about a tensor but its elements."""
    value = session.trace[index]
    tensor, graph, store = value.tensor, session.trace.graph, session.trace.store
    complete = session.field(index) is not None
    decodable = tensor.layout.type.id >= 0
    stats = stats_of(value) if decodable else None
    corners = None if complete else store.corners(tensor)
    error = session.reference.error(value) if session.reference and decodable else None
    missing = store.why_missing(tensor) if decodable else "this ggnb cannot decode its type"
    seconds = store.seconds(tensor)
    shared = tensor.alias or tensor.over
    return {
        "index": index,
        "shape": list(value.ne[::-1]),
        "plane": first_plane(value.ne[::-1])._asdict(),
        "nb": list(tensor.nb),
        "offset": tensor.layout.offset,
        "contiguous": tensor.layout.contiguous,
        "block": tensor.layout.type.block,
        "integer": tensor.layout.type.integer,
        "params": {printable(k): printable(repr(v)) for k, v in tensor.params.items()},
        "flags": sorted(tensor.flags),
        "slots": [source and graph.index.of[source] for source in tensor.src],
        "shares": shared and {"index": graph.index.of[shared], "writes": not tensor.alias},
        "gradient": graph.index.gradients.get(index),
        "origin": tensor.origin and _origin(tensor.origin),
        "opaque": tensor.opaque and printable(tensor.opaque),
        "seconds": seconds,
        "missing": None if complete else printable(missing),
        "stats": stats and {k: number(v) for k, v in dataclasses.asdict(stats).items()},
        "corners": corners
        and {
            "indices": [axis.tolist() for axis in corners.indices],
            "values": texts(corners.values),
            "sum": None if corners.sum is None else number(corners.sum),
        },
        "compared": session.field(index, "difference") is not None,
        "error": None if error is None else number(error),
        "tokenAxis": _token_axis(session, tensor),
        "python": _expression(session, value),
    }


def texts(numbers: Array) -> list[str]:
    """Each number in the fewest digits that tell it from its neighbours in f32 or its own type."""
    if numbers.dtype.kind not in "iu" and numbers.dtype != np.float64:
        numbers = numbers.astype(np.float32)
    return [str(x) for x in numbers.flat]


def grid_indices(plane: Plane, rows: Sequence[int], columns: Sequence[int]) -> list[Array]:
    indices = [np.array([max(at, 0)]) for at in plane.fixed]
    indices[plane.y], indices[plane.x] = np.array(rows, int), np.array(columns, int)
    return indices


def block(value: Value, at: Sequence[int]) -> Json:
    """The quantised block that holds one element: value = scale * code + offset."""
    type = value.tensor.layout.type
    raw = strided_of(value).elements()[(*at[:3], at[3] // type.block)][None]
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
    found = token_texts(session._edited)
    return found and [printable(text) for text in found]


def _origin(origin: Origin) -> Json:
    in_cell = re.search(r"ipykernel_\d+|^<ipython-input", origin.file)
    return {
        "file": "a cell" if in_cell else printable(Path(origin.file).name),
        "line": origin.line,
        "code": printable(linecache.getline(origin.file, origin.line).strip()),
    }


def _token_axis(session: Session, tensor: Tensor) -> int | None:
    """The axis that runs over the input tokens, in NumPy's order."""
    axis = token_axes(session.trace.graph).get(tensor)
    return None if axis is None else 3 - axis


def _expression(session: Session, value: Value) -> str:
    """Python for this tensor, using the notebook's own variable names where it has them."""
    unique = len(value.trace.graph.index.by_name[value.name]) == 1
    key = f"[{value.name!r}]" if unique else f"[{value.index}]"
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    for name, other in list(shell.user_ns.items()) if shell else ():
        if not name.startswith("_") and (path := _path_to(other, session, value.trace)) is not None:
            return f"{name}{path}{key}"
    return "trace" + key


def _path_to(other: Any, session: Session, trace: Trace) -> str | None:
    if other is trace:
        return ""
    if other is session.recording and other is not None and trace is session.source:
        return f"[{trace.evaluation}]"
    is_view = type(other).__module__ == "ggnb._widgets.widget" and other._session is session
    return ".trace" if is_view else None
