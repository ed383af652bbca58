"""What a trace tells of a tensor, be it every value, statistics, or a log's corners and sum."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ggnb._core import Array, Corners, Layout, Stats, Strided, Tensor, Trace
from ggnb._diagnose.isolate import dense
from ggnb._diagnose.pieces import chunks, distinct_rows
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS


class Element(NamedTuple):
    at: tuple[int, ...]  # four, in NumPy's order
    value: float


class Seen(NamedTuple):
    """`low` and `high` are over the finite values. From a log, the counts are lower bounds."""

    nan: int
    pos_inf: int
    neg_inf: int
    low: float
    high: float
    values: Strided | Corners | None = None
    rows: Array | None = None  # the rows of a cache that `values` holds
    sure: bool = True  # False if it may miss values, or cover some that are not the tensor's

    @property
    def bad(self) -> int:
        """How many values could not belong to a mask."""
        return self.nan + self.pos_inf

    @property
    def dirty(self) -> int:
        return self.bad + self.neg_inf

    @property
    def worst(self) -> float:
        if self.nan:
            return math.nan
        return math.inf if self.pos_inf else -math.inf

    @property
    def peak(self) -> float:
        return 0.0 if math.isnan(self.low) else max(-self.low, self.high)

    def find(self, test: Callable[[Array], Array]) -> Element | None:
        """The first known element that passes `test`."""
        if isinstance(self.values, Corners):
            at = np.argwhere(test(self.values.values))
            if not at.size:
                return None
            index = tuple(int(axis[i]) for axis, i in zip(self.values.indices, at[0], strict=True))
            return Element(index, float(self.values.values[tuple(at[0])]))
        if self.values is None:
            return None
        for start, chunk in chunks(self.values):
            if (found := test(chunk)).any():
                first = np.unravel_index(found.argmax(), found.shape)
                a, b, row, c = (int(i) + at for i, at in zip(first, start[::-1], strict=True))
                row = row if self.rows is None else int(self.rows[row])
                return Element((a, b, row, c), float(chunk[first]))
        return None

    def first_dirty(self) -> Element | None:
        """The first NaN or +Inf, or the first -Inf if there is nothing worse."""
        return self.find((lambda x: ~(x < np.inf)) if self.bad else np.isneginf)

    def largest(self) -> Element | None:
        return self.find(lambda x: np.isfinite(x) & (np.abs(x.astype(np.float64)) >= self.peak))


NOTHING = Seen(0, 0, 0, math.nan, math.nan)


class Evidence:
    """One trace's tensors. `weights` carries what was seen of the model to the next evaluation."""

    def __init__(self, trace: Trace, weights: dict[Any, Seen | None]) -> None:
        self.trace, self._store, self._weights = trace, trace.store, weights
        self._results: dict[Any, Seen | None] = {}

    def result(self, tensor: Tensor) -> Seen | None:
        """A leaf, or what a node wrote; None if nothing is known of it."""
        weight = "weight" in tensor.flags and tensor.name and tensor.is_leaf
        known = self._weights if weight else self._results
        key = (tensor.name, tensor.layout) if weight else tensor
        if key not in known:
            seen = self.in_full(tensor)
            known[key] = seen._replace(values=None) if seen else None  # they may be a large copy
        return known[key]

    def operand(self, node: Tensor, slot: int, *, values: bool = False) -> Seen | None:
        """Source `slot` as `node` read it. Ask for `values` to search them."""
        source, owner = node.src[slot], node.reads[slot]
        if source is None or owner is None or not source.layout.size:
            return NOTHING
        if source.layout.type.id < 0:
            return None
        whole = source.layout == owner.layout and owner.over is None and not _unwritten(owner)
        if whole and not values and not self._store.stray_writes():
            return self.result(owner)
        if operand := self._store.operand(node, slot):
            return _of_stats(operand.stats(), operand)
        if source.owner is owner and (seen := self.in_full(source)):
            return seen._replace(sure=False) if owner.over else seen
        seen = self.result(owner)
        return seen._replace(values=None, sure=False) if seen else None

    def in_full(self, tensor: Tensor) -> Seen | None:
        """As `result`, with whatever values there are to search."""
        if not tensor.layout.size:
            return NOTHING
        if tensor.layout.type.id < 0:
            return None
        if self._store.has(tensor.owner):
            values, rows = self._written(tensor)
            return _of_stats(values.stats(), values)._replace(rows=rows)
        if stats := self._store.stats(tensor):
            return NOTHING if _unwritten(tensor) else _of_stats(stats, None)
        corners = self._store.corners(tensor)
        return None if corners is None else _of_corners(corners)

    def _written(self, node: Tensor) -> tuple[Strided, Array | None]:
        """The result, without the memory that the node left as it was."""
        result = self._store.strided(node)
        if node.op in traits.SCATTER and not node.opaque and (ids := self._store.operand(node, 1)):
            rows = distinct_rows(ids, node.ne[1])
            if rows is not None:
                return dense(result.elements()[:, :, rows], result.layout.type), rows
        if gap := _unwritten(node):
            values = result.numpy().copy()
            values.reshape(-1)[gap] = 0
            return dense(values), None
        return result, None


def source_of(node: Tensor, slot: int) -> Tensor:
    source = node.src[slot]
    assert source is not None
    return source


def index_in(owner: Layout, view: Layout, index: tuple[int, ...]) -> tuple[int, ...] | None:
    """An index into a view as one into its owner, if the owner is plainly laid out."""
    if view == owner:
        return index
    if view.type != owner.type or not owner.contiguous:
        return None
    block, within = divmod(index[3], view.type.block)
    steps = zip((block, *index[2::-1]), view.nb, strict=True)
    byte = view.offset - owner.offset + sum(i * step for i, step in steps)
    flat = byte // view.type.size * view.type.block + within
    if not 0 <= flat < owner.size:
        return None
    return tuple(map(int, np.unravel_index(flat, owner.ne[::-1])))


def _unwritten(node: Tensor) -> slice | None:
    op = None if node.opaque else OPS.get(node.op)
    gap = op.unwritten(node) if op and op.unwritten else None
    return gap if gap and range(node.layout.size)[gap] else None


def _of_stats(stats: Stats, values: Strided | None) -> Seen:
    return Seen(stats.nan, stats.pos_inf, stats.neg_inf, stats.min, stats.max, values)


def _of_corners(corners: Corners) -> Seen:
    """The sum shows what the corners hide: NaN, or an infinity of either sign."""
    values = np.asarray(corners.values, np.float64)
    total = 0.0 if corners.sum is None else corners.sum
    finite = values[np.isfinite(values)]
    pos_inf = int(np.isposinf(values).sum()) or int(total == math.inf)
    neg_inf = int(np.isneginf(values).sum()) or int(total == -math.inf)
    nan = int(np.isnan(values).sum()) or int(math.isnan(total) and not (pos_inf and neg_inf))
    low, high = (finite.min(), finite.max()) if finite.size else (math.nan, math.nan)
    sure = corners.sum is not None and corners.sum_is_whole is not False
    return Seen(nan, pos_inf, neg_inf, float(low), float(high), corners, sure=sure)
