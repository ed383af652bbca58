"""The regular orders in which converters put a weight's rows."""

import math
from collections.abc import Iterator

import numpy as np

from ggnb._base.words import ranges
from ggnb._core import Array

_HEADS = (64, 128, *range(4, 513, 2))  # the commonest first
_BLOCKS = 16  # the most that are worth listing


def interleaved(count: int, head: int) -> Array:
    """Each head's two halves shuffled together: 0, head/2, 1, head/2 + 1, …"""
    return np.arange(count).reshape(-1, 2, head // 2).mT.reshape(-1)


def ungrouped(sizes: Array, groups: int) -> Array:
    """Parts of these sizes one after another, from groups that have a share of each."""
    shares = np.split(
        np.arange(sizes.sum()).reshape(groups, -1), np.cumsum(sizes // groups), axis=1
    )
    return np.concatenate([share.reshape(-1) for share in shares])


def regular(count: int) -> Iterator[Array]:
    yield np.arange(count)
    for head in (head for head in _HEADS if count % head == 0):
        yield interleaved(count, head)
        yield np.argsort(interleaved(count, head))
    yield 2 * np.arange(count)


def described(order: Array) -> str:
    """A row order in words, relative to the reference's."""
    if (head := _head_of(order)) is not None:
        return f"interleaved in heads of {head}"
    if (head := _head_of(np.argsort(order))) is not None:
        return f"de-interleaved in heads of {head}"
    if (blocks := _blocks_of(order)) is not None:
        moved = f"in blocks of {len(order) // len(blocks)}, ordered {blocks}"
        return moved if len(blocks) > 1 else "in the reference's order"
    if _is_rotation(order):
        return f"rotated by {min(-order[0], len(order) - order[0], key=abs)}"
    return f"out of place at {ranges(np.flatnonzero(order != np.arange(len(order))).tolist())}"


def as_python(array: str, chosen: Array, shape: tuple[int, ...]) -> str | None:
    """Python for the rows `chosen` of the expression `array`, if they follow a pattern."""
    width = math.prod(shape) // len(chosen)
    for order, halves in ((chosen, "2, {}"), (np.argsort(chosen), "{}, 2")):
        if (head := _head_of(order)) is not None:
            split = f"(-1, {halves.format(head // 2)}, {width})"
            return f"{array}.reshape{split}.swapaxes(1, 2).reshape{shape}"
    if (blocks := _blocks_of(chosen)) is not None:
        return f"{array}.reshape({len(blocks)}, -1)[{blocks}].reshape{shape}"
    return f"np.roll({array}, {-chosen[0] * width})" if _is_rotation(chosen) else None


def _is_rotation(order: Array) -> bool:
    return np.array_equal(order, np.roll(np.arange(len(order)), -order[0]))


def _blocks_of(order: Array) -> list[int] | None:
    """The order of a few equal blocks, if whole blocks are all that has moved."""
    size = math.gcd(len(order), *(np.flatnonzero(np.diff(order) != 1) + 1))
    return (order[::size] // size).tolist() if len(order) <= _BLOCKS * size else None


def _head_of(order: Array) -> int | None:
    head = 2 * int(order[1]) if len(order) > 1 else 0
    divides = head > 2 and len(order) % head == 0
    return head if divides and np.array_equal(order, interleaved(len(order), head)) else None
