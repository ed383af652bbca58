"""A user's arrays, and dicts of them, as a Trace of leaves."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ggnb._core import Array, Error, Gap, Trace, Value, printable
from ggnb._core.encode import stored
from ggnb._core.foreign import is_array, is_real, to_numpy, widened
from ggnb._core.types import type_of_dtype, unknown_type
from ggnb._formats.leaves import Leaves

_COPIED = 2**30  # bytes in all; a second copy of a whole model may not fit in memory
_DEPTH = 32  # no model nests its modules deeper, but a dict may hold itself


def adopted(caller: str, obj: Any) -> Any:
    """A Value for an array, and a Trace for a dict or list of arrays. Anything else as it is."""
    if isinstance(obj, Value):
        return obj
    if callable(getattr(obj, "state_dict", None)):
        raise Error(
            f"{caller} takes no module. Pass its state_dict() for the weights, "
            "or run it first, with gg.from_torch."
        )
    if is_array(obj) or (isinstance(obj, list | tuple) and _is_numbers(obj)):
        trace = trace_of_arrays(caller, {"array": to_numpy(caller, obj)}, "array")
        return trace[0] if len(trace) == 1 else trace
    is_several = isinstance(obj, list | tuple) and any(map(is_array, obj))
    return trace_of_arrays(caller, obj) if isinstance(obj, Mapping) or is_several else obj


def adopted_reference(caller: str, obj: Any) -> Any:
    """As `adopted`, but an array that a tensor could hold stays what it is."""
    is_odd = len(getattr(obj, "shape", ())) > 4 or "complex" in str(getattr(obj, "dtype", ""))
    return adopted(caller, obj) if is_odd or isinstance(obj, Mapping) else obj


def trace_of_arrays(caller: str, given: Any, title: str = "arrays") -> Trace:
    """Nested keys are joined with dots. What cannot be read is a tensor without values."""
    leaves = _Given(title)
    for name, item in _entries(caller, given, ()):
        leaves.enter(name, item)
    if not len(leaves):
        raise Error(f"{caller}: the dict holds no arrays.")
    if len(leaves.unread) == len(leaves):
        raise Error(f"{caller}: {leaves.unread[0]}.")
    return leaves.trace({})


class _Given(Leaves):
    def __init__(self, title: str) -> None:
        super().__init__(title, "output")
        self.unread: list[str] = []
        self._room = _COPIED

    def enter(self, name: str, item: Any) -> None:
        if item is None or isinstance(item, str | bytes):
            self.remark(name, "Left out, because it holds no numbers")
        elif isinstance(item, Value):
            buffer, layout = stored(name, item)
            self.add(name, layout, buffer.view)
        else:
            try:
                array = _numbers(item)
            except Error as error:
                reason = str(error).removeprefix(": ").rstrip(".")
                self.unread.append(f"{printable(name)} cannot be read, because {reason}")
                self.add_unreadable(name, unknown_type(type(item).__name__), (), reason)
            else:
                self._hold(name, array)

    def losses(self) -> list[Gap]:
        return [Gap(why, "Pass its arrays, or leave it out.") for why in self.unread]

    def _hold(self, name: str, array: Array) -> None:
        if array.dtype.kind == "c":
            self.remark(name, "Split into .real and .imag, because ggml has no complex type")
            self._hold(f"{name}.real", array.real)
            self._hold(f"{name}.imag", array.imag)
            return
        if array.nbytes <= self._room:
            self._room -= array.nbytes
            held = np.array(array, order="C")
        else:
            self.remark(name, "Too large to copy, so later changes will show")
            held = np.asarray(array, order="C")
        self.add_array(name, held.dtype, held.shape, lambda: held)


def _entries(caller: str, item: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if len(path) > _DEPTH:
        raise Error(f"{caller}: {printable(path[0])} is nested more than {_DEPTH} deep.")
    if isinstance(item, Mapping):
        members = list(item.items())
    elif isinstance(item, list | tuple) and not _is_numbers(item):
        members = list(zip(getattr(item, "_fields", range(len(item))), item, strict=True))
    else:
        yield ".".join(path), item
        return
    for key, member in members:
        steps = key if isinstance(key, tuple) else (key,)  # as Flax flattens them
        yield from _entries(caller, member, (*path, ".".join(map(str, steps))))


def _is_numbers(items: Any) -> bool:
    """Whether a list is one array written out, rather than several arrays."""
    for _ in range(_DEPTH):
        if not isinstance(items, list | tuple) or not items:
            break
        if any(is_array(item) and not isinstance(item, np.generic) for item in items):
            return False
        items = items[0]
    return isinstance(items, numbers.Number | np.bool)


def _numbers(item: Any) -> Array:
    array = to_numpy("", item)
    if array.dtype.kind == "c" or type_of_dtype(array.dtype):
        return array
    if is_real(array.dtype):
        return widened(array)
    found = f"holds {array.dtype} values" if is_array(item) else f"is a {type(item).__name__}"
    raise Error(f"it {found}, not numbers")
