"""The arrays of `gg.to_jax`'s function: the user's, and those that the graph brings with it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ggnb._backends.jax import views
from ggnb._backends.jax.residents import joined
from ggnb._base.mistakes import AXIS_ORDER
from ggnb._core import TYPES, Error, Store, Tensor, Value, trimmed
from ggnb._core.encode import stored
from ggnb._core.foreign import is_real, to_numpy, widened


def packed_shape(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's shape; if it is quantised, (…, blocks, bytes)."""
    type = tensor.layout.type
    return (
        (*tensor.shape[:-1], tensor.layout.blocks[0], type.size) if type.quantised else tensor.shape
    )


def is_whole(tensor: Tensor) -> bool:
    """Whether a tensor is all of its owner's buffer, in order."""
    owner = tensor.owner
    return tensor.type == owner.type and all(t.layout.fills(t.capacity) for t in (tensor, owner))


def recorded(store: Store, rows: Sequence[Tensor]) -> Any:
    """The leaves' buffers on the default device, as they are stored. It maps no file."""
    first = rows[0]
    shape, dtype, _ = views.form_of(first.layout, first.capacity)
    shape = packed_shape(first) if is_whole(first) else shape
    stack = joined([np.ndarray(shape, dtype, store.buffer(row)) for row in rows])
    array = stack if len(rows) > 1 else stack[0]
    if dtype == np.int64 and not np.array_equal(array, array.astype(np.int32)):
        return array  # JAX would cut it short without a word; see `narrowed`
    with jax.ensure_compile_time_eval():
        return jax.device_put(array)


def narrowed(what: str, array: Any) -> Any:
    """Refuse integers that JAX, without x64, would cut short."""
    if not isinstance(array, np.ndarray) or array.dtype != np.int64 or jax.config.jax_enable_x64:
        return array
    if (wrong := array[array != array.astype(np.int32)]).size:
        raise Error(f"{what} holds {wrong[0]}, which needs JAX's x64.")
    return array


def given(what: str, source: Any, rows: Sequence[Tensor]) -> Any:
    """The user's values for a tensor or a stack: numbers in its shape, or its very blocks."""
    tensor, lead = rows[0], (len(rows),) if len(rows) > 1 else ()
    type, array = tensor.layout.type, _array(what, source, tensor)
    if type.quantised and array.dtype == np.uint8 and array.shape == lead + packed_shape(tensor):
        return array
    shape = lead + tensor.shape
    if trimmed(array.shape[::-1] or (1,)) != trimmed(shape[::-1]):
        hint = f" {AXIS_ORDER}" if array.shape == shape[::-1] else ""
        if array.shape[1:] == shape:
            hint = " jax.vmap takes a batch."
        blocks = f", or {lead + packed_shape(tensor)} in uint8" if type.quantised else ""
        raise Error(f"{what} needs an array of shape {shape}{blocks}, but got {array.shape}.{hint}")
    if type.integer and isinstance(array, np.ndarray):
        array = narrowed(what, stored(what, array.reshape(-1), type).elements())
    elif type.integer and jnp.issubdtype(array.dtype, jnp.floating):
        raise Error(f"{what} holds integers, but got {array.dtype} values.")
    elif not type.integer and not jnp.issubdtype(array.dtype, jnp.floating):
        array = array.astype(TYPES["f32"].dtype)
    return array.reshape(shape)


def _array(what: str, source: Any, tensor: Tensor) -> Any:
    if isinstance(source, Value) and (source.type, source.ne) == (tensor.type, tensor.ne):
        return stored(what, source).elements().reshape(packed_shape(tensor))
    if isinstance(source, list | tuple) and any(map(_is_jaxs, jax.tree.leaves(source))):
        try:
            source = jnp.asarray(source)  # what `jax.jit` makes of a list
        except (TypeError, ValueError) as error:
            raise Error(f"{what}: this is not an array of numbers: {error}") from None
    array = source if _is_jaxs(source) else to_numpy(what, source)
    if not isinstance(array.dtype, np.dtype) or not is_real(array.dtype):
        raise Error(f"{what}: expected an array of real numbers, but got {array.dtype} values.")
    return array if _is_jaxs(array) or array.dtype == tensor.layout.type.dtype else widened(array)


def _is_jaxs(source: Any) -> bool:
    return isinstance(source, jax.Array)
