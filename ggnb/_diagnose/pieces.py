"""A large node as several small ones, each with its part of the result."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._core import Array, Four, Layout, Strided, four
from ggnb._diagnose.isolate import Isolated, dense, part
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS
from ggnb.ops._sorting import ARGMAX

BUDGET = 2**21  # elements in the largest array of a piece


class Piece(NamedTuple):
    node: Isolated
    result: Strided
    start: Four = (0, 0, 0, 0)  # where `result` lies in the whole result, by ggml's axes
    rows: Array | None = None  # or, for a write into a cache, which of its rows these are

    def place(self, index: Sequence[int]) -> tuple[int, ...]:
        """An index into this piece's result as one into the whole, both in NumPy's order."""
        whole = [int(i) + start for i, start in zip(index, self.start[::-1], strict=True)]
        if self.rows is not None:
            whole[2] = int(self.rows[whole[2]])
        return tuple(whole)


class _Cut(NamedTuple):
    """Along the result's `axis`, and each slot's axis in `slots`, at multiples of `step`."""

    axis: int
    slots: Mapping[int, int]
    size: int  # of the largest array that the cut makes smaller
    step: int = 1


def pieces(
    node: Isolated, result: Strided, budget: int = BUDGET, patched: Array | None = None
) -> Iterator[Piece]:
    """Parts that together make up the node, within `budget` where its op can be divided.

    With `Store.patched`, a whole cache need not be searched for the rows that a write changed.
    """
    whole = Piece(node, result)
    if node.op in traits.SCATTER:
        whole = _touched_rows(node, result, patched)
    elif node.op in traits.LOOKUP:
        whole = Piece(_read_rows(node), result)
    waiting = [whole]
    while waiting:
        piece = waiting.pop()
        ne = piece.result.layout.ne
        cut = next((c for c in _cuts(piece) if c.size > budget and ne[c.axis] > c.step), None)
        if cut is None:
            yield piece._replace(node=_used_experts(piece.node, budget))
            continue
        length = max(ne[cut.axis] // math.ceil(cut.size / budget) // cut.step, 1) * cut.step
        starts = reversed(range(0, ne[cut.axis], length))
        waiting += [_part(piece, cut, start, min(start + length, ne[cut.axis])) for start in starts]


def within(node: Isolated, result: Strided, start: Sequence[int], ne: Sequence[int]) -> Piece:
    """The smallest piece that holds a box of the result, given on ggml's axes."""
    piece = Piece(node, result)
    for cut in _cuts(piece):
        first, length = start[cut.axis], ne[cut.axis]
        if length < result.layout.ne[cut.axis] and first % cut.step == length % cut.step == 0:
            piece = _part(piece, cut, first, first + length)
    return piece


def portions(tensor: Strided, budget: int = BUDGET) -> Iterator[tuple[Four, Strided]]:
    """A tensor in order, a bounded part at a time, each with its start on ggml's axes."""
    waiting: list[tuple[Four, Strided]] = [((0, 0, 0, 0), tensor)]
    while waiting:
        start, piece = waiting.pop()
        type, ne, _, _ = piece.layout
        axis = max((axis for axis in range(4) if ne[axis] > 1), default=0)
        if piece.layout.size <= budget or (axis == 0 and type.quantised):
            yield start, piece
            continue
        half = ne[axis] // 2
        waiting.append((_moved(start, axis, half), part(piece, axis, half, ne[axis])))
        waiting.append((start, part(piece, axis, 0, half)))


def chunks(tensor: Strided) -> Iterator[tuple[Four, Array]]:
    """`portions`, decoded."""
    return ((start, piece.numpy()) for start, piece in portions(tensor))


def _moved(start: Four, axis: int, by: int) -> Four:
    return four([at + by if a == axis else at for a, at in enumerate(start)])


