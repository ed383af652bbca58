"""Users' arrays into stored bytes."""

from typing import Any

import numpy as np

from ggnb._base.errors import Error
from ggnb._base.mistakes import AXIS_ORDER
from ggnb._core import blocks
from ggnb._core.foreign import is_real, to_numpy, widened
from ggnb._core.layout import Layout, four, trimmed
from ggnb._core.strided import Strided, as_bytes
from ggnb._core.types import TYPES, Array, ElementType, type_of_dtype
from ggnb._core.value import Value, strided_of


def stored(what: str, source: Any, type: ElementType | None = None) -> Strided:
    """A dense copy of an array or Value, converted to `type` if that is given."""
    if isinstance(source, Value):
        own = source.tensor.layout.type
        if type in (None, own):
            return Strided(as_bytes(strided_of(source).elements()), Layout.dense(own, source.ne))
    array = as_numbers(what, source)
    type = type or _natural_type(array)
    layout = Layout.dense(type, array.shape[::-1])
    layout.check(what)
    with np.errstate(all="ignore"):
        if type.quantised:
            elements = blocks.encode(np, type, array.astype(np.float32), rule="reference")
        elif type.name == "f8_e4m3":  # has no infinity, and ggml saturates
            elements = np.clip(array.astype(np.float32), -448, 448).astype(type.dtype)
        else:
            elements = array.astype(type.dtype, order="C")
    if type.integer and not np.array_equal(elements, array):
        wrong = array[elements != array].flat[0]
        raise Error(f"{what}: {type.name} cannot hold the value {wrong}.")
    return Strided(as_bytes(elements), layout)


def fitted(what: str, source: Any, layout: Layout) -> Array:
    """`source` as the stored elements of a tensor with `layout`, whose shape it must have."""
    new = stored(what, source, layout.type)
    if new.layout.ne != layout.ne:
        hint = f" {AXIS_ORDER}" if four(new.layout.shape) == layout.ne else ""
        raise Error(
            f"{what} has ne {trimmed(layout.ne)}, so it needs an array of shape {layout.shape}, "
            f"but got {new.layout.shape}.{hint}"
        )
    return new.elements()


def as_numbers(what: str, source: Any) -> Array:
    array = to_numpy(what, source)
    if not is_real(array.dtype):
        raise Error(f"{what}: expected an array of real numbers, but got {array.dtype} values.")
    if array.ndim > 4:
        raise Error(f"{what}: ggml tensors have at most four axes, but got shape {array.shape}.")
    return array if type_of_dtype(array.dtype) else widened(array)


def _natural_type(array: Array) -> ElementType:
    """ggml computes in f32 and indexes with i32, so NumPy's 64-bit defaults narrow to those."""
    exact = type_of_dtype(array.dtype)
    if exact and exact.size < 8:
        return exact
    if array.dtype.kind == "f":
        return TYPES["f32"]
    return TYPES["i32" if np.array_equal(array.astype(np.int32), array) else "i64"]
