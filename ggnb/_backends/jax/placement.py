"""Where a run happens."""

from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from ggnb._backends.jax import views
from ggnb._backends.jax.settings import start
from ggnb._backends.jax.views import Form
from ggnb._core import Error, Tensor


class Placement(NamedTuple):
    """One device, or a mesh on which weights are sharded and results are replicated."""

    whole: Any  # the sharding of an array that is not split
    mesh: Any = None

    @staticmethod
    def of(device: Any) -> "Placement":
        start()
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
        return Placement(make_single_device_sharding(device))

    @property
    def platform(self) -> str:
        return str(next(iter(self.whole.device_set)).platform)

    def form(self, owner: Tensor, *, written: bool) -> Form:
        form = views.form_of(owner.layout, owner.capacity)
        is_constant = owner.is_leaf and not written and "input" not in owner.flags
        is_matrix = len(owner.shape) > 1 and len(form.shape) > 1 and not owner.layout.type.integer
        if self.mesh and is_constant and is_matrix:
            return form._replace(sharding=self._split(form.shape))
        return form

    def placed(self, form: Form) -> Form:
        return form if form.sharding else form._replace(sharding=self.whole)

    def _split(self, shape: tuple[int, ...]) -> Any:
        """Each mesh axis splits the rows if it divides them, or else another axis that it does."""
        left = list(shape[:4])
        names: list[tuple[str, ...]] = [()] * 4
        for name, size in self.mesh.shape.items():
            if (axis := next((a for a in (2, 1, 0, 3) if left[a] % size == 0), None)) is not None:
                left[axis] //= size
                names[axis] += (name,)
        return NamedSharding(self.mesh, PartitionSpec(*(group or None for group in names)))


def stacked_form(form: Form, count: int) -> Form:
    """The array that holds `count` buffers of this form."""
    shape, dtype, sharding = form
    if count == 1:
        return form
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec))
    return Form((count, *shape), dtype, sharding)
