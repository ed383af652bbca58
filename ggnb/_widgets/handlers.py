"""Answers the browser's requests. Each handler takes a Session and the request's arguments."""

import ast
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ggnb._core import Array, Error, printable
from ggnb._core.value import label_of, missing
from ggnb._render.field import EVERY, Field, Plane
from ggnb._widgets import colours, details, scene
from ggnb._widgets.elements import spells_no_number
from ggnb._widgets.panels import handlers as panels
from ggnb._widgets.scene import Json, number
from ggnb._widgets.session import Session

TILE_BYTES = 240_000
_GRID_CELLS = 8192
_F32_MAX = float(np.finfo(np.float32).max)
_SLICE = 0.1  # seconds of work before a long job answers, so that clicks get in between

Handler = Callable[..., Json | None]
Ints = Sequence[int]

# `_handler` adds those that are written here.
_HANDLERS: dict[str, Handler] = {
    "block": details.block,
    "breakpoints": Session.set_breakpoints,
    "describe": details.describe,
    "edit_value": Session.edit_elements,
    "evaluation": Session.open_evaluation,
    "finding": Session.open_finding,
    "refresh": Session.refresh,
    "reset": Session.reset,
    "run_to": Session.run_to,
    "step": Session.step,
    **panels.HANDLERS,
}


def answer(session: Session, request: Any) -> tuple[Json, list[bytes]]:
    """The reply to a request, and its binary part. A failure is a reply too, never an exception."""
    reply: Json = {"id": request.get("id") if isinstance(request, Mapping) else None}
    try:
        result = _HANDLERS[request["method"]](session, **request.get("args", {})) or {}
    except Error as error:
        return reply | {"error": printable(str(error))}, []
    except (Exception, KeyboardInterrupt) as error:
        return reply | {"error": printable(f"{type(error).__name__}: {error}")}, []
    data: Array | None = result.pop("data", None)
    if data is None:
        return reply | {"result": result}, []
    return reply | {"result": result, "width": data.itemsize}, [data.tobytes()]


def _handler(function: Handler) -> Handler:
    _HANDLERS[function.__name__] = function
    return function


@_handler
def view(session: Session, known: str | None = None) -> Json:
    """The state, and the structure unless the browser has it already."""
    structure = scene.structure(session.trace.graph)
    return {
        "state": scene.state(session),
        "structure": None if structure["id"] == known else structure,
    }


@_handler
def metric(session: Session, name: str, start: int = 0) -> Json:
    numbers, following = measure(session, name, start, _SLICE)
    return {"data": numbers, "next": following}


def measure(session: Session, name: str, start: int, seconds: float) -> tuple[Array, int | None]:
    """A number or NaN for each tensor from `start` on, as time allows, and where to go on from."""
    function, trace = session.metric(name), session.trace
    everything = name == "own" or not trace.graph.nodes
    reported = name == "error" and session.reference and session.reference.reported
    stop = len(trace) if everything or reported else colours.measured(trace.graph)
    deadline = time.monotonic() + seconds
    numbers = []
    for index in range(start, stop):
        value = trace[index]
        numbers.append(function(value) if value.tensor.layout.type.id >= 0 else None)
        if time.monotonic() > deadline:
            break
    end = start + len(numbers)
    return np.array(numbers, np.float64), end if end < stop else None


@_handler
def tokens(session: Session) -> Json:
    return {"texts": details.tokens(session)}


@_handler
def tile(session: Session, index: int, mode: str, plane: Json, rows: Ints, columns: Ints) -> Json:
    """Part of a heatmap. `rows` and `columns` are each a start, a stop and a step."""
    field, shown = _field(session, index, mode), _plane(session, index, plane)
    spans = [
        range(max(start, 0), min(stop, field.shape[axis]), max(step, 1))
        for (start, stop, step), axis in ((rows, shown.y), (columns, shown.x))
    ]
    cells = len(spans[0]) * len(spans[1])
    if cells * 4 > TILE_BYTES:
        raise Error(f"A tile has at most {TILE_BYTES // 4} cells, but {cells} were asked for.")
    data = field.tile(shown, *spans)
    if cells * 8 > TILE_BYTES or session.trace[index].type not in ("f64", "i32", "i64"):
        data = narrowed(data)
    y, x = ([span.start, span.stop, span.step] for span in spans)
    return {"data": data, "rows": y, "columns": x}


