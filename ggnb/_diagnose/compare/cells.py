"""A replay's KV caches. Each cell holds the K and V that follow from the reference's values."""

import contextlib
import copy
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._analysis import tokens, topology
from ggnb._analysis.caches import Cache
from ggnb._analysis.contexts import key_of
from ggnb._analysis.masks import mask_leaves
from ggnb._core import Array, Error, Tensor
from ggnb._diagnose.compare.buffers import Overlay
from ggnb._diagnose.compare.replay import Edits, Replay, Segment
from ggnb.ops import _traits as traits


class Entry(NamedTuple):
    """A token in its context."""

    context: int  # a hash of the ids up to its own
    id: int
    position: int


Cells = Mapping[int, Entry]


class Shelf:
    """The K and V that replays have made, by context. It keeps as many as the caches have cells."""

    def __init__(self) -> None:
        self._values: dict[Hashable, dict[int, Array]] = {}
        self._held: dict[Hashable, dict[int, int]] = {}

    def of(self, cache: Cache) -> dict[int, Array]:
        return self._values.setdefault(key_of(cache.leaf), {})

    def hold(self, cache: Cache, contexts: Mapping[int, int]) -> None:
        """Note the context that each of these cells has now."""
        self._held.setdefault(key_of(cache.leaf), {}).update(contexts)

    def tidy(self) -> None:
        for key, values in self._values.items():
            for context in values.keys() - self._held.get(key, {}).values():
                del values[context]


class Filling:
    """Gives a replay one of its caches.

    What the shelf lacks was restored or shifted. For those tokens, the nodes that write the cache
    are replayed a batch at a time, under the same edits as for the evaluation's own.

    written: the cell of each row of the batch.
    old: the other cells to fill.
    rows: by context, the reference's row.
    """

    def __init__(
        self,
        replay: Replay,
        cache: Cache,
        shelf: Shelf,
        written: Array,
        old: Cells,
        rows: Mapping[int, int],
    ) -> None:
        self.replay, self.cache, self.shelf = replay, cache, shelf
        self.written, self.old, self.rows = written, old, rows
        self._known = shelf.of(cache)
        self._lacking = list(dict.fromkeys(e for e in old.values() if e.context not in self._known))
        self._derived: dict[int, Array] = {}  # without further edits
        replay.leaves[cache.leaf] = self._buffer
        if self._lacking:
            replay.edited[cache.leaf] = self._edited

    def shelve(self, own: Cells, again: bool) -> None:
        """own: the batch's tokens by row. again: the replay may have been repaired on the way."""
        known, cells = self._known, dict(self.old)
        with contextlib.suppress(Error):
            if self._lacking and (again or not self._derived):
                self._derived = self._derive({}, ())
            known |= self._derived
            values = self._written(copy.copy(self.replay), {}, ())
            known |= {entry.context: values[row] for row, entry in own.items()}
        cells |= {int(self.written[row]): entry for row, entry in own.items()}
        self.shelf.hold(self.cache, {cell: entry.context for cell, entry in cells.items()})
        # The replay may be shown later, when the shelf and the reference have moved on.
        self.old = {cell: entry for cell, entry in self.old.items() if entry.context in known}
        self._known = {entry.context: known[entry.context] for entry in self.old.values()}
        self._lacking = []

    def _buffer(self) -> Array:
        if self._lacking and (self.replay.edits or not self._derived):
            self._derived = self._derive({}, ())
        return self._filled(self._derived)

    def _edited(self, edits: Edits, through: Collection[Tensor]) -> Array | None:
        if edits.keys().isdisjoint(Segment(self.replay, self.cache.write, through).nodes):
            return None
        return self._filled(self._derive(edits, through))

    def _filled(self, derived: Mapping[int, Array]) -> Array:
        buffer = np.zeros(self.cache.leaf.layout.size)
        if self.old:
            contexts = (entry.context for entry in self.old.values())
            values = [derived[c] if c in derived else self._known[c] for c in contexts]
            by_cell(self.cache, buffer)[np.divmod(list(self.old), self.cache.size)] = values
        return buffer

    def _derive(self, edits: Edits, through: Collection[Tensor]) -> dict[int, Array]:
        count = len(self.written)
        found: dict[int, Array] = {}
        edge = Segment(self.replay, self.cache.write, through).edge
        has_rows = all(entry.context in self.rows for entry in self._lacking)
        if not has_rows or not all(map(self._is_free, edge)):
            raise Error("what its cache holds does not follow from the reference.")
        for first in range(0, len(self._lacking), count):
            some = self._lacking[first : first + count]
            other = self._for_tokens(some + some[-1:] * (count - len(some)), edge)
            values = self._written(other, edits, through)
            found |= {entry.context: values[row] for row, entry in enumerate(some)}
        return found

    def _is_free(self, owner: Tensor) -> bool:
        """Whether an input of the writing nodes can be had for any token."""
        if not owner.is_leaf:
            return owner in self.replay.for_rows
        graph, write = self.replay.graph, self.cache.write
        if owner.layout.type.integer and "weight" not in owner.flags:
            own = write.reads[1] if write.op in traits.SCATTER else None
            return owner in (tokens.token_leaf(graph), tokens.position_leaf(graph), own)
        other_cache = owner in topology.caches(graph) and owner is not self.cache.leaf
        return not other_cache and owner not in mask_leaves(graph)

    def _for_tokens(self, some: Sequence[Entry], edge: Sequence[Tensor]) -> Replay:
        replay, other = self.replay, copy.copy(self.replay)
        rows = np.array([self.rows[entry.context] for entry in some])
        other.fixed = {node: replay.for_rows[node](rows) for node in edge if not node.is_leaf}
        other.leaves = dict(replay.leaves)
        for leaf in filter(lambda owner: owner.is_leaf and owner.layout.type.integer, edge):
            if leaf is self._tokens:
                other.give(leaf, np.array([entry.id for entry in some]))
            elif leaf is self._positions:
                # A multimodal RoPE has several positions for each token, and for text one is 0.
                told = replay.value(leaf).reshape(-1, len(some))
                counting = (told == told[0]).all(axis=1, keepdims=True)
                other.give(leaf, np.where(counting, [e.position for e in some], told).reshape(-1))
        return other

    @functools.cached_property
    def _tokens(self) -> Tensor | None:
        return tokens.token_leaf(self.replay.graph)

    @functools.cached_property
    def _positions(self) -> Tensor | None:
        return tokens.position_leaf(self.replay.graph)

    def _written(self, replay: Replay, edits: Edits, through: Collection[Tensor]) -> Array:
        """What each row of the batch writes. `replay` is a copy, which loses its cache."""
        cache = self.cache
        replay.leaves, replay.edited = dict(replay.leaves), {}
        replay.give(cache.leaf, np.zeros(0))
        segment = Segment(replay, cache.write, through)
        result = None if segment.obstacle else segment.run(edits)
        if result is None or isinstance(result, Tensor):
            raise Error("what its cache holds cannot be replayed.")
        buffer = np.zeros(cache.leaf.layout.size)
        if isinstance(result, Overlay):
            buffer[result.places] = result.values
        else:
            buffer[:] = result
        return by_cell(cache, buffer)[np.divmod(self.written, cache.size)]


def by_cell(cache: Cache, buffer: Array) -> Array:
    """A view of a cache's flat buffer, by stream and cell."""
    if cache.transposed:
        return buffer.reshape(-1, cache.width, cache.size).swapaxes(1, 2)
    return buffer.reshape(-1, cache.size, cache.width)
