"""Tensors in execution order, with their indices and names."""

import copy
import dataclasses
import fnmatch
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakSet

from ggnb._core.errors import Error, printable, suggestion
from ggnb._core.store import Store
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

    def __init__(self, *outputs: Tensor) -> None:
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            got = ", ".join(type(output).__name__ for output in outputs) or "nothing"
            raise Error(f"Graph takes one or more tensors made by ggnb.ops, but got {got}.")
        order = in_order(outputs)
        nodes = [t for t in order if t.op != "NONE" or "param" in t.flags]
        leaves = [t for t in order if t.op == "NONE" and "param" not in t.flags]
        self._fill(nodes, leaves, outputs)

    @classmethod
    def _of(
        cls, nodes: Sequence[Tensor], leaves: Sequence[Tensor], outputs: Sequence[Tensor] = ()
    ) -> "Graph":
        """A graph in a given order. Every dependency must be a leaf or an earlier node."""
        graph = cls.__new__(cls)
        graph._fill(nodes, leaves, outputs or nodes[-1:])
        return graph

    def _fill(
        self, nodes: Sequence[Tensor], leaves: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self.nodes, self.leaves, self.outputs = tuple(nodes), tuple(leaves), tuple(outputs)
        self._tensors = self.nodes + self.leaves
        self._indices = {tensor: index for index, tensor in enumerate(self._tensors)}
        self._names = [t.name or f"node_{i}" for i, t in enumerate(nodes)]
        self._names += [t.name or f"leaf_{i}" for i, t in enumerate(leaves)]
        self._by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self._names):
            self._by_name.setdefault(name, []).append(index)
        self._gradients: dict[int, int] = {}  # a tensor's index -> its gradient's
        self._metadata: Mapping[str, Any] = {}  # handed on to the traces of this graph
        self._store = Store()  # the values of the Trace that this graph was taken from
        # `_with` shares these between a graph and the graphs of its traces.
        self._cache: dict[Any, Any] = {}
        self._followers: WeakSet[Any] = WeakSet()  # `_follow(trace)` is called after each run

    def _with(self, store: Store, metadata: Mapping[str, Any]) -> "Graph":
        graph = copy.copy(self)
        graph._store, graph._metadata = store, metadata
        return graph

    def _edited(self, edits: Mapping[Tensor, Mapping[str, Any]]) -> "Graph":
        """A graph with the same indices, in which some tensors have other field values."""
        new: dict[Tensor | None, Any] = {None: None}
        for old in in_order(self._tensors):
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
        parts = (self.nodes, self.leaves, self.outputs)
        graph = Graph._of(*([new[tensor] for tensor in part] for part in parts))
        graph._gradients, graph._metadata = self._gradients, self._metadata
        graph._followers = self._followers
        return graph

    def _index(self, key: Any) -> int:
        """The index of a tensor given by index, unique name, Tensor or Value."""
        key = getattr(key, "tensor", key)
        if isinstance(key, Tensor):
            if key not in self._indices:
                raise Error(f"{key!r} is not in this graph.")
            return self._indices[key]
        if isinstance(key, str):
            return self._index_of_name(key)
        try:
            index = operator.index(key)
        except TypeError:
            raise Error(f"A tensor is chosen by index or name, but got {key!r}.") from None
        last = len(self.nodes) or len(self.leaves)
        if not -last <= index < len(self._tensors):
            raise Error(
                f"There is no tensor {index}: the graph has {len(self.nodes)} nodes, "
                f"followed by {len(self.leaves)} leaves."
            )
        return index + last if index < 0 else index

    def _index_of_name(self, name: str) -> int:
        found = self._by_name.get(name)
        if not found:
            raise Error(f"No tensor is named {name!r}.{suggestion(name, self._by_name)}")
        if len(found) > 1:
            shown = ", ".join(f"{i} ({printable(self._tensors[i].op)})" for i in found[:12])
            raise Error(
                f"{len(found)} tensors are named {name!r}: {shown}{', …' * (len(found) > 12)}. "
                f"Choose one by index, or with find({name!r}, op=…)."
            )
        return found[0]

    def _matching(self, pattern: str) -> list[int]:
        """The indices of the tensors with this name or, failing that, matching it as a glob."""
        if not isinstance(pattern, str):
            raise Error(f"A name pattern is a string such as 'Qcur-*', but got {pattern!r}.")
        names = [pattern] if pattern in self._by_name else fnmatch.filter(self._by_name, pattern)
        return sorted(index for name in names for index in self._by_name[name])

    def _label(self, tensor: Tensor) -> str:
        """How messages name a tensor: "Qcur-0 (node 5, ROPE)"."""
        index = self._indices[tensor]
        name = printable(self._names[index])
        return name if tensor.op == "NONE" else f"{name} (node {index}, {printable(tensor.op)})"

    def __getitem__(self, key: int | str) -> Tensor:
        """A tensor by index or unique name. Negative indices count back from the last node."""
        return self._tensors[self._index(key)]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes and {len(self.leaves)} leaves>"
