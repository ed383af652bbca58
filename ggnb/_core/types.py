"""ggml's element types, by name."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggnb._base.errors import Error, suggestion

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
F16_MAX = 65504.0


@dataclass(frozen=True, slots=True)
class ElementType:
    """`block` values are stored in `size` bytes."""

    name: str
    id: int  # the number in GGUF files, which ggml never reassigns
    block: int
    size: int
    dot: str  # what ggml 1.0's CPU rounds activations to before multiplying by this type
    storage: str = "uint8"  # NumPy's name for the stored elements, or for the bytes of a block

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_named(self.storage)

    @property
    def bits(self) -> float:
        """For each value."""
        return 8 * self.size / self.block

    @property
    def quantised(self) -> bool:
        return self.block > 1

    @property
    def integer(self) -> bool:
        return self.storage.startswith("int")


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # takes several times as long to import as NumPy itself

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


_ALL = (
    ElementType("f32", 0, 1, 4, "f32", "float32"),
    ElementType("f16", 1, 1, 2, "f32", "float16"),
    ElementType("bf16", 30, 1, 2, "bf16", "bfloat16"),
    ElementType("f64", 28, 1, 8, "f32", "float64"),
    ElementType("f8_e4m3", 43, 1, 1, "f32", "float8_e4m3fn"),
    ElementType("i8", 24, 1, 1, "f32", "int8"),
    ElementType("i16", 25, 1, 2, "f32", "int16"),
    ElementType("i32", 26, 1, 4, "f32", "int32"),
    ElementType("i64", 27, 1, 8, "f32", "int64"),
    ElementType("q1_0", 41, 128, 18, "q8_0"),
    ElementType("q2_0", 42, 64, 18, "q8_0"),
    ElementType("q4_0", 2, 32, 18, "q8_0"),
    ElementType("q4_1", 3, 32, 20, "q8_1"),
    ElementType("q5_0", 6, 32, 22, "q8_0"),
    ElementType("q5_1", 7, 32, 24, "q8_1"),
    ElementType("q8_0", 8, 32, 34, "q8_0"),
    ElementType("q8_1", 9, 32, 36, "q8_1"),
    ElementType("q2_K", 10, 256, 84, "q8_K"),
    ElementType("q3_K", 11, 256, 110, "q8_K"),
    ElementType("q4_K", 12, 256, 144, "q8_K"),
    ElementType("q5_K", 13, 256, 176, "q8_K"),
    ElementType("q6_K", 14, 256, 210, "q8_K"),
    ElementType("q8_K", 15, 256, 292, "q8_K"),
    ElementType("iq1_s", 19, 256, 50, "q8_K"),
    ElementType("iq1_m", 29, 256, 56, "q8_K"),
    ElementType("iq2_xxs", 16, 256, 66, "q8_K"),
    ElementType("iq2_xs", 17, 256, 74, "q8_K"),
    ElementType("iq2_s", 22, 256, 82, "q8_K"),
    ElementType("iq3_xxs", 18, 256, 98, "q8_K"),
    ElementType("iq3_s", 21, 256, 110, "q8_K"),
    ElementType("iq4_nl", 20, 32, 18, "q8_0"),
    ElementType("iq4_xs", 23, 256, 136, "q8_K"),
    ElementType("tq1_0", 34, 256, 54, "q8_K"),
    ElementType("tq2_0", 35, 256, 66, "q8_K"),
    ElementType("mxfp4", 39, 32, 17, "q8_0"),
    ElementType("nvfp4", 40, 64, 36, "q8_0"),
)
TYPES = {element.name: element for element in _ALL}
_BY_LOWER_NAME = {name.lower(): element for name, element in TYPES.items()}
_BY_STORAGE = {element.storage: element for element in TYPES.values() if not element.quantised}
_C_NAMES = {"float": "float32", "half": "float16", "double": "float64", "int": "int32"}


def element_type(name: Any) -> ElementType:
    """The type that ggml calls `name`, in either case."""
    if isinstance(name, str) and (element := _BY_LOWER_NAME.get(name.lower())):
        return element
    # Such as np.float16, torch.float16, "fp16", "GGML_TYPE_F16", or gguf's enum.
    word = str(getattr(name, "__name__", getattr(name, "name", name))).lower()
    word = re.sub(r"^(torch\.|ggml_type_)|(?<=f)p(?=\d)", "", word)
    found = _BY_LOWER_NAME.get(word) or _BY_STORAGE.get(_C_NAMES.get(word, word))
    meant = [found.name] if found else [t.name for t in _ALL if type(name) is int and t.id == name]
    hint = suggestion(word, TYPES, meant) or f" The types are {', '.join(TYPES)}."
    raise Error(f"{name!r} is not a ggml element type.{hint}")


def type_of_dtype(dtype: np.dtype[Any]) -> ElementType | None:
    """The type that stores exactly this dtype, if ggml has one."""
    return _BY_STORAGE.get(dtype.name)


def unknown_type(name: str, block: int = 1, size: int = 1) -> ElementType:
    """A type from a newer ggml: its tensors have a shape and bytes, but cannot be decoded."""
    return ElementType(name, -1, block, size, "f32")
