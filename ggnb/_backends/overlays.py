"""Runs in which some elements are held at a number, while the rest of their tensor is computed."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnb._backends.changes import Changes, apply_changes
from ggnb._backends.plan import Options
from ggnb._backends.run import carry_out, last_node, run
from ggnb._core import Array, Graph, Strided, Tensor, Trace, blocks
from ggnb._core.encode import stored
from ggnb._core.strided import decode
from ggnb._core.tensor import buffers_used

Box = tuple[tuple[int, int], ...]  # a start and a stop on each of NumPy's four axes


class Overlay(NamedTuple):
    """Every element in a box of tensor `index` is `number`."""

    index: int  # type: ignore[assignment]
    box: Box
    number: float

    def within(self, target: Strided) -> tuple[Array, slice]:
        """The stored blocks that the box touches, without a copy, and its columns in them."""
        size = target.layout.type.block
        *rows, (start, stop) = self.box
        first = start // size
        part = target.elements()[(*(slice(*row) for row in rows), slice(first, -(-stop // size)))]
        return part, slice(start - first * size, stop - first * size)

    def _as_stored(self, target: Strided) -> Any:
        type = target.layout.type
        if type.quantised:
            return np.float32(self.number)
        return stored("edit", np.array([self.number]), type).elements().flat[0]

    def differing(self, target: Strided) -> Array:
        """Which of the values in the touched blocks are to become something else."""
        part, columns = self.within(target)
        old, number = decode(target.layout.type, part), self._as_stored(target)
        found = np.zeros(old.shape, bool)
        chosen = old[..., columns]
        found[..., columns] = ~np.isnan(chosen) if np.isnan(number) else chosen != number
        return found

    def lay(self, part: Array, target: Strided) -> None:
        """Write into `part`, which is what `within` gives or a copy of that."""
        type, differing = target.layout.type, self.differing(target)
        if not type.quantised:
            part[differing] = self._as_stored(target)
        elif differing.any():
            # Quantising again is not always exact, so the other blocks keep their bytes.
            touched = differing.reshape(*part.shape[:-1], type.block).any(axis=-1)
            values = np.where(differing, self._as_stored(target), decode(type, part))
            part[touched] = blocks.encode(np, type, values, rule="reference")[touched]


class WhatIf:
    """The graph of a trace with a patch, as `gg.run` takes it, and with overlays on top."""

    def __init__(
        self, graph: Graph, patch: Mapping[Any, Any], overlays: Sequence[Overlay], backend: str
    ) -> None:
        self.graph, self.patch, self.backend = graph, dict(patch), backend
        self.overlays = overlays
        self.active = [overlay.index for overlay in overlays if self._changes(overlay)]
        for index in self.active:
            if not blocks.can_encode(graph[index].layout.type):  # a patch makes it f32
                self.patch.setdefault(index, self._old(index))
        self.changes = self._applied(self.patch)
        tensors = self.changes.graph.index.tensors
        seeds = self.changes.affected | {tensors[index].owner for index in self.active}
        self._stale = _downstream(self.changes.graph, seeds)
        self._kept = [self.changes.graph.index.of[t] for t in self.changes.known - self._stale]

    def edited(self, until: int | None = None) -> Trace:
        changes = self._applied(self.patch)
        tensors = changes.graph.index.tensors
        frozen = {owner for owner in changes.buffers if not owner.is_leaf}
        changes.known = frozenset(frozen | {tensors[index] for index in self._kept})
        return self._staged(changes, until, lays=True)

    def unedited(self, until: int | None = None) -> Trace:
        """The same nodes computed in the same way, without the changes.

        So the two differ by the edits alone, and not by how ggnb's sums differ from ggml's.
        """
        pairs = enumerate(zip(self.graph, self.changes.graph, strict=True))
        widened = (index for index, (old, new) in pairs if old.layout != new.layout)
        known = (index for index in widened if self.graph.store.has(self.graph[index]))
        changes = self._applied({index: self._old(index) for index in known})
        kept = (changes.graph.index.tensors[index] for index in self._kept)
        changes.known = frozenset(filter(changes.has_old, kept))
        return self._staged(changes, until, lays=False)

    def _old(self, index: int) -> Array:
        return self.graph.store.strided(self.graph[index]).numpy()

    def _changes(self, overlay: Overlay) -> bool:
        tensor, store = self.graph[overlay.index], self.graph.store
        return not store.has(tensor.owner) or bool(overlay.differing(store.strided(tensor)).any())

    def _applied(self, patch: Mapping[Any, Any]) -> Changes:
        run_until = functools.partial(run, self.graph, backend=self.backend)
        return apply_changes(self.graph, None, patch, run_until)

    def _staged(self, changes: Changes, until: int | None, lays: bool) -> Trace:
        """Stop at each tensor that has overlays, to lay them before anything reads it."""
        graph, last = changes.graph, last_node(changes.graph, until)
        by_owner: dict[Tensor, list[Overlay]] = {}
        for overlay in self.overlays:
            by_owner.setdefault(graph[overlay.index].owner, []).append(overlay)
        for owner in sorted(by_owner, key=lambda t: -1 if t.is_leaf else graph.index.of[t]):
            if not owner.is_leaf and owner not in changes.known:
                if graph.index.of[owner] > last:
                    break
                _compute(changes, graph.index.of[owner], self.backend)
            if lays:
                _lay(changes, owner, by_owner[owner])
        return carry_out(changes, self.backend, Options(), None, last)


def _compute(changes: Changes, last: int, backend: str) -> None:
    store = carry_out(changes, backend, Options(), None, last).store
    owners = (node for node in changes.graph.nodes[: last + 1] if not (node.alias or node.is_leaf))
    new = {t: store.buffer(t) for t in owners if t not in changes.known and store.has(t)}
    changes.given.update(new)
    changes.known |= frozenset(new)


def _lay(changes: Changes, owner: Tensor, overlays: Sequence[Overlay]) -> None:
    buffer, is_own = changes.buffer(owner), False
    for overlay in overlays:
        target = Strided(buffer, changes.graph[overlay.index].layout)
        if overlay.differing(target).any():
            if not is_own:
                buffer = changes.given[owner] = buffer.copy()
                target, is_own = Strided(buffer, target.layout), True
            overlay.lay(overlay.within(target)[0], target)


def _downstream(graph: Graph, owners: Collection[Tensor]) -> set[Tensor]:
    """The nodes that are computed, directly or not, from any of these."""
    reached, found = set(owners), set()
    for node in graph.nodes:
        if not node.alias and not reached.isdisjoint(buffers_used(node)):
            reached.add(node)
            found.add(node)
    return found
