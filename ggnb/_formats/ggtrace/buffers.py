"""The buffers of one evaluation's tensors, put together from the pieces that the file holds."""

import contextlib
import struct
from collections.abc import Iterator, Mapping

import numpy as np

from ggnb._core import Array, Bytes, Error, Graph, Tensor
from ggnb._formats.ggtrace import sparse
from ggnb._formats.ggtrace.reader import Reader
from ggnb._formats.ggtrace.records import MAX_HOLES, PATCH, PIECE, VALU, Header
from ggnb._formats.ggtrace.weights import Models, Stored

_BUFFERS_KEPT, _BYTES_KEPT = 512, 2**27  # of those that had to be put together
_PATCHES_REPLAYED = 8  # after this many, it is cheaper to copy an earlier version than to go on
_ONE_PIECE = struct.Struct("<5Q")  # a VALU's flags, and its only piece


class Buffers:
    """`values` are the VALU records, and `stored` the weights that are in a GGUF."""

    def __init__(
        self,
        reader: Reader,
        graph: Graph,
        models: Models,
        values: Mapping[Tensor, Header],
        stored: Mapping[Tensor, Stored],
    ) -> None:
        self.reader, self.index, self.models = reader, graph.index, models
        self.values, self.stored = values, stored
        self.forget()

    def forget(self) -> None:
        """Give back the memory that reading has taken."""
        self._mapped: dict[Tensor, Bytes] = {}
        self._built: dict[Tensor, tuple[Bytes, int]] = {}  # with the bytes that it takes
        self._taken = 0
        self._pieces: dict[int, tuple[int, Array]] = {}  # by the offset of their record

    def of(self, owner: Tensor) -> Bytes:
        if (mapped := self._mapped.get(owner)) is not None:
            self.reader.check_unchanged()
            return mapped
        if not owner.capacity:
            return np.empty(0, np.uint8)
        if owner in self.stored:
            return self.models.read(self.stored[owner], owner.capacity, self.index.label(owner))
        if (kept := self._built.get(owner)) is not None:
            return kept[0]
        if (mapped := self._whole(owner)) is not None:
            self._mapped[owner] = mapped
            return mapped
        return self._build(owner)

    def _whole(self, owner: Tensor) -> Bytes | None:
        """Most tensors are one piece. Anything else, damage included, is left to `_build`."""
        if (header := self.values[owner]).length != _ONE_PIECE.size:
            return None
        try:
            _, start, length, record, skip = _ONE_PIECE.unpack(self.reader.payload(header))
            if start or length != owner.capacity:
                return None
            part = self.reader.data(record)[skip : skip + length]
        except Error:
            return None
        return part if len(part) == length else None

    def _build(self, owner: Tensor) -> Bytes:
        base, patches = self.history(owner)
        built, taken = sparse.zeros(owner.capacity), 0
        if base is not None:
            built[:] = base
        for pieces in reversed(patches):
            for start, part in self.parts(owner, pieces):
                built[start : start + len(part)] = part
                taken += len(part) + 2 * sparse.PAGE
        built.flags.writeable = False
        is_sparse = base is None and len(built) >= sparse.LARGE
        self._remember(owner, built, min(taken, len(built)) if is_sparse else len(built))
        return built

    def _remember(self, owner: Tensor, built: Bytes, taken: int) -> None:
        while self._built and (len(self._built) >= _BUFFERS_KEPT or self._taken > _BYTES_KEPT):
            self._taken -= self._built.pop(next(iter(self._built)))[1]
        self._built[owner] = built, taken
        self._taken += taken

    def history(self, owner: Tensor) -> tuple[Bytes | None, list[Array]]:
        """What a version is made of: a buffer or zeros, and the pieces over it, latest first."""
        patches: list[Array] = []
        version, saved = owner, 0
        while version not in self.stored:
            if len(patches) >= _PATCHES_REPLAYED and (base := self._built.get(version)):
                return base[0], patches
            flags, pieces = self.pieces(version, self.values[version])
            patches.append(pieces)
            saved += (size := int(pieces["length"].sum()))
            if not flags & PATCH or size == owner.capacity or version.over is None:
                if owner.capacity - saved > MAX_HOLES:
                    raise Error(
                        f"{self.index.label(owner)} has {owner.capacity:,} bytes, of which "
                        f"the file leaves out more than the limit of {MAX_HOLES:,}."
                    )
                return None, patches
            version = version.over
        return self.of(version), patches

    def pieces(self, owner: Tensor, header: Header) -> tuple[int, Array]:
        """A record's first field, and its pieces."""
        if known := self._pieces.get(header.offset):
            return known
        with self.reading(owner), self.reader.parsing("its list of pieces"):
            raw = self.reader.payload(header)
            pieces = np.frombuffer(raw, PIECE, offset=VALU.size)
            starts, lengths = pieces["start"], pieces["length"]
            if len(pieces) and (
                max(starts.max(), lengths.max(), (starts + lengths).max()) > owner.capacity
                or (starts[1:] < (starts + lengths)[:-1]).any()
                or lengths.sum() > self.reader.end
            ):
                raise ValueError("they overlap, or are larger than the tensor or the file")
            known = self._pieces[header.offset] = VALU.unpack_from(raw)[0], pieces
        return known

    def parts(self, owner: Tensor, pieces: Array) -> Iterator[tuple[int, Bytes]]:
        data: dict[int, Bytes] = {}
        with self.reading(owner):
            for start, length, record, skip in pieces.tolist():
                if record not in data:
                    data[record] = self.reader.data(record)
                if len(part := data[record][skip : skip + length]) != length:
                    raise self.reader.damaged(f"the record at byte {record} is too short")
                yield start, part

    @contextlib.contextmanager
    def reading(self, tensor: Tensor) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"Cannot read {self.index.label(tensor)}. {error}") from None
