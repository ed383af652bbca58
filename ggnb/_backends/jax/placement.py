"""Where a run happens, and the given buffers that are already there."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from ggnb._backends.jax import views
from ggnb._core import Bytes, Error, Tensor


class Form(NamedTuple):
    """The array that a given buffer becomes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: Any


class Placement(NamedTuple):
    """One device, or a mesh on which weights are sharded and results are replicated."""

    whole: Any  # the sharding of an array that is not split
    mesh: Any = None

    @staticmethod
    def of(device: Any) -> "Placement":
        if device is None:
            device = jax.config.jax_default_device or jax.default_backend()
        if isinstance(device, str):
            try:
                device = jax.local_devices(backend=device or "?")[0]
            except RuntimeError:
                raise Error(
                    f"run: JAX has no {device!r} device; its default is {jax.default_backend()!r}. "
                    "An accelerator needs its JAX plugin, such as `pip install 'jax[cuda13]'`."
                ) from None
        if isinstance(device, Mesh) and not device.empty:
            # Rebuilt to have automatic axes, on which XLA works out the communication.
            mesh = Mesh(device.devices, device.axis_names)
            return Placement(NamedSharding(mesh, PartitionSpec()), mesh)
        if not isinstance(device, jax.Device):
            raise Error(
                "run: device is a jax.Device, a platform's name such as 'gpu', or a "
                f"jax.sharding.Mesh with devices, but got {device!r}."
            )
        return Placement(SingleDeviceSharding(device))

    @property
    def platform(self) -> str:
        return str(next(iter(self.whole.device_set)).platform)

    def form(self, owner: Tensor, *, written: bool) -> Form:
        dtype = owner.layout.type.dtype
        if not owner.layout.fills(owner.capacity):
            dtype = np.dtype(np.uint8) if owner.capacity % dtype.itemsize else dtype
            return Form((owner.capacity // dtype.itemsize,), dtype, self.whole)
        shape = views.stored_shape(owner.layout)
        is_constant = owner.is_leaf and not written and "input" not in owner.flags
        if self.mesh and is_constant and len(owner.shape) > 1 and not owner.layout.type.integer:
            return Form(shape, dtype, self._split(shape))
        return Form(shape, dtype, self.whole)

    def _split(self, shape: tuple[int, ...]) -> Any:
        """Each mesh axis splits the rows if it divides them, or else another axis that it does."""
        left = list(shape[:4])
        names: list[tuple[str, ...]] = [()] * 4
        for name, size in self.mesh.shape.items():
            if (axis := next((a for a in (2, 1, 0, 3) if left[a] % size == 0), None)) is not None:
                left[axis] //= size
                names[axis] += (name,)
        return NamedSharding(self.mesh, PartitionSpec(*(group or None for group in names)))


@dataclass(frozen=True, eq=False)
class Resident:
    """A buffer on its devices. Holding `host` keeps its address from naming other bytes."""

    host: Bytes
    array: Any


# Buffers never change, so their addresses identify them across plans and graphs.
_residents: weakref.WeakValueDictionary[tuple[int, Form], Resident] = weakref.WeakValueDictionary()
_latest: list[Resident] = []  # outlives its graph, for a loop that builds a new graph each time


def place(buffers: Sequence[Bytes], forms: Sequence[Form]) -> list[Resident]:
    """Move to the devices those buffers that are not there yet. They stay while they are held."""
    keys = [(buffer.ctypes.data, form) for buffer, form in zip(buffers, forms, strict=True)]
    _latest[:] = filter(None, map(_residents.get, keys))  # frees the rest before more arrives
    placed = []
    for buffer, key in zip(buffers, keys, strict=True):
        if (resident := _residents.get(key)) is None:
            resident = _residents[key] = Resident(buffer, _moved(buffer, key[1]))
        placed.append(resident)
    _latest[:] = placed
    return placed


def _moved(buffer: Bytes, form: Form) -> Any:
    host = np.ndarray(form.shape, form.dtype, buffer)
    if isinstance(form.sharding, SingleDeviceSharding):
        return jax.device_put(host, form.sharding)
    # Asks only for the parts of this process's devices, so the rest of a file is never read.
    return jax.make_array_from_callback(form.shape, form.sharding, host.__getitem__)
