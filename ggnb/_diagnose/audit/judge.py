"""Whether a result is what one arithmetic gives."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggnb._analysis.measures import Squares
from ggnb._core import Array, Strided
from ggnb._diagnose.audit.aggregates import beyond_noise
from ggnb._diagnose.audit.arithmetic import Arithmetic
from ggnb._diagnose.audit.arithmetic.operands import shortened
from ggnb._diagnose.audit.limits import DEVIATIONS, Case, limits
from ggnb._diagnose.audit.noise import Estimate, estimate
from ggnb._diagnose.isolate import Isolated
from ggnb._diagnose.pieces import Piece
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS
from ggnb.ops._sorting import TOP_K

_DRIFT = 1e-4  # how far the roundings of f32 may move the slope together
_SLOPE_DEVIATIONS = 8.0  # chance never moves the slope so far, even with a spread from few rows


class Worst(NamedTuple):
    """The element that is furthest beyond its limit, and the arrays of its piece."""

    excess: float
    at: tuple[int, ...]
    actual: float
    expected: float
    case: Case
    limit: Array


@dataclass
class Fit:
    """A result against one arithmetic, summed over the node's pieces."""

    arithmetic: Arithmetic
    squares: Squares = field(default_factory=Squares)
    overlap: float = 0.0  # Σ(actual - expected)·expected
    wrong: int = 0  # elements beyond their limit, or together beyond the arithmetic's noise
    unwritten: int = 0  # those of them that are 0
    not_finite: int = 0  # those of them where one side is NaN or infinite
    corners: list[tuple[int, ...]] = field(default_factory=list)  # of boxes around them
    worst: Worst | None = None
    pull: float = 0.0  # Σ(actual - expected)·expected / limit²
    weight: float = 0.0  # Σ expected² / limit²
    scatter: float = 0.0  # the sum of the squares of `pull`'s terms
    # With `pull` and `weight` summed by column, and then by row: Σpull², Σpull·weight, Σweight².
    clusters: Array = field(default_factory=lambda: np.zeros((2, 3)))
    swing: float = 0.0  # the variance of `pull` that comes of factors that whole rows share
    bias: float = 0.0  # what `pull` would be if f16 sums lost all the terms that they may

    @property
    def nmse(self) -> float:
        return math.inf if self.not_finite else self.squares.nmse

    @property
    def residual(self) -> float:
        """The NMSE that is left after the best constant factor."""
        energy = self.squares.energy
        return self.nmse - (self.overlap / energy) ** 2 if energy else self.nmse

    @property
    def slope(self) -> float:
        """The factor that best turns the expected result into the actual one."""
        return 1 + self.pull / self.weight if self.weight else 1.0

    @property
    def slope_noise(self) -> float:
        """How far errors within the limits can move the slope."""
        if not self.weight:
            return math.inf
        if not self.arithmetic.noise:
            independent = 1.5 / math.sqrt(self.weight)
            if self.arithmetic.tight or self.arithmetic.simulated:
                return independent
            # The CPU rounds each element to f16 on its own, so the errors tell their own spread.
            return min(independent, _SLOPE_DEVIATIONS * math.sqrt(self.scatter) / self.weight)
        # Equal tokens err equally, and so do the elements of a row that one score has moved.
        change = self.slope - 1
        shared = max(float((self.clusters @ [1, -2 * change, change**2]).max()), 0.0)
        return max(1 / math.sqrt(self.weight), _SLOPE_DEVIATIONS * math.sqrt(shared) / self.weight)

    @property
    def scaled(self) -> bool:
        """Errors average out over many elements, so this sees a factor that is far below them."""
        if self.arithmetic.searched:  # a search for the best scale does not average out
            return False
        noise = self.arithmetic.noise
        allowed = _DRIFT + self.slope_noise
        if noise and self.weight:
            allowed += noise.terms + self.bias / self.weight
        return not -allowed - self.arithmetic.shrink <= self.slope - 1 <= allowed

    @property
    def ok(self) -> bool:
        return not self.wrong and not self.scaled


def fit(pieces: Iterable[Piece], arithmetic: Arithmetic, backend: str, *, whole: bool) -> Fit:
    """Recompute and compare. Unless `whole`, stop at the first piece with a wrong element."""
    total = Fit(arithmetic)
    for piece in pieces:
        node = arithmetic.prepare(piece.node)
        add_piece(total, piece, node, node.compute(backend, arithmetic.rounding), backend)
        if total.wrong and not whole:
            break
    return total


