"""Whether a result's errors look like rounding: nearly everywhere, and with no pattern."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ggnb._core import Array, Strided
from ggnb._diagnose.audit.arithmetic import Arithmetic, Setting, legitimate
from ggnb._diagnose.audit.judge import Fit, fit
from ggnb._diagnose.isolate import Isolated
from ggnb._diagnose.pieces import Piece, chunks, pieces

_ANY_CPU = Setting("CPU", gpu=False, old=True, arm=False)
_SPREAD = 0.4  # of the results other than 0; the rest may round well by luck, or be one term
_PATTERN = 0.6  # of the errors' energy: noise puts far less into a factor, an offset or one term
_SIDE = 8  # with fewer rows or columns, noise too lies mostly along one direction
_CORNER = 128  # the most rows and columns that are searched for such a direction
_SMALL = 2**12  # elements in the largest array of a sample, unless its rows are long
_ROWS = 8  # of each operand, in such a sample


@dataclass(frozen=True)
class Errors:
    """A result against the nearest of the CPU's exact arithmetics."""

    node: Isolated
    result: Strided
    backend: str

    @functools.cached_property
    def exact(self) -> list[Arithmetic]:
        return [arithmetic for arithmetic in legitimate(self.node, _ANY_CPU) if arithmetic.tight]

    @functools.cached_property
    def fit(self) -> Fit:
        first = [next(pieces(self.node, self.result))]
        fits = (fit(first, arithmetic, self.backend, whole=True) for arithmetic in self.exact)
        nearest = min(fits, key=lambda found: found.squares.nmse).arithmetic
        return fit(pieces(self.node, self.result), nearest, self.backend, whole=True)

    def are_within(self, arithmetic: Arithmetic) -> bool:
        return fit(pieces(self.node, self.result), arithmetic, self.backend, whole=False).ok

    @functools.cached_property
    def are_spread(self) -> bool:
        written = sum(np.count_nonzero(values) for _, values in chunks(self.result))
        return self.fit.wrong > 0 and self.fit.wrong >= _SPREAD * written > 0

    @functools.cached_property
    def are_noise(self) -> bool:
        if not self.are_spread or self.fit.not_finite or not (worst := self.fit.worst):
            return False
        length = worst.limit.shape[-1]
        errors = ((worst.case.actual - worst.case.expected) / worst.limit).reshape(-1, length)
        expected, ones = worst.case.expected / worst.limit, 1 / worst.limit
        energy = float(np.square(errors).sum())
        patterns = (_along(errors, x.reshape(-1, length)) / energy for x in (expected, ones))
        return max(*patterns, _in_one_direction(errors[:_CORNER, :_CORNER])) < _PATTERN

    def samples(self) -> list[Piece]:
        """A few small pieces. The first has the worst element, and the others lie near it."""
        assert self.fit.worst is not None
        at = self.fit.worst.at
        large = next(piece for piece in pieces(self.node, self.result) if _holds(piece, at))
        budget = max(_SMALL, _ROWS * self.node[0].layout.ne[0])
        small = list(_smaller(large, budget))
        worst = next(piece for piece in small if _holds(piece, at))
        return [worst, *(p for p in small[:: max(len(small) - 1, 1)] if p is not worst)]


def _smaller(large: Piece, budget: int) -> Iterator[Piece]:
    if large.rows is not None:
        yield large
        return
    for piece in pieces(large.node, large.result, budget):
        a, b, c, d = map(sum, zip(piece.start, large.start, strict=True))
        yield piece._replace(start=(a, b, c, d))


def _holds(piece: Piece, at: tuple[int, ...]) -> bool:
    spans = zip(at[::-1], piece.start, piece.result.layout.ne, strict=True)
    return piece.rows is not None or all(start <= i < start + n for i, start, n in spans)


def _along(errors: Array, direction: Array) -> float:
    """The energy that one factor for each row explains; in short rows, one factor for all."""
    axis = -1 if errors.shape[-1] >= _SIDE else None
    overlap, energy = (errors * direction).sum(axis), np.square(direction).sum(axis)
    return float(np.sum(overlap**2 / np.where(energy > 0, energy, math.inf)))


def _in_one_direction(errors: Array) -> float:
    """The share of the energy in the largest outer product. One wrong term gives just that."""
    rows = np.unique(errors[errors.any(axis=-1)], axis=0)
    if min(rows.shape) < _SIDE:
        return 0.0
    rows /= np.linalg.norm(rows, axis=-1, keepdims=True)
    return float(np.linalg.norm(rows, 2) ** 2 / len(rows))
