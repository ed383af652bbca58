"""The K-quants: 256 values, in runs of 16 or 32 whose scales are themselves quantised."""

from typing import Any

from ggnb._core.blocks.bits import Unpacked, Unpacker, fields, half, signed


def _times(scale: Any, factors: Any) -> Any:
    return scale * factors.astype("float32")


def _q2(xp: Any, data: Any) -> Unpacked:
    scales = _times(half(data, 80), data[:, :16] & 15)
    offsets = -_times(half(data, 82), data[:, :16] >> 4)
    return Unpacked(scales, signed(fields(xp, data[:, 16:80], 2, 32)), offsets)


def _q3(xp: Any, data: Any) -> Unpacked:
    codes = fields(xp, data[:, 32:96], 2, 32) | fields(xp, data[:, :32], 1, 32) << 2
    factors = fields(xp, data[:, 96:104], 4, 8) | fields(xp, data[:, 104:108], 2, 4) << 4
    return Unpacked(_times(half(data, 108), signed(factors, 32)), signed(codes, 4))


def _with_six_bit_scales(xp: Any, data: Any, codes: Any) -> Unpacked:
    """Four scales and four offsets have a byte each; its top bits belong to the other eight."""
    scales, offsets, nibbles = data[:, 4:8], data[:, 8:12], data[:, 12:16]
    scales = xp.hstack([scales & 63, nibbles & 15 | scales >> 6 << 4])
    offsets = xp.hstack([offsets & 63, nibbles >> 4 | offsets >> 6 << 4])
    return Unpacked(_times(half(data, 0), scales), signed(codes), -_times(half(data, 2), offsets))


def _q4(xp: Any, data: Any) -> Unpacked:
    return _with_six_bit_scales(xp, data, fields(xp, data[:, 16:], 4, 32))


def _q5(xp: Any, data: Any) -> Unpacked:
    codes = fields(xp, data[:, 48:], 4, 32) | fields(xp, data[:, 16:48], 1, 32) << 4
    return _with_six_bit_scales(xp, data, codes)


def _q6(xp: Any, data: Any) -> Unpacked:
    codes = fields(xp, data[:, :128], 4, 64) | fields(xp, data[:, 128:192], 2, 32) << 4
    return Unpacked(_times(half(data, 208), signed(data[:, 192:208])), signed(codes, 32))


UNPACKERS: dict[str, Unpacker] = {"q2_K": _q2, "q3_K": _q3, "q4_K": _q4, "q5_K": _q5, "q6_K": _q6}
