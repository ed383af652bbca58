"""Tells the recorder how far it may run ahead. native/recorder/follower.h reads the file."""

import contextlib
import fcntl
import os
import struct
import threading
import time
import zlib
from pathlib import Path
from typing import NamedTuple

_FIELDS = struct.Struct("<7Q")
_HEARTBEAT = 0.5  # seconds. The recorder stops waiting after ten that it has missed.


class State(NamedTuple):
    most_bytes: int  # no evaluation is to begin while the recording holds more
    most_evaluations: int
    closed: bool = False  # no more evaluations are wanted
    # The EVAL record before which records may be gone: its offset, number and latest NOTE.
    resume: int = 0
    resume_number: int = 0
    resume_last_note: int = 0


class Pace:
    """The lock on the file shows that this process lives, and the heartbeat that it runs."""

    def __init__(self, path: Path, state: State) -> None:
        self.path, self._state = path, state
        self._file = path.open("xb", buffering=0)
        self._writing = threading.Lock()
        self._ended = threading.Event()
        with contextlib.suppress(OSError):  # where a file system has no locks, do without
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self.set()
        threading.Thread(target=self._beat, name="ggnb pace", daemon=True).start()

    def set(self, **changes: int) -> None:
        with self._writing:
            if self._file.closed:
                return
            self._state = self._state._replace(**changes)  # type: ignore[arg-type]
            fields = _FIELDS.pack(time.monotonic_ns(), *self._state)
            os.pwrite(self._file.fileno(), fields + struct.pack("<Q", zlib.crc32(fields)), 0)

    def is_busy(self) -> bool:
        """Whether the program is in an evaluation or waits for one, or has since `closed`."""
        return bool(self._marks())

    def _marks(self) -> list[Path]:
        return list(self.path.parent.glob(f"{self.path.name}.*"))

    def close(self) -> None:
        self._ended.set()
        with self._writing:
            self._file.close()
            self.path.unlink(missing_ok=True)
        for mark in self._marks():
            mark.unlink(missing_ok=True)

    def _beat(self) -> None:
        while not self._ended.wait(_HEARTBEAT):
            self.set()
