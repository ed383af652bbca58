"""Finds where each row of a weight comes from.

Converters fuse, split, transpose, stack and reorder weights, but keep rows whole. So one
description covers them all: for each row, a reference tensor, its orientation and a row number.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ggnb._core.types import Array
from ggnb._core.value import Value, strided_of

_SKETCH = 128  # the leading columns that a search looks at
_CHUNK = 1 << 17  # elements handled at once, to stay in the cache
_BLOCK = 2048  # rows matched at once when they follow no pattern
_FRUITLESS_SEARCHES = 24  # after which the reference is taken to be another model


def values_of(value: Value) -> Array:
    """A Value's numbers, without a copy if they are stored as f32. Not to be written to."""
    array = strided_of(value).numpy().reshape(value.shape)
    return array if array.dtype.kind == "i" else array.astype(np.float32, copy=False)


class Source(NamedTuple):
    name: str
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class Rows:
    """Row `i` is row `row[i]` of `sources[origin[i]]`, or of nothing if the origin is -1."""

    sources: tuple[Source, ...]
    origin: Array
    row: Array
    width: int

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
        self.fruitless = 0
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
        first = self.matrix(rows.sources[0], rows.width)
        if not rows.origin.any():
            return _rows(first, rows.row)
        result = np.zeros((len(rows.row), rows.width), np.float32)
        for origin, source in enumerate(rows.sources):
            chosen = rows.origin == origin
            result[chosen] = self.matrix(source, rows.width)[rows.row[chosen]]
        return result

    def likeliest(self, matrix: Array) -> list[Source]:
        """The few tensors whose first values are most like the first values of `matrix`."""
        sources, heads = self._heads
        head = matrix[0, :_SKETCH]
        best = np.argsort(_distances(head[None], heads[:, : len(head)])[0], kind="stable")[:2]
        found = (sources[place] for place in best)
        return [s for s in found if s in self.orientations(s.name, matrix.size, matrix.shape[1])]

    @functools.cached_property
    def _heads(self) -> tuple[list[Source], Array]:
        sources, heads = [], []
        for name, value in self.values.items():
            long = [axis for axis, n in enumerate(value.shape) if n > 1]
            for axis in long[:-3:-1] if len(long) > 1 else ():
                key = tuple(slice(_SKETCH) if a == axis else 0 for a in range(len(value.shape)))
                head = np.asarray(value[key], np.float32)
                sources.append(Source(name, transposed=axis != long[-1]))
                heads.append(np.pad(head, (0, _SKETCH - len(head))))
        return sources, np.array(heads, np.float32).reshape(-1, _SKETCH)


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


