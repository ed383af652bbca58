"""The types with one f16 scale a block and plain 1- to 5-bit codes."""

from functools import partial
from typing import Any

import numpy as np

from ggnb._core.blocks.bits import (
    Encoder,
    Unpacked,
    Unpacker,
    divide,
    extreme,
    fields,
    half,
    half_bytes,
    magnitudes,
    pack_fields,
    reciprocal,
    round_away,
    signed,
    to_int,
)

_LARGEST = np.finfo(np.float32).max


def _q1_0(xp: Any, data: Any) -> Unpacked:
    return Unpacked(half(data, 0), signed(fields(xp, data[:, 2:], 1) * 2, 1))


def _q2_0(xp: Any, data: Any) -> Unpacked:
    return Unpacked(half(data, 0), signed(fields(xp, data[:, 2:], 2), 1))


def _codes(xp: Any, data: Any, bits: int) -> Any:
    """A block ends in 16 bytes of low nibbles. Any fifth bits are in the 4 bytes before them."""
    low = fields(xp, data[:, -16:], 4, 16)
    return low if bits == 4 else low | fields(xp, data[:, -20:-16], 1) << 4


def _centred(xp: Any, data: Any, bits: int) -> Unpacked:
    return Unpacked(half(data, 0), signed(_codes(xp, data, bits), 2 ** (bits - 1)))


def _with_offset(xp: Any, data: Any, bits: int) -> Unpacked:
    return Unpacked(half(data, 0), signed(_codes(xp, data, bits)), half(data, 2))


def _encode_q1_0(xp: Any, values: Any) -> Any:
    total = xp.abs(values[:, :1])
    for column in range(1, 128):  # ggml adds in this order, and the order decides the last bit
        total = total + xp.abs(values[:, column : column + 1])
    return xp.hstack([half_bytes(xp, total / 128), pack_fields(xp, values >= 0, 1)])


def _encode_q2_0(xp: Any, values: Any) -> Any:
    scale = magnitudes(xp, values).max(axis=-1, keepdims=True)
    codes = to_int(xp, round_away(xp, values * reciprocal(xp, scale))) + 1
    return xp.hstack([half_bytes(xp, scale), pack_fields(xp, xp.clip(codes, 0, 3), 2)])


def _code_bytes(xp: Any, scaled: Any, bias: float, bits: int) -> list[Any]:
    """The codes `trunc(scaled + bias)`. The `where` also keeps XLA from fusing the sum."""
    finite = xp.where(xp.isfinite(scaled), scaled, np.float32(-bias))
    codes = xp.minimum(to_int(xp, finite + bias), 2**bits - 1)
    fifth = [pack_fields(xp, codes >> 4, 1)] if bits == 5 else []
    return [*fifth, pack_fields(xp, codes, 4, 16)]


def _encode_centred(xp: Any, values: Any, bits: int) -> Any:
    zero = 2 ** (bits - 1)
    scale = extreme(xp, values) / -zero
    codes = _code_bytes(xp, values * reciprocal(xp, scale), zero + 0.5, bits)
    return xp.hstack([half_bytes(xp, scale), *codes])


def _encode_with_offset(xp: Any, values: Any, bits: int) -> Any:
    low = xp.where(values < _LARGEST, values, _LARGEST).min(axis=-1, keepdims=True)
    high = xp.where(values > -_LARGEST, values, -_LARGEST).max(axis=-1, keepdims=True)
    scale = divide(xp, high - low, 2**bits - 1)
    codes = _code_bytes(xp, (values - low) * reciprocal(xp, scale), 0.5, bits)
    return xp.hstack([half_bytes(xp, scale), half_bytes(xp, low), *codes])


UNPACKERS: dict[str, Unpacker] = {
    "q1_0": _q1_0,
    "q2_0": _q2_0,
    "q4_0": partial(_centred, bits=4),
    "q5_0": partial(_centred, bits=5),
    "q4_1": partial(_with_offset, bits=4),
    "q5_1": partial(_with_offset, bits=5),
}
ENCODERS: dict[str, Encoder] = {
    "q1_0": _encode_q1_0,
    "q2_0": _encode_q2_0,
    "q4_0": partial(_encode_centred, bits=4),
    "q5_0": partial(_encode_centred, bits=5),
    "q4_1": partial(_encode_with_offset, bits=4),
    "q5_1": partial(_encode_with_offset, bits=5),
}
