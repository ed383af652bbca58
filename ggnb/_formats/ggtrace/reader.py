"""Finds and checks the records of a file that may be cut off, damaged or still growing.

Only `data` needs NumPy, so that a recording can be finished without it.
"""

import contextlib
import itertools
import json
import mmap
import operator
import os
import struct
from collections.abc import Container, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from ggnb import _native
from ggnb._base.errors import Error, printable
from ggnb._base.words import plural
from ggnb._formats.ggtrace import records
from ggnb._formats.ggtrace.records import ALIGNMENT, EVAL, HEADER, START, EvalFields, Header
from ggnb._formats.kinds import GGTRACE_MAGIC
from ggnb._formats.opening import open_regular, unreadable

if TYPE_CHECKING:
    from ggnb._core import Bytes

_FIRST_WINDOW, _WINDOW = 2**12, 2**20  # bytes searched for a header at a time
_VERIFIED_KEPT = 2**15  # records; enough that embedded weights are seldom verified again

# What code that trusts the shape of a record's JSON raises when it has another.
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)


class Reader:
    """Headers are read from the file, and only tensors' bytes through a mapping of it."""

    def __init__(self, path: Path, name: str) -> None:
        self.name = printable(name)
        self.last: Header | None = None  # the last whole record
        self.end, self._last_bytes = START.size, b""
        self._map: mmap.mmap | None = None
        self._payloads: WeakValueDictionary[int, Bytes] = WeakValueDictionary()
        self._verified: set[int] = set()
        self._evaluations: dict[int, Header] = {}
        self._scanned = 0  # how far `_evaluations` is complete
        self._descriptor = open_regular(path, self)
        self._check_start(self.read(0, START.size))
        self.refresh()

    def _check_start(self, raw: bytes) -> None:
        if not raw.startswith(GGTRACE_MAGIC):
            raise Error(f"{self.name} is not a .ggtrace file. gg.load opens the other formats.")
        version = int.from_bytes(raw[8:12], "little")
        if version > records.VERSION:
            doubt = "" if raw == records.file_start(version) else ", or is damaged"
            raise Error(
                f"{self.name} was written by a newer ggnb{doubt}: its format is version {version}, "
                f"and this ggnb reads up to version {records.VERSION}. Upgrade ggnb to open it."
            )
        if raw != records.file_start():
            raise self.damaged("its first 16 bytes are incomplete or fail their checksum")

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def damaged(self, cause: str) -> Error:
        return Error(f"{self.name} is damaged: {cause}.")

    @contextlib.contextmanager
    def parsing(self, what: str) -> Iterator[None]:
        """Within this, content of the wrong shape is an Error."""
        try:
            yield
        except _MALFORMED as error:
            cause = f"no {error}" if isinstance(error, KeyError) else str(error)
            raise self.damaged(f"{what} is malformed ({printable(cause[:200])})") from None

    def read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._descriptor, size, offset)
        except OSError as error:
            raise unreadable(self.name, error) from error

    def refresh(self) -> bool:
        """Find the last whole record, searching back from the end. Says whether it is new."""
        self.check_unchanged()
        size = stop = self.size
        window = _FIRST_WINDOW
        while stop > self.end:
            start = max(self.end, (stop - window) // ALIGNMENT * ALIGNMENT)
            if whole := [header for header in self._search(start, stop) if header.end <= size]:
                last = whole[-1]
                self.last, self.end, self._last_bytes = last, last.end, last.pack()
                return True
            stop, window = start, min(2 * window, _WINDOW)
        return False

    def check_unchanged(self) -> None:
        """Touching a mapped page that the file no longer has would kill the process."""
        if not (last := self.last):
            return
        if self.size < self.end or self.read(last.offset, HEADER.size) != self._last_bytes:
            raise Error(f"{self.name} has been overwritten since it was opened. Open it again.")

    def _at(self, offset: int) -> Header | None:
        return Header.unpack(self.read(offset, HEADER.size), offset)

    def _search(self, start: int, stop: int) -> list[Header]:
        """The headers that begin in a range. Each holds its own offset, which gives it away."""
        raw = self.read(start, stop - start)
        claims = memoryview(raw)[: len(raw) // ALIGNMENT * ALIGNMENT].cast("Q")[1::2]
        offsets = range(start, stop, ALIGNMENT)
        found = itertools.compress(offsets, map(operator.eq, claims, offsets))
        return list(filter(None, map(self._at, found)))

    def header(self, offset: int, kind: bytes) -> Header:
        header = self._at(offset) if offset < self.end else None
        if header is None or header.kind != kind or header.end > self.end:
            self.check_unchanged()
            raise self.damaged(f"the {kind.decode()} record at byte {offset} is unreadable")
        return header

    def walk(self, offset: int) -> Iterator[Header | None]:
        """The records from `offset` on. None stands for a stretch that is unreadable."""
        while offset < self.end:
            header = self._at(offset)
            if header and header.end <= self.end:
                yield header
                offset = header.end
                continue
            yield None
            offset, window = offset + ALIGNMENT, _FIRST_WINDOW
            while offset < self.end and not (found := self._search(offset, offset + window)):
                offset, window = offset + window, min(2 * window, _WINDOW)
            offset = found[0].offset if offset < self.end else self.end

    def payload(self, header: Header) -> bytes:
        if header.length > (limit := records.MAX_JSON):
            raise self.damaged(f"a record of {header.length} bytes is past the limit of {limit}")
        raw = self.read(header.start, header.length)
        self._verify(header, raw)
        return raw

    def json(self, header: Header, skip: int = 0) -> dict[str, Any]:
        raw = self.payload(header)
        with self.parsing(f"the record at byte {header.offset}"):
            return {**json.loads(raw[skip:].decode(errors="replace"))}

    def data(self, offset: int) -> "Bytes":
        """The payload of a DATA record, mapped. Its checksum is verified on first use."""
        import numpy as np

        self.check_unchanged()
        header = self.header(offset, b"DATA")
        if self._map is None or len(self._map) < header.end:
            try:
                self._map = mmap.mmap(self._descriptor, self.end, access=mmap.ACCESS_READ)
            except OSError as error:
                raise unreadable(self.name, error) from error
        if (payload := self._payloads.get(offset)) is None:
            # Every view of this array has it as its base, so it lives as long as any of them.
            payload = np.frombuffer(self._map, np.uint8, header.length, header.start)
            self._payloads[offset] = payload
        if offset not in self._verified:
            self._verify(header, payload)
            self._verified.add(offset)
        return payload

    def in_use(self) -> list[range]:
        """The bytes of the DATA records that some array shows."""
        return [range(at, at + HEADER.size + len(data)) for at, data in self._payloads.items()]

    def forget_before(self, number: int, kept: Container[int]) -> None:
        """Give back the memory that reading has taken. Mapped pages count as resident."""
        if len(self._verified) > _VERIFIED_KEPT:
            self._verified.clear()
        if not self._scanned:  # or they would have to be searched for again
            known = self._evaluations.items()
            self._evaluations = {n: header for n, header in known if n >= number or n in kept}
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)

    def _verify(self, header: Header, payload: Any) -> None:
        if _native.crc32(payload) != header.payload_crc:
            self.check_unchanged()
            raise self.damaged(f"the record at byte {header.offset} fails its checksum")

    def notes(self) -> list[dict[str, Any]]:
        """The NOTE records that can be read, latest first."""
        found, offset = [], self.last.latest(b"NOTE") if self.last else 0
        with contextlib.suppress(Error):
            while offset:
                header = self.header(offset, b"NOTE")
                found.append(self.json(header))
                offset = header.last_note if header.last_note < offset else 0
        return found

    def fields(self, evaluation: Header) -> EvalFields:
        """The fixed part of an EVAL record. Its checksum is left to whoever reads the rest."""
        if evaluation.length < EVAL.size:
            raise self.damaged(f"the EVAL record at byte {evaluation.offset} is too short")
        self.check_unchanged()
        return EvalFields(*EVAL.unpack(self.read(evaluation.start, EVAL.size)))

    def count(self) -> int:
        """The number of evaluations."""
        if not self.last or not (offset := self.last.latest(b"EVAL")):
            return 0
        with contextlib.suppress(Error):
            header = self.header(offset, b"EVAL")
            if (number := self._number(header)) is not None:
                self._evaluations[number] = header
                return number + 1
        self._scan()
        return max(self._evaluations, default=-1) + 1

    def heading(self) -> str:
        count = self.count()
        return f"<Recording {self.name}: {count} {plural('evaluation', count)}>"

    def evaluation(self, number: int, count: int) -> Header:
        """Evaluation n links to n - 1 and to n & (n - 1), so any is a few steps from the last."""
        known = self._evaluations
        at = number if number in known else number + 1 if number + 1 in known else count - 1
        with contextlib.suppress(Error):
            while at > number:
                here, far = known[at], at & (at - 1) >= number
                at = at & (at - 1) if far else at - 1
                if at not in known:
                    link = self.fields(here).link if far else here.last_evaluation
                    if self._number(header := self.header(link, b"EVAL")) != at:
                        break
                    known[at] = header
        if number not in known:
            self._scan()
        if number not in known:
            raise self.damaged(f"the start of evaluation {number} is unreadable")
        return known[number]

    def _number(self, evaluation: Header) -> int | None:
        """None if the record is damaged, or claims more evaluations than fit before it."""
        with contextlib.suppress(Error):
            self.payload(evaluation)
            number = self.fields(evaluation).number
            return number if number * (HEADER.size + EVAL.size) < evaluation.offset else None
        return None

    def _scan(self) -> None:
        """Where a link is broken, find the evaluations by going through the whole file."""
        self.check_unchanged()
        for header in self.walk(max(self._scanned, START.size)):
            if header and header.kind == b"EVAL" and (number := self._number(header)) is not None:
                self._evaluations.setdefault(number, header)
        self._scanned = self.end
