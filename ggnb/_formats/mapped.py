"""Memory-mapped files that notice when they have been overwritten."""

import mmap
import os
import stat
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggnb._core.errors import Error, printable
from ggnb._core.types import Bytes


def unreadable(path: str | os.PathLike[str], error: OSError) -> Error:
    return Error(f"Cannot read {printable(str(path))}: {error.strerror or error}.")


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
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, self._descriptor)
            status = os.fstat(self._descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise Error(f"{self.name} is not a regular file, so it cannot be mapped.")
            self.size, self._written = status.st_size, status.st_mtime_ns
            mapping = self.size and mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            self._bytes = np.frombuffer(mapping or b"", np.uint8)
        except OSError as error:
            raise unreadable(path, error) from error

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
        return Region(self, offset if size else 0, size)


@dataclass(frozen=True, slots=True)
class Region:
    """Part of a file. Calling it gives the bytes, so it serves as a leaf's `data`."""

    file: MappedFile
    offset: int
    size: int

    def __call__(self) -> Bytes:
        return self.file.bytes()[self.offset : self.offset + self.size]
