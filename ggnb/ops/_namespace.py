"""The array namespace that formulas are written in.

A formula gets each operand as a four-axis array in NumPy's order: integers as they are, anything
else decoded to `xp.float`. It returns an array with as many elements as the result, in the
result's order, which the backend rounds to the node's type; or a `Packed` of that type.

Formulas are traced by JAX, so they neither branch on values nor assign to arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ggnb._core import blocks
from ggnb._core.types import TYPES, ElementType


class Packed(NamedTuple):
    """Elements as they are stored: (…, ne0), or (…, blocks, bytes) for a quantised type."""

    type: ElementType
    data: Any


class Namespace(ABC):
    """NumPy's functions, by way of `module`, and the few that the libraries spell differently."""

    def __init__(self, module: ModuleType, float: Any, rounding: str) -> None:
        self.module = module
        self.float = float  # the type that formulas compute in
        self.rounding = rounding  # "ggml": round wherever ggml's CPU backend does; or "none"

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def decode(self, packed: Packed) -> Any:
        type, data = packed
        if type.quantised:
            data = blocks.decode(self.module, type, data)
        return data if type.integer else data.astype(self.float)

    def encode(self, values: Any, type: ElementType) -> Packed:
        if type.quantised:
            return Packed(type, blocks.encode(self.module, type, values.astype("float32")))
        if type.size < 4 and not type.integer:
            values = values.astype("float32")  # ggml reaches the short floats through f32
        return Packed(type, values.astype(type.dtype))

    def round_to(self, values: Any, type: str) -> Any:
        """`values` as ggml holds them in a hidden buffer of `type`; unchanged without rounding."""
        if self.rounding == "none" or type == "f32":
            return values
        if TYPES[type].quantised:
            rounded = blocks.round_to(self.module, TYPES[type], values.astype("float32"))
            return rounded.astype(self.float)
        return self.decode(self.encode(values, TYPES[type]))

    @abstractmethod
    def erf(self, x: Any) -> Any: ...

    @abstractmethod
    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> Any:
        """As `jax.lax.scan`, where `xs` is a tuple of arrays and each output is one array."""

    @abstractmethod
    def scatter_rows(self, into: Any, index: tuple[Any, ...], rows: Any, add: bool = False) -> Any:
        """A copy of `into` after `into[index] = rows`; with `add`, repeated indices accumulate."""

    @abstractmethod
    def matmul(self, a: Any, b: Any) -> Any:
        """`a @ b`, at the full precision of `float`."""

    @abstractmethod
    def project(self, x: Any, weights: Packed) -> Any:
        """`x @ decode(weights).mT`, without holding more decoded weights than it must."""
