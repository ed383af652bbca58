"""NumPy's .npy and .npz. Nothing is ever unpickled."""

import functools
import io
import itertools
import math
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ggnb._core import Array, Error, Trace, printable
from ggnb._core.types import dtype_named
from ggnb._formats.flaws import CUT_OFF, DAMAGED, FETCH_AGAIN, Flaw
from ggnb._formats.leaves import MAX_RANK, MAX_TENSORS, Leaves
from ggnb._formats.mapped import MappedFile, Region

MAX_INFLATED = 2**32  # bytes of one compressed array

_HEAD = 10_016  # NumPy's own limit on a header, and what precedes it
_BEST_DEFLATE = 1032  # no stream inflates by more
_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")  # what precedes each member of a zip archive
_STREAMED, _ZIP64 = 8, 2**32 - 1  # a flag and a size, which both say that the size is elsewhere


class _Damaged(Error):
    """Compressed data does not inflate to what it should."""


class _NoArray(Error):
    """A sound entry that ggnb does not open. `reason` completes "Left out, because"."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


def read_npy(path: Path) -> Trace:
    file, leaves = MappedFile(path), Leaves(path.name)
    _add(leaves, path.stem, file.name, bytes(file.view()[:_HEAD]), file.size, file.view)
    return leaves.trace({})


def read_npz(path: Path) -> Trace:
    """An entry that is no array, or is damaged, does not spoil the others."""
    file, leaves = MappedFile(path), Leaves(path.name)
    leaves.paths.append(file.path)
    members = _members(file, leaves)
    if not any(member.filename.endswith(".npy") for member in members):
        message = f"{file.name} is a zip archive with no .npy file in it."
        if any(member.filename.endswith(".pkl") for member in members):
            message += " It holds a pickle, which can run code, so ggnb does not open it."
        raise Error(leaves.flaws[0].text if leaves.flaws else message)
    if len(members) > MAX_TENSORS:
        raise Error(f"{file.name} is past the limit of {MAX_TENSORS} tensors.")
    inflate = functools.lru_cache(2)(_inflated)  # printing one array reads it several times
    failures: list[Error] = []
    for member in (member for member in members if member.filename[-1:] != "/"):
        if not member.filename.endswith(".npy"):
            leaves.leave_out(member.filename, "it is no .npy file")
            continue
        name = leaves.unused_name(member.filename.removesuffix(".npy"))
        try:
            _add_member(file, leaves, name, member, inflate)
        except _NoArray as error:
            failures.append(error)
            leaves.leave_out(name, error.reason)
        except Error as error:
            failures.append(error)
            leaves.add_damaged(name, None, (), DAMAGED, str(error))
    if len(leaves) == len(leaves.damaged):
        raise failures[0]
    return leaves.trace({})


def _members(file: MappedFile, leaves: Leaves) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(file.path) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
        text = printable(f"{file.name} is a cut-off or damaged zip archive: {error}.")
    leaves.flaws.append(Flaw(CUT_OFF, text, FETCH_AGAIN, key=file.name))
    leaves.is_cut_off = True
    return list(itertools.islice(_whole_members(file.view()), MAX_TENSORS))


def _whole_members(archive: memoryview) -> Iterator[zipfile.ZipInfo]:
    """Of an archive that has lost the directory at its end, by each member's own header."""
    at = 0
    while (name_at := at + _LOCAL_HEADER.size) <= len(archive):
        magic, flags, method, crc, packed, size, *lengths = _LOCAL_HEADER.unpack_from(archive, at)
        extra_at, start = name_at + lengths[0], name_at + sum(lengths)
        if packed == _ZIP64 and len(sizes := archive[extra_at:start][4:20]) == 16:
            size, packed = struct.unpack("<QQ", sizes)
        if magic != b"PK\3\4" or flags & _STREAMED or not 0 < packed <= len(archive) - start:
            return
        member = zipfile.ZipInfo(str(archive[name_at:extra_at], "utf-8", "backslashreplace"))
        member.header_offset, member.flag_bits, member.compress_type = at, flags, method
        member.CRC, member.compress_size, member.file_size = crc, packed, size
        yield member
        at = start + packed


def _add_member(
    file: MappedFile,
    leaves: Leaves,
    name: str,
    member: zipfile.ZipInfo,
    inflate: Callable[[Region, int, int, str], bytes],
) -> None:
    what = f"{file.name}: {printable(member.filename)}"
    stored, size = _stored(file, member, what), member.file_size
    if member.compress_type == zipfile.ZIP_STORED:
        _add(leaves, name, what, stored()[:_HEAD].tobytes(), stored.size, stored)
        return
    if not 0 < size <= stored.size * _BEST_DEFLATE:
        raise Error(f"{what} claims {size} bytes, past its data.")
    if size > MAX_INFLATED:
        reason = "is compressed, and past the limit of 4 GiB"
        raise _NoArray(f"{what} {reason}.", f"it {reason}")

    def content() -> bytes:
        try:
            return inflate(stored, size, member.CRC, what)
        except _Damaged as error:
            if name not in leaves.damaged:
                leaves.enter_damage(name, DAMAGED, str(error))
            raise

    _add(leaves, name, what, _inflate(stored()[:_HEAD], _HEAD, what), size, content)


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
        reason = "holds pickled objects, which can run code"
        raise _NoArray(f"{what} {reason}, so ggnb does not open it.", f"it {reason}")
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise Error(f"{what} has a damaged header: its shape is {shape}.")
    shape, start = tuple(map(int, shape)), stream.tell()
    if (end := start + math.prod(shape) * dtype.itemsize) > size:
        raise Error(f"{what} is cut off: shape {shape} ends at byte {end}, but it has {size}.")
    is_bf16 = dtype == np.dtype("V2")  # as NumPy saves the bfloat16 of ml_dtypes and JAX
    dtype = dtype_named("bfloat16") if is_bf16 else dtype

    def elements() -> Array:
        return np.ndarray(shape, dtype, content(), start, order="F" if fortran else "C")

    leaves.add_array(name, dtype, shape, elements)
    if is_bf16:
        leaves.remark(name, "Read as bf16, because the header says only '<V2', as it does for bf16")


def _stored(file: MappedFile, member: zipfile.ZipInfo, what: str) -> Region:
    """A member's bytes as they lie in the archive, after its local header."""
    encrypted = member.flag_bits & 1
    if encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        reason = "is encrypted, or compressed in a way that NumPy does not use"
        raise _NoArray(f"{what} {reason}.", f"it {reason}")
    if member.header_offset < 0:
        raise Error(f"{what} is damaged: it starts before the archive does.")
    name = printable(member.filename)
    lengths = struct.unpack("<26xHH", file.region(member.header_offset, 30, name)().tobytes())
    return file.region(member.header_offset + 30 + sum(lengths), member.compress_size, name)


def _inflate(data: Any, size: int, what: str) -> bytes:
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size)
    except zlib.error as error:
        raise _Damaged(f"{what} is damaged: {error}.") from None
    except MemoryError:
        raise Error(f"{what} inflates to {size} bytes, which do not fit in memory.") from None


def _inflated(stored: Region, size: int, crc: int, what: str) -> bytes:
    data = _inflate(stored(), size, what)
    if len(data) != size or zlib.crc32(data) != crc:
        raise _Damaged(f"{what} is damaged: its checksum does not match.")
    return data
