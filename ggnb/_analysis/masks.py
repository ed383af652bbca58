"""What is a mask."""

from collections.abc import Sequence

from ggnb._analysis.topology import leaf_behind, working
from ggnb._core.graph import Graph
from ggnb._core.tensor import Tensor
from ggnb._core.types import Array
from ggnb.ops._op import slot_of

# exp() is 0 in f32 below -104, so any constant far below that and the scores hides a cell as -Inf
# does. Of those in use (BERT's -1e4, f16's lowest, -1e9, f32's lowest), this is the mildest.
HIDING = -1e4


def hidden(values: Array) -> Array:
    """Which cells a mask's values hide."""
    return values <= HIDING


def mask_slot(node: Tensor) -> int | None:
    return slot_of(node.op, "mask")


def mask_leaves(graph: Graph) -> Sequence[Tensor]:
    """The leaves that some node takes as its mask."""
    found = (leaf_behind(n, slot) for n in working(graph) if (slot := mask_slot(n)) is not None)
    return list(dict.fromkeys(filter(None, found)))
