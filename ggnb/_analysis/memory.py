"""What each cell of a pool of caches holds, as far as the evaluations so far have shown."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggnb._analysis.caches import Cache
from ggnb._analysis.layers import layers
from ggnb._core import Array, Bytes, Trace

_REMEMBERED = 2**14  # cells' contents, by which a copy of one is recognised
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio


@dataclass(eq=False, slots=True)
class Token:
    """One token, as a run computed it once."""

    id: int | None  # None for an embedding, or a restored cell that could not be told
    position: int  # when it was computed
    parent: "Token | None" = field(repr=False)  # the one before it in its sequence
    evaluation: int | None = None
    row: int | None = None  # in its evaluation's batch; None if it was restored
    sequence: int = 0  # its parent's, unless another token continued that first
    continued: bool = False
    # Equal for the tokens that a healthy model gives equal values, in any run and any batch.
    context: int = field(init=False)

    def __post_init__(self) -> None:
        own = id(self) if self.id is None else self.id
        self.context = hash((own, self.position, self.parent.context if self.parent else 0))

    def lineage(self) -> list["Token"]:
        """Its sequence up to itself, with the tokens that a shift has dropped since."""
        found = [self]
        while found[-1].parent:
            found.append(found[-1].parent)
        return found[::-1]


class Change(NamedTuple):
    """A cell in which only some of the caches still hold what was written."""

    cell: int
    token: Token
    caches: list[Cache]  # the others


class Memory:
    def __init__(self, caches: Sequence[Cache]) -> None:
        count = caches[0].capacity
        self.size = caches[0].size  # of one stream
        self.tokens: dict[int, Token] = {}
        # The cells that tokens had until they were written over, by token and stream.
        self.evicted: OrderedDict[tuple[Token, int], int] = OrderedDict()
        self.positions = np.zeros(count, np.int64)  # after any shifts
        self.moved = np.zeros(count, bool)  # by a shift
        self.contexts = np.zeros((count, 2), np.int64)  # the token's, and its parent's
        self.hashes = np.zeros((count, len(caches)), np.uint64)  # 0 for zeros, or unknown
        self._earlier: OrderedDict[bytes, tuple[Token, int, bool]] = OrderedDict()

    def put(self, cell: int, token: Token, position: int, moved: bool = False) -> None:
        self.tokens[cell], self.positions[cell], self.moved[cell] = token, position, moved
        self.contexts[cell] = token.context, token.parent.context if token.parent else 0

    def vacate(self, cells: Array) -> dict[int, Token]:
        """Take the tokens out of cells that are written again."""
        found = {cell: self.tokens.pop(cell) for cell in {*cells.tolist()} & self.tokens.keys()}
        self.evicted.update({(token, cell // self.size): cell for cell, token in found.items()})
        while len(self.evicted) > _REMEMBERED:
            self.evicted.popitem(last=False)
        return found

    def hold(self, cells: Array, hashes: Array | None) -> None:
        """Note the contents of cells that have their tokens."""
        self.hashes[cells] = 0 if hashes is None else hashes
        for cell in cells.tolist():
            if self.hashes[cell].any():
                entry = self.tokens[cell], int(self.positions[cell]), bool(self.moved[cell])
                self._earlier[self.hashes[cell].tobytes()] = entry
        while len(self._earlier) > _REMEMBERED:
            self._earlier.popitem(last=False)

    def revisit(
        self, trace: Trace, caches: Sequence[Cache], cells: Array, now: Array | None
    ) -> Iterator[Change]:
        """Take in what was done to these cells outside any graph. `now` are their hashes.

        A copy of a cell gets that cell's token. A cell that is new throughout loses its token.
        """
        if now is None:
            return
        same = now == self.hashes[cells]
        # The first layer's cells follow from the token and position alone, so others have them too.
        layer = [layers(trace.graph)[trace.graph.index.of[cache.write]] for cache in caches]
        telling = np.array([own != layer[0] or len(set(layer)) == 1 for own in layer])
        for place in np.flatnonzero(~same.all(axis=1)):
            cell = int(cells[place])
            if copied := self._earlier.get(now[place].tobytes()):
                self.put(cell, *copied)
            elif cell in self.tokens and (same[place] & telling & (now[place] != 0)).any():
                changed = list(itertools.compress(caches, ~same[place]))
                yield Change(cell, self.tokens[cell], changed)
            elif self.hashes[cell].any():
                self.tokens.pop(cell, None)
            self.hashes[cell] = now[place]


def hashes_of(trace: Trace, caches: Sequence[Cache], cells: Array, *, after: bool) -> Array | None:
    """By cell and cache, as the readers found them or `after` the writes; None if not recorded."""
    versions = [cache.write if after else cache.read for cache in caches]
    if not all(map(trace.store.has, versions)):
        return None
    store = trace.store
    rows = (c.left(store, cells) if after else c.contents(store, c.read, cells) for c in caches)
    return np.stack([hashed(some) for some in rows], axis=1)


def hashed(rows: Bytes) -> Array:
    """64 bits for each row, which are 0 for a row of zeros of either sign."""
    words = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 8))).view(np.uint64)
    factors = (2 * np.arange(words.shape[1], dtype=np.uint64) + 1) * _ODD
    mixed = (words ^ (words >> 31)) * factors
    sums = (mixed ^ (mixed >> 29)).sum(axis=1)
    return np.where((words & np.uint64(0x7FFF7FFF7FFF7FFF)).any(axis=1), sums | 1, 0)
