"""What every other package speaks in: tensors, graphs, traces, reports and errors."""

from ggnb._base.errors import Error as Error, printable as printable, suggestion as suggestion
from ggnb._base.words import counted as counted, listed as listed
from ggnb._core.graph import Graph as Graph, graph_of as graph_of, in_order as in_order
from ggnb._core.index import per_graph as per_graph
from ggnb._core.layout import Four as Four, Layout as Layout, four as four, trimmed as trimmed
from ggnb._core.provenance import Provenance as Provenance
from ggnb._core.report import Finding as Finding, Report as Report, Table as Table
from ggnb._core.stats import Stats as Stats
from ggnb._core.store import Corners as Corners, Gap as Gap, Store as Store
from ggnb._core.strided import Strided as Strided, as_bytes as as_bytes
from ggnb._core.tensor import LEAF as LEAF, Tensor as Tensor
from ggnb._core.trace import Trace as Trace
from ggnb._core.types import (
    TYPES as TYPES,
    Array as Array,
    Bytes as Bytes,
    ElementType as ElementType,
)
from ggnb._core.value import Value as Value, label_of as label_of
