"""A leaf's contents as a short list, which the program repeats until the leaf is full."""

import math
from collections.abc import Iterator

import numpy as np

from ggnb._core import Array, Bytes, Layout, Strided, blocks
from ggnb._core.encode import stored
from ggnb._diagnose.reduce.cpp.text import listing

# The types that ggml_quantize_chunk makes alike in every release.
_QUANTISED_ALIKE = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1")
_FLOATS = ("f32", "f16", "bf16")
_C_TYPES = {"i8": "int8_t", "i16": "int16_t", "i32": "int32_t", "i64": "int64_t"}
_LONGEST_PERIOD = 1024
_STEPS = (1, 8, 10, 64, 100)  # quantised numbers may have been multiples of one over these
MOST_ITEMS = 15_000  # in one list, which no program of a size worth reading has


def setting(variable: str, layout: Layout, buffer: Bytes, indent: str) -> list[str] | None:
    """The statement that fills a dense leaf; None if that would be too long."""
    type = layout.type
    if (numbers := _numbers(layout, buffer)) is not None:
        start, items, end = f"set_numbers({variable}, ", _shortest(numbers), ", factor);"
        texts = map(number, items)
    elif type.name in _C_TYPES:
        start, end = f"set_raw<{_C_TYPES[type.name]}>({variable}, ", ");"
        texts = map(str, items := _shortest(buffer.view(type.dtype)))
    else:
        start, end = f"set_raw<uint8_t>({variable}, ", f");  // {type.name}, as stored"
        texts = map("{:#04x}".format, items := _shortest(buffer))
    return listing(start, texts, end, indent) if len(items) <= MOST_ITEMS else None


def number(value: np.floating) -> str:
    """With the fewest digits that give the same value of its type."""
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    text = str(value) if value.dtype.kind == "f" else str(np.float32(value))
    if text.endswith(".0") and 0 < abs(value) < 2**24:
        return text[:-2]
    return "0" if text == "0.0" else f"{text}f"


def _numbers(layout: Layout, buffer: Bytes) -> Array | None:
    """Numbers from which ggml makes exactly these bytes."""
    type = layout.type
    if type.name not in _FLOATS + _QUANTISED_ALIKE:
        return None
    values = Strided(buffer, layout).numpy().ravel()
    if type.name in _FLOATS:
        return values
    for guess in _unrounded(values):
        # A value at a tie between two codes might take the other on another CPU.
        nudged = guess * (1 + 2.0**-21 * (np.abs(guess) < _block_maxima(guess, type.block)))
        tries = (guess, nudged, 2 * guess - nudged)
        if blocks.can_encode(type) and all(
            np.array_equal(stored("", each, type).buffer, buffer) for each in tries
        ):
            return guess
    return None


def _unrounded(values: Array) -> Iterator[Array]:
    return ((np.round(values.astype(float) * n) / n + 0).astype(np.float32) for n in _STEPS)


def _block_maxima(values: Array, block: int) -> Array:
    maxima: Array = np.abs(values).reshape(-1, block).max(axis=1).repeat(block)
    return maxima


def _shortest(items: Array) -> Array:
    """The shortest beginning that gives them all when it is repeated."""
    bits = items.view(f"u{items.itemsize}")
    head = bits[: 4 * _LONGEST_PERIOD]
    for period in range(1, min(_LONGEST_PERIOD, math.ceil(len(bits) / 2)) + 1):
        if all(np.array_equal(part[period:], part[:-period]) for part in (head, bits)):
            return items[:period]
    return items
