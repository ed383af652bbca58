"""`ggml_graph_dump_dot`'s picture of a graph."""

from collections.abc import Iterable
from typing import Any

from ggnb._core import Error
from ggnb._core.coerce import trace_of
from ggnb._render.dot.drawing import Drawing
from ggnb._render.dot.program import render

MAX_BOXES = 300  # Graphviz needs seconds for this many, and many minutes for a whole model


class Dot(str):
    """DOT text, which a notebook shows as a picture."""

    boxes = 0

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        summary = f"<DOT of {self.boxes} boxes; print() gives its text>"
        if self.boxes > MAX_BOXES:
            return {"text/plain": f"{summary}\nToo large to draw. Pass layers= or fold=True."}
        try:
            return {"text/plain": summary, "image/png": render(self, "png")}
        except Error:
            return {"text/plain": summary}


def to_dot(
    obj: Any,
    *,
    layers: int | Iterable[int] | None = None,
    fold: bool = False,
    direction: str = "TB",
) -> str:
    """The graph of a Graph, Trace or Recording as DOT text.

    `layers` draws one layer or several, with stubs for their inputs. `fold` draws each run of
    like layers as one box, but for those in `layers`. `direction` is "TB" or "LR".
    """
    if direction not in ("TB", "LR"):
        raise Error(f"direction is 'TB' (top-down) or 'LR' (left-right), but got {direction!r}.")
    drawing = Drawing(trace_of(obj, "to_dot").graph, layers, fold)
    dot = Dot(drawing.source(direction))
    dot.boxes = drawing.boxes
    return dot


def picture(obj: Any, suffix: str, **options: Any) -> bytes:
    """The content of a .dot, .svg or .png file. A large graph is drawn folded unless told not."""
    dot: Any = to_dot(obj, **options)
    if suffix in (".dot", ".gv"):
        return str.encode(dot)
    if suffix not in (".svg", ".png"):
        raise Error(f"A picture's name ends in .dot, .svg or .png, not {suffix!r}.")
    if dot.boxes > MAX_BOXES and options.get("layers") is None and "fold" not in options:
        dot = to_dot(obj, **options, fold=True)
    return render(dot, suffix[1:])
