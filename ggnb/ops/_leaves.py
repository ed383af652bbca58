"""Leaves: inputs, constants and parameters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ggnb._core import Error, Layout, as_bytes
from ggnb._core.encode import stored
from ggnb._core.tensor import LEAF, Flag, Tensor
from ggnb._core.types import Bytes, element_type
from ggnb._core.value import Value, missing, strided_of
from ggnb.ops._op import building, caller
from ggnb.ops._params import BOOL, RESULT_NE, Param
from ggnb.ops._rules import encodable, floats

__all__ = ["input", "tensor"]


def input(name: str, *, ne: int | Sequence[int], type: str = "f32") -> Tensor:
    """A leaf whose values `gg.run` is given under `name`."""
    with building("input"):
        if not isinstance(name, str) or not name:
            raise Error(f"its first argument is a name such as 'x', but got {name!r}.")
        layout = Layout.dense(element_type(type), RESULT_NE.checked(ne))
        layout.check(name)
    return Tensor(LEAF, layout, name=name, flags=frozenset({"input"}), origin=caller())


def tensor(values: Any, *, name: str = "", type: str | None = None, param: bool = False) -> Tensor:
    """A leaf that holds a copy of an array, or a Value as it is stored.

    `type` converts or quantises; without it, NumPy's 64-bit defaults narrow to f32 and i32.
    `param` makes it trainable: see `gg.backward`.
    """
    with building("tensor"):
        if not isinstance(name, str):
            raise Error(f"a name is a string, but got {name!r}.")
        flags: set[Flag] = {"param"} if Param("param", None, BOOL).checked(param) else set()
        if isinstance(values, Tensor):
            raise Error(f"it takes an array or a Value, but {values!r} is a tensor already.")
        wanted = None if type is None else element_type(type)
        if isinstance(values, Value):
            name = name or values.name
            flags |= values.tensor.flags & {"weight"}
        if isinstance(values, Value) and wanted in (None, values.tensor.layout.type):
            layout, data = _adopted(values)
        else:
            if wanted:
                encodable(wanted)
            buffer, layout = stored(name or "tensor", values, wanted)
            data = buffer.view
        leaf = Tensor(LEAF, layout, name=name, flags=frozenset(flags), data=data, origin=caller())
        if param:
            floats(leaf)
    return leaf


def _adopted(value: Value) -> tuple[Layout, Callable[[], Bytes]]:
    """Nothing is read until the graph runs, and nothing is copied unless the Value is strided."""
    if not value.complete:
        raise missing(value)
    layout = Layout.dense(value.tensor.layout.type, value.ne)
    if (value.tensor.layout, value.tensor.capacity) == (layout, layout.end):
        store, owner = value.trace.store, value.tensor.owner
        return layout, store.mapped([owner])[0] or functools.partial(store.buffer, owner)
    return layout, lambda: as_bytes(strided_of(value).elements())
