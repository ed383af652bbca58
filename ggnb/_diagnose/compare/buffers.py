"""A replay's memory: flat arrays of numbers, which are never rounded to a tensor's type.

A write into a cache is kept as an overlay, so its cost does not grow with the context.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ggnb._core import Array, Error, Layout, Store, Strided, Tensor, Value
from ggnb._core.value import strided_of


class Overlay(NamedTuple):
    """A leaf's or an array's elements, but for those at `places`. Later places prevail."""

    base: Tensor | Array
    places: Array
    values: Array


Buffer = Array | Overlay | Tensor  # a Tensor stands for a leaf as the trace has it


def values_of(value: Value) -> Array:
    """A Value's numbers, without a copy if they are stored as f32. Not to be written to."""
    array = strided_of(value).numpy().reshape(value.shape)
    return array if array.dtype.kind == "i" else array.astype(np.float32, copy=False)


def laid_out(flat: Array, layout: Layout) -> Array:
    """The view of `flat` that `layout` describes."""
    start, steps = in_elements(layout)
    if layout.contiguous:
        return flat[start : start + layout.size].reshape(layout.ne[::-1])
    return as_strided(flat[start:], layout.ne[::-1], [step * flat.strides[0] for step in steps])


def read(store: Store, buffer: Buffer, layout: Layout) -> Array:
    if isinstance(buffer, Tensor):
        return Strided(store.buffer(buffer), layout).numpy()
    if not isinstance(buffer, Overlay):
        return laid_out(buffer, layout)
    # Unwritten cells may hold anything. They are masked, but 0 × NaN would still be NaN.
    base = read(store, buffer.base, layout)
    result = np.where(np.isfinite(base), base, 0).astype(float)
    start, steps = in_elements(layout)
    rest, index = buffer.places - start, [np.zeros(len(buffer.places), int)] * 4
    inside = rest >= 0
    for axis in sorted(range(4), key=lambda axis: -steps[axis]):
        if result.shape[axis] > 1 and steps[axis]:
            index[axis], rest = np.divmod(rest, steps[axis])
            inside &= index[axis] < result.shape[axis]
    inside &= rest == 0
    result[tuple(i[inside] for i in index)] = buffer.values[inside]
    return result


def written(base: Buffer | None, layout: Layout, values: Array, rows: Array | None) -> Overlay:
    """`base` with `values` in the elements of `layout`, or in these `rows` of it."""
    index = [np.arange(n) for n in layout.ne[::-1]]
    grid = list(np.ix_(*index))
    if rows is not None:
        if rows.size and not 0 <= rows.min() <= rows.max() < layout.ne[1]:
            raise Error(f"a write got an index outside its {layout.ne[1]} rows.")
        grid[2] = rows[np.ix_(index[0] % rows.shape[0], index[1] % rows.shape[1])][..., None]
    start, steps = in_elements(layout)
    places = np.ravel(start + sum(i * step for i, step in zip(grid, steps, strict=True)))
    if not isinstance(base, Overlay):
        return Overlay(
            np.zeros(places.max(initial=0) + 1) if base is None else base, places, values
        )
    stay = ~np.isin(base.places, places)
    return Overlay(base.base, np.r_[base.places[stay], places], np.r_[base.values[stay], values])


def in_elements(layout: Layout) -> tuple[int, list[int]]:
    """The offset, and the strides in NumPy's axis order, counted in elements."""
    block, size = layout.type.block, layout.type.size
    steps = [nb // size * (block if axis else 1) for axis, nb in enumerate(layout.nb)]
    return layout.offset // size * block, steps[::-1]
