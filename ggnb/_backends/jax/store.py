"""Results that stay on the device until they are looked at."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ggnb._backends.jax import views
from ggnb._backends.jax.settings import exact
from ggnb._backends.jax.stacks import Home
from ggnb._core import Array, Bytes, Layout, Stats, Store, Strided, Tensor, as_bytes, blocks


class HostStore(Store):
    """For CPU devices, whose arrays are host memory already and are read where they are."""

    def __init__(self, homes: Mapping[Tensor, Home]) -> None:
        super().__init__()
        self.homes = homes

    def has(self, owner: Tensor) -> bool:
        return owner in self.homes

    def buffer(self, owner: Tensor) -> Bytes:
        with exact("fetching a result"):
            array, row = self._home(owner)
            return as_bytes(np.asarray(array) if row is None else np.asarray(array)[row])

    def _home(self, owner: Tensor) -> Home:
        """In this process's copy, so that looking at a value needs no other process."""
        array, row = self.homes[owner]
        return Home(array.addressable_data(0), row)


class DeviceStore(HostStore):
    """For accelerators: only statistics and the chosen elements cross to the host."""

    def buffer(self, owner: Tensor) -> Bytes:
        with exact("fetching a result"):
            return as_bytes(np.asarray(self._local(owner)))

    def _local(self, owner: Tensor) -> Any:
        array, row = self._home(owner)
        return array if row is None else jax.lax.dynamic_index_in_dim(array, row, keepdims=False)

    def take(self, tensor: Tensor, indices: Sequence[Array]) -> Array:
        type = tensor.layout.type
        columns, where = np.unique(indices[3] // type.block, return_inverse=True)
        wanted = (*indices[:3], columns)
        counts = [len(index) for index in wanted]
        if 0 in counts:
            return np.empty([len(i) for i in indices], "float32" if type.quantised else type.dtype)
        # Rounded up to powers of two, so that scrolling does not compile for every window size.
        padded = [np.resize(index, 1 << (len(index) - 1).bit_length()) for index in wanted]
        with exact("fetching a slice"):
            grid = np.asarray(_gather(self._local(tensor.owner), padded, tensor.layout))
        layout = Layout.dense(type, (counts[3] * type.block, *counts[2::-1]))
        rows = Strided(as_bytes(grid[tuple(map(slice, counts))]), layout).numpy()
        return rows[..., where * type.block + indices[3] % type.block]

    def stats(self, tensor: Tensor) -> Stats | None:
        if not self.has(tensor.owner):
            return None
        if not tensor.layout.size:
            return Stats(0, math.nan, math.nan, math.nan, math.nan, 0.0, 0, 0, 0, 0)
        with exact("taking statistics"):
            moments, counts = jax.device_get(_reduce(self._local(tensor.owner), tensor.layout))
        return Stats(tensor.layout.size, *moments.tolist(), *counts.tolist())


@functools.partial(jax.jit, static_argnames="layout")
def _gather(buffer: Any, indices: Sequence[Any], layout: Layout) -> Any:
    return views.read(buffer, layout)[jnp.ix_(*indices)]


@functools.partial(jax.jit, static_argnames="layout")
def _reduce(buffer: Any, layout: Layout) -> tuple[Any, Any]:
    """The fields of `Stats` after its count, in f64 and i64."""
    values = views.read(buffer, layout)
    if layout.type.quantised:
        values = blocks.decode(jnp, layout.type, values)
    values = values.astype(np.float64)
    finite = jnp.isfinite(values)
    low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
    spread = [low, high, values.mean(where=finite), values.std(where=finite)]
    moments = [*(jnp.where(finite.any(), x, np.nan) for x in spread), values.sum(where=finite)]
    kinds = (jnp.isnan(values), values == np.inf, values == -np.inf, values == 0)
    return jnp.stack(moments), jnp.stack([kind.sum() for kind in kinds])
