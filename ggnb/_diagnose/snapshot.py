"""`gg.assert_snapshot`: pins a trace's values in a file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ggnb._analysis.identity import occurrences
from ggnb._analysis.measures import nmse
from ggnb._core import Array, Error, Trace, Value, label_of, printable
from ggnb._formats.guard import replacing
from ggnb._formats.kinds import Kind
from ggnb._formats.load import load

_SWITCH = "GGNB_UPDATE_SNAPSHOTS"
_HOW_TO_UPDATE = f"pass update=True or set {_SWITCH}=1"
_SHOWN = 5


class SnapshotError(Error, AssertionError):
    """Values differ from their snapshot. Test runners count it as a failed assertion."""


def assert_snapshot(
    obj: Trace | Value | Iterable[Value],
    path: str | os.PathLike[str],
    *,
    tolerance: float = 1e-9,
    update: bool = False,
) -> None:
    """Raise unless the values are those in the .npz file at `path`.

    obj: a Value, several (as from `trace.find`), or a Trace: all its nodes that have values.
    tolerance: the largest NMSE that a tensor may have. Integers must be equal.
    update: write the snapshot instead; so does setting GGNB_UPDATE_SNAPSHOTS=1.
    """
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise Error(f"assert_snapshot: tolerance is an NMSE of 0 or more, but got {tolerance!r}.")
    values = _by_key(_chosen(obj))
    if update or os.environ.get(_SWITCH, "0") not in ("", "0"):
        with replacing(path, Kind.SNAPSHOT) as file:
            named = enumerate(values.items())
            arrays: dict[str, Any] = {f"{n}:{key}": _plain(value) for n, (key, value) in named}
            np.savez_compressed(file, **arrays)
        return
    if not Path(path).exists():
        raise SnapshotError(f"There is no snapshot at {path}. To write it, {_HOW_TO_UPDATE}.")

    pinned = {value.name.partition(":")[2]: value for value in load(path)}
    faults = [
        f"{label_of(value)} {fault}"
        for key, value in values.items()
        if (fault := _difference(value, pinned.get(key), tolerance))
    ]
    faults += [f"{printable(key)} is only in the snapshot" for key in pinned if key not in values]
    if len(faults) > _SHOWN:
        faults[_SHOWN:] = [f"… and {len(faults) - _SHOWN} more"]
    if faults:
        listing = "\n  ".join((f"The values differ from {Path(path).name}:", *faults))
        raise SnapshotError(f"{listing}\nIf the change is meant, {_HOW_TO_UPDATE}.")


def _chosen(obj: Trace | Value | Iterable[Value]) -> list[Value]:
    if isinstance(obj, Trace):
        count = len(obj.graph.nodes) or len(obj)
        values = [v for v in list(obj)[:count] if v.complete and not v.tensor.alias]
    else:
        values = list(obj) if isinstance(obj, Iterable) and not isinstance(obj, Value) else [obj]
    for value in values:
        if not isinstance(value, Value):
            raise Error(f"assert_snapshot takes a Trace or Values, but got {type(value).__name__}.")
    if not values:
        raise Error("assert_snapshot: there are no values to pin.")
    return values


def _by_key(values: list[Value]) -> dict[str, Value]:
    """Keys are names, not indices, so that a new node does not disturb the others."""
    numbered = zip(values, occurrences(value.name for value in values), strict=True)
    return {f"{printable(value.name)}#{n}": value for value, n in numbered}


def _plain(value: Value) -> Array:
    """The values in a dtype that .npy files know."""
    array = value.numpy()
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def _difference(value: Value, pinned: Value | None, tolerance: float) -> str | None:
    if pinned is None:
        return "is not in the snapshot"
    if value.ne != pinned.ne:
        return f"has shape {value.shape}, not {pinned.shape}"
    now, then = _plain(value), pinned.numpy()
    error = nmse(now, then)
    same = np.array_equal(now, then) if value.tensor.layout.type.integer else error <= tolerance
    if same:
        return None
    with np.errstate(invalid="ignore"):
        gap = np.nan_to_num(np.abs(now.astype(np.float64) - then), nan=np.inf)
    gap[(now == then) | (np.isnan(now) & np.isnan(then))] = -1
    worst = tuple(int(i) for i in np.unravel_index(gap.argmax(), gap.shape))
    return f"has NMSE {error:.1e}; at {list(worst)} it is {now[worst]:.6g}, not {then[worst]:.6g}"
