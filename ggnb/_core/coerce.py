"""The one Trace behind whatever a writer is given."""

import os
from typing import Any

from ggnb._base.errors import Error
from ggnb._core.evaluations import Evaluations
from ggnb._core.foreign import is_array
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
    trace = obj.first() if isinstance(obj, Evaluations) else obj
    if not isinstance(trace, Trace):
        hint = " gg.load opens a file." if isinstance(obj, str | os.PathLike) else ""
        if is_array(obj):
            hint = " gg.run(gg.ops.tensor(array)) makes one of an array."
        kind = type(obj).__name__
        raise Error(f"{caller} takes a Graph, Trace, Recording or Value, but got {kind}.{hint}")
    return trace
