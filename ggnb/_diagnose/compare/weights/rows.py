"""Where each row of a weight comes from.

Converters fuse, split, transpose, stack and reorder weights, but keep rows whole. So one
description covers them all: for each row, a reference tensor, its orientation and a row number.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ggnb._core import TYPES, Array, Value
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.tolerances import type_noise

SKETCH = 128  # the leading columns that a search looks at
_CHUNK = 2**17  # elements handled at once, to stay in the cache


class Source(NamedTuple):
    name: str
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class Rows:
    """Row `i` is row `row[i]` of `sources[origin[i]]`, or of nothing if the origin is -1.

    With `turned`, the weight is a stack of matrices of so many such rows, each transposed.
    """

    sources: tuple[Source, ...]
    origin: Array
    row: Array
    width: int
    turned: int = 0

    @staticmethod
    def whole(source: Source, count: int, width: int) -> "Rows":
        return Rows((source,), np.zeros(count, int), np.arange(count), width)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source.name for source in self.sources))

    @property
    def content(self) -> tuple[tuple[str, ...], int]:
        """Tells apart different tensors, and different parts of one, whatever the order."""
        return self.names, int(self.row.min())

    @functools.cached_property
    def order(self) -> Array:
        """The rows' places, were they sorted as the reference has them."""
        origin = np.where(self.origin < 0, len(self.sources), self.origin)
        return np.argsort(np.lexsort((self.row, origin)))

    @property
    def transposed(self) -> bool:
        return any(source.transposed for source in self.sources) != bool(self.turned)

    @property
    def permuted(self) -> bool:
        return bool((np.diff(self.order) != 1).any())

    def reordered(self, order: Array) -> "Rows":
        """The same rows, arranged so that their `order` is the given one."""
        chosen = np.argsort(self.order)[order]
        return replace(self, origin=self.origin[chosen], row=self.row[chosen])

    def renamed(self, names: Iterable[str]) -> "Rows":
        pairs = zip(names, self.sources, strict=True)
        return replace(self, sources=tuple(Source(name, s.transposed) for name, s in pairs))


class Catalogue:
    """The reference's weights."""

    def __init__(self, values: Iterable[Value]) -> None:
        self.values = {value.name: value for value in values}
        self.fruitless = 0  # searches through all of them that found nothing
        self.matrix = functools.lru_cache(maxsize=4)(self._matrix)

    def _matrix(self, source: Source, width: int) -> Array:
        array = values_of(self.values[source.name])
        return (np.squeeze(array).mT if source.transposed else array).reshape(-1, width)

    def size(self, name: str) -> int:
        return self.values[name].tensor.layout.size

    def orientations(self, name: str, size: int, width: int) -> Iterator[Source]:
        """The ways in which a tensor could hold rows of a weight with this size and width."""
        shape = [n for n in self.values[name].shape if n > 1]
        if len(shape) < 2:
            return
        if shape[-1] == width or (self.size(name) == size and shape[-2] != width):
            yield Source(name)
        if shape[-2] == width or self.size(name) == size == width:
            yield Source(name, transposed=True)

    def holds(self, rows: Rows) -> bool:
        return all(
            name in self.values
            and self.size(name) % rows.width == 0
            and rows.row[rows.origin == origin].max(initial=0) < self.size(name) // rows.width
            and not (transposed and np.sum(np.array(self.values[name].shape) > 1) < 2)
            for origin, (name, transposed) in enumerate(rows.sources)
        )

    def gather(self, rows: Rows) -> Array:
        """The weight as the reference's values would make it; rows of nothing are zero."""
        if rows.turned:
            stack = self.gather(replace(rows, turned=0)).reshape(-1, rows.turned, rows.width)
            return stack.mT.reshape(-1, rows.width)
        first = self.matrix(rows.sources[0], rows.width)
        if not rows.origin.any():
            return picked(first, rows.row)
        result = np.zeros((len(rows.row), rows.width), np.float32)
        for origin, source in enumerate(rows.sources):
            chosen = rows.origin == origin
            result[chosen] = self.matrix(source, rows.width)[rows.row[chosen]]
        return result

    def likeliest(self, matrix: Array) -> list[Source]:
        """The few tensors whose first values are most like the first values of `matrix`."""
        sources, heads = self._heads
        head = matrix[0, :SKETCH]
        best = np.argsort(distances(head[None], heads[:, : len(head)])[0], kind="stable")[:2]
        found = (sources[place] for place in best)
        return [s for s in found if s in self.orientations(s.name, matrix.size, matrix.shape[1])]

    @functools.cached_property
    def _heads(self) -> tuple[list[Source], Array]:
        sources, heads = [], []
        for name, value in self.values.items():
            long = [axis for axis, n in enumerate(value.shape) if n > 1]
            if len(long) < 2:
                continue
            for axis in (long[-1], long[-2]):
                key = tuple(slice(SKETCH) if a == axis else 0 for a in range(len(value.shape)))
                head = np.asarray(value[key], np.float32)
                sources.append(Source(name, transposed=axis != long[-1]))
                heads.append(np.pad(head, (0, SKETCH - len(head))))
        return sources, np.array(heads, np.float32).reshape(-1, SKETCH)


def is_matrix(weight: Value) -> bool:
    return sum(n > 1 for n in weight.shape) > 1


def row_sums(matrix: Array, reference: Array) -> Array:
    """Σd², Σd·r and Σr² of each row, where r is the reference and d the difference from it."""
    sums = np.empty((3, len(matrix)))
    step = max(1, _CHUNK // matrix.shape[1])
    for start in range(0, len(matrix), step):
        part = slice(start, start + step)
        r = np.ascontiguousarray(reference[part])
        d = matrix[part] - r
        sums[:, part] = np.vecdot(d, d), np.vecdot(d, r), np.vecdot(r, r)
    return sums


def rounding_noise(values: Array) -> float:
    """The noise of the short float that the values must have passed through, if any."""
    for type in (TYPES["bf16"], TYPES["f16"]):
        if np.array_equal(values, values.astype(type.dtype).astype(values.dtype)):
            return type_noise(type)
    return 0.0


def picked(matrix: Array, chosen: Array) -> Array:
    """`matrix[chosen]`, without a copy if they are consecutive."""
    consecutive = len(chosen) and (np.diff(chosen) == 1).all()
    return matrix[chosen[0] : chosen[-1] + 1] if consecutive else matrix[chosen]


def distances(rows: Array, others: Array) -> Array:
    """1 - cos² between each of `rows` and each of `others`."""
    others = np.ascontiguousarray(others)
    squares = (rows @ others.T) ** 2 / np.vecdot(rows, rows)[:, None] / np.vecdot(others, others)
    return np.where(np.isfinite(squares), 1 - squares, 1)
