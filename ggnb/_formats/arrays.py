"""Writing values as .npy, .npz and safetensors, one tensor in memory at a time."""

import json
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ggnb._core import TYPES, ElementType, Error, as_bytes, printable
from ggnb._core.coerce import trace_of
from ggnb._core.progress import progress
from ggnb._core.value import Value, missing, strided_of
from ggnb._formats.guard import is_same_file, replacing
from ggnb._formats.kinds import Kind, kind_of, kind_to_save
from ggnb._formats.leaves import Leaves

_SAME_FORMAT = {Kind.NPZ: Kind.SNAPSHOT, Kind.SAVED_SAFETENSORS: Kind.SAFETENSORS}


def write_arrays(obj: Any, path: Path) -> None:
    """Save a Value, a list or dict of Values, or what a Trace knows, by `path`'s suffix."""
    kind, values = kind_to_save(path), _named_values(obj)
    write = {Kind.NPY: _write_npy, Kind.NPZ: _write_npz}.get(kind, _write_safetensors)
    if _is_saved_back(values, path) and kind_of(path) is _SAME_FORMAT.get(kind):
        kind = _SAME_FORMAT[kind]
    with replacing(path, kind) as file:
        write(values, file)


def _is_saved_back(values: Mapping[str, Value], path: Path) -> bool:
    """Whether some of the values were loaded from `path`, and none of its tensors is left out."""
    for trace in {value.trace for value in values.values()}:
        paths = trace.store.paths if isinstance(trace.store, Leaves) else []
        if len(paths) == 1 and path.is_file() and is_same_file(path, paths[0]):
            return all(printable(value.name) in values for value in trace)
    return False


def _named_values(obj: Any) -> dict[str, Value]:
    """Names are not keys, so a repeated one gets its tensor's index: "Qcur-0#5"."""
    if isinstance(obj, Mapping):
        names, values = list(map(str, obj)), list(obj.values())
    else:
        values = [obj] if isinstance(obj, Value) else obj
        values = list(values) if isinstance(values, list | tuple) else _known_values(obj)
        names = [value.name for value in values if isinstance(value, Value)]
    if not values or not all(isinstance(value, Value) for value in values):
        raise Error("save: a list or dict must hold one or more Values, and nothing else.")
    counts = Counter([*names, "__metadata__"])
    named: dict[str, Value] = {}
    for name, value in zip(names, values, strict=True):
        if not value.complete:
            raise missing(value)
        key = printable(name if counts[name] == 1 else f"{name}#{value.index}")
        while key in named:
            key += "#"
        named[key] = value
    return named


def _known_values(obj: Any) -> list[Value]:
    """All that is complete, but for the weights of a graph that was run."""
    trace = trace_of(obj, "save")
    known = [value for value in trace if value.complete and value.tensor.layout.type.id >= 0]
    if trace.graph.nodes:
        known = [value for value in known if "weight" not in value.tensor.flags]
    if not known:
        raise missing(trace[0]) if len(trace) else Error("save: the trace has no tensors.")
    return known


def _write_npy(values: Mapping[str, Value], file: Any) -> None:
    if len(values) > 1:
        raise Error(f"A .npy file holds one value, not {len(values)}. Choose one, or save .npz.")
    (value,) = values.values()
    array = strided_of(value).numpy().reshape(value.shape)
    if value.type in ("bf16", "f8_e4m3"):  # NumPy's format has neither
        array = array.astype(np.float32)
    np.lib.format.write_array(file, array, allow_pickle=False)


def _write_npz(values: Mapping[str, Value], file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in progress(values.items(), "Saving"):
            climbs = name.startswith(("/", "\\")) or ".." in name  # an unzipper would follow it
            member = name.replace("/", "%2F").replace("\\", "%5C") if climbs else name
            entry = zipfile.ZipInfo(f"{member[:4000]}.npy")
            with archive.open(entry, "w", force_zip64=True) as out:
                _write_npy({name: value}, out)


def _write_safetensors(values: Mapping[str, Value], file: BinaryIO) -> None:
    """The safetensors package would need every array in memory at once."""

    def saved_type(value: Value) -> ElementType:
        type = value.tensor.layout.type
        return TYPES["f32"] if type.quantised else type

    # The format allows no gaps, so the widest types go first to keep all of them aligned.
    ordered = sorted(values.items(), key=lambda item: -saved_type(item[1]).size)
    header, end = {}, 0
    for name, value in ordered:
        type = saved_type(value)
        span = end, end + value.tensor.layout.size * type.size
        end = span[1]
        header[name] = {"dtype": type.name.upper(), "shape": value.shape, "data_offsets": span}
    # `kind_of` knows ggnb's files by the spaces in this.
    text = json.dumps({name: header[name] for name in values}).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, value in progress(ordered, "Saving"):
        file.write(as_bytes(strided_of(value).numpy()).data)
