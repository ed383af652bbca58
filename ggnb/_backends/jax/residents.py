"""The given buffers that are on the devices already."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ggnb._backends.jax.placement import stacked_form
from ggnb._backends.jax.views import Form
from ggnb._core import Array, Bytes

_ALIGNMENT = 64  # XLA's CPU backend uses such memory where it lies


@dataclass(eq=False)
class Resident:
    """One buffer, or a stack of them. Holding `hosts` keeps their addresses from being reused."""

    hosts: Sequence[Bytes]
    array: Any  # None once the buffers have moved on to another stack


# Buffers never change, so their addresses identify them across plans and graphs.
_Key = tuple[tuple[int, ...], Form]
_residents: weakref.WeakValueDictionary[_Key, Resident] = weakref.WeakValueDictionary()
_latest: list[Resident] = []  # outlives its graph, for a loop that builds a new graph each time
_lock = threading.Lock()


def place(
    groups: Sequence[Sequence[Bytes]], forms: Sequence[Form]
) -> tuple[list[Resident], list[Any]]:
    """The groups on their devices, where they stay while their Residents are held; their arrays."""
    addresses = (tuple(buffer.ctypes.data for buffer in group) for group in groups)
    keys = list(zip(addresses, forms, strict=True))
    with _lock:
        found = list(map(_residents.get, keys))
        _latest[:] = filter(None, found)  # frees the rest before more arrives
        if len(_latest) < len(found):
            _evict(keys, [key for key, known in zip(keys, found, strict=True) if not known])
        placed = []
        for group, key, known in zip(groups, keys, found, strict=True):
            if (resident := known or _residents.get(key)) is None:
                resident = _residents[key] = Resident(group, _moved(group, key[1]))
            placed.append(resident)
        _latest[:] = placed
        return placed, [resident.array for resident in placed]


def _evict(needed: Sequence[_Key], arriving: Sequence[_Key]) -> None:
    """Another plan may have stacked the same buffers otherwise. They are not to be held twice."""
    devices = arriving[0][1].sharding.device_set
    stacked = {address for key in arriving if len(key[0]) > 1 for address in key[0]}
    coming = {address for key in arriving for address in key[0]}
    for key in set(_residents).difference(needed):
        overlaps = not (coming if len(key[0]) > 1 else stacked).isdisjoint(key[0])
        if (
            overlaps
            and key[1].sharding.device_set == devices
            and (old := _residents.pop(key, None))
        ):
            old.array = None


def joined(parts: Sequence[Array]) -> Array:
    """A stack of the parts, in memory that a CPU device takes over without another copy."""
    size = len(parts) * parts[0].nbytes
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    stack = np.ndarray((len(parts), *parts[0].shape), parts[0].dtype, memory, start)
    return np.stack(parts, out=stack)


def _moved(buffers: Sequence[Bytes], form: Form) -> Any:
    hosts = [np.ndarray(form.shape, form.dtype, buffer) for buffer in buffers]
    shape, _, sharding = stacked_form(form, len(hosts))

    def part(index: tuple[slice, ...]) -> Array:
        return hosts[0][index] if len(hosts) == 1 else joined([host[index[1:]] for host in hosts])

    if sharding.num_devices == 1:
        return jax.device_put(part((slice(None),) * len(shape)), sharding)
    # Asks only for the parts of this process's devices, so the rest of a file is never read.
    return jax.make_array_from_callback(shape, sharding, part)
