"""Tensors in execution order."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ggnb._base.calls import explained
from ggnb._base.errors import Error
from ggnb._base.mistakes import lacks
from ggnb._core import absent
from ggnb._core.index import Index
from ggnb._core.store import Store, Unrun
from ggnb._core.tensor import Tensor, dependencies


def in_order(outputs: Iterable[Tensor]) -> list[Tensor]:
    """All that `outputs` need, sources first, in the order of `ggml_build_forward_expand`."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    for output in outputs:
        stack = [] if output in seen else [(output, dependencies(output))]
        seen.add(output)
        while stack:
            tensor, rest = stack[-1]
            if (source := next((s for s in rest if s not in seen), None)) is None:
                order.append(tensor)
                stack.pop()
            else:
                seen.add(source)
                stack.append((source, dependencies(source)))
    return order


class Graph:
    """Everything needed to compute `outputs`.

    Nodes are numbered from 0 in execution order, as in ggml; the leaves follow them. As in ggml,
    a trainable parameter counts as a node.
    """

    nodes: tuple[Tensor, ...]
    leaves: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    index: Index
    # Those of the Trace that this graph was taken from. A run starts from them.
    store: Store
    metadata: Mapping[str, Any]

    @explained
    def __init__(self, *outputs: Tensor) -> None:
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            got = ", ".join(type(output).__name__ for output in outputs) or "nothing"
            hint = " Write Graph(*tensors)." if got in ("list", "tuple") else ""
            raise Error(f"Graph takes one or more tensors made by ggnb.ops, but got {got}.{hint}")
        order = in_order(outputs)
        nodes = [t for t in order if not t.is_leaf or "param" in t.flags]
        leaves = [t for t in order if t.is_leaf and "param" not in t.flags]
        _fill(self, nodes, leaves, outputs)

    def __getitem__(self, key: int | str) -> Tensor:
        """A tensor by index or unique name. Negative indices count back from the last node."""
        return self.index.tensors[self.index.find(key)]

    def __contains__(self, key: object) -> bool:
        return self.index.has(key)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.index.tensors)

    def __len__(self) -> int:
        return len(self.index.tensors)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes and {len(self.leaves)} leaves>"


lacks(Graph, absent.OF_GRAPH)


def graph_of(
    nodes: Sequence[Tensor], leaves: Sequence[Tensor], outputs: Sequence[Tensor] = ()
) -> Graph:
    """A graph in a given order. Every dependency must be a leaf or an earlier node."""
    return _fill(Graph.__new__(Graph), nodes, leaves, outputs or nodes[-1:])


def with_values(graph: Graph, store: Store, metadata: Mapping[str, Any]) -> Graph:
    twin = copy.copy(graph)
    twin.store, twin.metadata = store, metadata
    return twin


def detached(graph: Graph) -> Graph:
    """The same tensors, as a graph that keeps neither `graph` nor its values alive."""
    twin = with_values(graph, Unrun(), {})
    twin.index = copy.copy(graph.index)
    return twin


def edited(graph: Graph, edits: Mapping[Tensor, Mapping[str, Any]]) -> Graph:
    """A graph with the same indices, in which some tensors have other field values."""
    new: dict[Tensor | None, Any] = {None: None}
    for old in in_order(graph):
        if old not in edits and all(new[d] is d for d in dependencies(old)):
            new[old] = old
            continue
        links = {
            "src": tuple(new[source] for source in old.src),
            "reads": tuple(new[owner] for owner in old.reads),
            "alias": new[old.alias],
            "over": new[old.over],
        }
        new[old] = dataclasses.replace(old, **{**links, **edits.get(old, {})})
    parts = (graph.nodes, graph.leaves, graph.outputs)
    result = graph_of(*([new[tensor] for tensor in part] for part in parts))
    result.index.gradients, result.metadata = graph.index.gradients, graph.metadata
    return result


def _fill(
    graph: Graph, nodes: Sequence[Tensor], leaves: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Graph:
    graph.nodes, graph.leaves, graph.outputs = tuple(nodes), tuple(leaves), tuple(outputs)
    graph.index, graph.store, graph.metadata = Index(nodes, leaves), Unrun(), {}
    return graph
