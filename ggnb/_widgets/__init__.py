"""The debugger widget: `widget` is the Python side, and `handlers` answers the browser."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ggnb._backends import BACKENDS
from ggnb._core import Error
from ggnb._formats.in_memory import adopted, adopted_reference

if TYPE_CHECKING:
    from ggnb._widgets.widget import Debugger


def show(
    obj: Any,
    *,
    select: Any = None,
    colour: Any = None,
    reference: Any = None,
    inputs: Mapping[Any, Any] | None = None,
    backend: str = "native",
    height: int | None = None,
    panel: str | None = None,
) -> "Debugger":
    """The debugger for a Graph, Tensor, Trace, Recording, Value or Report, as a widget.

    It also takes an array of NumPy, torch or JAX, or a dict of them.

    select: the tensor that is open at the start, by index, name, Tensor or Value.
    colour: "op", "largest", "headroom", "nonfinite", "error", "time" or "backend"; or your own
        numbers, as a dict by index, name or glob, or as a function of a Value.
    reference: a Trace, Report or dict to show differences from; for one tensor, a Value or array.
    inputs: arrays for the leaves of a Graph that is to be stepped through.
    backend: computes steps and edits.
    height: in pixels.
    panel: "predictions", "attention", "experts" or "model", to open that in place of the graph.
    """
    from ggnb._widgets.panels.opening import open_panel
    from ggnb._widgets.session import Session
    from ggnb._widgets.widget import Debugger

    if height is not None and not (isinstance(height, int) and height >= 200):
        raise Error(f"show: height is a whole number of pixels from 200, but got {height!r}.")
    if backend not in BACKENDS:
        raise Error(f"show: backend is one of {', '.join(map(repr, BACKENDS))}, not {backend!r}.")
    session = Session(adopted("show", obj), inputs=inputs, backend=backend)
    if select is not None:
        session.selected = session.trace.graph.index.find(select)
    session.colour = colour
    session.set_reference(adopted_reference("show", reference))
    open_panel(session, panel)
    return Debugger(session, height)
