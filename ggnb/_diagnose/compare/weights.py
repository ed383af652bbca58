"""Judges a weight against its reference: is the difference more than its type explains?"""

import math
from typing import NamedTuple

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._core.types import TYPES, Array, ElementType
from ggnb._core.words import counted
from ggnb._diagnose.compare.rows import row_sums
from ggnb._diagnose.compare.wording import error_text, number, ranges, simplest

_MARGIN = 8  # a block with one outlier is about six times as noisy as a normal one
_ROW_MARGIN = 40


def type_noise(type: ElementType) -> float:
    """The NMSE of normally distributed values once stored in `type`."""
    if type.quantised:
        return min(4.0 ** (1 - 8 * type.size / type.block), 0.5)
    return {"f16": 5e-8, "bf16": 3e-6, "f8_e4m3": 8e-4}.get(type.name, 1e-15)


def type_lean(type: ElementType) -> float:
    """How much further from 1 a type's quantiser may put the slope than `Fit` allows for.

    Some clip, and some multiply their scales by a constant: iq3_s comes out 3% too large.
    """
    fair = type.name.startswith(("q2_K", "q3_K", "q4", "q5", "iq4"))
    return 0.0 if fair else 2 * type_noise(type)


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
        error, shift = float(dd.sum()) / energy, float(dr.sum()) / energy
        scatter = max(error - shift**2, 0.0) / max((1 + shift) ** 2, 1e-30)
        chance = math.sqrt(np.square(dr - shift * rr).sum()) / energy
        # A quantiser that rounds has slope 1, and one that minimises the error 1 - NMSE.
        slope = (1 + shift) * (1 + scatter / 2)
        slack = 0.6 * scatter + 5 * max(chance, math.sqrt(2 * noise / len(rr) / width)) + 1e-6
        bad = dd > max(min(_ROW_MARGIN * noise, 0.9), _MARGIN * noise) * (rr + 0.1 * rr.mean())
        return Fit(error, slope, slack + lean, np.flatnonzero(bad).tolist(), noise)

    @property
    def limit(self) -> float:
        return max(min(_MARGIN * self.noise, 0.75), _MARGIN / 2 * self.noise)

    @property
    def healthy(self) -> bool:
        return self.error <= self.limit and abs(self.slope - 1) <= self.slack and not self.bad_rows


class Deviation(NamedTuple):
    """A difference that rounding does not explain. The graph may yet be built to expect it."""

    kind: str
    text: str  # follows the weight's name
    remedy: str
    scale: float | None = None  # if the weight is `scale * reference + offset`
    offset: float = 0.0


def deviation(matrix: Array, reference: Array, fit: Fit, type: str, name: str) -> Deviation | None:
    """What sets `matrix` apart from `reference`, which is called `name`."""
    if fit.healthy:
        return None
    convert = "Convert it again."
    if not (finite := np.isfinite(matrix)).all():
        if nmse(matrix, reference) <= fit.limit:
            return None
        row = int(np.argmin(finite.all(axis=1)))
        text = f"holds {counted(int((~finite).sum()), 'NaN or Inf value')}, the first in row {row}"
        return Deviation("weight", f"{text}; {name} does not", convert)
    if not matrix.any():
        return Deviation("weight", f"is all zero, unlike {name}", convert)
    if _was_rounded(matrix, reference):
        return None
    flat, flat_reference = (x.reshape(-1)[:: 1 + x.size // 2**22] for x in (matrix, reference))
    if affine := _affine(flat.astype(float), flat_reference.astype(float), fit):
        scale, offset = affine
        times = f" × {number(scale)}" * (scale != 1)
        plus = f" {'+-'[offset < 0]} {number(abs(offset))}" * (offset != 0)
        undo = [f"subtract {number(offset)}"] * (offset != 0)
        undo += [f"divide by {number(scale)}"] * (scale != 1)
        kind = "weight-offset" if offset else "weight-scale"
        text = f"is {'offset' if offset else 'scaled'}: it holds {name}{times}{plus}"
        return Deviation(kind, text, f"In the converter, {' and '.join(undo)}.", scale, offset)
    size = f"NMSE {error_text(fit.error)}, where {type} explains {error_text(fit.limit, 0)}"
    if 0 < len(fit.bad_rows) <= len(matrix) // 2:
        rows = f"row{'s' * (len(fit.bad_rows) > 1)} {ranges(fit.bad_rows)}"
        sides = [side[fit.bad_rows[:4096]].astype(float) for side in (matrix, reference)]
        part = Fit.of(row_sums(*sides), matrix.shape[1], fit.noise)
        if (affine := _affine(sides[0].ravel(), sides[1].ravel(), part)) and not affine[1]:
            rows += f", which are scaled by {number(affine[0])}"
        return Deviation("weight", f"differs from {name} in {rows}", convert)
    if _is_shuffle(matrix, reference, fit):
        text = f"holds the values of {name} in another order"
        return Deviation("weight-order", text, "Check how the converter permutes or reshapes it.")
    return Deviation("weight", f"differs from {name} ({size})", convert)


def _affine(values: Array, reference: Array, fit: Fit) -> tuple[float, float] | None:
    """The simplest scale and offset that turn `reference` into `values`, within the noise."""
    spread = float(np.sqrt(np.mean(values**2)))
    margin = spread * math.sqrt(fit.noise) * max(0.1, 8 / math.sqrt(values.size)) + 1e-7 * spread
    margins = (max(fit.slack, abs(fit.slope - 1) / 200), fit.slack)
    guesses = [(simplest(fit.slope, margin), 0.0) for margin in margins]
    guesses.append((1.0, simplest(float(np.mean(values - reference)), margin)))
    if values.size > 4 and np.ptp(reference):
        scale = simplest(float(np.polyfit(reference, values, 1)[0]), 1e-5 + fit.noise)
        guesses.append((scale, simplest(float(np.mean(values - scale * reference)), margin)))
    for scale, offset in guesses:
        residual = nmse(values, scale * reference + offset)
        explained = residual <= max(fit.limit, 1e-13) and (
            fit.error <= fit.limit or residual < fit.error / 4
        )
        if (scale, offset) != (1, 0) and explained and scale:
            return scale, offset
    return None


def _was_rounded(matrix: Array, reference: Array) -> bool:
    """Whether one side passed through a short float on its way to a longer one."""
    sides = ((matrix, reference), (reference, matrix))
    dtypes = (TYPES["f16"].dtype, TYPES["bf16"].dtype)
    return any(np.array_equal(a, b.astype(d).astype(a.dtype)) for d in dtypes for a, b in sides)


def _is_shuffle(matrix: Array, reference: Array, fit: Fit) -> bool:
    if fit.error < 100 * fit.noise:
        return False
    if fit.noise < 1e-5:
        return nmse(np.sort(matrix, None), np.sort(reference, None)) <= fit.limit
    # Once sorted, any two samples of a distribution are within a coarse type's noise.
    norms = [np.linalg.norm(side, axis=0) for side in (matrix, reference)]
    return nmse(np.sort(norms[0]), np.sort(norms[1])) < min(nmse(*norms) / 100, fit.noise / 10)
