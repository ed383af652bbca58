"""A run's `inputs` and `patch`: what they replace, and which earlier values still stand."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ggnb._backends.edits import Edits, edit_parameters, widen_if_needed
from ggnb._core import Bytes, Error, Store, Strided, Trace, per_graph, printable
from ggnb._core.encode import fitted
from ggnb._core.graph import Graph, edited
from ggnb._core.store import Mapped
from ggnb._core.tensor import Tensor, buffers_used


class Changes(Store):
    """The buffers that a run of `graph` starts from."""

    def __init__(self, graph: Graph, before: Graph, buffers: dict[Tensor, Bytes]) -> None:
        super().__init__(buffers)
        self.given = buffers  # a run in stages adds to them
        self.graph = graph
        self.before = before  # the same graph without the new parameters, with the old values
        self.known: frozenset[Tensor] = frozenset()  # the nodes that are not to be computed
        self.affected: frozenset[Tensor] = frozenset()  # the owners that a patch reaches
        self.notes: list[str] = []

    def _old(self, tensor: Tensor) -> Tensor:
        return self.before.index.tensors[self.graph.index.of[tensor]]

    def has_old(self, owner: Tensor) -> bool:
        return self.before.store.has(self._old(owner))

    def has(self, owner: Tensor) -> bool:
        if owner in self.buffers:
            return True
        return (owner.is_leaf or owner in self.known) and self.has_old(owner)

    def buffer(self, owner: Tensor) -> Bytes:
        if owner in self.buffers:
            return self.buffers[owner]
        if owner.data and self.before.store.unrun:
            return owner.data()  # what the next lines come to, at a third of the cost
        if self.has(owner):
            return self.before.store.buffer(self._old(owner))
        name = self.graph.index.name(owner)
        raise Error(
            f"run: {printable(name)} has no values. Pass an array of shape {owner.shape}: "
            f"gg.run(graph, {{{name!r}: array}})."
        )

    def mapped(self, owners: Sequence[Tensor]) -> list[Mapped | None]:
        olds = owners if self.graph is self.before else list(map(self._old, owners))
        pairs = zip(owners, self.before.store.mapped(olds), strict=True)
        return [None if owner in self.buffers else part for owner, part in pairs]


def apply_changes(
    graph: Graph,
    inputs: Mapping[Any, Any] | None,
    patch: Mapping[Any, Any] | None,
    run_until: Callable[..., Trace],
) -> Changes:
    """Resolve `inputs` and `patch` against `graph`."""
    values: dict[int, Any] = {}
    edits: Edits = {}
    for key, array in _items("inputs", inputs):
        if not graph[key].is_leaf:
            label = graph.index.label(graph[key])
            raise Error(f"run: {label} is computed; replace it with patch=.")
        values[graph.index.find(key)] = array
    for key, change in _items("patch", patch):
        if isinstance(change, Mapping):
            edit_parameters(edits, graph, key, change)
        else:
            values[graph.index.find(key)] = change
            widen_if_needed(edits, graph, graph[key], change)

    changed = edited(graph, edits) if edits else graph
    buffers: dict[Tensor, Bytes] = {}
    changes = Changes(changed, graph, buffers)
    for index, array in values.items():
        tensor, old = changed.index.tensors[index], graph.index.tensors[index].owner
        elements = fitted(f"run: {changed.index.label(tensor)}", array, tensor.layout)
        if tensor.owner not in buffers:
            buffers[tensor.owner] = np.zeros(tensor.capacity, np.uint8)
            if elements.nbytes < tensor.capacity and graph.store.has(old):
                buffers[tensor.owner][:] = graph.store.buffer(old)
            elif elements.nbytes < tensor.capacity and not tensor.is_leaf:
                buffers[tensor.owner][:] = run_until(until=index).store.buffer(old)
        Strided(buffers[tensor.owner], tensor.layout).elements()[...] = elements

    if patch is not None or _has_opaque_nodes(graph):
        nodes = {changed[graph.index.find(node)] for node in edits}
        _keep_unaffected(changes, nodes, everywhere=patch is not None)
    return changes


def unchanged(graph: Graph) -> Changes:
    changes = Changes(graph, graph, {})
    _keep_unaffected(changes, set(), everywhere=False)
    return changes


@per_graph
def _has_opaque_nodes(graph: Graph) -> bool:
    return any(node.opaque for node in graph.nodes)


def _items(argument: str, mapping: Mapping[Any, Any] | None) -> list[tuple[Any, Any]]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise Error(f"run: {argument} is a dict by tensor name, but got {type(mapping).__name__}.")
    return list((mapping or {}).items())


def _keep_unaffected(changes: Changes, edited: set[Tensor], everywhere: bool) -> None:
    """Keep the old values that no change reaches: all of them, or just those of opaque nodes."""
    known = {owner for owner in changes.buffers if not owner.is_leaf}
    affected = edited | set(changes.buffers)
    opaque = []
    for node in changes.graph.nodes:
        if node.alias or node in affected:
            continue
        if not affected.isdisjoint(buffers_used(node)):
            affected.add(node)
        elif (everywhere or node.opaque) and changes.has_old(node):
            known.add(node)
            if node.opaque:
                opaque.append(node)
    changes.known, changes.affected = frozenset(known), frozenset(affected)
    if opaque and not everywhere:
        changes.notes.append(
            f"Opaque nodes keep their recorded values: {len(opaque)}, "
            f"from {changes.graph.index.label(opaque[0])}."
        )
