"""Limits for writes into the K and IQ4 types, whose quantisers search for each block's scales.

Searches differ between releases and machines, so a result is not compared with ggnb's own. It must
be as near its source as ggml's quantiser gets: by its scales, and under those by every code.
"""

from typing import NamedTuple

import numpy as np

from ggnb._core import Array, ElementType, Strided, blocks
from ggnb._core.blocks.i_quants import IQ4_LEVELS


class _Quantiser(NamedTuple):
    levels: Array  # the codes, in order
    error: float  # the largest RMS error of a block, as a share of its largest magnitude


# Each error is 1.3 times the worst of ggml's over a dozen distributions.
SEARCHED = {
    "q2_K": _Quantiser(np.arange(4), 0.22),
    "q3_K": _Quantiser(np.arange(-4, 4), 0.18),
    "q4_K": _Quantiser(np.arange(16), 0.046),
    "q5_K": _Quantiser(np.arange(32), 0.024),
    "q6_K": _Quantiser(np.arange(-32, 32), 0.011),
    "iq4_nl": _Quantiser(IQ4_LEVELS, 0.092),
    "iq4_xs": _Quantiser(IQ4_LEVELS, 0.082),
}
_UNDERFLOW = 2.0**-12  # a subnormal f16 scale's error, times the largest factor and code
_TIE = 2.0**-16  # of a block's largest magnitude: f32's errors in choosing a code
_UNROUNDED = 2.0**-9  # the same where codes are chosen before the scale is rounded to f16
_REFITTED = 0.13  # the same for iq4_nl, which fits its scale anew once it has its codes


def nearness(type: ElementType, source: Array, actual: Array, stored: Strided | None) -> Array:
    """How far each element may be from its source. Without `stored`, codes are not judged."""
    quantiser, shape = SEARCHED[type.name], source.shape
    source, actual = source.reshape(-1, type.block), actual.reshape(-1, type.block)
    largest = np.abs(source).max(axis=-1, keepdims=True)
    typical = quantiser.error * largest + _UNDERFLOW
    is_near = np.square(actual - source).mean(axis=-1, keepdims=True) <= typical**2
    limit: Array = np.where(is_near, typical * type.block**0.5, typical) + np.zeros_like(source)
    if stored:
        limit = np.minimum(limit, _of_best_codes(stored, source, largest))
    return limit.reshape(shape)


def _of_best_codes(stored: Strided, source: Array, largest: Array) -> Array:
    type = stored.layout.type
    scales, codes, offsets = blocks.unpack(np, type, stored.elements())
    run = type.block // scales.shape[-1]
    scales = np.nan_to_num(scales).repeat(run).reshape(source.shape).astype(np.float64)
    wanted = source if offsets is None else source - offsets.repeat(run).reshape(source.shape)
    levels = SEARCHED[type.name].levels.astype(np.float64)
    nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, wanted / scales)]
    best: Array = np.nan_to_num(np.abs(wanted - nearest * scales))
    if type.name == "iq4_nl":  # by least squares, with the squares of the values as weights
        codes, weights = codes.reshape(source.shape).astype(np.float64), source**2
        sums = [(weights * codes * x).sum(axis=-1, keepdims=True) for x in (source, codes)]
        fitted = np.abs(source - np.nan_to_num(sums[0] / sums[1]) * codes) + _UNROUNDED * largest
        best = np.minimum(best + _REFITTED * largest, fitted) + _UNDERFLOW / 32
    elif type.name == "iq4_xs":
        best += _UNROUNDED * largest + _UNDERFLOW
    return best + _TIE * largest
