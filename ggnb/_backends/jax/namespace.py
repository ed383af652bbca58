"""The formulas' namespace, on `jax.numpy`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ggnb._backends.jax.placement import Placement
from ggnb.ops._namespace import Namespace, Packed

_PANEL = 2**22  # how many weights are decoded at a time


class JaxNamespace(Namespace):
    erf, cond, scan = staticmethod(lax.erf), staticmethod(lax.cond), staticmethod(lax.scan)

    def __init__(self, float: Any, rounding: str, placement: Placement) -> None:
        super().__init__(jnp, float, rounding)
        self.placement = placement

    def scatter_rows(self, into: Any, index: tuple[Any, ...], rows: Any, add: bool = False) -> Any:
        places = jnp.asarray(into).at[index]
        return places.add(rows) if add else places.set(rows)

    def matmul(self, a: Any, b: Any) -> Any:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)

    def project(self, x: Any, weights: Packed) -> Any:
        type, data = weights
        axis = data.ndim - 2 - type.quantised
        rows, size = data.shape[axis], math.prod(data.shape[: axis + 2]) * type.block
        if type.dtype == self.float or size <= _PANEL or self.placement.mesh:
            return self._product(x, weights)
        height = max(rows * _PANEL // size, 1)

        def panel(index: Any, result: Any) -> Any:
            start = jnp.minimum(index * height, rows - height)  # the last panel overlaps
            part = Packed(type, lax.dynamic_slice_in_dim(data, start, height, axis))
            return lax.dynamic_update_slice_in_dim(result, self._product(x, part), start, -1)

        whole = jax.eval_shape(lambda: self._product(x, weights))
        return lax.fori_loop(0, -(-rows // height), panel, jnp.zeros(whole.shape, whole.dtype))

    def _product(self, x: Any, weights: Packed) -> Any:
        """With the weights on the left, XLA transposes only the far smaller activations."""
        return self.matmul(self.decode(weights), x.mT).mT
