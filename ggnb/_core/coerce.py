"""The one Trace behind whatever a writer is given."""

from typing import Any

from ggnb._core.errors import Error
from ggnb._core.graph import Graph
from ggnb._core.tensor import Tensor
from ggnb._core.trace import Trace
from ggnb._core.value import Value


def trace_of(obj: Any, caller: str) -> Trace:
    """For a Recording, that is its first evaluation that is not a warm-up."""
    if isinstance(obj, Tensor):
        obj = Graph(obj)
    if isinstance(obj, Graph):
        return Trace(obj, obj.store, title="graph")
    if isinstance(obj, Value):
        return obj.trace
    trace = obj.first() if callable(getattr(obj, "first", None)) else obj
    if not isinstance(trace, Trace):
        raise Error(
            f"{caller} takes a Graph, Trace, Recording or Value, but got {type(obj).__name__}."
            + " gg.load opens a file." * (isinstance(obj, str) or hasattr(obj, "__fspath__"))
        )
    return trace
