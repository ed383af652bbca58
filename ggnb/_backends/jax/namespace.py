"""The formulas' namespace, on `jax.numpy`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ggnb._backends.jax.settings import Mode, varying
from ggnb._backends.jax.stacks import Picked
from ggnb._core import ElementType, Error
from ggnb.ops._namespace import Namespace, Packed

_PANEL = 2**22  # how many weights are decoded at a time


class JaxNamespace(Namespace):
    erf, cond = staticmethod(lax.erf), staticmethod(lax.cond)

    def __init__(self, float: Any, mode: Mode) -> None:
        super().__init__(jnp, float, mode.rounding or "none")
        self.mode = mode

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> Any:
        return lax.scan(step, varying(carry, self.mode.varying), xs)

    def scatter_rows(self, into: Any, index: tuple[Any, ...], rows: Any, add: bool = False) -> Any:
        places = jnp.asarray(into).at[index]
        return places.add(rows) if add else places.set(rows)

    def with_slope(self, x: Any, function: Callable[..., Any], slope: Callable[..., Any]) -> Any:
        wrapped = jax.custom_jvp(function)
        wrapped.defjvps(lambda dx, y, x: dx * slope(x))
        return wrapped(x)

    def encode(self, values: Any, type: ElementType) -> Packed:
        if not self.mode.differentiable or type.integer or type.dtype == self.float:
            return super().encode(values, type)
        plain = super().encode
        encode = jax.custom_jvp(lambda x: plain(x, type).data)
        encode.defjvp(functools.partial(_refuse_gradient, type))
        data = encode(values) if type.quantised else plain(values, type).data
        # In the user's program XLA is free to drop a trip through a narrow type.
        return Packed(type, lax.optimization_barrier(data))

    def weigh(self, x: Any, weights: Packed) -> Any:
        if self.rounding == "none" or not weights.type.quantised or not self.mode.differentiable:
            return super().weigh(x, weights)
        # Rounding to 8 bits has no useful derivative, so the gradient passes straight through it.
        plain, type = super().weigh, weights.type
        weigh = jax.custom_jvp(lambda x, data: plain(x, Packed(type, data)))

        def straight(given: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
            return weigh(*given), self.project(tangents[0], Packed(type, given[1]))

        weigh.defjvp(straight)
        return weigh(x, weights.data)

    def cos(self, x: Any) -> Any:
        return lax.optimization_barrier(jnp.cos(x))  # or RoPE would compute it again for each head

    def sin(self, x: Any) -> Any:
        return lax.optimization_barrier(jnp.sin(x))

    def matmul(self, a: Any, b: Any) -> Any:
        return jnp.matmul(a, b, precision=_precision())

    def project(self, x: Any, weights: Packed) -> Any:
        type, data = weights
        axis = len(data.shape) - 2 - type.quantised
        rows, size = data.shape[axis], math.prod(data.shape[: axis + 2]) * type.block

        def product(part: Any) -> Any:
            """Transposed. With the weights first, XLA's CPU code packs only the activations."""
            last, batch = [x.ndim - 1], range(x.ndim - 2)
            axes = (last, last), (batch, batch)
            return lax.dot_general(self.decode(Packed(type, part)), x, axes, _precision())

        def whole() -> Any:
            return (data.apply(product) if isinstance(data, Picked) else product(data)).mT

        if type.dtype == self.float or (isinstance(data, Picked) and not data.is_stack):
            return whole()
        if size <= _PANEL or self.mode.sharded:
            return self._forgetting(whole)()
        height = max(rows * _PANEL // size, 1)

        def panel(result: Any, start: Any) -> tuple[Any, None]:
            if isinstance(data, Picked):
                part = data.panel(start, height, axis)
            else:
                part = lax.dynamic_slice_in_dim(data, start, height, axis)
            return lax.dynamic_update_slice_in_dim(result, product(part).mT, start, -1), None

        starts = np.minimum(np.arange(0, rows, height), rows - height)  # the last panel overlaps
        empty = jnp.zeros((*x.shape[:-1], rows), self.float)
        return self.scan(self._forgetting(panel), empty, starts.astype(np.int32))[0]

    def _forgetting(self, function: Callable[..., Any]) -> Any:
        """A gradient is to decode the weights again, and not to keep them decoded."""
        return jax.checkpoint(function) if self.mode.differentiable else function


def _precision() -> Any:
    """The highest, unless the user has chosen another for `gg.to_jax`'s function."""
    return jax.config.jax_default_matmul_precision or lax.Precision.HIGHEST


def _refuse_gradient(type: ElementType, *_: Any) -> Any:
    raise Error(
        f"to_jax: no gradient passes through values that are stored as {type.name}. "
        "Leave rounding= out, and they are not quantised."
    )
