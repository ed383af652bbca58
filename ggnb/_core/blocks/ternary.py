"""TQ1_0 and TQ2_0: 256 values of -1, 0 or 1, then an f16 scale."""

from typing import Any

import numpy as np

from ggnb._core.blocks.bits import (
    Encoder,
    Unpacked,
    Unpacker,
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

# A TQ1_0 byte is a base-3 fraction. A block has three parts, each of (bytes, digits in a byte).
_PARTS = ((32, 5), (16, 5), (4, 4))
_POWERS = np.array([[1], [3], [9], [27], [81]], np.uint8)


def _tq1_0(xp: Any, data: Any) -> Unpacked:
    parts, start = [], 0
    for size, digits in _PARTS:
        shifted = data[:, None, start : start + size] * _POWERS[:digits]
        parts.append((shifted.astype("uint16") * 3 >> 8).reshape(len(data), -1))
        start += size
    return Unpacked(half(data, 52), signed(xp.hstack(parts), 1))


def _tq2_0(xp: Any, data: Any) -> Unpacked:
    return Unpacked(half(data, 64), signed(fields(xp, data[:, :64], 2, 32), 1))


def _digits(xp: Any, values: Any) -> tuple[Any, Any]:
    """The codes 0, 1 and 2, and the scale's bytes."""
    scale = magnitudes(xp, values).max(axis=-1, keepdims=True)
    codes = to_int(xp, round_away(xp, values * reciprocal(xp, scale))) + 1
    return codes.astype("uint8"), half_bytes(xp, scale)


def _encode_tq1_0(xp: Any, values: Any) -> Any:
    codes, scale = _digits(xp, values)
    parts, start = [], 0
    for size, digits in _PARTS:
        part = codes[:, start : start + size * digits].reshape(-1, digits, size)
        number = xp.sum(part * _POWERS[::-1][:digits], axis=1, dtype="uint16")
        parts.append(((number * 256 + 242) // 243).astype("uint8"))
        start += size * digits
    return xp.hstack([*parts, scale])


def _encode_tq2_0(xp: Any, values: Any) -> Any:
    codes, scale = _digits(xp, values)
    return xp.hstack([pack_fields(xp, codes, 2, 32), scale])


UNPACKERS: dict[str, Unpacker] = {"tq1_0": _tq1_0, "tq2_0": _tq2_0}
ENCODERS: dict[str, Encoder] = {"tq1_0": _encode_tq1_0, "tq2_0": _encode_tq2_0}
