"""The types that every other package speaks in."""

from ggnb._core.errors import Error, printable, suggestion
from ggnb._core.graph import Graph
from ggnb._core.layout import Four, Layout
from ggnb._core.report import Finding, Report, Table
from ggnb._core.stats import Stats
from ggnb._core.store import Store
from ggnb._core.strided import Strided
from ggnb._core.tensor import LEAF, Tensor
from ggnb._core.trace import Trace
from ggnb._core.types import TYPES, Array, Bytes, ElementType
from ggnb._core.value import Value

__all__ = [
    "LEAF",
    "TYPES",
    "Array",
    "Bytes",
    "ElementType",
    "Error",
    "Finding",
    "Four",
    "Graph",
    "Layout",
    "Report",
    "Stats",
    "Store",
    "Strided",
    "Table",
    "Tensor",
    "Trace",
    "Value",
    "printable",
    "suggestion",
]