def narrowed(data: Array) -> Array:
    """As f32, with finite numbers kept finite."""
    return np.where(np.isfinite(data), data.clip(-_F32_MAX, _F32_MAX), data).astype(np.float32)


@_handler
def grid(session: Session, index: int, mode: str, plane: Json, rows: Ints, columns: Ints) -> Json:
    """The exact numbers at some rows and columns, as text."""
    if len(rows) * len(columns) > _GRID_CELLS:
        raise Error(f"A grid shows at most {_GRID_CELLS} numbers; zoom the heatmap to see more.")
    shown = _plane(session, index, plane)
    indices = [np.array([max(at, 0)]) for at in shown.fixed]
    indices[shown.y], indices[shown.x] = np.array(rows, int), np.array(columns, int)
    numbers = _field(session, index, mode).take(indices)
    return {"values": details.texts(np.moveaxis(numbers, (shown.y, shown.x), (2, 3)))}


@_handler
def locate(session: Session, index: int, mode: str, target: str, box: Sequence[Ints] = ()) -> Json:
    field = _field(session, index, mode)
    within = tuple(range(n)[slice(*span)] for n, span in zip(field.shape, box, strict=False))
    return {"at": field.locate(target, within)}


@_handler
def histogram(session: Session, index: int, mode: str) -> Json:
    return counted(_field(session, index, mode))


@_handler
def statistics(session: Session, index: int, mode: str) -> Json:
    return {"stats": details.figures(_field(session, index, mode).stats())}


def counted(field: Field) -> Json:
    low, high, counts = field.histogram() or (math.nan, math.nan, [])
    return {"low": number(low), "high": number(high), "counts": counts}


@_handler
def colour(session: Session, name: str) -> None:
    session.colour = name


@_handler
def row(session: Session, index: int, evaluation: int | None = None) -> None:
    """Select the tensor that a row of one of the report's tables is about."""
    trace = None if session.report is None else session.report.about.trace
    if trace is not None and trace.about.recording is not None and evaluation is not None:
        trace = trace.about.recording[evaluation]
    session.open_in(trace, index)


@_handler
def resume(session: Session) -> Json:
    return {"stopped": session.resume(_SLICE)}


@_handler
def edit_param(session: Session, index: int, name: str, text: str, everywhere: bool) -> None:
    """Set a parameter of one node, or of every node that has the same op and setting."""
    try:
        setting = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        setting = float(text) if spells_no_number(text) else text.strip()
    if isinstance(setting, int | float) and abs(setting) > _F32_MAX and not spells_no_number(text):
        raise Error(f"{name}: {text.strip()[:30]} is out of range. For an infinity, type inf.")
    node = session.trace.graph[index]
    chosen = [node]
    if everywhere:
        alike = (other for other in session.trace.graph.nodes if other.op == node.op)
        chosen = [other for other in alike if other.params.get(name) == node.params[name]]
    session.edit({key: {name: setting} for key in chosen})


def _field(session: Session, index: int, mode: str) -> Field:
    if (field := session.field(index, mode)) is None:
        value = session.trace[index]
        raise Error(f"{label_of(value)} has no {mode}.") if value.complete else missing(value)
    return field


def _plane(session: Session, index: int, plane: Json) -> Plane:
    y, x, shape = plane["y"], plane["x"], session.trace[index].ne[::-1]
    fixed = tuple(0 if axis in (y, x) else at for axis, at in enumerate(plane["fixed"]))
    inside = all(EVERY <= at < max(n, 1) for at, n in zip(fixed, shape, strict=True))
    if y == x or not {y, x} <= {0, 1, 2, 3} or not inside:
        raise Error(f"Shape {shape} has no plane with axes {y} and {x} at {fixed}.")
    return Plane(y, x, fixed)
