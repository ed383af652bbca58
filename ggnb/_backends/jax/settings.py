"""The JAX configuration that the backend needs, whatever the user's is."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from ggnb._core import Error

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
# With any of these, the user has chosen how JAX takes a GPU's memory.
_MEMORY_SETTINGS = (
    _PREALLOCATE,
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)

_CPU_OPTIONS = {
    # Keeps the barriers between nodes. Fused, a MUL and an ADD would lose a rounding.
    # The second pass makes one kernel of a small loop, and aborts the process at a barrier in it.
    "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting",
    # YNNPACK's matmul reads the weights where they lie; Eigen's packs them for every product.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


class Mode(NamedTuple):
    """How a plan is traced."""

    rounding: str | None  # as in `gg.run`; None is `gg.to_jax`'s default
    sharded: bool = False  # then a weight is not cut into panels, which would gather it
    branches: bool = False  # see `Structure.stay_apart`
    differentiable: bool = False  # it is part of the user's program, and not compiled by ggnb
    varying: tuple[Any, ...] = ()  # inside `jax.shard_map`, the axes along which the operands vary


def compiled_mode(rounding: str, platform: str, sharded: bool) -> Mode:
    """For a program that is compiled with `compiler_options`."""
    return Mode(rounding, sharded, branches=platform == "cpu" and not sharded)


def axes_of(array: Any) -> frozenset[Any]:
    """The axes of `jax.shard_map` along which an array varies."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def varying(arrays: Any, axes: tuple[Any, ...]) -> Any:
    """The arrays, marked as varying along `axes`. A loop's state must be so from the start."""

    def marked(array: Any) -> Any:
        return jax.lax.pcast(array, tuple(a for a in axes if a not in axes_of(array)), to="varying")

    return jax.tree.map(marked, arrays) if axes else arrays


@functools.cache
def start() -> None:
    """Start JAX's backends so that they take a GPU's memory as they need it, and not 75% at once.

    The plugins read the variable only now, so no program that is started later inherits it.
    """
    if any(name in os.environ for name in _MEMORY_SETTINGS):
        return
    os.environ[_PREALLOCATE] = "false"
    try:
        jax.devices()
    finally:
        os.environ.pop(_PREALLOCATE, None)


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
def numpys_rules() -> Iterator[None]:
    """The formulas broadcast and promote as NumPy does."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def exact(doing: str) -> Iterator[None]:
    """For this thread and block only: 64-bit types, NumPy's rules, and NaN as a plain value."""
    try:
        with (
            jax.enable_x64(True),
            jax.default_matmul_precision("highest"),
            numpys_rules(),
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
