"""Safetensors files, mapped. The library's NumPy reader copies, and knows no bf16 or f8."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ggnb._core import Error, printable
from ggnb._core.types import dtype_named
from ggnb._formats.kinds import Kind, kind_of
from ggnb._formats.leaves import MAX_RANK, Leaves
from ggnb._formats.mapped import MappedFile, Region

MAX_JSON = 2**26  # bytes

_DTYPES = {
    "BOOL": "bool",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def json_object(region: Region) -> dict[str, Any]:
    name = region.file.name
    if region.size > MAX_JSON:
        raise Error(f"{name} has {region.size} bytes of JSON, past the limit of {MAX_JSON}.")
    text = region().tobytes()
    # An empty list costs 3 bytes in the file and 70 in memory, so size alone is no bound.
    if (count := sum(map(text.count, (b"[", b"{", b",")))) > MAX_JSON // 16:
        raise Error(f"{name} has {count} JSON items, past the limit of {MAX_JSON // 16}.")
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{name} is damaged: its JSON does not parse ({error}).") from None
    if not isinstance(parsed, dict):
        raise Error(f"{name} is damaged: its JSON is not an object.")
    return parsed


def read_safetensors(paths: Sequence[Path], leaves: Leaves) -> dict[str, Any]:
    """Add the tensors of each file to `leaves`, and return the files' own metadata."""
    metadata: dict[str, Any] = {}
    for path in paths:
        file = MappedFile(path)
        leaves.paths.append(file.path)
        head = bytes(file.view()[:9])
        if kind_of(path) not in (Kind.SAFETENSORS, Kind.SAVED_SAFETENSORS):
            message = f"{file.name} is not a safetensors file: it starts with {head!r}."
            if head.startswith(b"version h"):
                message += " It is a Git LFS pointer: run `git lfs pull`."
            raise Error(message)
        size = int.from_bytes(head[:8], "little")
        header = json_object(file.region(8, size, "its header"))
        if isinstance(own := header.pop("__metadata__", None), dict):
            metadata |= own
        for name, entry in header.items():
            _add(leaves, file, 8 + size, name.encode(errors="backslashreplace").decode(), entry)
    return metadata


def _add(leaves: Leaves, file: MappedFile, start: int, name: str, entry: Any) -> None:
    what = f"the tensor {name[:80]!r}"
    match entry:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [begin, end]} if (
            len(shape) <= MAX_RANK
            and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, begin, end))
            and begin <= end
        ):
            region = file.region(start + begin, end - begin, what)
        case _:
            raise Error(f"{file.name} is damaged: {what} lacks a valid dtype, shape or offsets.")
    if kind not in _DTYPES:
        leaves.add_undecodable(name, printable(kind[:32].lower()), shape)
        return
    dtype = dtype_named(_DTYPES[kind])
    if (need := math.prod(shape) * dtype.itemsize) != region.size:
        raise Error(
            f"{file.name} is damaged: {what} is {kind} of shape {tuple(shape)}, "
            f"which takes {need} bytes, but it has {region.size}."
        )
    leaves.add_array(name, dtype, shape, lambda: region().view(dtype))