def add_piece(
    total: Fit, piece: Piece, node: Isolated, right: Strided, backend: str, margin: float = 1.0
) -> None:
    """`node` is the piece's as the arithmetic has prepared it, and `right` what that gives.

    A cheap limit is taken if the errors are within `margin` times it.
    """
    arithmetic = total.arithmetic
    seen, wanted = _numbers(node, piece.result), _numbers(node, right)
    if np.array_equal(seen, wanted) and np.isfinite(energy := _dot(wanted, wanted)):
        total.squares = total.squares.plus(Squares(energy=energy))
        return
    actual, expected, broken = seen, wanted, None
    if not np.isfinite(_dot(seen, wanted)):
        finite = np.isfinite(seen) & np.isfinite(wanted)
        broken = ~finite & (seen != wanted) & ~(np.isnan(seen) & np.isnan(wanted))
        actual, expected = np.where(finite, seen, 0), np.where(finite, wanted, 0)
    difference = actual - expected
    squares = Squares(_dot(difference, difference), _dot(expected, expected))
    total.squares = total.squares.plus(squares)
    total.overlap += _dot(difference, expected)

    case = Case(node, arithmetic, backend, piece.result.layout.type, expected, actual, piece.result)
    noise = estimate(node, arithmetic) if arithmetic.noise else None
    for limit in limits(case, noise):
        signed = difference / limit
        if signed.max() <= margin and signed.min() >= -margin:
            break
    weights = expected / limit
    total.pull += _dot(signed, weights)
    total.weight += _dot(weights, weights)
    if not arithmetic.tight:
        total.scatter += _dot(signed * weights, signed * weights)
    if noise:
        total.bias += _dot(noise.bias / limit, np.abs(weights))
        total.clusters += _clusters(signed * weights, weights * weights)
        total.swing += float((np.vecdot(weights, weights)[..., None] ** 2 * noise.row_factor).sum())

    excess = np.abs(signed, out=signed)
    _blame_more(excess, case, limit, noise)
    if broken is not None:
        excess[broken] = math.inf
        total.not_finite += int(broken.sum())
    at = np.unravel_index(excess.argmax(), excess.shape)
    if total.worst is None or excess[at] > total.worst.excess:
        pair = float(seen[at]), float(wanted[at])
        total.worst = Worst(excess[at], piece.place(at), *pair, case, limit)
    if excess[at] > 1:
        wrong = excess > 1
        total.wrong += int(wrong.sum())
        total.unwritten += int((wrong & (seen == 0)).sum())
        along = [np.flatnonzero(wrong.any(axis=tuple({0, 1, 2, 3} - {a}))) for a in range(4)]
        total.corners += [piece.place([indices[end] for indices in along]) for end in (0, -1)]


def _blame_more(excess: Array, case: Case, limit: Array, noise: Estimate | None) -> None:
    """Put beyond their limit the elements that are within it, yet not what the arithmetic gives."""
    arithmetic, actual = case.arithmetic, case.actual
    if noise and arithmetic.noise:
        # A few gross errors say nothing of the rest.
        within = np.where(excess > 1, 0, actual - case.expected)
        deviation = limit / DEVIATIONS
        excess[beyond_noise(within, case.expected, deviation, noise, arithmetic.noise)] += 1
    if arithmetic.stored:
        excess[shortened(actual, arithmetic.stored) != actual] += 1


def _clusters(pulls: Array, weights: Array) -> Array:
    sums = [(pulls.sum(axis), weights.sum(axis)) for axis in ((0, 1, 2), 3)]
    return np.array([[_dot(p, p), _dot(p, w), _dot(w, w)] for p, w in sums])


def _numbers(node: Isolated, result: Strided) -> Array:
    """What is compared of a result, in f64."""
    values = result.numpy()
    if node.op in traits.SELECTION:
        return _chosen(node, values)
    values = values.astype(np.float64, order="C")
    if unwritten := OPS[node.op].unwritten:
        values.reshape(-1)[unwritten(node.graph()[-1])] = 0
    return values


def _chosen(node: Isolated, indices: Array) -> Array:
    """The values that a selection points at, so that a tie may break either way.

    An index that is out of range or repeated gives NaN. A row with a NaN has no order.
    """
    rows = node[0].numpy().astype(np.float64)
    rows = rows.reshape(-1, rows.shape[-1])
    picks = indices.reshape(len(rows), -1)
    chosen = np.take_along_axis(rows, picks.clip(0, rows.shape[-1] - 1), axis=-1)
    order = picks.argsort(axis=-1)
    repeated = np.zeros(picks.shape, bool)
    ordered = np.take_along_axis(picks, order, axis=-1)
    np.put_along_axis(repeated, order[:, 1:], ordered[:, 1:] == ordered[:, :-1], axis=-1)
    chosen[repeated | (picks < 0) | (picks >= rows.shape[-1])] = np.nan
    chosen[np.isnan(rows).any(axis=-1)] = 0
    return (np.sort(chosen, axis=-1) if node.op == TOP_K.name else chosen).reshape(indices.shape)


def _dot(a: Array, b: Array) -> float:
    return float(np.einsum("i,i", a.reshape(-1), b.reshape(-1)))
