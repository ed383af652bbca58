"""Which elements of a tensor are printed, and how they nest."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnb._base.errors import Error
from ggnb._core.types import Array
from ggnb._core.value import Value, label_of

MAX_PRINTED = 2**24  # values of one tensor


class Grid(NamedTuple):
    """Some of a tensor's values. All four axes are present, in NumPy's order."""

    indices: Sequence[Array]
    values: Array


def ends(length: int, edge: int) -> Array:
    """The first and last `edge` indices of an axis."""
    if length <= 2 * edge:
        return np.arange(length)
    return np.concatenate([np.arange(edge), np.arange(length - edge, length)])


def grid_of(value: Value, edges: Sequence[int]) -> Grid | None:
    """The ends of each axis, decoding no more; or as much of them as a log printed."""
    lengths, store = value.ne[::-1], value.trace.store
    if value.complete and value.tensor.layout.type.id >= 0:
        count = math.prod(max(1, min(n, 2 * edge)) for n, edge in zip(lengths, edges, strict=True))
        if count > MAX_PRINTED:
            label = label_of(value)
            raise Error(f"{label}: {count} values are past the limit of 2^24 in one print.")
        indices = [ends(n, edge) for n, edge in zip(lengths, edges, strict=True)]
        if 0 in lengths:
            return Grid(indices, np.empty([len(axis) for axis in indices]))
        return Grid(indices, store.take(value.tensor, indices))
    corners = store.corners(value.tensor)
    if corners is None or not (corners.values.size or 0 in lengths):
        return None
    kept = [  # a window in the middle of an axis stays whole
        np.flatnonzero((axis < edge) | (axis >= n - edge) | (n - 1 not in axis or 0 not in axis))
        for axis, n, edge in zip(corners.indices, lengths, edges, strict=True)
    ]
    indices = [axis[keep] for axis, keep in zip(corners.indices, kept, strict=True)]
    return Grid(indices, corners.values[np.ix_(*kept)])


def with_gaps(
    items: Sequence[str], indices: Array, length: int, gap: Callable[[int], str]
) -> list[str]:
    """The texts of the printed indices of an axis, with `gap(count)` where some are left out."""
    parts, expected = [], 0
    for item, index in zip(items, indices.tolist(), strict=True):
        if index > expected:
            parts.append(gap(index - expected))
        parts.append(item)
        expected = index + 1
    return [*parts, gap(length - expected)] if length > expected else parts


def nested(
    cells: Sequence[str],
    indices: Sequence[Array],
    shape: Sequence[int],
    gap: Callable[[int], str],
    *,
    comma: str,
    indent: int = 0,
) -> str:
    """Flat cells in nested brackets, as NumPy prints. `comma` ends each line but the last."""
    indices = indices[-len(shape) :]
    for axis in reversed(range(len(shape))):
        below, width = len(shape) - 1 - axis, len(indices[axis])
        separator = comma + "\n" * below + " " * (indent + axis + 1) if below else ", "
        groups = range(math.prod(map(len, indices[:axis])))
        rows = (cells[group * width : (group + 1) * width] for group in groups)
        cells = [f"[{separator.join(with_gaps(r, indices[axis], shape[axis], gap))}]" for r in rows]
    return " " * indent + cells[0]


def numbers(values: Array) -> list[Any]:
    """Python's ints or floats, flat."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        wide = values if values.dtype.kind == "i" else values.astype(np.float64)
    return list(wide.reshape(-1).tolist())


def like_printf(number: float, decimals: int) -> str:
    """C's "%.*f", which gives a NaN its sign."""
    if math.isnan(number):
        return "-nan" if math.copysign(1, number) < 0 else "nan"
    return f"{number:.{decimals}f}"
