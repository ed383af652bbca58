"""One node as a JAX function of buffers."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ggnb._backends.jax import views
from ggnb._backends.jax.namespace import JaxNamespace
from ggnb._backends.jax.placement import Placement
from ggnb._core.layout import Layout
from ggnb._core.tensor import Tensor
from ggnb.ops._namespace import Packed
from ggnb.ops._op import OPS


@dataclass(frozen=True, slots=True)
class Kernel:
    """All that a node's code depends on. The same node of each layer has the same kernel."""

    op: str
    layout: Layout
    operands: tuple[Layout | None, ...]
    params_text: str  # compared in place of `params`, since NaN != NaN and 0.0 == -0.0
    params: Mapping[str, Any] = field(compare=False)

    @staticmethod
    def of(node: Tensor) -> "Kernel":
        operands = tuple(source and source.layout for source in node.src)
        return Kernel(node.op, node.layout, operands, repr(node.params), node.params)

    def node(self) -> Tensor:
        """A node that has nothing of a particular graph, which a cache must not keep alive."""
        sources = tuple(layout and Tensor("NONE", layout) for layout in self.operands)
        return Tensor(self.op, self.layout, sources, params=self.params)


def index_bounds(node: Tensor) -> Mapping[int, int]:
    """The slots whose indices `node` must check, with their bounds."""
    rule = OPS[node.op].indices
    return rule(node) if rule and node.layout.size else {}


@functools.lru_cache(maxsize=1024)
def traced(kernel: Kernel, rounding: str, placement: Placement) -> Callable[..., Any]:
    """`f(buffers, over) -> (buffer, index checks)`, traced once however many nodes share it."""

    def step(buffers: tuple[Any, ...], over: Any) -> tuple[Any, list[Any]]:
        # Without the barrier XLA simplifies across nodes: (x * 1e30) / 1e30 would not overflow.
        buffers, over = lax.optimization_barrier((buffers, over))
        return _compute(kernel.node(), buffers, over, rounding, placement)

    step.__name__ = kernel.op
    return jax.jit(step)  # type: ignore[no-any-return]


def _compute(
    node: Tensor, buffers: tuple[Any, ...], over: Any, rounding: str, placement: Placement
) -> tuple[Any, list[Any]]:
    op, layout = OPS[node.op], node.layout
    if not layout.size:
        return jnp.zeros(0, layout.type.dtype) if over is None else over, []
    stored = [
        source and Packed(source.layout.type, views.read(buffer, source.layout))
        for source, buffer in zip(node.src, buffers, strict=True)
    ]
    is_wide = any(tensor and tensor.type == "f64" for tensor in (node, *node.src))
    xp = JaxNamespace(np.float64 if is_wide else np.float32, rounding, placement)
    operands = [
        packed if packed is None or slot in op.packed else xp.decode(packed)
        for slot, packed in enumerate(stored)
    ]
    assert op.formula
    result = op.formula(xp, node, *operands, **node.params)
    if not isinstance(result, Packed):
        result = xp.encode(jnp.reshape(result, layout.ne[::-1]), layout.type)
    checks = [_first_outside(operands[slot], bound) for slot, bound in index_bounds(node).items()]
    if over is None and views.fills(layout, layout.end):
        return result.data.reshape(views.stored_shape(layout)), checks
    if over is None:
        over = jnp.zeros(layout.end // layout.type.dtype.itemsize, layout.type.dtype)
    return views.write(over, layout, result.data), checks


def _first_outside(indices: Any, bound: int) -> Any:
    """Whether an index is out of range, and the first that is."""
    if not indices.size:
        return jnp.zeros(2, np.int64)
    indices = indices.reshape(-1).astype(np.int64)
    outside = (indices < 0) | (indices >= bound)
    return jnp.stack([outside.any(), indices[outside.argmax()]])
