"""The array namespace that formulas are written in.

A formula gets each operand as a four-axis array in NumPy's order: integers as they are, anything
else decoded to `xp.float`, and None for an empty slot. It returns an array with as many elements as
the result, in its order, which the backend rounds to the node's type; or a `Packed` of that type.

Formulas are traced by JAX, so they neither branch on values nor assign to arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ggnb._core import TYPES, ElementType, Tensor, blocks
from ggnb._core.blocks.bits import half
from ggnb.ops._op import OPS


class Packed(NamedTuple):
    """Elements as they are stored: (…, ne0), or (…, blocks, bytes) for a quantised type."""

    type: ElementType
    data: Any


class Namespace(ABC):
    """NumPy's functions, by way of `module`, and the few that the libraries spell differently."""

    rule = "x86"  # which of ggml's quantisers rounds to 8 bits; see `blocks.RULES`
    tables: tuple[str, ...] = ("gelu",)  # the f32 functions that ggml looks up in an f16 table

    def __init__(self, module: ModuleType, float: Any, rounding: str) -> None:
        self.module = module
        self.float = float  # the type that formulas compute in
        self.rounding = rounding  # "ggml": round wherever ggml's CPU backend does; or "none"

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def evaluate(self, node: Tensor, operands: Sequence[Packed | None]) -> Any:
        """The formula of a node that is not empty: (ne3, ne2, ne1, ne0) values, or a `Packed`."""
        op = OPS[node.op]
        assert op.formula is not None
        arrays = [
            operand if operand is None or slot in op.packed else self.decode(operand)
            for slot, operand in enumerate(operands[: len(op.slots)])
        ]
        arrays += [None] * (len(op.slots) - len(arrays))
        params = {
            k: float(np.float32(v)) if type(v) is float else v for k, v in node.params.items()
        }
        value = op.formula(self, node, *arrays, **params)
        if not isinstance(value, Packed):
            return value.reshape(node.ne[::-1])
        tail = (value.type.size,) if value.type.quantised else ()
        counts = node.layout._replace(type=value.type).blocks[::-1]
        return Packed(value.type, value.data.reshape(counts + tail))

    def decode(self, packed: Packed) -> Any:
        type, data = packed
        if type.quantised:
            data = blocks.decode(self.module, type, data)
        return data if type.integer else data.astype(self.float)

    def encode(self, values: Any, type: ElementType) -> Packed:
        if type.quantised:
            values = values.astype("float32")
            return Packed(type, blocks.encode(self.module, type, values, rule=self.rule))
        if type.name == "f8_e4m3":
            values = self.clip(values, -448, 448)  # ggml saturates
        if type.size < 4 and not type.integer:
            values = values.astype("float32")  # ggml reaches the short floats through f32
        return Packed(type, values.astype(type.dtype))

    def round_to(self, values: Any, type: str) -> Any:
        """`values` as ggml holds them in a hidden buffer of `type`; unchanged without rounding."""
        if self.rounding == "none" or type == "f32":
            return values
        if TYPES[type].quantised:
            values = values.astype("float32")
            rounded = blocks.round_to(self.module, TYPES[type], values, rule=self.rule)
            return rounded.astype(self.float)
        return self.decode(self.encode(values, TYPES[type]))

    def weigh(self, x: Any, weights: Packed) -> Any:
        """`project`, with `x` rounded as ggml rounds it for this type of weights."""
        rounded = self.round_to(x, weights.type.dot)
        product = self.project(rounded, weights)
        if self.rounding == "none" or weights.type.name not in ("q4_1", "q5_1") or not x.size:
            return product
        # ggml multiplies each block's minimum by the sum that the Q8_1 block holds, an f16.
        sums = blocks.block_sums(self.module, x.astype("float32"), rule=self.rule)
        excess = sums - rounded.reshape(*sums.shape, 32).sum(-1)
        minima = half(weights.data[..., 2:4].reshape(-1, 2), 0).reshape(weights.data.shape[:-1])
        return product + self.matmul(excess, minima.astype(self.float).mT)

    def with_slope(self, x: Any, function: Callable[..., Any], slope: Callable[..., Any]) -> Any:
        """`function(x)`, whose derivative is `slope(x)`, where the chain rule would meet 0 · ∞."""
        return function(x)

    def cond(self, holds: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """As `jax.lax.cond`. A subclass can spare itself the branch that is not taken."""
        return self.where(holds, then(), otherwise())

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
        """`x @ decode(weights).mT`, without holding more decoded weights than it must.

        The axes before the last two are the same on both sides.
        """
