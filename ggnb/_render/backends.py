"""Colours for a graph of which little is known but where each node runs."""

from collections import Counter
from collections.abc import Iterable, Mapping

from ggnb._core import Graph, Tensor, per_graph

# The widget's colours for categories, lightened so that black text can be read on them.
_COLOURS = ("#99c7e0", "#f5d999", "#99d8c7", "#ebc9dc", "#bbe1f6", "#eebf99", "#f0e9a9", "#d0d4da")


@per_graph
def backend_colours(graph: Graph) -> Mapping[str, str]:
    """By backend, in the order of their first nodes. Empty if the nodes have types and shapes."""
    if any(node.layout.type.id >= 0 or node.layout.size != 1 for node in graph.nodes):
        return {}
    names = dict.fromkeys(node.backend for node in graph.nodes if node.backend)
    return {name: _COLOURS[place % len(_COLOURS)] for place, name in enumerate(names)}


def shares(graph: Graph, tensors: Iterable[Tensor]) -> dict[str, float]:
    """The part of these nodes that each backend runs."""
    colours = backend_colours(graph)
    counts = Counter(tensor.backend for tensor in tensors if tensor.backend in colours)
    return {name: counts[name] / counts.total() for name in colours if counts[name]}
