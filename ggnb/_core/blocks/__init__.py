"""Quantised blocks in array code, for any `xp` that is `numpy` or `jax.numpy`.

Blocks are bytes shaped (…, blocks, size); values are f32 shaped (…, blocks * block). Where a
function takes a `rule`, it is one of `RULES`, ggml's quantisers for q8_0 and q8_1: see `q8.py`.
"""

import math
from typing import Any

import numpy as np

from ggnb._base.errors import Error
from ggnb._core.blocks import fp4, i_quants, k_quants, legacy, q8, ternary
from ggnb._core.blocks.bits import Unpacked as Unpacked
from ggnb._core.blocks.q8 import RULES as RULES
from ggnb._core.types import ElementType

_UNPACKERS = {
    name: unpacker
    for family in (legacy, q8, k_quants, i_quants, ternary, fp4)
    for name, unpacker in family.UNPACKERS.items()
}
_ENCODERS = legacy.ENCODERS | ternary.ENCODERS | fp4.ENCODERS


@np.errstate(all="ignore")
def unpack(xp: Any, type: ElementType, blocks: Any) -> Unpacked:
    """Each block's scales, integer codes and offsets."""
    if type.name not in _UNPACKERS:
        raise Error(f"This ggnb cannot decode the element type {type.name!r}.")
    lead = blocks.shape[:-1]
    parts = _UNPACKERS[type.name](xp, _rows(xp, blocks, type.size))
    return Unpacked(*(None if part is None else _unflattened(part, lead) for part in parts))


@np.errstate(all="ignore")
def decode(xp: Any, type: ElementType, blocks: Any) -> Any:
    """The values of the blocks, bit for bit as ggml decodes them."""
    scales, codes, offsets = unpack(xp, type, blocks)
    codes = codes.reshape(*scales.shape, type.block // scales.shape[-1])
    values = scales[..., None] * codes.astype("float32")
    if offsets is not None:
        values = values + offsets[..., None]
    if xp is not np and type.name in ("mxfp4", "q8_K"):
        values = _with_subnormals(xp, scales[..., None], codes, values)
    return values.reshape(*blocks.shape[:-2], blocks.shape[-2] * type.block)


def can_encode(type: ElementType) -> bool:
    """Whether numbers can be stored in `type`. The K- and IQ-quants only adopt existing blocks."""
    plain = type.id >= 0 and not type.quantised
    return plain or type.name in _ENCODERS or type.name in q8.UNPACKERS


@np.errstate(all="ignore")
def encode(xp: Any, type: ElementType, values: Any, *, rule: str = "x86") -> Any:
    """The blocks that ggml makes of `values`. Its model files follow the rule "reference"."""
    if not can_encode(type):
        raise Error(
            f"ggnb decodes {type.name} but cannot quantise to it. Adopt existing blocks instead: "
            f"pass ops.tensor a {type.name} Value from a file that llama-quantize wrote."
        )
    rows = _rows(xp, values, type.block)
    encoder = _ENCODERS.get(type.name)
    blocks = encoder(xp, rows) if encoder else q8.encode(xp, type.name, rows, rule)
    return _unflattened(blocks, (*values.shape[:-1], values.shape[-1] // type.block))


@np.errstate(all="ignore")
def round_to(xp: Any, type: ElementType, values: Any, *, rule: str = "x86") -> Any:
    """The f32 values that ggml's CPU backend multiplies after rounding activations to `type`."""
    if type.name not in q8.UNPACKERS:
        return decode(xp, type, encode(xp, type, values))
    if not values.size:
        return values
    block = q8.rounded(xp, type.name, values.reshape(-1, type.block), rule)
    return (block.stored_scale(xp, type.name) * block.codes.astype("float32")).reshape(values.shape)


@np.errstate(all="ignore")
def block_sums(xp: Any, values: Any, *, rule: str = "x86") -> Any:
    """The f16 sum that q8_1 stores with each block of `values`, as f32 shaped (…, blocks).

    ggml multiplies the offsets of q4_1 and q5_1 by these, not by the sums of the rounded values.
    """
    sums = q8.rounded(xp, "q8_1", _rows(xp, values, 32), rule).block_sum(xp)
    return _unflattened(sums, (*values.shape[:-1], values.shape[-1] // 32))[..., 0]


def _rows(xp: Any, array: Any, width: int) -> Any:
    """One block a row. An empty array gets one of zeros, so that `reshape(n, -1)` works on it."""
    return array.reshape(-1, width) if array.size else xp.zeros((1, width), array.dtype)


def _unflattened(rows: Any, lead: tuple[int, ...]) -> Any:
    return rows[: math.prod(lead)].reshape(*lead, rows.shape[-1])


def _with_subnormals(xp: Any, scales: Any, codes: Any, values: Any) -> Any:
    """Redo in integers the products with a subnormal scale, which XLA's CPU code takes for 0."""
    bits = scales.view("int32")
    units = (bits & 0x7FFFFF) * xp.abs(codes.astype("int32"))  # of 2^-149
    size = xp.where(units < 2**24, units, units.astype("float32").view("int32") - (149 << 23))
    exact = size | (bits ^ codes.astype("int32")) & -(2**31)
    return xp.where(bits & 0x7F800000 == 0, exact, values.view("int32")).view("float32")
