"""Other libraries' arrays as NumPy's. None of those libraries is imported."""

import sys
from typing import Any

import numpy as np

from ggnb._base.errors import Error
from ggnb._core.types import Array, dtype_named


def is_array(obj: Any) -> bool:
    return not isinstance(obj, type) and (hasattr(obj, "__array__") or hasattr(obj, "__dlpack__"))


def to_numpy(what: str, source: Any) -> Array:
    """The same elements in the same type, on the CPU. The result may share `source`'s memory."""
    torch = sys.modules.get("torch")  # which is loaded if `source` is one of its tensors
    try:
        if torch and isinstance(source, torch.Tensor):
            return _from_torch(torch, source)
        if hasattr(source, "__dlpack__"):
            return _from_library(source)
        return np.asarray(source)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise Error(f"{what}: this is not an array of numbers: {error}") from None


def is_real(dtype: np.dtype[Any]) -> bool:
    """The types of ml_dtypes have no kind of their own, but f32 holds each of them."""
    return dtype.kind in "biuf" or bool(np.can_cast(dtype, np.float32))


def widened(array: Array) -> Array:
    """With f32 in place of a type that NumPy itself lacks, such as bf16."""
    is_added = array.dtype.type.__module__ != "numpy" and is_real(array.dtype)
    return array.astype(np.float32) if is_added else array


def _from_torch(torch: Any, tensor: Any) -> Array:
    if tensor.is_meta:
        raise ValueError("a tensor on torch's meta device has no values.")
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "bfloat16" or name.startswith("float8"):  # torch hands NumPy neither
        bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
        return np.asarray(bits.numpy()).view(dtype_named(name))
    return np.asarray(tensor.numpy())


def _from_library(source: Any) -> Array:
    """`__array__` comes first, since NumPy takes no bf16 through DLPack. GPU arrays refuse it."""
    try:
        if hasattr(source, "__array__"):
            return np.asarray(source)
    except TypeError as refusal:
        try:
            return np.from_dlpack(source, device="cpu")
        except (AttributeError, TypeError, RuntimeError, BufferError):
            raise refusal from None
    try:
        return np.from_dlpack(source)
    except (RuntimeError, BufferError):  # it lies on another device
        return np.from_dlpack(source, device="cpu")
