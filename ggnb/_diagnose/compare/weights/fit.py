"""How a weight lies against its reference, and the form that turns the one into the other."""

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ggnb._analysis.measures import Squares, nmse
from ggnb._core import Array
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.numbers import simplest
from ggnb._diagnose.compare.weights.forms import FUNCTIONS, Form
from ggnb._diagnose.compare.weights.rows import row_sums

_ELEMENTS_FITTED = 2**22  # at most, for a scale and an offset
_BANDS = 8  # at most; a fused matrix has no more parts
_FEWEST = 4  # values, from which on a fit of one or two numbers is no coincidence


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


def form_of(matrix: Array, reference: Array, fit: Fit, folded: Collection[float]) -> Form | None:
    """The simplest that fits within the noise. `folded` are scales to prefer."""
    step = 1 + matrix.size // _ELEMENTS_FITTED
    values, theirs = (side.reshape(-1)[::step].astype(float) for side in (matrix, reference))
    return (
        _banded(matrix, reference, fit, folded)
        or _affine(values, theirs, fit, folded)
        or _function(values, theirs, fit)
    )


def is_related(values: Array, reference: Array, noise: float) -> bool:
    """Whether some form may lead from a few values of the reference to these."""
    values, reference = values.astype(float), reference.astype(float)
    if len(values) < _FEWEST or not np.isfinite([values, reference]).all() or not np.ptp(values):
        return False
    if len(values) > _FEWEST and abs(np.corrcoef(values, reference)[0, 1]) > 1 - tol.EXACT_FIT:
        return True
    return _function(values, reference, Fit(math.inf, 1.0, 0.0, [], noise)) is not None


def _affine(values: Array, reference: Array, fit: Fit, folded: Collection[float]) -> Form | None:
    share = max(tol.MEAN_BIAS, tol.MEAN_SIGMAS / math.sqrt(values.size))
    margin = math.sqrt(np.mean(values**2)) * (math.sqrt(fit.noise) * share + tol.F32_STEP)
    slacks = (max(fit.slack, abs(fit.slope - 1) / tol.SLOPE_DIGITS), fit.slack)
    guesses = [(scale, 0.0) for scale in _stated(fit, folded)]
    guesses += [(simplest(fit.slope, slack), 0.0) for slack in slacks]
    guesses.append((1.0, simplest(float(np.mean(values - reference)), margin)))
    if values.size > _FEWEST and np.ptp(reference):
        scale = simplest(float(np.polyfit(reference, values, 1)[0]), tol.EXACT_FIT + fit.noise)
        guesses.append((scale, simplest(float(np.mean(values - scale * reference)), margin)))
    for scale, offset in guesses:
        left = nmse(values, scale * reference + offset)
        gained = fit.error <= fit.limit or left < fit.error / tol.MUCH_BETTER
        if scale and (scale, offset) != (1, 0) and gained and left <= max(fit.limit, tol.COMPUTED):
            return Form((scale,), offset, slack=0.0 if offset else _slack(fit))
    return None


def _function(values: Array, reference: Array, fit: Fit) -> Form | None:
    """Converters keep such weights in floats. Coarser noise would hide a function's curve."""
    if fit.noise > tol.SHORT_FLOAT or not np.ptp(values):
        return None
    for name, (function, _) in FUNCTIONS.items():
        made = function(reference)
        slope = float(made @ values / (made @ made))
        scale = simplest(slope, abs(slope) * (tol.SLOPE_FLOOR + math.sqrt(fit.noise)))
        if scale and nmse(values, scale * made) <= max(fit.limit, tol.FLOOR):
            return Form((scale,), function=name)
    return None


def _banded(matrix: Array, reference: Array, fit: Fit, folded: Collection[float]) -> Form | None:
    """Splits the rows where their scale changes most, until each band has one."""
    _, dr, rr = row_sums(matrix, reference)
    pending = [(0, len(matrix))]
    found: dict[int, tuple[float, float]] = {}  # each band's scale and slack, by its first row
    while pending and len(found) + len(pending) <= _BANDS:
        start, stop = pending.pop()
        mine, theirs = matrix[start:stop], reference[start:stop]
        part = Fit.of(row_sums(mine, theirs), matrix.shape[1], fit.noise)
        if mine.size < _FEWEST or not part.slope:
            return None
        scale = next(iter(_stated(part, {1.0, *folded})), simplest(part.slope, part.slack))
        left = Fit.of(row_sums(mine, theirs * scale), matrix.shape[1], fit.noise + tol.COMPUTED)
        cut, gain = _cut(dr[start:stop], rr[start:stop])
        # What a cut gains by chance is one value's share of the noise, times a few deviations.
        chance = tol.SIGMAS**2 * left.limit * scale**2 * rr[start:stop].sum() / mine.size
        if cut and (gain > chance or not left.healthy):
            pending += [(start + cut, stop), (start, start + cut)]
        elif left.healthy:
            found[start] = scale, _slack(part)
        else:
            return None
    if pending:
        return None
    starts = [0, *(b for a, b in itertools.pairwise(found) if found[a][0] != found[b][0])]
    slack = max(slack for _, slack in found.values())
    scales = tuple(found[start][0] for start in starts)
    return Form(scales, starts=tuple(starts), slack=slack) if scales[1:] else None


def _cut(dr: Array, rr: Array) -> tuple[int, float]:
    """Before which row two slopes explain most, and how much more than one does."""
    if len(rr) < 2:
        return 0, 0.0
    d, r = np.cumsum(dr - dr.sum() / rr.sum() * rr)[:-1], np.cumsum(rr)[:-1]
    gains = np.nan_to_num(d**2 / r + d**2 / (rr.sum() - r), posinf=0)
    return int(gains.argmax()) + 1, float(gains.max())


def _stated(fit: Fit, folded: Collection[float]) -> list[float]:
    """The one nearest to the slope, if it is within reach."""
    near = (scale for scale in folded if abs(scale - fit.slope) <= fit.slack)
    return [
        simplest(s, abs(s) * tol.F32_STEP)
        for s in sorted(near, key=lambda s: abs(s - fit.slope))[:1]
    ]


def _slack(fit: Fit) -> float:
    return fit.slack / abs(fit.slope) if fit.noise > tol.SHORT_FLOAT else 0.0
