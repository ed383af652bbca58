"""A tensor's numbers, read a bounded piece at a time: tiles, extremes and histograms.

Axes are in NumPy's order here, and there are always four.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._core import Array, Stats
from ggnb._core.strided import decode
from ggnb._core.text.grid import ends
from ggnb._core.value import Value, strided_of

Box = tuple[range, ...]
EVERY = -1  # in place of an index on a hidden axis: pool over all of that axis

_PIECE = 2**20  # elements decoded at once
_OVERVIEW = 2**21  # the most cells in an overview
_BINS = 64


class Plane(NamedTuple):
    """Two axes to show, and an index (or EVERY) on each other one."""

    y: int
    x: int
    fixed: tuple[int, ...]


class Field:
    """Numbers on four axes. `read` gives a box of them, and `take` a grid at index lists."""

    def __init__(
        self,
        shape: Sequence[int],
        read: Callable[[Box], Array],
        take: Callable[[Sequence[Array]], Array],
    ) -> None:
        self.shape, self.read, self.take = tuple(shape), read, take
        self._overviews: dict[Plane, Array] = {}

    @staticmethod
    def of_value(value: Value) -> "Field":
        type, store = value.tensor.layout.type, value.trace.store

        def read(box: Box) -> Array:
            *rows, columns = _slices(box)
            first, last = columns.start // type.block, -(-columns.stop // type.block)
            numbers = decode(type, strided_of(value).elements()[(*rows, slice(first, last))])
            skipped = first * type.block
            return numbers[..., columns.start - skipped : columns.stop - skipped]

        return Field(value.ne[::-1], read, lambda indices: store.take(value.tensor, indices))

    @staticmethod
    def of_array(array: Array) -> "Field":
        full = array.reshape((1,) * (4 - array.ndim) + array.shape)
        return Field(full.shape, lambda box: full[_slices(box)], lambda at: full[np.ix_(*at)])

    def minus(self, other: "Field") -> "Field":
        """The difference, which is zero where both are non-finite in the same way."""
        return Field(
            self.shape,
            lambda box: _difference(self.read(box), other.read(box)),
            lambda indices: _difference(self.take(indices), other.take(indices)),
        )

    def pieces(self, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """A box, or everything, as floats in memory order and in pieces of bounded size."""
        box = box or tuple(map(range, self.shape))
        if not all(box):
            return
        cuts, room = [], _PIECE
        for axis in reversed(box):
            step = max(1, min(room, len(axis)))
            cuts.append([axis[start : start + step] for start in range(0, len(axis), step)])
            room //= len(axis)
        for piece in itertools.product(*reversed(cuts)):
            yield piece, _floats(self.read(piece))

    def tile(self, plane: Plane, rows: range, columns: range) -> Array:
        """One cell for each step of `rows` and `columns`, holding the most extreme element in it.

        NaN beats Inf, which beats the largest magnitude, so no outlier is lost by zooming out.
        """
        area = (rows.stop - rows.start) * (columns.stop - columns.start)
        hidden = [n for n, at in zip(self.shape, plane.fixed, strict=True) if at == EVERY]
        whole = fitting(self.shape[plane.y], self.shape[plane.x], _OVERVIEW)
        spans = [(rows, whole[0].step), (columns, whole[1].step)]
        aligned = all(span.step % step == 0 == span.start % step for span, step in spans)
        if not aligned or area * math.prod(hidden) <= _PIECE:
            return self.pooled(plane, rows, columns)
        if plane not in self._overviews:
            self._overviews = {plane: self.pooled(plane, *whole)}
        coarse = (range(s.start // n, -(-s.stop // n), s.step // n) for s, n in spans)
        overview = Field.of_array(self._overviews[plane])
        return overview.pooled(Plane(2, 3, (0, 0, 0, 0)), *coarse)

    def pooled(self, plane: Plane, rows: range, columns: range) -> Array:
        """As `tile`, from the elements themselves."""
        pairs = zip(self.shape, plane.fixed, strict=True)
        box = [range(n) if at == EVERY else range(at, at + 1) for n, at in pairs]
        box[plane.y] = range(rows.start, rows.stop)
        box[plane.x] = range(columns.start, columns.stop)
        high = np.full((len(rows), len(columns)), -np.inf)
        low = -high
        for piece, numbers in self.pieces(tuple(box)):
            numbers = np.moveaxis(numbers, (plane.y, plane.x), (2, 3))
            for extreme, out in ((np.maximum, high), (np.minimum, low)):  # both keep NaN
                single = numbers.shape[:2] == (1, 1)
                part = numbers[0, 0] if single else extreme.reduce(numbers, axis=(0, 1))
                top, part = _binned(extreme, part, piece[plane.y].start - rows.start, rows.step)
                offset = piece[plane.x].start - columns.start
                left, part = _binned(extreme, part.T, offset, columns.step)
                target = out[top : top + part.shape[1], left : left + part.shape[0]]
                extreme(target, part.T, out=target)
        return np.where(-low > high, low, high)

    def corners(self) -> tuple[list[Array], Array]:
        """The indices and numbers that an ellipsized grid shows of the first plane."""
        y, x, _ = first_plane(self.shape)
        indices = [np.array([0])] * 4
        for axis in (y, x):
            length = self.shape[axis]
            indices[axis] = np.arange(length) if length <= 8 else ends(length, 3)
        return indices, self.take(indices)

    def locate(self, target: str, box: Box | None = None) -> tuple[int, ...] | None:
        """Where the "max", "min", "largest" magnitude or first "nonfinite" element is.

        The first NaN is preferred to an Inf before it. For "largest", so is any non-finite value.
        """
        best, found = -math.inf, None
        for piece, numbers in self.pieces(box):
            finite = np.isfinite(numbers)
            if target in ("max", "min"):
                scores = np.where(finite, numbers if target == "max" else -numbers, -np.inf)
            elif target == "largest":
                scores = np.where(finite, np.abs(numbers), np.inf)
            elif finite.all():
                continue
            else:
                scores = np.select([np.isnan(numbers), numbers > 0], [3, 2], 1) * ~finite
            at = np.unravel_index(scores.argmax(), scores.shape)
            if scores[at] > best:
                best = scores[at]
                found = tuple(axis[int(i)] for axis, i in zip(piece, at, strict=True))
        return found

    def histogram(self) -> tuple[float, float, list[int]] | None:
        """The finite range, and counts in equal bins across it; None if nothing is finite."""
        ranges = [(float(part.min()), float(part.max())) for part in self._finite()]
        if not ranges:
            return None
        low, high = min(r[0] for r in ranges), max(r[1] for r in ranges)
        counts = np.zeros(_BINS, np.int64)
        half = (high / 2 - low / 2) or 1.0  # halved, since the range of f64 values can overflow
        for part in self._finite():
            bins = (np.multiply(part, 0.5, dtype=np.float64) - low / 2) / half * _BINS
            counts += np.bincount(np.minimum(bins.astype(np.intp), _BINS - 1), minlength=_BINS)
        return low, high, counts.tolist()

    def stats(self) -> Stats:
        counts = np.zeros(4, np.int64)
        n, mean, squares, total, low, high = 0, 0.0, 0.0, 0.0, math.inf, -math.inf
        for _, numbers in self.pieces():
            kinds = np.isnan(numbers), numbers == np.inf, numbers == -np.inf, numbers == 0
            counts += [np.count_nonzero(kind) for kind in kinds]
            if not (part := numbers[np.isfinite(numbers)].astype(np.float64)).size:
                continue
            with np.errstate(all="ignore"):  # Chan's rule for joining two variances
                shift, share = part.mean() - mean, part.size / (n + part.size)
                squares += float(part.var() * part.size + shift * shift * n * share)
                n, mean, total = n + part.size, float(mean + shift * share), total + part.sum()
            low, high = min(low, float(part.min())), max(high, float(part.max()))
        spread = (low, high, mean, math.sqrt(squares / n)) if n else (math.nan,) * 4
        return Stats(math.prod(self.shape), *spread, float(total), *counts.tolist())

    def _finite(self) -> Iterator[Array]:
        for _, numbers in self.pieces():
            finite = np.isfinite(numbers)
            part = numbers.reshape(-1) if finite.all() else numbers[finite]
            if part.size:
                yield part


def first_plane(shape: Sequence[int], fixed: int = 0) -> Plane:
    """The plane that a tensor is first shown in: its two fastest axes that are longer than one."""
    long = [axis for axis in range(4) if shape[axis] > 1]
    y, x = long[-2:] if len(long) > 1 else (long[0], 3) if long and long != [3] else (2, 3)
    return Plane(y, x, tuple(0 if axis in (y, x) else fixed for axis in range(4)))


def fitting(height: int, width: int, cells: int) -> tuple[range, range]:
    """Steps of a power of two that bring a plane down to at most `cells`."""
    rows, columns = range(height), range(width)
    while len(rows) * len(columns) > cells:
        if len(rows) >= len(columns):
            rows = range(0, height, rows.step * 2)
        else:
            columns = range(0, width, columns.step * 2)
    return rows, columns


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)


def _floats(numbers: Array) -> Array:
    wide = numbers.dtype.kind in "iu" or numbers.dtype == np.float64
    return numbers.astype(np.float64 if wide else np.float32, copy=False)


def _difference(a: Array, b: Array) -> Array:
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, a - b)


def _binned(extreme: np.ufunc, rows: Array, offset: int, step: int) -> tuple[int, Array]:
    """Reduce rows that start at `offset` in bins of `step`; gives the first bin's number too."""
    if step == 1:
        return offset, rows
    head = min(-offset % step, len(rows))
    tail = head + (len(rows) - head) // step * step
    parts = (rows[None, :head], rows[head:tail].reshape(-1, step, rows.shape[1]), rows[None, tail:])
    return offset // step, np.concatenate([extreme.reduce(p, axis=1) for p in parts if p.size])
