"""The framing of a file: records, their checksums and their links."""

import json
import struct
import zlib
from typing import Any, BinaryIO, NamedTuple

from ggnb._formats.kinds import GGTRACE_MAGIC

VERSION = 1
START = struct.Struct("<8sII")  # the magic, the version, and the checksum of the two
ALIGNMENT = 16

HEADER = struct.Struct("<4sI6QII")
LASTING = 1  # in a header's flags
EVAL = struct.Struct("<4Q")  # EvalFields
WARMUP = 1
VALU = struct.Struct("<Q")  # its flags; pieces follow
PATCH = 1
FVAL = struct.Struct("<II")  # its role and its group, in the place of a VALU's flags
PIECE = [("start", "<u8"), ("length", "<u8"), ("record", "<u8"), ("skip", "<u8")]  # a NumPy dtype
SECONDS = struct.Struct("<d")
STATS = struct.Struct("<Q5d4Q")

MAX_JSON = 2**28  # bytes in one record
MAX_TENSORS = 2**20  # in one graph
MAX_HOLES = 2**33  # bytes of one buffer that are zero because the file leaves them out


class EvalFields(NamedTuple):
    number: int
    link: int  # the offset of an earlier EVAL
    graph: int  # the offset of its GRPH
    flags: int


class Header(NamedTuple):
    kind: bytes
    tensor: int
    offset: int
    length: int
    evaluation: int  # the offset of the EVAL that this record is part of, or 0
    last_evaluation: int  # the offset of the latest EVAL before this record, or 0
    last_note: int
    flags: int
    payload_crc: int

    @property
    def start(self) -> int:
        """The offset of the payload."""
        return self.offset + HEADER.size

    @property
    def end(self) -> int:
        return self.start + self.length + -self.length % ALIGNMENT

    def latest(self, kind: bytes) -> int:
        """The offset of the latest EVAL or NOTE, this record included."""
        if self.kind == kind:
            return self.offset
        return self.last_evaluation if kind == b"EVAL" else self.last_note

    def pack(self) -> bytes:
        fields = HEADER.pack(*self, 0)[:-4]
        return fields + zlib.crc32(fields).to_bytes(4, "little")

    @staticmethod
    def unpack(raw: bytes, offset: int) -> "Header | None":
        """The header in `raw`, if that is a sound one and was written at `offset`."""
        if len(raw) != HEADER.size:
            return None
        fields = HEADER.unpack(raw)
        sound = fields[2] == offset and fields[-1] == zlib.crc32(raw[:-4])
        return Header(*fields[:-1]) if sound else None


def file_start(version: int = VERSION) -> bytes:
    return START.pack(
        GGTRACE_MAGIC, version, zlib.crc32(GGTRACE_MAGIC + version.to_bytes(4, "little"))
    )


def as_json(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


class Appender:
    """Writes records to `file`, which is at the end of the record `last`, or else is empty."""

    def __init__(self, file: BinaryIO, last: Header | None = None) -> None:
        self._file, self._last = file, last
        if last is None:
            file.write(file_start())

    def append(self, kind: bytes, *parts: Any, evaluation: int = 0, tensor: int = 0) -> int:
        """Write a record whose payload is `parts`, which are flat bytes. Gives its offset."""
        last, crc = self._last, 0
        for part in parts:
            crc = zlib.crc32(part, crc)
        links = (last.latest(b"EVAL"), last.latest(b"NOTE")) if last else (0, 0)
        offset, length = last.end if last else START.size, sum(map(len, parts))
        self._last = Header(kind, tensor, offset, length, evaluation, *links, 0, crc)
        for part in (self._last.pack(), *parts, bytes(-length % ALIGNMENT)):
            self._file.write(part)
        return offset
