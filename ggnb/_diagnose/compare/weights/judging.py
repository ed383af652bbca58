"""Judges a weight against its reference: is the difference more than its type explains?"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggnb._analysis.measures import Squares, nmse
from ggnb._core import TYPES, Array, Value
from ggnb._core.words import counted, listed, plural, ranges
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.numbers import error_text, literal, simplest, term
from ggnb._diagnose.compare.weights.low_rank import differs_by_low_rank
from ggnb._diagnose.compare.weights.merging import Merge, Scale
from ggnb._diagnose.compare.weights.rows import Catalogue, Rows, row_sums
from ggnb._diagnose.kinds import CompareKind as Kind

LOW_RANK = "low rank"  # a Deviation's detail

_AGAIN = "Convert it again."
_ELEMENTS_FITTED, _ROWS_FITTED = 2**22, 4096  # at most, for a scale and an offset


class Fit(NamedTuple):
    """How a weight lies against its reference, from the `row_sums`."""

    error: float
    slope: float
    slack: float  # how far from 1 the noise could put the slope
    bad_rows: list[int]
    noise: float

    @staticmethod
    def of(sums: Array, width: int, noise: float, lean: float = 0.0) -> "Fit":
        dd, dr, rr = sums
        energy = float(rr.sum())
        if not energy or not np.isfinite(sums).all():
            return Fit(math.inf if dd.any() else 0.0, 1.0, 0.0, [], noise)
        error, shift = Squares(float(dd.sum()), energy).nmse, float(dr.sum()) / energy
        scatter = max(error - shift**2, 0.0) / ((1 + shift) ** 2 or math.inf)
        chance = math.sqrt(np.square(dr - shift * rr).sum()) / energy
        chance = max(chance, math.sqrt(2 * noise / len(rr) / width))
        # A quantiser that rounds has slope 1, and one that minimises the error 1 - NMSE.
        slope = (1 + shift) * (1 + scatter / 2)
        slack = tol.SLOPE_SPREAD * scatter + tol.SIGMAS * chance + tol.SLOPE_FLOOR + lean
        row_limit = max(min(tol.ROW_MARGIN * noise, tol.NEARLY_ALL), tol.WEIGHT_MARGIN * noise)
        bad = dd > row_limit * (rr + tol.QUIET_ROW * rr.mean())
        return Fit(error, slope, slack, np.flatnonzero(bad).tolist(), noise)

    @property
    def limit(self) -> float:
        usual = tol.WEIGHT_MARGIN * self.noise
        return max(min(usual, tol.MOST_NOISE), usual / 2)

    @property
    def healthy(self) -> bool:
        return self.error <= self.limit and abs(self.slope - 1) <= self.slack and not self.bad_rows


class Deviation(NamedTuple):
    """A difference that rounding does not explain. The graph may yet be built to expect it."""

    kind: Kind
    text: str  # follows the weight's name
    fix: str
    detail: Hashable = None  # tells it from others of its manner
    scale: float | None = None  # if the weight is `scale * reference + offset`
    offset: float = 0.0

    @property
    def manner(self) -> Hashable:
        return self.kind, self.scale, self.offset


@dataclass
class Pair:
    weight: Value
    rows: Rows  # what it should hold
    by: str
    fit: Fit
    deviation: Deviation | None = None
    holds: Rows | None = None  # the other reference weight that it holds in place of its own
    merge: Merge | None = None  # its LoRAs, which the reference has merged in
    scales: Sequence[Scale] = ()  # those that fit

    def right(self, catalogue: Catalogue) -> Array:
        """The values with which the graph computes what the reference does."""
        values = catalogue.gather(self.rows)
        return self.merge.unmerged(values) if self.merge else values

    @property
    def partner(self) -> str:
        return listed(self.rows.names)

    @property
    def called(self) -> str:
        """The partner as messages name it."""
        same = self.partner == self.weight.name
        return f"the reference's {self.partner}" if same else self.partner


def deviation(matrix: Array, reference: Array, fit: Fit, type: str, name: str) -> Deviation | None:
    """What sets `matrix` apart from `reference`, which is called `name`."""
    if fit.healthy:
        return None
    if not (finite := np.isfinite(matrix)).all():
        if nmse(matrix, reference) <= fit.limit:
            return None
        count, row = int((~finite).sum()), int(np.argmin(finite.all(axis=1)))
        text = (
            f"holds {counted(count, 'NaN or Inf value')}, the first in row {row}; {name} does not"
        )
        return Deviation(Kind.WEIGHT, text, _AGAIN, ("not finite", count, row))
    if not matrix.any():
        return Deviation(Kind.WEIGHT, f"is all zero, unlike {name}", _AGAIN, "zero")
    if _was_rounded(matrix, reference):
        return None
    step = 1 + matrix.size // _ELEMENTS_FITTED
    if affine := _affine(matrix.reshape(-1)[::step], reference.reshape(-1)[::step], fit):
        return _rescaled(name, *affine)
    if found := low_rank(matrix, reference, fit, name):
        return found
    if 0 < len(fit.bad_rows) <= len(matrix) // 2:
        return _in_rows(matrix, reference, fit, name)
    if _is_shuffle(matrix, reference, fit):
        text = f"holds the values of {name} in another order"
        return Deviation(
            Kind.WEIGHT_ORDER, text, "Check how the converter permutes or reshapes it."
        )
    size = f"NMSE {error_text(fit.error)}, where {type} explains {error_text(fit.limit, 0)}"
    return Deviation(Kind.WEIGHT, f"differs from {name} ({size})", _AGAIN, f"{fit.error:.0e}")


def low_rank(matrix: Array, reference: Array, fit: Fit, name: str) -> Deviation | None:
    """A difference such as a LoRA makes that the two sides do not share."""
    if not differs_by_low_rank(matrix, reference, fit.noise):
        return None
    text = f"differs from {name} by a matrix of low rank, such as a LoRA adds"
    fix = (
        "If the reference has an adapter merged in, run with the same one (--lora), "
        "and check that the adapter's file has this weight."
    )
    return Deviation(Kind.WEIGHT, text, fix, LOW_RANK)


def _rescaled(name: str, scale: float, offset: float) -> Deviation:
    held, undo = name, []
    if scale != 1:
        held, undo = f"{held} × {literal(scale)}", [f"divide by {literal(scale)}"]
    if offset:
        held, undo = f"{held} {term(offset)}", [f"subtract {literal(offset)}", *undo]
    kind, state = (Kind.WEIGHT_OFFSET, "offset") if offset else (Kind.WEIGHT_SCALE, "scaled")
    fix = f"In the converter, {listed(undo)}."
    return Deviation(kind, f"is {state}: it holds {held}", fix, scale=scale, offset=offset)


def _in_rows(matrix: Array, reference: Array, fit: Fit, name: str) -> Deviation:
    text = f"differs from {name} in {plural('row', len(fit.bad_rows))} {ranges(fit.bad_rows)}"
    mine, theirs = (x[fit.bad_rows[:_ROWS_FITTED]].astype(float) for x in (matrix, reference))
    part = Fit.of(row_sums(mine, theirs), matrix.shape[1], fit.noise)
    if (affine := _affine(mine.ravel(), theirs.ravel(), part)) and not affine[1]:
        text += f", which are scaled by {literal(affine[0])}"
    return Deviation(Kind.WEIGHT, text, _AGAIN, (tuple(fit.bad_rows), affine))


def _affine(values: Array, reference: Array, fit: Fit) -> tuple[float, float] | None:
    """The simplest scale and offset that turn `reference` into `values`, within the noise."""
    values, reference = values.astype(float), reference.astype(float)
    share = max(tol.MEAN_BIAS, tol.MEAN_SIGMAS / math.sqrt(values.size))
    margin = math.sqrt(np.mean(values**2)) * (math.sqrt(fit.noise) * share + tol.F32_STEP)
    slacks = (max(fit.slack, abs(fit.slope - 1) / tol.SLOPE_DIGITS), fit.slack)
    guesses = [(simplest(fit.slope, slack), 0.0) for slack in slacks]
    guesses.append((1.0, simplest(float(np.mean(values - reference)), margin)))
    if values.size > 4 and np.ptp(reference):
        scale = simplest(float(np.polyfit(reference, values, 1)[0]), tol.EXACT_FIT + fit.noise)
        guesses.append((scale, simplest(float(np.mean(values - scale * reference)), margin)))
    for scale, offset in guesses:
        left = nmse(values, scale * reference + offset)
        gained = fit.error <= fit.limit or left < fit.error / tol.MUCH_BETTER
        if scale and (scale, offset) != (1, 0) and gained and left <= max(fit.limit, tol.COMPUTED):
            return scale, offset
    return None


def _was_rounded(matrix: Array, reference: Array) -> bool:
    """Whether one side passed through a short float on its way to a longer one."""
    sides = ((matrix, reference), (reference, matrix))
    dtypes = (TYPES["f16"].dtype, TYPES["bf16"].dtype)
    return any(np.array_equal(a, b.astype(d).astype(a.dtype)) for d in dtypes for a, b in sides)


def _is_shuffle(matrix: Array, reference: Array, fit: Fit) -> bool:
    if fit.error < tol.COLLAPSED * fit.noise:
        return False
    if fit.noise < tol.SHORT_FLOAT:
        return nmse(np.sort(matrix, None), np.sort(reference, None)) <= fit.limit
    # Once sorted, any two samples of a distribution are within a coarse type's noise.
    mine, theirs = (np.linalg.norm(side, axis=0) for side in (matrix, reference))
    limit = min(nmse(mine, theirs) / tol.COLLAPSED, fit.noise / tol.MARGIN)
    return nmse(np.sort(mine), np.sort(theirs)) < limit
