"""Which tensor of another evaluation or run of the same graph is the same tensor.

Indices shift from one to the next, and names repeat. Graphs that were built differently are
paired by `matching`.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ggnb._core import Graph, Tensor, per_graph


class Key(NamedTuple):
    name: str
    op: str
    occurrence: int  # among the tensors with that name and op
    part: int = 0  # tells apart the graphs of one model, such as its encoder's and its decoder's


def occurrences(items: Iterable[Hashable]) -> Iterator[int]:
    """For each item, how many equal ones came before it."""
    seen: Counter[Hashable] = Counter()
    for item in items:
        yield seen[item]
        seen[item] += 1


@per_graph
def keys(graph: Graph) -> Mapping[Tensor, Key]:
    named = [(name, tensor.op) for name, tensor in zip(graph.index.names, graph, strict=True)]
    numbered = zip(graph, named, occurrences(named), strict=True)
    return {tensor: Key(name, op, n) for tensor, (name, op), n in numbered}


@per_graph
def by_key(graph: Graph) -> Mapping[Key, Tensor]:
    return {key: tensor for tensor, key in keys(graph).items()}


def keys_in(graph: Graph, part: int) -> Mapping[Tensor, Key]:
    if not part:
        return keys(graph)
    return {tensor: key._replace(part=part) for tensor, key in keys(graph).items()}


def counterpart(tensor: Tensor, graph: Graph, other: Graph) -> Tensor | None:
    return by_key(other).get(keys(graph)[tensor])


def index_in(other: Graph, graph: Graph, index: int) -> int | None:
    """The index of a tensor's counterpart. That survives a patch, which can change its op."""
    if other.index.names == graph.index.names:
        return index
    same = counterpart(graph[index], graph, other)
    return None if same is None else other.index.of[same]
