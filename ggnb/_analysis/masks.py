"""What is a mask. It is told by how it is made and what reads it, never by its name."""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto

from ggnb._analysis.topology import consumers, leaf_behind, read_slots, working
from ggnb._core import Array, Graph, Tensor, Trace
from ggnb.ops import _traits as traits
from ggnb.ops._op import slot_of

# exp() is 0 in f32 below -104, so any constant far below that and the scores hides a cell as -Inf
# does. Of those in use (BERT's -1e4, f16's lowest, -1e9, f32's lowest), this is the mildest.
HIDING = -1e4


class Role(Enum):
    """What a -Inf is, to judge by the tensor in which it first appears."""

    MASK = auto()  # unless it reaches a node that refuses it
    CANDIDATE = auto()  # a fault, unless it goes on to serve as a mask
    FAULT = auto()


def hidden(values: Array) -> Array:
    """Which cells a mask's values hide."""
    return values <= HIDING


def mask_slot(node: Tensor) -> int | None:
    return slot_of(node.op, "mask")


def mask_leaves(graph: Graph) -> Sequence[Tensor]:
    """The leaves that some node takes as its mask."""
    found = (leaf_behind(n, slot) for n in working(graph) if (slot := mask_slot(n)) is not None)
    return list(dict.fromkeys(filter(None, found)))


def role(origin: Tensor, *, operands_known: bool = True) -> Role:
    """An operand that is not known may hold a mask."""
    if origin.is_leaf:
        return Role.CANDIDATE if "weight" in origin.flags else Role.MASK
    if origin.op in traits.MAKES_MASK or -math.inf in origin.params.values():
        return Role.MASK
    if origin.op in traits.CARRIES_MASK:
        return Role.CANDIDATE if operands_known else Role.MASK
    return Role.MASK if origin.op in traits.USES_MASK and not operands_known else Role.FAULT


def role_of_leaf(trace: Trace, leaf: Tensor) -> Role:
    """Nothing reads a result that stands alone, so it is a mask only if it is all 0 and -Inf."""
    if trace.graph.nodes or "output" not in leaf.flags:
        return role(leaf)
    stats = trace[leaf].stats
    return Role.MASK if stats.zero and stats.zero + stats.inf == stats.count else Role.CANDIDATE


def refuses(node: Tensor, slot: int) -> bool:
    """Whether a -Inf in this operand is a fault, wherever it came from."""
    if node.op in traits.FLASH_ATTENTION:
        return slot < (mask_slot(node) or 0)
    return node.op in traits.REFUSES_MASK


def is_background(owner: Tensor, node: Tensor) -> bool:
    """Whether `node` is the first write into `owner`, as of visible cells into a field of -Inf."""
    return node.over is owner and owner.over is None


def is_mask(
    graph: Graph, origin: Tensor, given: Role, holds: Callable[[Tensor], bool | None]
) -> bool:
    """Follow the -Inf of `origin` through each tensor that `holds` some; None means not known."""
    serves, reached, waiting = given is Role.MASK, {origin}, [origin]
    while waiting:
        owner = waiting.pop()
        for node in consumers(graph).get(owner, ()):
            read = (s for s in read_slots(node) if node.reads[s] is owner)
            if any(refuses(node, s) and holds(node.src[s] or owner) for s in read):
                return False
            serves |= node.op in traits.USES_MASK or is_background(owner, node)
            held = holds(node)
            if node not in reached and (held or (held is None and node.op in traits.CARRIES_MASK)):
                reached.add(node)
                waiting.append(node)
    return serves and given is not Role.FAULT
