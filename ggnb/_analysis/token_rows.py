"""Which of a tensor's elements belong to which token, so that batches of any size can be compared.

The tokens may lie along one axis, share it with the heads, or be split over two by sequence.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggnb._analysis import caches, topology
from ggnb._analysis.masks import mask_leaves
from ggnb._analysis.tokens import token_leaf
from ggnb._core import Array, Graph, Layout, Store, Tensor, per_graph
from ggnb.ops import _traits as traits


class Digit(NamedTuple):
    """A part of a token's number: a place along `axis`, over `step`, modulo `length`."""

    axis: int
    step: int
    length: int


@dataclass(frozen=True)
class Rows:
    """A tensor as one row for each token. With a single token, it is all one row."""

    ne: tuple[int, ...]
    digits: tuple[Digit, ...]  # the fastest first
    picker: Tensor | None = None  # the leaf that says which tokens are left, as `out_ids` does

    @property
    def count(self) -> int:
        return math.prod(digit.length for digit in self.digits)

    @property
    def shape(self) -> tuple[int, ...]:
        """The `ne` of one row, without ones."""
        left = list(self.ne)
        for digit in self.digits:
            left[digit.axis] //= digit.length
        return tuple(n for n in left if n != 1)

    def tokens(self, store: Store) -> list[int]:
        """Each row's place in the batch."""
        if self.picker is None:
            return list(range(self.count))
        if not store.has(self.picker):
            return []
        return list(store.strided(self.picker).numpy().reshape(-1).tolist())

    def split(self, values: Array) -> Array:
        """A view of contiguous `values` whose leading axes are the digits, the slowest first."""
        lengths, places, size = [], {}, math.prod(self.ne)
        for digit in sorted(self.digits, reverse=True):
            stride = math.prod(self.ne[: digit.axis]) * digit.step
            lengths += [size // (stride * digit.length), digit.length]
            places[digit], size = len(lengths) - 1, stride
        leading = [places[digit] for digit in reversed(self.digits)]
        moved = np.moveaxis(values.reshape(*lengths, size), leading, range(len(leading)))
        return moved if leading else moved[None]

    def index(self, rows: Array) -> tuple[Array, ...]:
        """Where these rows are in what `split` gives."""
        return np.unravel_index(rows, [digit.length for digit in reversed(self.digits)] or [1])

    def take(self, values: Array, rows: Array) -> Array:
        return self.split(values)[self.index(rows)].reshape(len(rows), -1)

    def replaced(self, values: Array, rows: Array, new: Array) -> Array:
        """A copy of `values` with `new` in these rows."""
        result = np.array(values, order="C")
        split, index = self.split(result), self.index(rows)
        split[index] = new.reshape(len(rows), *split.shape[len(index) :])
        return result


@per_graph
def over_cells(graph: Graph) -> frozenset[Tensor]:
    """The KV caches, the masks, and what has an axis of their cells, as attention's scores do."""
    found = {*mask_leaves(graph), *(c.leaf for pool in caches.pools(graph) for c in pool.caches)}
    for node in graph.nodes:
        reached = [owner in found for owner in node.reads]
        summed = node.op in traits.FLASH_ATTENTION or (node.op in traits.PRODUCT and reached[1])
        if (any(reached) or node.over in found) and not summed:
            found.add(node)
    return frozenset(found)


@per_graph
def token_rows(graph: Graph) -> Mapping[Tensor, Rows]:
    """Of the tensors through which the tokens can be followed."""
    if (ids := token_leaf(graph)) is None or ids.ne[0] != ids.layout.size:
        return {}
    found = {leaf: _along(0, leaf) for leaf in graph.leaves if _is_like(leaf, ids)}
    cells = over_cells(graph)
    for node in topology.computed(graph):
        if node.src and node not in cells and (rows := _rows_of(node, found)):
            found[node] = rows
    return found


@per_graph
def logits_of(graph: Graph) -> Tensor | None:
    """The last node with a value for each token of the vocabulary."""
    if (ids := token_leaf(graph)) is None:
        return None
    tables = {(node.src[0] or ids).ne[1:2] for node in topology.consumers(graph)[ids]}
    rows = token_rows(graph)
    return next(
        (n for n in topology.working(graph)[::-1] if n in rows and rows[n].shape in tables), None
    )


def _is_like(leaf: Tensor, ids: Tensor) -> bool:
    return leaf.layout.type.integer and leaf.ne == ids.ne


def _along(axis: int, tensor: Tensor, picker: Tensor | None = None) -> Rows:
    length = tensor.ne[axis]
    return Rows(tensor.ne, (Digit(axis, 1, length),) if length > 1 else (), picker)


def _rows_of(node: Tensor, found: Mapping[Tensor, Rows]) -> Rows | None:
    sources = [found.get(source) if source else None for source in node.src]
    if node.op in traits.VIEW:
        owner = node.reads[0]
        if owner is None or owner not in found or not owner.layout.contiguous:
            return None
        return _viewed(found[owner], node.layout)
    if node.op in traits.COPY:
        return sources[0] and _viewed(sources[0], Layout.dense(node.layout.type, node.ne))
    if node.op in traits.LOOKUP:
        table, ids = sources[0], node.src[1]
        if table and ids and ids.is_leaf and table.shape == node.ne[:1] and not table.picker:
            return _along(1, node, ids)
        return _moved(sources[1], node, (1, 2, 3, 3))
    if node.op in traits.FLASH_ATTENTION:
        return _moved(sources[0], node, (0, 2, 1, 3))
    if node.op in traits.PRODUCT:
        return _moved(sources[1], node) or _weighed(node, found)
    # A source of another shape may fit by chance, where an axis is as long as the batch.
    read = filter(None, (sources[slot] for slot in topology.read_slots(node)))
    options = (_moved(rows, node) for rows in sorted(read, key=lambda rows: rows.ne != node.ne))
    return next(filter(None, options), None)


def _weighed(node: Tensor, found: Mapping[Tensor, Rows]) -> Rows | None:
    """Attention's sum over the cells has the rows of the queries behind its weights."""
    weights = node.reads[1]
    while weights and weights.reads and weights.op not in traits.PRODUCT:
        weights = weights.reads[0]
    if weights is None or weights.op not in traits.PRODUCT or weights.ne[1:] != node.ne[1:]:
        return None
    queries = weights.src[1] if weights.src else None  # a text may lack the sources
    return _moved(found.get(queries or weights), node)


def _moved(source: Rows | None, node: Tensor, axes: tuple[int, ...] = (0, 1, 2, 3)) -> Rows | None:
    """The same rows in a node that has the source's axes at `axes`."""
    if source is None or any(node.ne[axes[d.axis]] != source.ne[d.axis] for d in source.digits):
        return None
    return Rows(node.ne, tuple(d._replace(axis=axes[d.axis]) for d in source.digits), source.picker)


def _viewed(owner: Rows, layout: Layout) -> Rows | None:
    """The rows of a contiguous tensor in another layout, if that holds them all."""
    digits = []
    for digit in owner.digits:
        start = math.prod(owner.ne[: digit.axis]) * digit.step
        end = start * digit.length
        for axis in sorted(range(4), key=layout.nb.__getitem__):
            step = layout.nb[axis] // layout.type.size * (layout.type.block if axis else 1)
            stop = min(end, step * layout.ne[axis])
            if 0 < step <= start < stop and not (start % step or stop % start):
                if step * layout.ne[axis] % stop:
                    return None
                digits.append(Digit(axis, start // step, stop // start))
                start = stop
        if start != end:
            return None
    return Rows(layout.ne, tuple(digits), owner.picker)
