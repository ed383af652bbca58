"""Memory-mapped files that notice when they have been overwritten."""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggnb._core import Bytes, Error, printable
from ggnb._core.store import Mapped
from ggnb._formats.opening import open_regular, unreadable


def cut_off(name: str, what: str, end: int, size: int) -> Error:
    return Error(
        f"{name} is cut off or damaged: {what} ends at byte {end}, but the file has {size}."
    )


class MappedFile:
    """A read-only mapping of a whole file.

    Touching a mapped page past the end of a file that has shrunk kills the process, so every
    access first checks the file. One that was deleted, or replaced by a rename, stays readable.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.name = printable(self.path.name)  # for messages
        self._descriptor = open_regular(path, self)
        status = os.fstat(self._descriptor)
        self.size, self._written = status.st_size, status.st_mtime_ns
        try:
            mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) if self.size else b""
        except OSError as error:
            raise unreadable(path, error) from error
        self._bytes = np.frombuffer(mapping, np.uint8)

    def bytes(self) -> Bytes:
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._written):
            raise Error(f"{self.name} has changed since it was opened. Load it again.")
        return self._bytes

    def view(self) -> memoryview:
        return self.bytes().data

    def region(self, offset: int, size: int, what: str) -> "Region":
        if size and offset + size > self.size:
            raise cut_off(self.name, what, offset + size, self.size)
        offset = offset if size else 0
        return Region(self.bytes, self._bytes[offset : offset + size], self, offset, size)


@dataclass(frozen=True, slots=True, eq=False)
class Region(Mapped):
    """Part of a file."""

    file: MappedFile
    offset: int
    size: int
