"""Gives back the disk space of the start of a growing recording, but for what is still in use."""

import ctypes
import gc
from collections.abc import Iterator

from ggnb._formats.ggtrace.recording import Recording
from ggnb._formats.ggtrace.records import LASTING, START, Header

# The recorder refers to no record this far back, unless that is a lasting one. So it saves a cache
# anew once in so many bytes, which at most doubles what it writes while the cache is smaller.
REACH = 2**24
_STEP = 2**24  # bytes given back at a time, since each time takes a collection of garbage

_PUNCH_HOLE = 0x01 | 0x02  # fallocate's FALLOC_FL_KEEP_SIZE and FALLOC_FL_PUNCH_HOLE


class Space:
    def __init__(self, recording: Recording) -> None:
        self.has_holes = True  # until the file system refuses one
        self._recording = recording
        self._lasting = [range(START.size)]
        self._horizon = 0  # nothing after it has been given back

    def note(self, header: Header) -> None:
        """To be told of every record, in order."""
        if header.kind not in (b"INFO", b"NOTE") and not header.flags & LASTING:
            return
        last = self._lasting[-1]
        if last.stop == header.offset:
            self._lasting[-1] = range(last.start, header.end)
        else:
            self._lasting.append(range(header.offset, header.end))

    def is_due(self, evaluation: Header) -> bool:
        return self.has_holes and evaluation.offset - REACH >= self._horizon + _STEP

    def release_before(self, evaluation: Header, number: int) -> None:
        """Of the earlier evaluations, only those that something still refers to stay readable."""
        file = self._recording.about
        file.recent.clear()
        gc.collect()  # a trace is full of cycles
        stores = dict(file.stores)
        used = [*self._lasting, *file.reader.in_use()]
        for store in stores:
            used += store.extents()
        self._horizon = evaluation.offset - REACH
        with self._recording.path.open("r+b") as stream:
            punched = [_punch(stream.fileno(), gap) for gap in _gaps(used, self._horizon)]
        self.has_holes = all(punched)
        if any(punched):
            file.released_before(number, stores.values())


def _punch(descriptor: int, gap: range) -> bool:
    start, length = ctypes.c_int64(gap.start), ctypes.c_int64(len(gap))
    return bool(ctypes.CDLL(None).fallocate(descriptor, _PUNCH_HOLE, start, length) == 0)


def _gaps(used: list[range], end: int) -> Iterator[range]:
    start = 0
    for extent in sorted([*used, range(end, end)], key=lambda extent: extent.start):
        if extent.start > end:
            return
        if extent.start > start:
            yield range(start, extent.start)
        start = max(start, extent.stop)
