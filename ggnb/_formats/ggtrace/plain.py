"""Python values as JSON. What JSON lacks becomes `{"$": kind, "v": content}`."""

import base64
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from ggnb._core import Error
from ggnb._core.types import TYPES, type_of_dtype

T = TypeVar("T")

MAX_DEPTH = 64


def expect(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def natural(value: Any, below: int = 2**63) -> int:
    if type(value) is not int or not 0 <= value < below:
        raise ValueError(f"expected a whole number below {below}, found {str(value)[:40]}")
    return value


def text(value: Any) -> str:
    """A string that can be printed: JSON may hold halves of surrogate pairs."""
    string = expect(value, str)
    return string if string.isascii() else string.encode(errors="backslashreplace").decode()


def encode(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise Error(f"Cannot save values that are nested more than {MAX_DEPTH} deep.")
    value = value.item() if isinstance(value, np.generic) else value
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"$": "float", "v": str(value)}
        case bytes():
            return {"$": "bytes", "v": base64.b64encode(value).decode()}
        case list():
            return [encode(item, depth + 1) for item in value]
        case tuple():
            return {"$": "tuple", "v": encode(list(value), depth)}
        case Mapping() if all(type(key) is str and key != "$" for key in value):
            return {key: encode(item, depth + 1) for key, item in value.items()}
        case Mapping():
            return {"$": "dict", "v": [encode(list(pair), depth) for pair in value.items()]}
        case np.ndarray() if value.dtype.kind in "biuf" or type_of_dtype(value.dtype):
            raw = value.astype(value.dtype.newbyteorder("<")).tobytes()
            return {"$": "array", "v": [value.dtype.name, list(value.shape), encode(raw)]}
    raise Error(f"A .ggtrace cannot hold a value of type {type(value).__name__}.")


def _dtype(name: str) -> np.dtype[Any]:
    if name in ("bool", "uint8", "uint16", "uint32", "uint64"):
        return np.dtype(name)
    return {element.storage: element for element in TYPES.values()}[name].dtype


def decode(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH + 2:
        raise ValueError(f"values are nested more than {MAX_DEPTH} deep")
    match value:
        case list():
            return [decode(item, depth + 1) for item in value]
        case {"$": "float", "v": str(content)}:
            return float(content)
        case {"$": "bytes", "v": str(content)}:
            return base64.b64decode(content)
        case {"$": "tuple", "v": list(items)}:
            return tuple(decode(items, depth))
        case {"$": "dict", "v": list(pairs)}:
            return dict(decode(pair, depth) for pair in pairs)
        case {"$": "array", "v": [dtype, shape, raw]}:
            return np.frombuffer(decode(raw, depth + 1), _dtype(dtype)).reshape(shape)
        case dict():
            return {key: decode(item, depth + 1) for key, item in value.items()}
    return value
