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
from ggnb._core import LEAF, Layout, Tensor
from ggnb.ops._namespace import Namespace, Packed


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
        operands = tuple(source.layout if source else None for source in node.src)
        return Kernel(node.op, node.layout, operands, repr(node.params), node.params)


@functools.lru_cache(maxsize=1024)
def traced(kernel: Kernel, rounding: str, placement: Placement) -> Callable[..., Any]:
    """`f(buffers, over) -> buffer`, traced once however many nodes share the kernel."""
    # This node has nothing of a particular graph, which the cache must not keep alive.
    sources = tuple(Tensor(LEAF, layout) if layout else None for layout in kernel.operands)
    node = Tensor(kernel.op, kernel.layout, sources, params=kernel.params)
    is_wide = any(tensor and tensor.type == "f64" for tensor in (node, *node.src))
    xp = JaxNamespace(np.float64 if is_wide else np.float32, rounding, placement)

    def step(buffers: tuple[Any, ...], over: Any) -> Any:
        # Without the barrier XLA simplifies across nodes: (x * 1e30) / 1e30 would not overflow.
        # It also holds back the decoding of weights until the other operands are ready.
        return _compute(xp, node, *lax.optimization_barrier((buffers, over)))

    step.__name__ = kernel.op
    return jax.jit(step)  # type: ignore[no-any-return]


def _compute(xp: Namespace, node: Tensor, buffers: tuple[Any, ...], over: Any) -> Any:
    layout, dtype = node.layout, node.layout.type.dtype
    if not layout.size:
        return jnp.zeros(0, dtype) if over is None else over
    operands = [
        Packed(source.layout.type, views.read(buffer, source.layout)) if source else None
        for source, buffer in zip(node.src, buffers, strict=True)
    ]
    result = xp.evaluate(node, operands)
    if not isinstance(result, Packed):
        result = xp.encode(jnp.asarray(result), layout.type)
    if over is None and layout.fills(layout.end):
        return result.data
    if over is None:
        over = jnp.zeros(layout.end // dtype.itemsize, dtype)
    return views.write(over, layout, result.data)
