"""The 8-bit types, to which ggml also rounds activations before a quantised matmul.

ggml has three quantisers for q8_0 and q8_1, which differ in the last bit and in what a NaN does:

| rule | code | a NaN in the block |
|---|---|---|
| "x86" (AVX) | `x * (127 / max)`, halves to even | becomes -128; spreads only from the last place |
| "arm" (NEON) | `x * (1 / (max / 127))`, halves to even | makes the scale NaN |
| "reference" | the same, halves away from zero | becomes 0; spreads only from the last place |

q8_K has one, which turns every NaN into 0. An infinity makes the whole block NaN under them all.
"""

from typing import Any, NamedTuple

import numpy as np

from ggnb._core.blocks.bits import (
    Unpacked,
    Unpacker,
    divide,
    extreme,
    half,
    half_bytes,
    reciprocal,
    round_away,
    through_half,
    to_int,
    word_bytes,
    words,
)

RULES = ("x86", "arm", "reference")


class Rounded(NamedTuple):
    scale: Any  # an f32 column, not yet rounded to the stored type
    codes: Any  # i8
    summed: Any  # the codes as ggml has them when it adds them up for q8_1

    def stored_scale(self, xp: Any, type: str) -> Any:
        return self.scale if type == "q8_K" else through_half(xp, self.scale)

    def block_sum(self, xp: Any) -> Any:
        total = xp.sum(self.summed, axis=-1, keepdims=True, dtype="int32")
        return through_half(xp, self.scale * total.astype("float32"))


def _x86(xp: Any, values: Any) -> Rounded:
    def larger(a: Any, b: Any) -> Any:  # MAXPS gives its second operand if either is NaN
        return xp.where(a > b, a, b)

    sizes = xp.abs(values)
    top = sizes[:, :8]
    for start in (8, 16, 24):
        top = larger(top, sizes[:, start : start + 8])
    top = larger(top[:, 4:], top[:, :4])
    top = larger(top[:, :2], top[:, 2:])
    top = larger(top[:, :1], top[:, 1:])
    wide = to_int(xp, xp.rint(values * reciprocal(xp, top, 127)))
    return Rounded(divide(xp, top, 127), xp.clip(wide, -128, 127).astype("int8"), wide)


def _arm(xp: Any, values: Any) -> Rounded:
    scale = divide(xp, xp.abs(values).max(axis=-1, keepdims=True), 127)
    codes = to_int(xp, xp.rint(values * reciprocal(xp, scale))).astype("int8")
    return Rounded(scale, codes, codes)


def _reference(xp: Any, values: Any) -> Rounded:
    places = np.arange(32, dtype=np.int32)  # the running maximum starts afresh after each NaN
    last_nan = xp.where(xp.isnan(values), places, -1).max(axis=-1, keepdims=True)
    top = xp.where(places > last_nan, xp.abs(values), np.float32(0)).max(axis=-1, keepdims=True)
    scale = divide(xp, xp.where(last_nan == 31, np.float32("nan"), top), 127)
    codes = to_int(xp, round_away(xp, values * reciprocal(xp, scale))).astype("int8")
    return Rounded(scale, codes, codes)


def _k(xp: Any, values: Any) -> Rounded:
    top = extreme(xp, values)
    factor = reciprocal(xp, top, -127)
    codes = xp.minimum(to_int(xp, xp.rint(values * factor)), 127).astype("int8")
    return Rounded(xp.where(top == 0, np.float32(0), divide(xp, 1, factor)), codes, codes)


def rounded(xp: Any, type: str, values: Any, rule: str) -> Rounded:
    quantise = {"x86": _x86, "arm": _arm, "reference": _reference}[rule]
    return (_k if type == "q8_K" else quantise)(xp, values)


def encode(xp: Any, type: str, values: Any, rule: str) -> Any:
    block = rounded(xp, type, values, rule)
    codes = block.codes.view("uint8")
    if type == "q8_K":
        sums = xp.sum(block.codes.reshape(-1, 16, 16), axis=-1, dtype="int16")
        return xp.hstack([word_bytes(xp, block.scale), codes, word_bytes(xp, sums)])
    sums = [half_bytes(xp, block.block_sum(xp))] if type == "q8_1" else []
    return xp.hstack([half_bytes(xp, block.scale), *sums, codes])


def _unpack(xp: Any, data: Any) -> Unpacked:
    return Unpacked(half(data, 0), data[:, -32:].astype("int8"))


def _unpack_k(xp: Any, data: Any) -> Unpacked:
    return Unpacked(words(data[:, :4], 4).view("float32"), data[:, 4:260].astype("int8"))


UNPACKERS: dict[str, Unpacker] = {"q8_0": _unpack, "q8_1": _unpack, "q8_K": _unpack_k}
