"""The small PNG that stands for a display wherever there is no kernel, as on GitHub."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from ggnb._core import Array, Error, Report, Trace, printable, trimmed
from ggnb._core.value import Value, stats_of
from ggnb._render.canvas import ACCENT, BAD, GOOD, LINE, MUTED, TEXT, Canvas, joined, paragraphs
from ggnb._render.field import Field, first_plane, fitting
from ggnb._render.sketch import sketch

_WIDTH = 900
_PANE = 480
_SMALL = 16  # a graph of up to this many tensors leaves room for its result
_READ = 2**25  # a larger plane is drawn in part
_SIGNED = ("#173f8a", "#3f7fc9", "#a5c8e8", "#f8f8f6", "#f9c690", "#e57a2e", "#9c2f0c")
_NAN, _ABOVE, _BELOW = "#101014", "#c218b8", "#aeb4bf"
_VERDICTS = {"ok": GOOD, "findings": BAD, "incomplete": "#8a5a00"}


def picture(obj: Any, trace: Trace, selected: int | None) -> bytes:
    """A Value alone; anything else as its text, over its graph and its selection or result."""
    if isinstance(obj, Value) and selected is not None:
        return _tensor(trace[selected], 620).png()
    first, *rest = repr(obj).splitlines()[:14]
    verdict = _VERDICTS[obj.verdict] if isinstance(obj, Report) else ACCENT
    lines = [(first.removeprefix("<").removesuffix(">"), verdict), *((r, TEXT) for r in rest)]
    if not len(trace) or (isinstance(obj, Report) and selected is None):
        return paragraphs(lines, _WIDTH).png()
    shown = trace[selected if selected is not None else -1]
    beside = selected is not None or (trace.graph.nodes and len(trace) <= _SMALL and shown.complete)
    panes = [_tensor(shown, _PANE)] if beside else []
    least = panes[0].image.height if panes else 0
    graph = sketch(trace.graph, _WIDTH - _PANE * len(panes), least, selected)
    body = joined([graph, *panes], across=True)
    return joined([paragraphs(lines, _WIDTH), body], across=False).png()


def _tensor(value: Value, width: int) -> Canvas:
    canvas = Canvas(width, 480)
    canvas.text(12, 10, printable(value.name), size=15)
    op = "leaf" if value.tensor.is_leaf else printable(value.op)
    canvas.text(12, 31, f"{op}   {value.type}   ne {trimmed(value.ne)}", colour=MUTED)
    try:
        bottom = _contents(canvas, value, 54)
    except Error as error:
        canvas.text(12, 54, str(error), colour=BAD)
        bottom = 72
    cropped = Canvas(width, bottom + 8)
    cropped.image.paste(canvas.image)
    return cropped


def _contents(canvas: Canvas, value: Value, y: int) -> int:
    width, store = canvas.image.width - 24, value.trace.store
    if value.tensor.layout.size and (stats := stats_of(value)):
        figures = {n: _short(getattr(stats, n)) for n in ("min", "max", "mean", "std", "sum")}
        figures |= {"NaN": f"{stats.nan}", "Inf": f"{stats.inf}", "zero": f"{stats.zero}"}
        for place, (name, text) in enumerate(figures.items()):
            x = 12 + width * (min(place, 5) * 0.15 + max(place - 5, 0) * 0.08)
            alarm = (name == "NaN" and stats.nan) or (name == "Inf" and stats.pos_inf)
            canvas.text(x, y, name, colour=MUTED, size=11)
            canvas.text(x, y + 14, text, colour=BAD if alarm else TEXT)
        y += 40
    plane = first_plane(value.ne[::-1])
    if value.complete and value.tensor.layout.size:
        field = Field.of_value(value)
        y = _heatmap(canvas, field, y)
        indices, numbers = field.corners()
    elif corners := store.corners(value.tensor):
        indices, numbers = list(corners.indices), corners.values
    else:
        why = "it is empty" if value.complete else store.why_missing(value.tensor)
        canvas.text(12, y, f"No values: {why}.", colour=MUTED)
        return y + 18
    table = np.moveaxis(numbers, (plane.y, plane.x), (2, 3))[0, 0][:8, :8]
    return _grid(canvas, table, indices[plane.y][:8], indices[plane.x][:8], y)


def _short(number: float) -> str:
    return f"{number:.4g}".replace("e+0", "e").replace("e-0", "e-")


def _heatmap(canvas: Canvas, field: Field, y: int) -> int:
    plane = first_plane(field.shape)
    length, across = field.shape[plane.y], min(field.shape[plane.x], _READ)
    down = min(length, _READ // across)
    width, height = min(canvas.image.width - 24, across * 60), min(120, down * 20)
    rows, columns = fitting(down, 1, height // 3)[0], fitting(1, across, width // 3)[1]
    pixels = Image.fromarray(_shades(field.tile(plane, rows, columns)))
    canvas.image.paste(pixels.resize((width, height), Image.Resampling.NEAREST), (12, y))
    canvas.pen.rectangle((12, y, 12 + width, y + height), outline=LINE)
    if down * across < math.prod(field.shape):
        canvas.text(12, y + height + 3, f"the first {down} x {across}", colour=MUTED, size=11)
        y += 14
    return y + height + 10


def _shades(numbers: Array) -> Array:
    """The widget's colours, in few enough steps to compress well."""
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    limit, typical = (sizes.max(), np.median(sizes)) if sizes.size else (1.0, 1.0)
    stops = np.array([ImageColor.getrgb(colour) for colour in _SIGNED], float)
    with np.errstate(all="ignore"):
        knee = max(3 * typical, limit / 1e4)
        level = np.nan_to_num(np.arcsinh(numbers / knee) / np.arcsinh(limit / knee)).clip(-1, 1)
    place = np.round(level * 9) / 3 + 3
    rgb = np.stack([np.interp(place, range(len(stops)), channel) for channel in stops.T], -1)
    for where, colour in ((np.isnan, _NAN), (np.isposinf, _ABOVE), (np.isneginf, _BELOW)):
        rgb[where(numbers)] = ImageColor.getrgb(colour)
    return rgb.astype(np.uint8)


def _grid(canvas: Canvas, table: Array, rows: Array, columns: Array, y: int) -> int:
    def places(indices: Array, size: float, gap: float) -> Array:
        return np.cumsum(size + gap * (np.diff(indices, prepend=-1) > 1))

    step = min(80, (canvas.image.width - 84) / len(columns))
    xs, ys = 52 + places(columns, step, 16), y + places(rows, 16, 12)
    for x, column, skip in zip(xs, columns, np.diff(columns, prepend=-1) > 1, strict=True):
        canvas.text(x, y, str(column), colour=MUTED, size=11, anchor="ra")
        if skip:
            canvas.text(x - step - 2, y, "...", colour=MUTED, anchor="ra")
    for top, row, skip, numbers in zip(ys, rows, np.diff(rows, prepend=-1) > 1, table, strict=True):
        canvas.text(48, top, str(row), colour=MUTED, size=11, anchor="ra")
        if skip:
            canvas.text(48, top - 18, "...", colour=MUTED, anchor="ra")
        for x, number in zip(xs, numbers, strict=True):
            text = str(number) if table.dtype.kind == "i" else _short(float(number))
            canvas.text(x, top, text, colour=TEXT if np.isfinite(number) else BAD, anchor="ra")
    return int(ys[-1]) + 18
