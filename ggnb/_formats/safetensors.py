"""Safetensors files, mapped. The library's NumPy reader copies, and knows no bf16 or f8."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ggnb._core import Error, printable
from ggnb._core.strided import from_bf16
from ggnb._core.types import TYPES, dtype_named, type_of_dtype
from ggnb._formats.flaws import CUT_OFF, DAMAGED, Flaw, overlaps
from ggnb._formats.kinds import Kind, kind_of
from ggnb._formats.leaves import MAX_RANK, Leaves
from ggnb._formats.mapped import MappedFile, Region, cut_off

MAX_JSON = 2**26  # bytes

_Span = tuple[int, int, str]  # where a tensor begins and ends, and its name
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


def read_safetensors(
    paths: Sequence[Path], leaves: Leaves, *, widen: bool = False
) -> dict[str, Any]:
    """Add the tensors of each file to `leaves`, and return the files' own metadata.

    widen: give bf16 as f32. That is faster than NumPy's cast, and spares importing ml_dtypes.
    """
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
        spans = []
        for given, entry in header.items():
            name = given.encode(errors="backslashreplace").decode()
            spans.append(_add(leaves, file, 8 + size, name, entry, widen))
        if None not in spans:
            leaves.flaws += _misplaced(list(filter(None, spans)))
    if len(leaves) == 1 and leaves.damaged:  # there is nothing else to open
        raise Error(leaves.flaws[0].text)
    return metadata


def _add(
    leaves: Leaves, file: MappedFile, start: int, name: str, entry: Any, widen: bool
) -> _Span | None:
    """Gives the tensor's place, unless that is in doubt."""
    what = f"the tensor {name[:80]!r}"
    match entry:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [begin, end]} if (
            len(shape) <= MAX_RANK
            and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, begin, end))
            and begin <= end
        ):
            widen &= kind == "BF16"
            dtype = dtype_named("uint16" if widen else _DTYPES[kind]) if kind in _DTYPES else None
        case _:
            text = f"{file.name} is damaged: {what} lacks a valid dtype, shape or offsets."
            leaves.add_damaged(name, None, (), DAMAGED, text)
            return None
    element = None if dtype is None else type_of_dtype(dtype)
    if dtype is not None and (need := math.prod(shape) * dtype.itemsize) != end - begin:
        text = f"{file.name} is damaged: {what} is {kind} of shape {tuple(shape)}, "
        text += f"which takes {need} bytes, but it has {end - begin}."
        leaves.add_damaged(name, element, shape, DAMAGED, text)
        return None
    if begin < end and start + end > file.size:
        text = str(cut_off(file.name, what, start + end, file.size))
        leaves.add_damaged(name, element, shape, CUT_OFF, text)
    elif dtype is None:
        leaves.add_undecodable(name, printable(kind[:32].lower()), shape)
    else:
        region = file.region(start + begin, end - begin, what)
        if widen:
            leaves.add_array(name, TYPES["f32"].dtype, shape, lambda: from_bf16(region()))
        else:
            leaves.add_array(name, dtype, shape, lambda: region().view(dtype))
    return begin, end, name


def _misplaced(spans: Sequence[_Span]) -> Iterator[Flaw]:
    """The format allows neither overlaps nor gaps, and its library refuses both."""
    fix = "Save it again with the safetensors library."
    shared, reach = overlaps(spans), 0
    for name, other in shared.items():
        yield Flaw("Overlapping tensors", f"Its data overlaps that of {other}.", fix, name)
    for begin, end, name in [] if shared else sorted(spans):
        if begin > reach:
            text = f"Its offset is {begin}, but the data before it ends at {reach}."
            yield Flaw("A gap between tensors", text, fix, name)
        reach = max(reach, end)
