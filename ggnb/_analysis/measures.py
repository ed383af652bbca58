"""The one error measure, and how much of it each type's rounding causes."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ggnb._core import ElementType

_FLOAT_NOISE = {"f16": 5e-8, "bf16": 3e-6, "f8_e4m3": 8e-4}  # 4^-(significant bits) / 5
_F32_NOISE = 1e-15


class Squares(NamedTuple):
    """The sums behind an NMSE, which can be gathered a piece at a time."""

    error: float = 0.0  # Σ(actual - reference)²
    energy: float = 0.0  # Σ reference²

    def plus(self, other: "Squares") -> "Squares":
        return Squares(self.error + other.error, self.energy + other.energy)

    @property
    def nmse(self) -> float:
        if self.error == 0:
            return 0.0
        return self.error / self.energy if self.energy and math.isfinite(self.error) else math.inf


def squares(actual: ArrayLike, reference: ArrayLike) -> Squares:
    """In f64, over the finite elements. Where the others differ, the error is infinite."""
    a = np.asarray(actual, np.float64).reshape(-1)
    ref = np.asarray(reference, np.float64).reshape(-1)
    finite = np.isfinite(ref) & np.isfinite(a)
    if not finite.all():
        if not np.array_equal(a[~finite], ref[~finite], equal_nan=True):
            return Squares(math.inf)
        a, ref = a[finite], ref[finite]
    with np.errstate(over="ignore"):
        return Squares(*(float(np.einsum("i,i", x, x)) for x in (a - ref, ref)))


def nmse(actual: ArrayLike, reference: ArrayLike) -> float:
    """Σ(actual - reference)² / Σ reference². Any error is infinite against all zeros."""
    return squares(actual, reference).nmse


def type_noise(type: ElementType) -> float:
    """The NMSE of normally distributed values once stored in `type`. Each bit is a factor of 4."""
    if type.quantised:
        return min(4 ** (1 - type.bits), 0.5)
    return _FLOAT_NOISE.get(type.name, _F32_NOISE)
