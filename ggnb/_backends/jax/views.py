"""ggml's layouts over a buffer that is a JAX array.

A buffer is an array of any shape and dtype whose bytes, in C order, are the owner's. A layout
whose axes nest becomes slices, reshapes and a transpose; one whose elements interleave or overlap
becomes a gather, or a scatter.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ggnb._core import ElementType, Error, Layout, Tensor

# The owners whose arrays hold their values in another type than their own, one element for each.
Held = Mapping[Tensor | None, ElementType]


class Form(NamedTuple):
    """The array that a buffer becomes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: Any = None  # None if it is not split


class _Axis(NamedTuple):
    length: int
    stride: int  # in the buffer's elements


def stored_shape(layout: Layout) -> tuple[int, ...]:
    """(ne3, ne2, ne1, ne0), or (…, blocks, bytes) for a quantised type."""
    shape = layout.blocks[::-1]
    return (*shape, layout.type.size) if layout.type.dtype == np.uint8 else shape


def form_of(layout: Layout, capacity: int) -> Form:
    """The array for a buffer of `capacity` bytes, whose owner has `layout`."""
    dtype = layout.type.dtype
    if layout.fills(capacity):
        return Form(stored_shape(layout), dtype)
    dtype = np.dtype(np.uint8) if capacity % dtype.itemsize else dtype
    return Form((capacity // dtype.itemsize,), dtype)


def owners_form(owner: Tensor, held: Held) -> Form:
    own, type = owner.layout.type, held.get(owner)
    capacity = _rescaled(owner.capacity, own, type) if type else owner.capacity
    return form_of(retyped(owner.layout, type), capacity)


def retyped(layout: Layout, type: ElementType | None) -> Layout:
    """The same values, in a buffer that holds each as one element of `type`."""
    if type is None:
        return layout
    nb0, nb1, nb2, nb3, offset = (
        _rescaled(n, layout.type, type) for n in (*layout.nb, layout.offset)
    )
    nb0 = type.size if layout.type.quantised else nb0
    return Layout(type, layout.ne, (nb0, nb1, nb2, nb3), offset)


def _rescaled(count: int, old: ElementType, new: ElementType) -> int:
    return count // old.size * old.block * new.size


def read(buffer: Any, layout: Layout) -> Any:
    """The stored elements of `layout`, in their `stored_shape`."""
    shape, dtype = stored_shape(layout), layout.type.dtype
    if not layout.size:
        return jnp.zeros(shape, dtype)
    if buffer.dtype != dtype:
        return read(_bytes(buffer), _in_bytes(layout)).view(dtype).reshape(shape)
    if layout.fills(buffer.nbytes):
        return buffer.reshape(shape)
    axes, offset = _axes(layout)
    order = _widest_first(axes)
    stored = [axes[i] if axes[i].stride else _Axis(1, 0) for i in order]
    if _nested(stored):
        part = _sliced(buffer.reshape(-1), _merged(stored), offset)
        part = part.reshape([axis.length for axis in stored]).transpose(np.argsort(order))
        return jnp.broadcast_to(part, shape)
    return buffer.reshape(-1).at[_positions(axes, offset)].get(mode="promise_in_bounds")


def write(buffer: Any, layout: Layout, elements: Any) -> Any:
    """A copy of `buffer` in which `layout` holds `elements`."""
    if not layout.size:
        return buffer
    if buffer.dtype != layout.type.dtype:
        written = write(_bytes(buffer), _in_bytes(layout), _bytes(elements))
        return written.view(buffer.dtype).reshape(buffer.shape)
    if layout.fills(buffer.nbytes):
        return elements.reshape(buffer.shape)
    elements = elements.reshape(stored_shape(layout))
    axes, offset = _axes(layout)
    order = _widest_first(axes)
    stored = [axes[i] for i in order]
    if _nested(stored) and all(stride or length == 1 for length, stride in stored):
        merged = _merged(stored)
        part = elements.transpose(order).reshape([axis.length for axis in merged])
        return _updated(buffer.reshape(-1), merged, offset, part).reshape(buffer.shape)
    # Of the elements that share a place, ggml's last one stays. XLA's scatter has no such order.
    turns = jnp.arange(elements.size)
    last = jnp.full(buffer.size, -1).at[_positions(axes, offset).reshape(-1)].max(turns)
    last = last.reshape(buffer.shape)
    return jnp.where(last < 0, buffer, elements.reshape(-1)[last])


def _bytes(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


def _in_bytes(layout: Layout) -> Layout:
    """The same layout, with each element taken as a block of bytes."""
    return layout._replace(type=dataclasses.replace(layout.type, storage="uint8"))


def _axes(layout: Layout) -> tuple[list[_Axis], int]:
    """The axes of `stored_shape`, and the offset."""
    unit = layout.type.dtype.itemsize
    strides = (*layout.nb[::-1], 1)
    pairs = zip(stored_shape(layout), strides, strict=False)
    return [_Axis(n, step // unit if n > 1 else 0) for n, step in pairs], layout.offset // unit


def _widest_first(axes: list[_Axis]) -> list[int]:
    return sorted(range(len(axes)), key=lambda i: -axes[i].stride)


def _extent(axes: list[_Axis]) -> int:
    return 1 + sum((length - 1) * stride for length, stride in axes)


def _nested(axes: list[_Axis]) -> bool:
    """Whether each step along an axis clears all of the axes after it."""
    return all(not a.stride or a.stride >= _extent(axes[i + 1 :]) for i, a in enumerate(axes))


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """The fewest axes that visit the same elements in the same order."""
    merged: list[_Axis] = []
    for length, stride in (axis for axis in axes if axis.length > 1):
        if merged and merged[-1].stride == length * stride:
            length *= merged.pop().length
        merged.append(_Axis(length, stride))
    return merged


def _split(array: Any, axes: list[_Axis], offset: int) -> tuple[Any, int]:
    """Cut the last axis of `array` into the steps of `axes[0]`; also, where the first begins."""
    length, stride = axes[0]
    start = min(offset, max(array.shape[-1] - length * stride, 0))
    if offset - start + _extent(axes[1:]) > stride:
        start = offset
    part = array[..., start : start + length * stride]
    if missing := length * stride - part.shape[-1]:
        part = jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, missing)])
    return part.reshape(*part.shape[:-1], length, stride), start


def _sliced(array: Any, axes: list[_Axis], offset: int) -> Any:
    if not axes:
        return array[..., offset]
    steps, start = _split(array, axes, offset)
    return _sliced(steps, axes[1:], offset - start)


def _updated(array: Any, axes: list[_Axis], offset: int, elements: Any) -> Any:
    if not axes:
        return lax.dynamic_update_slice_in_dim(array, elements[..., None], offset, -1)
    steps, start = _split(array, axes, offset)
    part = _updated(steps, axes[1:], offset - start, elements).reshape(*array.shape[:-1], -1)
    return lax.dynamic_update_slice_in_dim(array, part[..., : array.shape[-1] - start], start, -1)


def _positions(axes: list[_Axis], offset: int) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(np.int64)
    if offset + _extent(axes) > np.iinfo(dtype).max:
        raise Error("to_jax: a view whose elements interleave over 2^31 places needs JAX's x64.")
    grid = jnp.indices([axis.length for axis in axes], dtype, sparse=True)
    return offset + sum(index * axis.stride for index, axis in zip(grid, axes, strict=True))
