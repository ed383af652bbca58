"""The specification: each op's formula in NumPy and f64, rounded once to the node's type."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggnb._backends.plan import Options, Plan
from ggnb._core import Error, Store, Strided
from ggnb._core.tensor import Tensor, buffers_used
from ggnb._core.types import TYPES, Array, Bytes, type_of_dtype
from ggnb.ops._namespace import Namespace, Packed
from ggnb.ops._op import OPS

# Stored values, or a four-axis array that stands in for them; None for an empty slot.
Operand = Strided | Array | None

_PANEL = 2**18  # how many weights are decoded at a time


class NumPy(Namespace):
    def __init__(self, rounding: str = "ggml", float: Any = np.float64) -> None:
        super().__init__(np, float, rounding)

    def erf(self, x: Array) -> Any:
        from scipy.special import erf

        return erf(x)

    def cond(self, holds: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return then() if holds else otherwise()

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> Any:
        outputs = []
        for x in zip(*xs, strict=True):
            carry, output = step(carry, x)
            outputs.append(output)
        return carry, np.stack(outputs)

    def scatter_rows(self, into: Any, index: tuple[Any, ...], rows: Any, add: bool = False) -> Any:
        out = np.array(into)
        if add:
            np.add.at(out, index, rows)
        else:
            out[index] = rows
        return out

    def matmul(self, a: Any, b: Any) -> Any:
        return a @ b

    def project(self, x: Any, weights: Packed) -> Any:
        batch = (slice(None),) * (x.ndim - 2)
        rows = weights.data.shape[len(batch)]
        step = max(_PANEL // max(math.prod(x.shape[:-2]) * x.shape[-1], 1), 1)
        out = np.empty((*x.shape[:-1], rows), self.float)
        for start in range(0, rows, step):
            panel = slice(start, start + step)
            decoded = self.decode(Packed(weights.type, weights.data[*batch, panel]))
            out[..., panel] = self.matmul(x, decoded.mT)
        return out


def evaluate(node: Tensor, operands: Sequence[Operand], xp: Namespace | None = None) -> Array:
    """A node's formula before its final rounding: f64 or integers, shaped (ne3, ne2, ne1, ne0).

    `operands` are by slot. `xp` chooses the arithmetic: `NumPy("ggml")` by default.
    """
    xp = xp or NumPy()
    if not node.layout.size:
        return np.zeros(node.ne[::-1])
    packed = list(map(_packed, operands))
    if stray := _stray_index(node, packed):
        raise Error(f"{node.op} got the index {stray[1]}, but its bound is {stray[2]}.")
    with np.errstate(all="ignore"):
        value = xp.evaluate(node, packed)
        values: Array = xp.decode(value) if isinstance(value, Packed) else value
    return values


def execute(plan: Plan, buffers: Sequence[Bytes], options: Options) -> Store:
    xp = NumPy(options.rounding)
    live = dict(zip(plan.given, buffers, strict=True))
    last_use = {owner: node for node in plan.steps for owner in buffers_used(node)}
    seconds = {}
    for node in plan.steps:
        start = time.perf_counter()
        operands = [
            _packed(Strided(live[owner], source.layout)) if source and owner else None
            for source, owner in zip(node.src, node.reads, strict=True)
        ]
        buffer = np.array(live[node.over]) if node.over else np.zeros(node.capacity, np.uint8)
        if node.layout.size:
            if stray := _stray_index(node, operands):
                raise plan.index_error(node, *stray)
            with np.errstate(all="ignore"):
                value = xp.evaluate(node, operands)
                if not isinstance(value, Packed):
                    value = xp.encode(value, node.layout.type)
                Strided(buffer, node.layout).elements()[...] = value.data
        live[node] = buffer
        for owner in buffers_used(node):
            if last_use[owner] is node and owner not in plan.kept:
                live.pop(owner, None)
        seconds[node] = time.perf_counter() - start
    return Store({node: live[node] for node in plan.kept}, seconds)


def _packed(operand: Operand) -> Packed | None:
    if operand is None:
        return None
    if isinstance(operand, Strided):
        return Packed(operand.layout.type, operand.elements())
    return Packed(type_of_dtype(operand.dtype) or TYPES["f64"], operand)


def _stray_index(node: Tensor, operands: Sequence[Any]) -> tuple[int, int, int] | None:
    """The slot, value and bound of the first index that is out of range."""
    op = OPS[node.op]
    if op.indices is None:
        return None
    for slot, bound in op.indices(node).items():
        indices = operands[slot].data
        stray = indices[(indices < op.lowest_index) | (indices >= bound)]
        if stray.size:
            return slot, int(stray[0]), bound
    return None