def _part(piece: Piece, cut: _Cut, start: int, stop: int) -> Piece:
    node, length = piece.node, piece.result.layout.ne[cut.axis]
    parts = {}
    for slot, axis in cut.slots.items():
        if operand := node.get(slot):
            share = max(length // operand.layout.ne[axis], 1)  # query heads to one cache head
            parts[slot] = part(operand, axis, start // share, stop // share)
    origin = _moved(piece.start, cut.axis, start)
    return Piece(node.with_operands(parts), part(piece.result, cut.axis, start, stop), origin)


def _cuts(piece: Piece) -> Iterator[_Cut]:
    node, (_, ne, _, _) = piece.node, piece.result.layout
    operands = {slot: operand.layout for slot, operand in enumerate(node.operands) if operand}
    size = math.prod(ne)
    if _is_routed(node):
        yield _Cut(0, {0: 1}, _used_size(node))
        yield _Cut(2, {1: 2, 2: 1}, max(size, operands[1].size))
    elif node.op in traits.PRODUCT:
        yield _Cut(0, {0: 1}, operands[0].size)
        yield _Cut(1, {1: 1}, max(size, operands[1].size))
    elif node.op in traits.FLASH_ATTENTION:
        cache_heads = operands[1].ne[2]
        heads_alike = not node.params["max_bias"] and (3 not in operands or operands[3].ne[2] == 1)
        if heads_alike and cache_heads == operands[2].ne[2]:
            yield _Cut(1, {0: 2, 1: 2, 2: 2, 4: 0}, operands[1].size, ne[1] // cache_heads)
        yield _Cut(2, {0: 1, 3: 1}, math.prod(ne[1:]) * max(ne[0], operands[1].ne[1]))
    elif node.op in traits.SOFTMAX:
        yield _Cut(1, {0: 1, 1: 1}, size)
    elif node.op in traits.ROTATION:
        yield _Cut(1, {0: 1}, size)
    elif node.op in traits.LOOKUP:
        yield _Cut(1, {1: 0}, size)
    else:
        yield from _row_cuts(node.op, ne, operands)


def _row_cuts(op: str, ne: Four, operands: Mapping[int, Layout]) -> Iterator[_Cut]:
    """For the ops that make each row of the result from the same row of their operands."""
    largest = max([math.prod(ne), *(layout.size for layout in operands.values())])
    if op in traits.ELEMENTWISE | traits.ROW_NORM | traits.SELECTION and op != ARGMAX.name:
        for axis in (3, 2, 1):
            if all(layout.ne[axis] in (1, ne[axis]) for layout in operands.values()):
                slots = {slot: axis for slot, layout in operands.items() if layout.ne[axis] > 1}
                yield _Cut(axis, slots, largest)
    elif op in traits.COPY and len(operands) == 2 and operands[0].ne == ne:
        yield from (_Cut(axis, {0: axis, 1: axis}, largest) for axis in (3, 2, 1))


def _is_routed(node: Isolated) -> bool:
    return node.op in traits.PRODUCT and node.op in traits.ROUTING


def attended(node: Isolated) -> Isolated:
    """Flash attention without the masked cells at the end of its cache, which it does not read."""
    if node.op not in traits.FLASH_ATTENTION or (mask := node.get(3)) is None or node.get(5):
        return node
    last = 0
    for start, chunk in chunks(mask):
        seen = np.flatnonzero((chunk != -np.inf).any(axis=(0, 1, 2)))
        last = max(last, start[0] + int(seen.max(initial=0)))
    cells = (last // 64 + 1) * 64  # few sizes, because JAX compiles each
    return node.with_operands(
        {s: part(node[s], axis, 0, cells) for s, axis in ((1, 1), (2, 1), (3, 0))}
    )


def _used_size(node: Isolated) -> int:
    """How many weights MUL_MAT_ID reads."""
    length, rows, experts, _ = node[0].layout.ne
    return length * rows * min(len(np.unique(node[2].elements())), experts)


def _used_experts(node: Isolated, budget: int) -> Isolated:
    """A large MUL_MAT_ID with only the experts that it uses."""
    if not _is_routed(node) or node[0].layout.size <= budget:
        return node
    ids = node[2].elements()
    used = np.unique(ids.clip(min=0))
    if not used.size or used[-1] >= node[0].layout.ne[2]:
        return node
    renumbered = np.where(ids < 0, ids, np.searchsorted(used, ids)).astype(ids.dtype)
    few = dense(node[0].elements()[:, used], node[0].layout.type)
    return node.with_operands({0: few, 2: renumbered})


def _read_rows(node: Isolated) -> Isolated:
    """GET_ROWS from a table of only the rows that it reads."""
    table, indices = node[0], node[1].elements()
    if (rows := distinct_rows(node[1], table.layout.ne[1])) is None:
        return node
    few = dense(table.elements()[:, :, rows], table.layout.type)
    return node.with_operands({0: few, 1: np.searchsorted(rows, indices).astype(indices.dtype)})


def distinct_rows(indices: Strided, bound: int) -> Array | None:
    """The distinct indices in order; None if there are none, or any is out of range."""
    rows = _distinct(indices.elements())
    return rows if rows.size and rows[0] >= 0 and rows[-1] < bound else None


def _touched_rows(node: Isolated, result: Strided, patched: Array | None) -> Piece:
    """SET_ROWS into a cache of only the rows that it should have changed, or did."""
    slot = OPS[node.op].writes or 0
    before, after, indices = node[slot].elements(), result.elements(), node[1].elements()
    is_cut_down = node[slot].layout.type != result.layout.type  # and then decoded
    if is_cut_down or (rows := distinct_rows(node[1], result.layout.ne[1])) is None:
        return Piece(node, result)
    if patched is not None and node[slot].layout == result.layout and result.layout.contiguous:
        changed = _rows_within(patched, result.layout)
    else:
        changed = _changed_rows(before, after)
    rows = _distinct(np.concatenate([rows, changed]))
    type = result.layout.type
    renumbered = np.searchsorted(rows, indices).astype(indices.dtype)
    few = node.with_operands({1: renumbered, slot: dense(before[:, :, rows], type)})
    return Piece(few.unquantised(), dense(after[:, :, rows], type), rows=rows)


def _rows_within(ranges: Array, layout: Layout) -> Array:
    """The places along axis 1 that ranges of bytes touch."""
    starts, lengths = ranges.astype(np.int64).T
    step = Layout.dense(layout.type, layout.ne).nb[1]
    firsts = (starts - layout.offset) // step
    counts = (starts + lengths - 1 - layout.offset) // step + 1 - firsts
    rows: Array = np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)
    return rows % layout.ne[1]


def _distinct(numbers: Array) -> Array:
    """`np.unique`, which imports numpy.ma and is slow on a few numbers."""
    ordered = np.sort(numbers, axis=None)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def _changed_rows(before: Array, after: Array) -> Array:
    bits = f"u{before.itemsize}"
    step = max(BUDGET * before.shape[2] // before.size, 1)
    changed = [np.empty(0, np.int64)]
    for start in range(0, before.shape[2], step):
        old, new = (rows[:, :, start : start + step].view(bits) for rows in (before, after))
        if (different := old != new).any():
            changed.append(start + np.unique(np.nonzero(different)[2]))
    return np.concatenate(changed)
