"""What is computed from what, and in which order."""

from collections.abc import Iterable, Mapping, Sequence

from ggnb._core import Graph, per_graph
from ggnb._core.tensor import Tensor, dependencies
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS


@per_graph
def computed(graph: Graph) -> Sequence[Tensor]:
    """The nodes that did something, views included."""
    return [n for n in graph.nodes if not n.is_leaf and n.layout.size and "skipped" not in n.flags]


@per_graph
def working(graph: Graph) -> Sequence[Tensor]:
    """The computed nodes that are no views."""
    return [node for node in computed(graph) if node.op not in traits.VIEW]


@per_graph
def by_op(graph: Graph) -> Mapping[str, Sequence[Tensor]]:
    found: dict[str, list[Tensor]] = {}
    for node in computed(graph):
        found.setdefault(node.op, []).append(node)
    return found


@per_graph
def caches(graph: Graph) -> Mapping[Tensor, Tensor]:
    """The leaves that the graph writes to and that are no inputs, each with its last write."""
    last = {root(node): node for node in computed(graph) if node.over}
    return {leaf: node for leaf, node in last.items() if leaf.is_leaf and "input" not in leaf.flags}


@per_graph
def consumers(graph: Graph) -> Mapping[Tensor, Sequence[Tensor]]:
    """For each owner, in the order of first use, the working nodes that read its buffer."""
    found: dict[Tensor, list[Tensor]] = {}
    for node in working(graph):
        for owner in filter(None, dict.fromkeys(node.reads)):
            found.setdefault(owner, []).append(node)
    return found


@per_graph
def places(graph: Graph) -> Mapping[Tensor, float]:
    """When each tensor takes effect: a node as it runs, and a leaf just before its first use."""
    found: dict[Tensor, float] = {}
    for index, node in enumerate(graph.nodes):
        for owner in filter(None, node.reads):
            found.setdefault(owner, index - 0.5)
        if not node.is_leaf:
            found[node] = index
    return {tensor: found.get(tensor, len(graph.nodes)) for tensor in graph}


@per_graph
def source_indices(graph: Graph) -> Sequence[Sequence[int]]:
    """For each tensor, its sources and the writes whose result it reads through them."""

    def sources(tensor: Tensor) -> Iterable[Tensor]:
        pairs = zip(tensor.src, tensor.reads, strict=False)
        written = [owner for source, owner in pairs if source and owner is not source.owner]
        return filter(None, dict.fromkeys([*tensor.src, *written]))

    return [[graph.index.of[source] for source in sources(tensor)] for tensor in graph]


@per_graph
def consumer_indices(graph: Graph) -> Sequence[Sequence[int]]:
    """The inverse of `source_indices`."""
    found: list[list[int]] = [[] for _ in graph]
    for index, sources in enumerate(source_indices(graph)):
        for source in sources:
            found[source].append(index)
    return found


@per_graph
def origins(graph: Graph) -> Mapping[Tensor, Sequence[Tensor | None]]:
    """Each node's operands, as the leaves and nodes behind their views and copies."""
    behind: dict[Tensor | None, Tensor | None] = {}
    found = {}
    for node in graph.nodes:
        found[node] = [behind.get(owner, owner) for owner in node.reads]
        if found[node] and (node.op in traits.VIEW or node.op in traits.COPY):
            behind[node] = found[node][0]
    return found


def leaf_behind(node: Tensor, slot: int) -> Tensor | None:
    """The leaf that an operand is, or is a plain copy of."""
    owner = node.reads[slot] if slot < len(node.reads) else None
    while owner and owner.op in traits.COPY:
        owner = owner.reads[0]
    return owner if owner and owner.is_leaf else None


def with_views(graph: Graph, nodes: Iterable[Tensor]) -> set[Tensor]:
    """`nodes`, and the views through which they read or are read."""
    given = set(nodes)
    found = set(given)
    for node in reversed(computed(graph)):
        if node in found:
            found.update(source for source in dependencies(node) if source.alias)
        elif node.alias in given:
            found.add(node)
    return found


def root(owner: Tensor) -> Tensor:
    """The first version of a buffer."""
    while owner.over:
        owner = owner.over
    return owner


def is_dense(node: Tensor) -> bool:
    """Whether the node's result is its whole buffer, in order."""
    return node.layout.fills(node.capacity) and node.op not in traits.SCATTER


def is_projection(node: Tensor) -> bool:
    """Whether the node multiplies every token by the same matrix."""
    return node.op in traits.PRODUCT and node.op not in traits.ROUTING


def read_slots(node: Tensor) -> list[int]:
    """The slots whose values go into the result: all but a destination that is only written."""
    only_writes = node.op in traits.WRITE and node.op not in traits.UPDATE
    written = OPS[node.op].writes if only_writes else None
    return [slot for slot, source in enumerate(node.src) if source and slot != written]


def inputs_of(node: Tensor) -> list[Tensor]:
    """The owners of the buffers that a node's result depends on."""
    kept = node.over if node.over and not is_dense(node) else None
    return list(filter(None, [*(node.reads[slot] for slot in read_slots(node)), kept]))
