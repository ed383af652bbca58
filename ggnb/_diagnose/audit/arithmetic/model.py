"""What an arithmetic is: roundings that are repeated exactly, and others that are only bounded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ggnb._diagnose.isolate import Isolated

# Unit roundoffs: the largest relative error of one rounding.
F32, F16, BF16 = 2.0**-24, 2.0**-11, 2.0**-8
ROUNDOFFS = {"f16": F16, "bf16": BF16}


class Noise(NamedTuple):
    """The roundings of a product or of attention that depend on the hardware's order of work."""

    terms: float = 0.0  # the roundoff of each term, or of a weight as it is decoded
    f16_sums: int = 0  # how many terms at least go into each rounding of a sum; 0 for f32 sums
    f16_scores: int = 0  # the same for the sums that make attention's scores
    ties: bool = False  # 8-bit codes next to a tie may go either way
    offsets: bool = False  # weights are scale·code + offset, and both parts are rounded
    f16_scales: bool = False  # the scales of two blocks are multiplied in f16, and may underflow
    rows: bool = False  # both operands are rounded to 8 bits, with one scale for a whole row


def _unchanged(node: Isolated) -> Isolated:
    return node


@dataclass(frozen=True)
class Arithmetic:
    """What to recompute, and how coarsely the kernel may have rounded on its way there."""

    name: str
    rounding: str = "ggml"
    prepare: Callable[[Isolated], Isolated] = _unchanged
    unit: float = F32  # the roundoff of factors and other intermediate values
    sums: float = F32  # that of running sums
    noise: Noise | None = None
    stored: str | None = None  # the short float that holds each result on its way out
    table: bool = False  # results come from a table of f16 values
    searched: bool = False  # the result is in blocks whose scales a search has found
    shrink: float = 0.0  # by how much truncation may make the results smaller on average
    simulated: bool = False  # taken from ggml's source, and never tried on such hardware

    @property
    def tight(self) -> bool:
        return self.unit == self.sums == F32 and not (self.table or self.noise or self.stored)

    @property
    def looseness(self) -> float:
        """Roughly the relative error of a sum of a thousand terms; 0 if tight."""
        if self.tight:
            return 0.0
        noise = self.noise or Noise()
        short_sums = sum(F16 * math.sqrt(1000 / n) for n in (noise.f16_sums, noise.f16_scores) if n)
        result = ROUNDOFFS.get(self.stored or "", F16 * self.table)
        return self.unit + 30 * self.sums + noise.terms + short_sums + result

    @property
    def label(self) -> str:
        return f"{self.name} (simulated)" if self.simulated else self.name
