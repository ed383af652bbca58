"""Summary statistics."""

from dataclasses import dataclass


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
