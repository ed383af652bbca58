"""Where a graph keeps what it knows of earlier tokens: KV caches and recurrent states.

A cache has one *cell* for each token, or for a recurrent state one for each sequence. Where it is
split into streams, the cells are numbered through all of them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._analysis import topology
from ggnb._analysis.masks import hidden, mask_slot
from ggnb._core import Array, Bytes, Graph, Layout, Store, Strided, Tensor, per_graph
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS


class Cache(NamedTuple):
    leaf: Tensor
    write: Tensor  # the node that fills this evaluation's cells
    reader: Tensor
    read: Tensor  # the version that `reader` finds
    width: int  # values in a cell
    transposed: bool = False  # then the cells lie along the fastest axis, as V's may

    @property
    def capacity(self) -> int:
        return self.leaf.layout.size // self.width

    @property
    def size(self) -> int:
        """The cells in one stream."""
        return self.leaf.ne[1] if self.leaf.ne[0] == self.width else self.capacity

    def contents(self, store: Store, version: Tensor, cells: Array) -> Bytes:
        """The bytes of each cell, as a row."""
        return self._rows(store.buffer(version), cells)

    def left(self, store: Store, cells: Array) -> Bytes:
        """Their `contents` as the next evaluation will find them, which fusion may change."""
        real = store.left_in_memory(self.write)
        return self._rows(store.buffer(self.write) if real is None else real, cells)

    def _rows(self, buffer: Bytes, cells: Array) -> Bytes:
        buffer = buffer[: self.leaf.layout.end]
        if not self.transposed:
            return buffer.reshape(self.capacity, -1)[cells]
        elements = buffer.view(f"u{self.leaf.layout.type.size}").reshape(-1, self.width, self.size)
        rows = elements[cells // self.size, :, cells % self.size]
        return np.ascontiguousarray(rows).view(np.uint8)

    def values(self, store: Store, version: Tensor, cells: Array) -> Array:
        layout = Layout.dense(self.leaf.layout.type, (self.width, len(cells)))
        rows = Strided(self.contents(store, version, cells).reshape(-1), layout).numpy()
        return rows.reshape(len(cells), self.width).astype(np.float32)

    def written(self, store: Store) -> Array | None:
        """The cell that each token goes to; -1 for a token whose values do not make up one."""
        layout, tokens = self.write.layout, _source(self.write).layout.size // self.width
        start = layout.offset // layout.type.size * layout.type.block
        if self.write.op in traits.COPY:
            firsts = start + np.arange(tokens) * (1 if self.transposed else self.width)
            return self._cells(firsts)
        if (indices := store.operand(self.write, 1)) is None:
            return None
        places = start + indices.numpy().reshape(tokens, -1).astype(np.int64) * layout.ne[0]
        whole = (np.diff(places) == (self.size if self.transposed else layout.ne[0])).all(axis=1)
        return np.where(whole, self._cells(places[:, 0]), -1)

    def _cells(self, firsts: Array) -> Array:
        """The cells whose first values are at these places."""
        stream, place = np.divmod(firsts, self.size * self.width)
        cell, rest = (
            (place, place // self.size) if self.transposed else np.divmod(place, self.width)
        )
        inside = (rest == 0) & (firsts >= 0) & (firsts < self.leaf.layout.size)
        return np.where(inside, stream * self.size + cell, -1)


class Pool(NamedTuple):
    """Caches that share their cells: the K and V of every layer that attends under one mask."""

    caches: tuple[Cache, ...]
    attention: Tensor  # the first node to do so
    mask: Tensor
    first: int  # the cell of the mask's first column

    @property
    def tokens(self) -> int:
        return _queries(self.attention)

    def attended(self, row: int) -> range:
        """The cells that a token's row of the mask is about."""
        start = self.first + self.caches[0].size * (row // (self.tokens // self.mask.ne[3]))
        return range(start, start + self.mask.ne[0])

    def seen(self, store: Store) -> list[Array]:
        """For each token, the cells that the mask lets it see."""
        streams = self.mask.ne[3]
        shown = ~hidden(store.strided(self.mask).numpy()[:, 0, : self.tokens // streams])
        starts = self.first + self.caches[0].size * np.arange(streams)
        return [
            at + np.flatnonzero(row) for at, rows in zip(starts, shown, strict=True) for row in rows
        ]


@per_graph
def pools(graph: Graph) -> Sequence[Pool]:
    """A cache that is read under several masks belongs to the first."""
    found: dict[Tensor, Pool] = {}
    taken: set[Tensor] = set()
    if not topology.caches(graph):  # nor has a log any, which shows only two sources of a node
        return []
    for node in (node for node in topology.working(graph) if node.op in traits.ATTENTION):
        mask, taking = _given_mask(node), operands(graph, node)
        caches = [_attended(reader, slot, _queries(node)) for reader, slot in taking]
        if mask is None or not caches or not (keys := caches[0]) or keys.leaf in taken:
            continue
        view, cell = _source(*taking[0]).layout, keys.leaf.layout.end // keys.capacity
        fits = view.ne[1::2] == mask.ne[::3] and view.nb[1] == cell and mask.ne[2] == 1
        if fits and view.type == keys.leaf.layout.type:
            pool = found.setdefault(mask, Pool((), node, mask, view.offset // cell))
            new = {c.leaf: c for c in caches if c and c.capacity == keys.capacity}
            found[mask] = pool._replace(caches=(*pool.caches, *new.values()))
            taken.update(new)
    return list(found.values())


def pool_of(graph: Graph, attention: Tensor) -> Pool | None:
    """The pool whose cells an attention's columns are."""
    mask = _given_mask(attention)
    return next((pool for pool in pools(graph) if pool.mask is mask), None)


def unfollowed(graph: Graph) -> list[Tensor]:
    """The caches that are in no pool and no recurrent state, such as a sparse attention's index."""
    followed = {c.leaf for some in (*(p.caches for p in pools(graph)), states(graph)) for c in some}
    return [leaf for leaf in topology.caches(graph) if leaf not in followed]


@per_graph
def states(graph: Graph) -> Sequence[Cache]:
    """The recurrent states. Their reader picks one cell for each sequence of the batch."""
    found = []
    for leaf, last in topology.caches(graph).items():
        versions = [last]
        while versions[-1].over:
            versions.append(versions[-1].over)
        users = ((n, v) for v in versions[::-1] for n in topology.consumers(graph).get(v, ()))
        picking = ((n, v) for n, v in users if n.reads[0] is v and state_indices(n))
        reader, read = next(picking, (None, None))
        if reader and read and last.op in traits.COPY and last.layout.contiguous:
            slot, cells = state_indices(reader)[0]
            width = _source(reader).layout.size // cells
            if last.layout.size == width * _source(reader, slot).layout.size:
                found.append(Cache(leaf, last, reader, read, width))
    return found


def state_indices(node: Tensor) -> list[tuple[int, int]]:
    """The slot in which a node takes the indices of cells, and how many cells there are."""
    op = None if node.opaque or node.op in traits.WRITE else OPS.get(node.op)
    return list(op.indices(node).items()) if op and op.indices else []


def rotation_of(cache: Cache) -> Tensor | None:
    """The RoPE that turned a cache's keys before they were written."""
    return next((n for n in _upstream(cache.write.reads[0]) if n.op in traits.ROTATION), None)


@per_graph
def shifts(graph: Graph) -> Sequence[tuple[Tensor, Tensor]]:
    """Each RoPE that turns the keys of a cache where they lie, with that cache's leaf."""
    found = []
    for leaf, last in topology.caches(graph).items():
        behind = list(_upstream(last))
        turning = (n for n in behind if n.op in traits.ROTATION and leaf in _upstream(n.reads[0]))
        found += [(node, leaf) for node in turning][:1]
    return found


def _upstream(owner: Tensor | None) -> Iterator[Tensor]:
    """What a tensor is made from, back to the products with the model's weights."""
    stack, seen = [owner], set()
    while stack:
        if (node := stack.pop()) and node not in seen:
            seen.add(node)
            yield node
            weight = topology.leaf_behind(node, 0) if node.op in traits.PRODUCT else None
            if node.op not in traits.ATTENTION and not (weight and "input" not in weight.flags):
                stack += [node.reads[slot] for slot in topology.read_slots(node)]


def _given_mask(attention: Tensor) -> Tensor | None:
    """The mask that the program gave. Sparse attention hides more cells by a mask made from it."""
    slot = mask_slot(attention) or 0
    if slot >= len(attention.src) or (mask := attention.src[slot]) is None:
        return None
    if leaf := topology.leaf_behind(attention, slot):
        return leaf
    owners = [attention.reads[slot]]
    while owners and (owner := owners.pop(0)):
        if "input" in owner.flags and owner.ne == mask.ne and not owner.layout.type.integer:
            return owner
        if owner.op in traits.CARRIES_MASK:
            owners += [x for x in topology.inputs_of(owner) if x.layout.size == mask.layout.size]
    return None


def _queries(attention: Tensor) -> int:
    _, tokens, _, streams = _source(attention).ne
    return tokens * streams


def operands(graph: Graph, attention: Tensor) -> list[tuple[Tensor, int]]:
    """The nodes and slots by which attention takes its keys, and its values."""
    if attention.op in traits.FLASH_ATTENTION:
        return [(attention, 1), (attention, 2)]
    scores = attention.reads[0]
    while scores and (scores.op in traits.ELEMENTWISE or scores.op in traits.COPY):
        scores = scores.reads[0]
    if scores is None or scores.op not in traits.PRODUCT:
        return []
    after = topology.consumers(graph).get(attention, ())
    return [
        (scores, 0),
        *((n, 0) for n in after if n.op in traits.PRODUCT and n.reads[1] is attention),
    ]


def _attended(reader: Tensor, slot: int, tokens: int) -> Cache | None:
    write = reader.reads[slot]
    while write and write.op in traits.COPY and not write.over:
        write = write.reads[0]
    if write is None or write.op not in traits.TRANSFER or not write.over or not write.over.is_leaf:
        return None
    leaf, (width, rest) = write.over, divmod(_source(write).layout.size, tokens)
    if rest or not width or leaf.layout.size % width or width % leaf.layout.type.block:
        return None
    transposed = write.ne[0] < width if write.op in traits.SCATTER else not write.layout.contiguous
    cache = Cache(leaf, write, reader, write, width, transposed)
    if transposed and write.op in traits.COPY and write.nb[1] != cache.size * leaf.layout.type.size:
        return None  # the leaf holds other layers too, so its cells lie otherwise
    return cache if leaf.layout.contiguous else None


def _source(node: Tensor, slot: int = 0) -> Tensor:
    source = node.src[slot]
    assert source is not None
    return source
