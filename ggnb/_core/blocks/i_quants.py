"""The IQ types, whose codes are looked up: one at a time, or as points of a 4- or 8-wide grid."""

import functools
from typing import Any

import numpy as np

from ggnb._core.blocks.bits import Unpacked, Unpacker, fields, half, look_up, signed, words
from ggnb._core.types import Array

IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], "i1"
)


@functools.cache
def _grid(name: str) -> Array:
    import gguf.quants

    codec = getattr(gguf.quants, name)
    codec.init_grid()
    return np.asarray(codec.grid, np.int8).reshape(codec.grid_shape)


def _points(xp: Any, grid: str, index: Any, high: Any = None) -> Any:
    """The grid's points at `index`, whose bits from the ninth on may be apart in `high`."""
    if high is not None:
        index = index.astype("uint16") | high.astype("uint16") << 8
    return look_up(xp, _grid(grid), index).reshape(len(index), -1)


def _with_signs(xp: Any, points: Any, signs: Any) -> Any:
    return xp.where(fields(xp, signs, 1) == 1, -points, points)


def _with_parity(signs: Any) -> Any:
    """Seven sign bits, and an eighth that makes the number of negative values even."""
    signs = signs.astype("uint8") & 127
    parity = signs ^ signs >> 4
    parity = parity ^ parity >> 2
    return signs | (parity ^ parity >> 1) << 7


def _split(word: Any, bits: int, count: int) -> Any:
    """The lowest `count` fields of each word."""
    shifts = np.arange(0, bits * count, bits, dtype=word.dtype)
    return (word[..., None] >> shifts & 2**bits - 1).reshape(len(word), -1)


def _odd(scale: Any, factors: Any, unit: float) -> Any:
    return scale * ((2 * factors + 1).astype("float32") * unit)


def _xxs(xp: Any, data: Any, points: Any, word: Any, unit: float) -> Unpacked:
    """Each run of 32 has a word with four 7-bit sign groups and a 4-bit scale."""
    codes = _with_signs(xp, points, _with_parity(_split(word, 7, 4)))
    return Unpacked(_odd(half(data, 0), word >> 28, unit), codes)


def _iq2_xxs(xp: Any, data: Any) -> Unpacked:
    runs = data[:, 2:].reshape(-1, 8, 8)
    return _xxs(xp, data, _points(xp, "IQ2_XXS", runs[..., :4]), words(runs[..., 4:], 4), 1 / 8)


def _iq3_xxs(xp: Any, data: Any) -> Unpacked:
    return _xxs(xp, data, _points(xp, "IQ3_XXS", data[:, 2:66]), words(data[:, 66:], 4), 1 / 4)


def _iq2_xs(xp: Any, data: Any) -> Unpacked:
    word = words(data[:, 2:66], 2)
    codes = _with_signs(xp, _points(xp, "IQ2_XS", word & 511), _with_parity(word >> 9))
    return Unpacked(_odd(half(data, 0), fields(xp, data[:, 66:], 4), 1 / 8), codes)


def _iq2_s(xp: Any, data: Any) -> Unpacked:
    points = _points(xp, "IQ2_S", data[:, 2:34], fields(xp, data[:, 66:74], 2))
    scales = _odd(half(data, 0), fields(xp, data[:, 74:], 4), 1 / 8)
    return Unpacked(scales, _with_signs(xp, points, data[:, 34:66]))


def _iq3_s(xp: Any, data: Any) -> Unpacked:
    points = _points(xp, "IQ3_S", data[:, 2:66], fields(xp, data[:, 66:74], 1))
    scales = _odd(half(data, 0), fields(xp, data[:, 106:], 4), 1)
    return Unpacked(scales, _with_signs(xp, points, data[:, 74:106]))


def _eighths(xp: Any, points: Any, down: Any) -> Any:
    """IQ1's values are -1, 0 and 1, shifted up or down by an eighth; the codes count eighths."""
    return points * 8 + xp.repeat(1 - 2 * signed(down), 256 // down.shape[1], axis=1)


def _iq1_s(xp: Any, data: Any) -> Unpacked:
    word = words(data[:, 34:], 2)
    points = _points(xp, "IQ1_S", data[:, 2:34], _split(word, 3, 4))
    return Unpacked(_odd(half(data, 0), word >> 12 & 7, 1 / 8), _eighths(xp, points, word >> 15))


def _iq1_m(xp: Any, data: Any) -> Unpacked:
    nibbles, word = fields(xp, data[:, 32:48], 4), words(data[:, 48:], 2)
    scattered = word >> 12 << np.arange(0, 16, 4, dtype=np.uint16)  # the f16 scale's nibbles
    scale = xp.sum(scattered, axis=1, keepdims=True, dtype="uint16").view("float16")
    codes = _eighths(xp, _points(xp, "IQ1_S", data[:, :32], nibbles & 7), nibbles >> 3)
    return Unpacked(_odd(scale.astype("float32"), _split(word, 3, 4), 1 / 8), codes)


def _iq4_nl(xp: Any, data: Any) -> Unpacked:
    return Unpacked(half(data, 0), look_up(xp, IQ4_LEVELS, fields(xp, data[:, 2:], 4, 16)))


def _iq4_xs(xp: Any, data: Any) -> Unpacked:
    factors = signed(fields(xp, data[:, 4:8], 4) | fields(xp, data[:, 2:4], 2) << 4, 32)
    codes = look_up(xp, IQ4_LEVELS, fields(xp, data[:, 8:], 4, 16))
    return Unpacked(half(data, 0) * factors.astype("float32"), codes)


UNPACKERS: dict[str, Unpacker] = {
    "iq1_s": _iq1_s,
    "iq1_m": _iq1_m,
    "iq2_xxs": _iq2_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": _iq2_s,
    "iq3_xxs": _iq3_xxs,
    "iq3_s": _iq3_s,
    "iq4_nl": _iq4_nl,
    "iq4_xs": _iq4_xs,
}
