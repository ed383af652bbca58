"""Attention sees other positions. Cache cells are taken to be filled in order."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.masks import hidden, mask_slot
from ggnb._analysis.topology import leaf_behind
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare.config import WINDOW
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


@hypothesis(cost=50)
def other_masks(failure: Failure) -> Iterator[Change]:
    for node in (node for node in failure.suspects if mask_slot(node) is not None):
        slot, operands = mask_slot(node) or 0, failure.segment.operands(node)
        queries, cells = _extent(node, operands)
        total = min(failure.replay.start + queries, cells)
        now = _pattern(operands[slot] if slot < len(operands) else None, queries, total)
        widths = _widths(failure, queries, total, now.width)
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
                patch=_narrowed(failure, node, slot, now, new) if sliding else {},
            )


def _extent(node: Tensor, operands: Operands) -> tuple[int, int]:
    """How many queries and cells there are."""
    return operands[0].shape[2], node.ne[0] if node.op in traits.SOFTMAX else operands[1].shape[2]


def _masked(slot: int, pattern: Pattern) -> Edit:
    def edit(rule: Rule, replay: Replay, node: Tensor, operands: Operands) -> Array:
        queries, cells = _extent(node, operands)
        q, k = replay.start + np.arange(queries)[:, None], np.arange(cells)
        seen = pattern.sees(q, k) & (k < (replay.start + queries if replay.count else cells))

        def mask(old: Array | None) -> Array:
            terms = np.zeros((1, 1, 1, 1)) if old is None else old[:, :, :queries]
            return np.where(seen, np.where(hidden(terms), 0, terms), -np.inf)

        return on_operand(slot, mask)(rule, replay, node, operands)

    return edit


def _pattern(mask: Array | None, queries: int, total: int) -> Pattern:
    if mask is None or ((seen := ~hidden(mask[0, 0, :queries, :total])).all() and queries > 1):
        return Pattern(Shape.NONE)
    window = Pattern(Shape.SLIDING, int(seen[-1].sum()))
    q, k = np.arange(total - len(seen), total)[:, None], np.arange(total)
    if not np.array_equal(seen, window.sees(q, k)):
        return Pattern(Shape.OTHER)
    return Pattern(Shape.CAUSAL) if window.width == total else window


def _widths(failure: Failure, queries: int, total: int, window: int) -> list[int]:
    """Windows worth trying. A missing one first shows at the position that equals its width."""
    guesses, point = [int(n) for n in failure.reference.numbers if n.is_integer()], failure.point
    if point.known is None and point.expected.size % queries == 0:
        rows = np.square(point.residual(failure.segment.result())).reshape(queries, -1).sum(1)
        guesses.insert(0, failure.replay.start + int(np.argmax(rows > FIRST_SHOWS * rows.max())))
    if window:
        guesses += [window + 1, window - 1, 2 * window]
    return [w for w in dict.fromkeys([*guesses, *_SMALL_WIDTHS]) if 0 < w < total and w != window]


def _narrowed(failure: Failure, node: Tensor, slot: int, now: Pattern, new: Pattern) -> Patch:
    if (leaf := leaf_behind(node, slot)) is None or 0 < now.width < new.width:
        return {}
    index, (cells, rows) = failure.replay.index[leaf], leaf.ne[:2]
    too_far = f"np.tri({rows}, {cells}, {failure.replay.start - new.width}, bool)"
    return {index: f"np.where({too_far}, -np.inf, trace[{index}].numpy())"}
