"""ggml's element types, by name."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggnb._core.errors import Error, suggestion

Array = NDArray[Any]
Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class ElementType:
    """`block` values are stored in `size` bytes."""

    name: str
    id: int  # the number in GGUF files, which ggml never reassigns
    block: int
    size: int
    storage: str  # NumPy's name for the stored elements; "uint8" for the bytes of a block
    dot: str = "f32"  # what ggml 1.0's CPU rounds activations to before multiplying by this type

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtype(self.storage)

    @property
    def quantised(self) -> bool:
        return self.block > 1

    @property
    def integer(self) -> bool:
        return self.storage.startswith("int")


@functools.cache
def _dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # takes several times as long to import as NumPy itself

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def _plain(name: str, id: int, size: int, storage: str, dot: str = "f32") -> ElementType:
    return ElementType(name, id, 1, size, storage, dot)


def _blocks(name: str, id: int, block: int, size: int, dot: str) -> ElementType:
    return ElementType(name, id, block, size, "uint8", dot)


TYPES: dict[str, ElementType] = {
    element.name: element
    for element in (
        _plain("f32", 0, 4, "float32"),
        _plain("f16", 1, 2, "float16"),
        _plain("bf16", 30, 2, "bfloat16", "bf16"),
        _plain("f64", 28, 8, "float64"),
        _plain("f8_e4m3", 43, 1, "float8_e4m3fn"),
        _plain("i8", 24, 1, "int8"),
        _plain("i16", 25, 2, "int16"),
        _plain("i32", 26, 4, "int32"),
        _plain("i64", 27, 8, "int64"),
        _blocks("q1_0", 41, 128, 18, "q8_0"),
        _blocks("q2_0", 42, 64, 18, "q8_0"),
        _blocks("q4_0", 2, 32, 18, "q8_0"),
        _blocks("q4_1", 3, 32, 20, "q8_1"),
        _blocks("q5_0", 6, 32, 22, "q8_0"),
        _blocks("q5_1", 7, 32, 24, "q8_1"),
        _blocks("q8_0", 8, 32, 34, "q8_0"),
        _blocks("q8_1", 9, 32, 36, "q8_1"),
        _blocks("q2_K", 10, 256, 84, "q8_K"),
        _blocks("q3_K", 11, 256, 110, "q8_K"),
        _blocks("q4_K", 12, 256, 144, "q8_K"),
        _blocks("q5_K", 13, 256, 176, "q8_K"),
        _blocks("q6_K", 14, 256, 210, "q8_K"),
        _blocks("q8_K", 15, 256, 292, "q8_K"),
        _blocks("iq1_s", 19, 256, 50, "q8_K"),
        _blocks("iq1_m", 29, 256, 56, "q8_K"),
        _blocks("iq2_xxs", 16, 256, 66, "q8_K"),
        _blocks("iq2_xs", 17, 256, 74, "q8_K"),
        _blocks("iq2_s", 22, 256, 82, "q8_K"),
        _blocks("iq3_xxs", 18, 256, 98, "q8_K"),
        _blocks("iq3_s", 21, 256, 110, "q8_K"),
        _blocks("iq4_nl", 20, 32, 18, "q8_0"),
        _blocks("iq4_xs", 23, 256, 136, "q8_K"),
        _blocks("tq1_0", 34, 256, 54, "q8_K"),
        _blocks("tq2_0", 35, 256, 66, "q8_K"),
        _blocks("mxfp4", 39, 32, 17, "q8_0"),
        _blocks("nvfp4", 40, 64, 36, "q8_0"),
    )
}
_BY_LOWER_NAME = {name.lower(): element for name, element in TYPES.items()}
_BY_STORAGE = {element.storage: element for element in TYPES.values() if not element.quantised}


def element_type(name: str) -> ElementType:
    """The type that ggml calls `name`, in either case."""
    if isinstance(name, str) and (element := _BY_LOWER_NAME.get(name.lower())):
        return element
    hint = suggestion(str(name).lower(), TYPES) or f" The types are {', '.join(TYPES)}."
    raise Error(f"{name!r} is not a ggml element type.{hint}")


def type_of_dtype(dtype: np.dtype[Any]) -> ElementType | None:
    """The type that stores exactly this dtype, if ggml has one."""
    return _BY_STORAGE.get(dtype.name)


def unknown_type(name: str, block: int = 1, size: int = 1) -> ElementType:
    """A type from a newer ggml: its tensors have a shape and bytes, but cannot be decoded."""
    return ElementType(name, -1, block, size, "uint8")
