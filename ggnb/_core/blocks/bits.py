"""What the block families share. Their functions see one block a row: (blocks, size or block)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Unpacked(NamedTuple):
    """Blocks as `value = scale * code + offset`. Runs of equal length share a scale and offset."""

    scales: Any  # f32, (…, blocks, runs)
    codes: Any  # i8, (…, blocks, block)
    offsets: Any = None  # like `scales`; None for a type that has none


Unpacker = Callable[[Any, Any], Unpacked]
Encoder = Callable[[Any, Any], Any]


def fields(xp: Any, data: Any, bits: int, run: int = 1) -> Any:
    """Split bytes into fields: the lowest of each of `run` bytes, then the next lowest, and on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    parts = data.reshape(len(data), -1, 1, run) >> shifts
    return (parts & (2**bits - 1)).reshape(len(data), -1)


def pack_fields(xp: Any, codes: Any, bits: int, run: int = 1) -> Any:
    """The inverse of `fields`, for the low `bits` bits of each code."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    parts = (codes.astype("uint8") & (2**bits - 1)).reshape(len(codes), -1, len(shifts), run)
    return xp.sum(parts << shifts, axis=2, dtype="uint8").reshape(len(codes), -1)


def words(data: Any, size: int) -> Any:
    """Little-endian unsigned integers of `size` bytes."""
    parts = data.reshape(len(data), -1, size).astype(f"uint{8 * size}")
    word = parts[..., 0]
    for place in range(1, size):
        word = word | parts[..., place] << 8 * place
    return word


def word_bytes(xp: Any, values: Any) -> Any:
    """The little-endian bytes of numbers of any type."""
    size = values.dtype.itemsize
    word = values.view(f"uint{8 * size}")
    parts = [(word >> 8 * place).astype("uint8") for place in range(size)]
    return xp.stack(parts, axis=-1).reshape(len(values), -1)


def half(data: Any, at: int) -> Any:
    """The f16 at byte `at` of each block, as an f32 column."""
    return words(data[:, at : at + 2], 2).view("float16").astype("float32")


def half_bytes(xp: Any, values: Any) -> Any:
    return word_bytes(xp, values.astype("float16"))


def through_half(xp: Any, column: Any) -> Any:
    """An f32 column as f16 holds it. XLA may drop two conversions in a row, but not the bytes."""
    if xp is np:
        return column.astype("float16").astype("float32")
    return half(half_bytes(xp, column), 0)


def signed(codes: Any, zero: int = 0) -> Any:
    """Unsigned codes as i8, counted from `zero`."""
    return codes.astype("int8") - zero


def look_up(xp: Any, table: Any, index: Any) -> Any:
    return xp.take(table, index.astype("int32"), axis=0, mode="clip")


def divide(xp: Any, a: Any, b: Any) -> Any:
    """The correctly rounded f32 quotient.

    XLA turns an f32 division into a product or regroups it, and on a GPU approximates it. So the
    quotient of two normal numbers is put right by its remainder, which is exact in i32.
    """
    if xp is np:
        return (np.asarray(a, "float64") / np.asarray(b, "float64")).astype("float32")
    a, b = xp.asarray(a, "float32"), xp.asarray(b, "float32")
    (high, top), (low, bottom) = _exponent_and_digits(a), _exponent_and_digits(b)
    is_normal = (high > 0) & (high < 255) & (low > 0) & (low < 255)
    exponent = high - low + 127 - (top < bottom)
    top = xp.where(top < bottom, 2 * top, top)
    digits = (top.astype("float32") / bottom.astype("float32") * 2**23).astype("int32")
    remainder = (top << 23) - digits * bottom  # both terms wrap around, but it is small
    digits = digits + (2 * remainder + bottom) // (2 * bottom)  # no quotient is a tie
    bits = (exponent - 1 << 23) + digits | (a.view("int32") ^ b.view("int32")) & -(2**31)
    return xp.where(is_normal & (exponent > 0) & (exponent < 255), bits.view("float32"), a / b)


def _exponent_and_digits(values: Any) -> tuple[Any, Any]:
    """Of normal f32 values: the biased exponent, and the significand as a whole number."""
    bits = values.view("int32")
    return bits >> 23 & 255, bits & 2**23 - 1 | 2**23


def reciprocal(xp: Any, d: Any, numerator: float = 1.0) -> Any:
    """`numerator / d`, or 0 where `d` is."""
    return xp.where(d == 0, np.float32(0), divide(xp, numerator, d))


def magnitudes(xp: Any, values: Any) -> Any:
    """Absolute values, with 0 for NaN: a search for the largest passes over it."""
    return xp.where(xp.isnan(values), np.float32(0), xp.abs(values))


def extreme(xp: Any, values: Any) -> Any:
    """Each block's first value of the largest magnitude, as a column."""
    sizes = magnitudes(xp, values)
    found = xp.take_along_axis(values, xp.argmax(sizes, axis=-1, keepdims=True), axis=-1)
    return xp.where(xp.abs(found) > 0, found, np.float32(0))


def round_away(xp: Any, values: Any) -> Any:
    """C's `roundf`: halves go away from zero."""
    whole = xp.trunc(values)
    return xp.where(xp.abs(values - whole) >= 0.5, whole + xp.sign(values), whole)


def to_int(xp: Any, values: Any) -> Any:
    """Truncate to i32 as x86 does: NaN and all that is out of range become the lowest integer."""
    return xp.where(xp.abs(values) < 2.0**31, values, np.float32(-(2.0**31))).astype("int32")