def interleaved(count: int, head: int) -> Array:
    """Each head's two halves shuffled together: 0, head/2, 1, head/2 + 1, …"""
    return np.arange(count).reshape(-1, 2, head // 2).mT.reshape(-1)


def trace_rows(
    matrix: Array, noise: float, catalogue: Catalogue, hints: Sequence[str], only: bool = False
) -> tuple[Rows, Array] | None:
    """The origin of each row and its `row_sums`, looking in `hints` first, or `only` there."""
    search = _Search(matrix, noise, catalogue)
    near = [s for name in hints for s in catalogue.orientations(name, matrix.size, search.width)]
    near += [] if only else catalogue.likeliest(matrix)
    failures = 0
    while failures < 4 and (open := np.flatnonzero(search.open)).size:
        probe = int(open[len(open) * failures // 4])
        gained = 0
        if hit := search.find(probe, [*search.sources[-1:], *near], only):
            gained = search.follow(probe, *hit)
            if gained < min(len(open), 8):
                gained += search.scatter(*hit)
        search.open[probe] = False
        failures += not gained
    return search.result()


class _Search:
    """Grows an assignment of rows. Rows are near by 1 - cos², so a wrong scale hides nothing."""

    def __init__(self, matrix: Array, noise: float, catalogue: Catalogue) -> None:
        self.matrix, self.catalogue = matrix, catalogue
        count, self.width = matrix.shape
        self.tolerance = min(0.5, max(30 * noise, 1e-5))  # of a row that is where it belongs
        # Two unrelated rows come this near once in a billion times.
        self.chance = max(self.tolerance, 1e-9 ** (2 / max(min(self.width, 64) - 1, 1)))
        self.sources: list[Source] = []
        self.origin, self.row = np.full(count, -1), np.zeros(count, int)
        self.sums, self.distance = np.zeros((3, count)), np.full(count, np.inf)
        self.open = np.asarray(matrix[:, :_SKETCH].any(axis=1))

    def find(self, probe: int, near: list[Source], only: bool) -> tuple[Source, int] | None:
        """The reference row that is nearest to row `probe`."""
        row = self.matrix[probe : probe + 1, :_SKETCH]

        def nearest(source: Source, most: int | None = None) -> tuple[float, Source, int]:
            distances = _distances(row, self.catalogue.matrix(source, self.width)[:most, :_SKETCH])
            place = int(distances.argmin())
            return float(distances[0, place]), source, place

        best = (np.inf, Source(""), 0)
        for most in (1, None):
            best = min((best, *(nearest(s, most) for s in dict.fromkeys(near))), key=lambda h: h[0])
            if best[0] <= self.tolerance / 8:
                return best[1:]
        if not only and self.catalogue.fruitless < _FRUITLESS_SEARCHES:
            shapes = self.matrix.size, self.width
            ways = (
                s for n in self.catalogue.values for s in self.catalogue.orientations(n, *shapes)
            )
            far = min((best, *map(nearest, ways)), key=lambda hit: hit[0])
            self.catalogue.fruitless += far is best or far[0] > self.chance
            best = far
        return best[1:] if best[0] <= self.chance else None

    def follow(self, probe: int, source: Source, first: int) -> int:
        """Assign the rows from `probe` on in the regular order that fits best. Counts the gain."""
        reference = self.catalogue.matrix(source, self.width)
        same = len(reference) == len(self.matrix) and not self.sources
        best = (np.inf, np.arange(0), np.arange(0), np.inf)
        for start, offset in dict.fromkeys([(0, 0)] * same + [(probe, first)]):
            for order in _orders(min(len(self.matrix) - start, len(reference) - offset)):
                mine = np.flatnonzero(order + offset < len(reference))
                sample = mine[np.unique(np.geomspace(1, len(mine), 24).astype(int)) - 1]
                found = _apart(
                    row_sums(self.matrix[start + sample], reference[offset + order[sample]])
                )
                if (score := np.log(found + self.tolerance / 8).mean()) < best[0]:
                    best = (score, start + mine, offset + order[mine], np.quantile(found, 0.9))
                if found.max() <= self.tolerance / 2:
                    break
        _, mine, theirs, typical = best
        if typical < self.chance / 2:  # a weight may be noisier than its type, all over
            self.tolerance = max(self.tolerance, min(4 * typical, self.chance))
        before = self.open.sum()
        step = len(mine) if same else 256
        for start in range(0, len(mine), step):
            part = slice(start, start + step)
            if self._assign(mine[part], source, theirs[part], force=same) < 0.25:
                break
        return int(before - self.open.sum())

    def scatter(self, source: Source, around: int) -> int:
        """Give each of the next open rows its nearest row in `source`. Counts the gain."""
        reference = self.catalogue.matrix(source, self.width)
        everything = len(self.matrix) <= _BLOCK
        mine = np.flatnonzero(self.open | everything)[:_BLOCK]
        low = max(0, around - 4 * _BLOCK)
        columns = slice(8 * _SKETCH)
        window = reference[low : around + 4 * _BLOCK, columns]
        before = self.open.sum()
        self._assign(mine, source, low + _distances(self.matrix[mine, columns], window).argmin(1))
        return int(before - self.open.sum())

    def _assign(self, mine: Array, source: Source, theirs: Array, force: bool = False) -> float:
        """Take those of these partners that are clearly better. Gives the share that fit."""
        reference = self.catalogue.matrix(source, self.width)
        sums = row_sums(_rows(self.matrix, mine), _rows(reference, theirs))
        distance = _apart(sums)
        fits = distance <= self.tolerance
        better = force | (fits & (distance + 1e-6 < self.distance[mine] / 2))
        if better.any():
            self.sources += [source] * (source not in self.sources)
            chosen = mine[better]
            self.origin[chosen], self.row[chosen] = self.sources.index(source), theirs[better]
            self.sums[:, chosen], self.distance[chosen] = sums[:, better], distance[better]
        self.open[mine[fits]] = False
        return float(fits.mean())

    def result(self) -> tuple[Rows, Array] | None:
        found = self.distance[self.matrix[:, :_SKETCH].any(axis=1)] <= self.chance
        if not found.any() or found.mean() < 0.25:
            return None
        # Rows that fit nothing are damaged or zero, if their neighbours leave a place for them.
        for origin, source in enumerate(list(self.sources)):
            known, lost = np.flatnonzero(self.origin == origin), np.flatnonzero(self.origin < 0)
            if known.size and lost.size:
                beside = known[np.maximum(np.searchsorted(known, lost) - 1, 0)]
                theirs = self.row[beside] + lost - beside
                count = len(self.catalogue.matrix(source, self.width))
                free = (theirs >= 0) & (theirs < count) & ~np.isin(theirs, self.row[known])
                if free.any():
                    self._assign(lost[free], source, theirs[free], force=True)
        extra = self.origin < 0
        self.sums[0, extra] = np.vecdot(self.matrix[extra], self.matrix[extra])
        used = [origin for origin in range(len(self.sources)) if (self.origin == origin).any()]
        origins = np.where(extra, -1, np.searchsorted(used, self.origin))
        return Rows(tuple(self.sources[o] for o in used), origins, self.row, self.width), self.sums


def _orders(count: int) -> Iterator[Array]:
    yield np.arange(count)
    for head in (64, 128, *range(4, 513, 2)):
        if count % head == 0:
            yield interleaved(count, head)
            yield np.argsort(interleaved(count, head))
    yield 2 * np.arange(count)


def _rows(matrix: Array, chosen: Array) -> Array:
    """`matrix[chosen]`, without a copy if they are consecutive."""
    consecutive = len(chosen) and (np.diff(chosen) == 1).all()
    return matrix[chosen[0] : chosen[-1] + 1] if consecutive else matrix[chosen]


def _apart(sums: Array) -> Array:
    """1 - cos² between each row and its reference."""
    dd, dr, rr = sums
    distance = (dd * rr - dr**2) / (rr * (dd + 2 * dr + rr))
    return np.where(dd == 0, 0, np.nan_to_num(distance, nan=1, posinf=1, neginf=1).clip(0, 1))


def _distances(rows: Array, others: Array) -> Array:
    """1 - cos² between each of `rows` and each of `others`."""
    others = np.ascontiguousarray(others)
    squares = (rows @ others.T) ** 2 / np.vecdot(rows, rows)[:, None] / np.vecdot(others, others)
    return np.where(np.isfinite(squares), 1 - squares, 1)
