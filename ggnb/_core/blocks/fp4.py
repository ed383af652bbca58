"""MXFP4 and NVFP4: 4-bit floats under 8-bit scales.

The codes are the floats doubled, which makes them whole, and the scales are halved to match.
"""

from typing import Any

import numpy as np

from ggnb._core.blocks.bits import (
    Encoder,
    Unpacked,
    Unpacker,
    divide,
    fields,
    look_up,
    magnitudes,
    pack_fields,
    to_int,
)

_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
_BYTES = np.arange(256)
_E8M0 = np.ldexp(1.0, _BYTES - 128).astype(np.float32)
_EXPONENTS = _BYTES >> 3 & 15
_E4M3 = np.ldexp(_BYTES % 8 + 8.0 * (_EXPONENTS > 0), np.maximum(_EXPONENTS, 1) - 11).astype("f4")
_E4M3[0x7F] = 0  # ggml reads this NaN as zero, and ignores the sign bit of the other bytes

_LOGARITHMS = np.arange(-149, 129, dtype=np.float32)  # the whole ones that an f32 can have


def _least_with(logarithms: Any) -> Any:
    """ggml's f32 logarithm rounds up to a whole number for values just below a power of two."""
    edges = np.exp2((logarithms + np.nextafter(logarithms, -np.inf).astype(np.float64)) / 2)
    nearest = edges.astype(np.float32)
    return np.where(nearest < edges, np.nextafter(nearest, np.inf), nearest)


_STEPS = _least_with(_LOGARITHMS)


def _mxfp4(xp: Any, data: Any) -> Unpacked:
    codes = look_up(xp, _LEVELS, fields(xp, data[:, 1:], 4, 16))
    return Unpacked(look_up(xp, _E8M0, data[:, :1]), codes)


def _nvfp4(xp: Any, data: Any) -> Unpacked:
    codes = look_up(xp, _LEVELS, fields(xp, data[:, 4:], 4, 8))
    return Unpacked(look_up(xp, _E4M3, data[:, :4]), codes)


def _nearest(xp: Any, values: Any, scale: Any) -> Any:
    """The first code with the least error."""
    best, least = xp.zeros(values.shape, "uint8"), xp.abs(values)
    for code, level in enumerate(_LEVELS.tolist()):
        error = xp.abs(level * scale - values)
        closer = error < least
        best, least = xp.where(closer, np.uint8(code), best), xp.where(closer, error, least)
    return best


def _encode_mxfp4(xp: Any, values: Any) -> Any:
    top = magnitudes(xp, values).max(axis=-1, keepdims=True)
    passed = xp.searchsorted(_STEPS.view("int32"), top.view("int32"), side="right")
    logarithm = passed + int(_LOGARITHMS[0]) - 1
    scale = xp.where((passed > 0) & (top < np.inf), logarithm + 125, 0).astype("uint8")
    codes = _nearest(xp, values, look_up(xp, _E8M0, scale))
    return xp.hstack([scale, pack_fields(xp, codes, 4, 16)])


def _to_e4m3(xp: Any, values: Any) -> Any:
    """As ggml rounds a scale: halves up, no carry out of the subnormals, and 448 from 248 on."""
    normal = ((values.view("int32") >> 19) + 1 >> 1) - (120 << 3)
    subnormal = xp.minimum(to_int(xp, values * 512 + 0.5), 7)
    return xp.where(values < 2.0**-6, subnormal, xp.where(normal < 15 << 3, normal, 0x7E))


def _encode_nvfp4(xp: Any, values: Any) -> Any:
    runs = values.reshape(-1, 4, 16)
    scales = _to_e4m3(xp, divide(xp, magnitudes(xp, runs).max(axis=-1), 6)).astype("uint8")
    codes = _nearest(xp, runs, look_up(xp, _E4M3, scales)[..., None])
    return xp.hstack([scales, pack_fields(xp, codes, 4, 8)])


UNPACKERS: dict[str, Unpacker] = {"mxfp4": _mxfp4, "nvfp4": _nvfp4}
ENCODERS: dict[str, Encoder] = {"mxfp4": _encode_mxfp4, "nvfp4": _encode_nvfp4}
