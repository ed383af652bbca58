"""NumPy's .npy and .npz, and llama-debug's raw logits. Nothing is ever unpickled."""

import functools
import io
import math
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ggnb._core import Array, Error, Trace, printable
from ggnb._formats.leaves import MAX_RANK, MAX_TENSORS, Leaves
from ggnb._formats.mapped import MappedFile, Region

MAX_INFLATED = 2**32  # bytes of one compressed array

_HEAD = 10_016  # NumPy's own limit on a header, and what precedes it
_BEST_DEFLATE = 1032  # no stream inflates by more


def read_npy(path: Path) -> Trace:
    file, leaves = MappedFile(path), Leaves(path.name)
    _add(leaves, path.stem, file.name, bytes(file.view()[:_HEAD]), file.size, file.view)
    return leaves.trace({})


def read_npz(path: Path) -> Trace:
    file, leaves = MappedFile(path), Leaves(path.name)
    leaves.paths.append(file.path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
        raise Error(f"{file.name} is a cut-off or damaged zip archive: {error}.") from None
    arrays = [member for member in members if member.filename.endswith(".npy")]
    if not arrays:
        message = f"{file.name} is a zip archive with no .npy file in it."
        if any(member.filename.endswith(".pkl") for member in members):
            message += " It holds a pickle, which can run code, so ggnb does not open it."
        raise Error(message)
    if len(arrays) > MAX_TENSORS:
        raise Error(f"{file.name} is past the limit of {MAX_TENSORS} tensors.")
    inflate = functools.lru_cache(2)(_inflated)  # printing one array reads it several times
    for member in arrays:
        what = f"{file.name}: {printable(member.filename)}"
        stored = _stored(file, member, what)
        content: Callable[[], Any] = stored
        head, size = stored()[:_HEAD].tobytes(), stored.size
        if member.compress_type == zipfile.ZIP_DEFLATED:
            size = member.file_size
            if not 0 < size <= min(MAX_INFLATED, stored.size * _BEST_DEFLATE):
                raise Error(f"{what} claims {size} bytes, past its data or the limit of 4 GiB.")
            head = _inflate(head, _HEAD, what)
            content = functools.partial(inflate, stored, size, member.CRC, what)
        _add(leaves, member.filename.removesuffix(".npy"), what, head, size, content)
    return leaves.trace({})


def read_raw(path: Path) -> Trace:
    """`llama-debug --save-logits` writes logits or embeddings, and the tokens beside them."""
    file, leaves = MappedFile(path), Leaves(path.name)
    name, dtype = "result_output", "float32"
    if path.name.endswith("-tokens.bin"):
        name, dtype = "inp_tokens", "int32"
    elif path.name.endswith("-embeddings.bin"):
        name = "result_embd"
    leaves.add_array(
        name, np.dtype(dtype), [file.size // 4], lambda: np.frombuffer(file.view(), dtype)
    )
    return leaves.trace({}, [f"The file has no header. It is read as raw {dtype} values."])


def _add(
    leaves: Leaves, name: str, what: str, head: bytes, size: int, content: Callable[[], Any]
) -> None:
    """Add the array of a .npy file that starts with `head`; `content` gives its `size` bytes."""
    stream, formats = io.BytesIO(head), np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):
            old = formats.read_magic(stream) == (1, 0)
            read_header = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
            shape, fortran, dtype = read_header(stream)
    except Exception as error:  # NumPy lets those of Python's parser through
        cause = printable(str(error).partition("\n")[0][:200].rstrip("."))
        raise Error(f"{what} has a cut-off or damaged header: {cause}.") from None
    if dtype.hasobject:
        raise Error(f"{what} holds pickled objects, which can run code, so ggnb does not open it.")
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise Error(f"{what} has a damaged header: its shape is {shape}.")
    shape, start = tuple(map(int, shape)), stream.tell()
    if (end := start + math.prod(shape) * dtype.itemsize) > size:
        raise Error(f"{what} is cut off: shape {shape} ends at byte {end}, but it has {size}.")

    def elements() -> Array:
        return np.ndarray(shape, dtype, content(), start, order="F" if fortran else "C")

    leaves.add_array(name, dtype, shape, elements)


def _stored(file: MappedFile, member: zipfile.ZipInfo, what: str) -> Region:
    """A member's bytes as they lie in the archive, after its local header."""
    encrypted = member.flag_bits & 1
    if encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Error(f"{what} is encrypted, or compressed in a way that NumPy does not use.")
    if member.header_offset < 0:
        raise Error(f"{what} is damaged: it starts before the archive does.")
    name = printable(member.filename)
    lengths = struct.unpack("<26xHH", file.region(member.header_offset, 30, name)().tobytes())
    return file.region(member.header_offset + 30 + sum(lengths), member.compress_size, name)


def _inflate(data: Any, size: int, what: str) -> bytes:
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size)
    except zlib.error as error:
        raise Error(f"{what} is damaged: {error}.") from None
    except MemoryError:
        raise Error(f"{what} inflates to {size} bytes, which do not fit in memory.") from None


def _inflated(stored: Region, size: int, crc: int, what: str) -> bytes:
    data = _inflate(stored(), size, what)
    if len(data) != size or zlib.crc32(data) != crc:
        raise Error(f"{what} is damaged: its checksum does not match.")
    return data
