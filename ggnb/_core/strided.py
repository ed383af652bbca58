"""Bytes seen through a layout: the form in which every value is held."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggnb import _native
from ggnb._base.errors import Error
from ggnb._core.layout import Layout
from ggnb._core.stats import Stats
from ggnb._core.types import Array, Bytes, ElementType


def as_bytes(array: Array) -> Bytes:
    """The array's elements in C order, as flat bytes; a copy only if they are not so already."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def decode(type: ElementType, elements: Array) -> Array:
    """Stored elements as numbers. Blocks, shaped (…, blocks, bytes), become f32 rows."""
    if type.id < 0:
        raise Error(f"This ggnb cannot decode the element type {type.name!r}.")
    if not type.quantised:
        return elements
    values: Array = _native.decode(type.name, as_bytes(elements))
    return values.reshape(*elements.shape[:-2], elements.shape[-2] * type.block)


def from_bf16(data: Bytes) -> Array:
    return _native.decode("bf16", data)


class Strided(NamedTuple):
    """A buffer and a layout within it. Nothing is decoded until it is asked for."""

    buffer: Bytes
    layout: Layout

    def elements(self) -> Array:
        """The stored elements, without a copy: (ne3, ne2, ne1, ne0), or (…, blocks, bytes)."""
        type, _, nb, offset = self.layout
        shape, strides = self.layout.blocks[::-1], nb[::-1]
        tail = ((type.size,), (1,)) if type.dtype == np.uint8 else ((), ())
        if not self.layout.size:
            return np.empty(shape + tail[0], type.dtype)
        return np.ndarray(shape + tail[0], type.dtype, self.buffer, offset, strides + tail[1])

    def numpy(self) -> Array:
        """All the values, shaped (ne3, ne2, ne1, ne0)."""
        return decode(self.layout.type, self.elements())

    def take(self, indices: Sequence[Array]) -> Array:
        """The grid of values at four index lists, given and shaped in NumPy's axis order."""
        type = self.layout.type
        if not type.quantised:
            return decode(type, self.elements()[np.ix_(*indices)])
        if np.array_equal(indices[3], np.arange(self.layout.ne[0])):  # whole rows
            return decode(type, self.elements()[np.ix_(*indices[:3])])
        blocks, where = np.unique(indices[3] // type.block, return_inverse=True)
        rows = decode(type, self.elements()[np.ix_(*indices[:3], blocks)])
        return rows[..., where * type.block + indices[3] % type.block]

    def stats(self) -> Stats:
        type, ne, nb, offset = self.layout
        if type.id < 0:
            raise Error(f"This ggnb cannot decode the element type {type.name!r}.")
        return Stats(self.layout.size, *_native.stats(type.name, self.buffer, ne, nb, offset))
