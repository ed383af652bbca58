"""The JAX configuration that the backend needs, whatever the user's is."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax

from ggnb._core import Error

_CPU_OPTIONS = {
    # Keeps the barriers between nodes. Fused, a MUL and an ADD would lose a rounding.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # Eigen's matmul reads the weights where they lie, which is quicker than YNNPACK's packing.
    "xla_cpu_experimental_ynn_fusion_type": "",
}


@functools.cache
def compiler_options(platform: str) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_allow_excess_precision": False}  # keeps trips through f16
    if platform == "cpu":
        options |= {name: value for name, value in _CPU_OPTIONS.items() if _works(name, value)}
    return options


def _works(name: str, value: Any) -> bool:
    """XLA's options come and go between releases."""
    probe = jax.jit(jax.lax.optimization_barrier, compiler_options={name: value})
    try:
        probe(jax.device_put(0.0, jax.local_devices(backend="cpu")[0])).block_until_ready()
    except jax.errors.JaxRuntimeError:
        return False
    return True


@contextlib.contextmanager
def exact(doing: str) -> Iterator[None]:
    """For this thread and block only: 64-bit types, NumPy's rules, and NaN as a plain value."""
    try:
        with (
            jax.enable_x64(True),
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
            jax.set_mesh(None),
        ):
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        hint = ""
        if "RESOURCE_EXHAUSTED" in cause or "out of memory" in cause.lower():
            hint = " Keep fewer nodes with keep=, or shard the weights over a mesh with device=."
        raise Error(f"JAX failed while {doing}: {cause.rstrip('.')}.{hint}") from error
