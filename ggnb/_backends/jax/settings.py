"""The JAX configuration that the backend needs, whatever the user's is."""

import contextlib
from collections.abc import Iterator

import jax

from ggnb._core.errors import Error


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
        hint = " Keep fewer nodes with keep=, or shard the weights over a mesh with device=."
        is_full = "RESOURCE_EXHAUSTED" in cause or "out of memory" in cause.lower()
        raise Error(f"JAX failed while {doing}: {cause.rstrip('.')}.{hint * is_full}") from error
