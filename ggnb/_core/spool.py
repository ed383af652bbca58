"""Arrays kept in temporary mapped files, which the system can page out."""

import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np

from ggnb._base.errors import Error, printable
from ggnb._core.types import Array

IN_MEMORY = 2**24  # bytes that a spool keeps before it opens a file
_SMALL = 2**15  # an array of fewer bytes is not worth a write
_FILE = 2**28  # the least size of a file, which is sparse until it is written
_PIECE = 2**22  # elements that are converted at once
_ALIGNMENT = 64


def is_mapped(array: Array) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return isinstance(owner, mmap.mmap)


class Spool:
    """Makes copies. A file has no name, and goes with the last array that lies in it."""

    def __init__(self) -> None:
        self._total = 0
        self._file: _File | None = None

    def keep(self, array: Array) -> Array:
        """The array itself if it is small or lies in a mapping, or else a copy."""
        return array if array.nbytes < _SMALL or is_mapped(array) else self.copy(array)

    def copy(self, array: Array, dtype: Any = None) -> Array:
        """In C order, and converted to `dtype` if that is given."""
        dtype = np.dtype(dtype or array.dtype)
        size = array.size * dtype.itemsize
        self._total += size
        if self._total <= IN_MEMORY or size < _SMALL:
            return np.array(array, dtype, order="C")
        try:
            if self._file is None or self._file.free < size:
                self._file = _File(max(size, _FILE))
            return self._file.append(array, dtype)
        except OSError as error:
            raise Error(
                f"Cannot keep {size:,} more bytes in {printable(tempfile.gettempdir())}: "
                f"{error.strerror or error}. Set TMPDIR to a folder with more room."
            ) from error


class _File:
    def __init__(self, size: int) -> None:
        with tempfile.TemporaryFile(prefix="ggnb-") as file:
            file.truncate(size)
            self._mapping = mmap.mmap(file.fileno(), size)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.free = size

    def append(self, array: Array, dtype: np.dtype[Any]) -> Array:
        """Written, not stored through the mapping, where a full disk would kill the process."""
        start, flat = len(self._mapping) - self.free, array.reshape(-1)
        with open(self._descriptor, "wb", closefd=False) as file:
            file.seek(start)
            for first in range(0, flat.size, _PIECE):
                piece = np.ascontiguousarray(flat[first : first + _PIECE], dtype)
                file.write(piece.view(np.uint8).data)
        self.free -= -(-flat.size * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return np.frombuffer(self._mapping, dtype, flat.size, start).reshape(array.shape)
