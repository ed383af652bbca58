"""Summary statistics, and the one error measure."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, slots=True)
class Stats:
    """The counts cover every element; `min` to `sum` cover the finite ones.

    With no finite element, `sum` is 0 and the other four are NaN. `std` divides by n.
    """

    count: int
    min: float
    max: float
    mean: float
    std: float
    sum: float
    nan: int
    pos_inf: int
    neg_inf: int
    zero: int

    @property
    def inf(self) -> int:
        return self.pos_inf + self.neg_inf


def nmse(actual: ArrayLike, reference: ArrayLike) -> float:
    """Σ(a - ref)² / Σ ref² in f64 over the finite elements.

    It is infinite if the two differ in where or how they are not finite, or if the reference is
    all zero and `actual` is not.
    """
    a = np.asarray(actual, np.float64).reshape(-1)
    ref = np.asarray(reference, np.float64).reshape(-1)
    finite = np.isfinite(ref) & np.isfinite(a)
    if not finite.all():
        if not np.array_equal(a[~finite], ref[~finite], equal_nan=True):
            return math.inf
        a, ref = a[finite], ref[finite]
    with np.errstate(over="ignore"):
        difference = a - ref
        error, energy = (float(np.einsum("i,i", x, x)) for x in (difference, ref))
    if error == 0:
        return 0.0
    return error / energy if energy and math.isfinite(error) else math.inf
