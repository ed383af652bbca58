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
from ggnb._backends.jax.settings import Mode
from ggnb._backends.jax.stacks import Picked
from ggnb._backends.jax.views import Form, Held
from ggnb._core import LEAF, ElementType, Layout, Tensor
from ggnb.ops import _traits as traits
from ggnb.ops._namespace import Namespace, Packed


@dataclass(frozen=True, slots=True)
class Kernel:
    """All that a node's code depends on. The same node of each layer has the same kernel."""

    op: str
    layout: Layout
    operands: tuple[Layout | None, ...]
    held: tuple[ElementType | None, ...]  # of the result, then of the operands; see `views.Held`
    params_text: str  # compared in place of `params`, since NaN != NaN and 0.0 == -0.0
    params: Mapping[str, Any] = field(compare=False)

    @staticmethod
    def of(node: Tensor, held: Held) -> "Kernel":
        operands = tuple(source.layout if source else None for source in node.src)
        types = tuple(map(held.get, (node.over or node, *node.reads)))
        return Kernel(node.op, node.layout, operands, types, repr(node.params), node.params)

    def held_layouts(self) -> list[Any]:
        """The layouts of the result and the operands over their arrays; None for an empty slot."""
        pairs = zip((self.layout, *self.operands), self.held, strict=True)
        return [views.retyped(layout, type) if layout else None for layout, type in pairs]


@functools.lru_cache(maxsize=1024)
def traced(kernel: Kernel, form: Form, mode: Mode) -> Callable[..., Any]:
    """`f(buffers, over) -> buffer` of this `form`, traced once however many nodes share it."""
    # This node has nothing of a particular graph, which the cache must not keep alive.
    sources = tuple(Tensor(LEAF, layout) if layout else None for layout in kernel.operands)
    node = Tensor(kernel.op, kernel.layout, sources, params=kernel.params)
    layouts = kernel.held_layouts()
    is_wide = any(layout and layout.type.name == "f64" for layout in layouts)
    xp = JaxNamespace(np.float64 if is_wide else np.float32, mode)

    def step(buffers: tuple[Any, ...], over: Any) -> Any:
        # Without the barrier XLA simplifies across nodes: (x * 1e30) / 1e30 would not overflow.
        # It also holds back the decoding of weights until the other operands are ready.
        if mode.rounding or kernel.op in traits.PRODUCT:
            buffers, over = _behind_barrier(buffers, over)
        if over is None and not (kernel.layout.size and layouts[0].fills(layouts[0].end)):
            over = jnp.zeros(form.shape, form.dtype)
        if not kernel.layout.size:
            return over
        result = _compute(xp, node, layouts, buffers)
        return result if over is None else views.write(over, layouts[0], result)

    step.__name__ = kernel.op
    return jax.jit(step)  # type: ignore[no-any-return]


def _behind_barrier(buffers: tuple[Any, ...], over: Any) -> tuple[tuple[Any, ...], Any]:
    parts = [buffer.index if isinstance(buffer, Picked) else buffer for buffer in buffers]
    parts, over = lax.optimization_barrier((parts, over))
    pairs = zip(buffers, parts, strict=True)
    return tuple(Picked(b.rows, part) if isinstance(b, Picked) else part for b, part in pairs), over


def _compute(xp: Namespace, node: Tensor, layouts: list[Any], buffers: tuple[Any, ...]) -> Any:
    """The node's stored elements."""
    type = layouts[0].type

    def operand(source: Tensor, layout: Layout, buffer: Any) -> Packed:
        packed = Packed(
            layout.type, buffer if isinstance(buffer, Picked) else views.read(buffer, layout)
        )
        if source.type == node.type and layout.type != type:  # the formula may join the two
            return xp.encode(xp.decode(packed), type)
        return packed

    given = zip(node.src, layouts[1:], buffers, strict=True)
    result = xp.evaluate(node, [operand(s, *rest) if s else None for s, *rest in given])
    return (result if isinstance(result, Packed) else xp.encode(jnp.asarray(result), type)).data
