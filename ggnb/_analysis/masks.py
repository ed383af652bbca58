"""What is a mask."""

from collections.abc import Sequence

from ggnb._analysis.topology import leaf_behind, working
from ggnb._core.graph import Graph
from ggnb._core.tensor import Tensor
from ggnb.ops._op import slot_of


def mask_slot(node: Tensor) -> int | None:
    return slot_of(node.op, "mask")


def mask_leaves(graph: Graph) -> Sequence[Tensor]:
    """The leaves that some node takes as its mask."""
    found = (leaf_behind(n, slot) for n in working(graph) if (slot := mask_slot(n)) is not None)
    return list(dict.fromkeys(filter(None, found)))
