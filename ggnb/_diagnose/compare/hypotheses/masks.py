"""Attention sees other positions."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.masks import hidden, mask_slot
from ggnb._analysis.topology import leaf_behind
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare.config.effects import WINDOW
from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, Setting, hypothesis, on_operand
from ggnb._diagnose.compare.mismatch import Patch
from ggnb._diagnose.compare.replay import Edit, Operands, Replay, Rule
from ggnb._diagnose.compare.tolerances import FIRST_SHOWS
from ggnb.ops import _traits as traits

_SMALL_WIDTHS = range(1, 9)


class Shape(Enum):
    CAUSAL = "a causal mask"
    NONE = "no mask"
    SLIDING = "a sliding window of {width}"
    CHUNKS = "a causal mask in chunks of {width}"
    SYMMETRIC = "a window of {reach} to either side"
    FOREIGN = "a mask that shows it tokens from outside its sequence"
    OTHER = "a mask that is not causal"


class Pattern(NamedTuple):
    shape: Shape
    width: int = 0

    def __str__(self) -> str:
        return self.shape.value.format(width=self.width, reach=self.width - 1)

    def sees(self, query: Array, key: Array) -> Any:
        if self.shape is Shape.SYMMETRIC:
            return abs(query - key) < self.width
        if self.shape is Shape.SLIDING:
            return (query >= key) & (query - key < self.width)
        if self.shape is Shape.CHUNKS:
            return (query >= key) & (query // self.width == key // self.width)
        return (query >= key) | (self.shape is Shape.NONE)


class Grid(NamedTuple):
    """The positions of queries and keys, by stream, head, query and cell. -1 stands for none."""

    query: Array
    key: Array

    def seen(self, pattern: Pattern) -> Any:
        return pattern.sees(self.query, self.key) & (self.key >= 0)

    @property
    def total(self) -> int:
        return int(self.key.max()) + 1


@hypothesis("other masks", cost=50)
def other_masks(failure: Failure) -> Iterator[Change]:
    for node in (node for node in failure.suspects if mask_slot(node) is not None):
        slot, operands = mask_slot(node) or 0, failure.segment.operands(node)
        grid = _grid(failure.replay, node, operands)
        now = _pattern(operands[slot] if slot < len(operands) else None, grid)
        widths = _widths(failure, grid, now.width)
        patterns = [Pattern(Shape.CAUSAL), Pattern(Shape.NONE)]
        patterns += [Pattern(Shape.SLIDING, width) for width in widths]
        patterns += [Pattern(shape, w) for w in widths for shape in (Shape.CHUNKS, Shape.SYMMETRIC)]
        for new in patterns:
            sliding = new.shape is Shape.SLIDING
            yield Change(
                Kind.MASK,
                {node: _masked(slot, new)},
                f"it attends with {'a plain causal mask' if now == patterns[0] else now}; {new}",
                f"Give it {new}.",
                detail=(now, new),
                setting=Setting(WINDOW, now.width or None, new.width) if sliding else None,
                patch=_narrowed(failure, node, grid, now, new) if sliding else {},
            )


def _grid(replay: Replay, node: Tensor, operands: Operands) -> Grid:
    """Where nothing else is known, cells are taken to be filled in order."""
    streams, _, queries, _ = operands[0].shape
    cells = node.ne[0] if node.op in traits.SOFTMAX else operands[1].shape[2]
    tokens, key = replay.tokens, np.arange(cells).reshape(1, 1, 1, -1)
    if tokens is None or len(tokens.rows) != streams * queries:
        return Grid(np.arange(queries).reshape(1, 1, -1, 1), key)
    query = tokens.positions.reshape(streams, 1, queries, 1)
    known = tokens.keys.get(leaf_behind(node, mask_slot(node) or 0), tokens.keys.get(None))
    if known and len(known[0]) == cells:
        return Grid(query, np.reshape(known, (streams, 1, queries, cells)))
    return Grid(query, np.where(key <= query.max(), key, -1))


def _masked(slot: int, pattern: Pattern) -> Edit:
    def edit(rule: Rule, replay: Replay, node: Tensor, operands: Operands) -> Array:
        grid = _grid(replay, node, operands)

        def mask(old: Array | None) -> Array:
            terms = np.zeros((1, 1, 1, 1)) if old is None else old[:, :, : grid.query.shape[2]]
            new = np.where(grid.seen(pattern), np.where(hidden(terms), 0, terms), -np.inf)
            return np.where(grid.query < 0, terms, new)

        return on_operand(slot, mask)(rule, replay, node, operands)

    return edit


def _pattern(mask: Array | None, grid: Grid) -> Pattern:
    if mask is None:
        return Pattern(Shape.NONE)
    seen = ~hidden(mask[: len(grid.query), :1, : grid.query.shape[2]]) & (grid.query >= 0)
    if (seen & (grid.key < 0)).any() and not seen.all():
        return Pattern(Shape.FOREIGN)
    window = Pattern(Shape.SLIDING, int(seen.sum(axis=-1).max()))
    for pattern in (Pattern(Shape.CAUSAL), window, Pattern(Shape.NONE)):
        if (seen == (grid.seen(pattern) & (grid.query >= 0))).all():
            return pattern
    return Pattern(Shape.NONE if seen.all() else Shape.OTHER)


def _widths(failure: Failure, grid: Grid, window: int) -> list[int]:
    """Windows worth trying. A missing one first shows at the position that equals its width."""
    guesses, point = [int(n) for n in failure.reference.numbers if n.is_integer()], failure.point
    positions = grid.query.reshape(-1)
    if point.known is None and point.expected.size % len(positions) == 0:
        squares = np.square(point.residual(failure.segment.result()))
        rows = squares.reshape(len(positions), -1).sum(axis=1)
        guesses.insert(0, int(positions[rows > FIRST_SHOWS * rows.max()].min(initial=grid.total)))
    if window:
        guesses += [window + 1, window - 1, 2 * window]
    widths = dict.fromkeys([*guesses, *_SMALL_WIDTHS])
    return [width for width in widths if 0 < width < grid.total and width != window]


def _narrowed(failure: Failure, node: Tensor, grid: Grid, now: Pattern, new: Pattern) -> Patch:
    """A patch can narrow the window of one sequence whose cells lie in order."""
    if (leaf := leaf_behind(node, mask_slot(node) or 0)) is None or 0 < now.width < new.width:
        return {}
    index, (cells, rows), start = failure.replay.index[leaf], leaf.ne[:2], int(grid.query.min())
    in_order = (grid.key == np.arange(cells))[..., : grid.total].all()
    if not in_order or len(grid.query) > 1 or (np.diff(grid.query.reshape(-1)) != 1).any():
        return {}
    too_far = f"np.tri({rows}, {cells}, {start - new.width}, bool)"
    return {index: f"np.where({too_far}, -np.inf, trace[{index}].numpy())"}
