"""GGUF v2 and v3. Only the header is read, and its long arrays are only stepped over."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ggnb._core import TYPES, Bytes, Error, Layout, Trace, printable
from ggnb._formats.kinds import GGUF_MAGIC
from ggnb._formats.leaves import MAX_TENSORS, Leaves, shard_names
from ggnb._formats.mapped import MappedFile, cut_off
from ggnb._formats.metadata import Deferred, Metadata

MAX_HEADER = 2**28  # bytes
MAX_KEYS = 2**16
MAX_ITEMS = 2**23  # in all the arrays of a header together
MAX_NESTED = 2**16  # arrays inside arrays
MAX_DEPTH = 8
MAX_NAME = 2**16  # bytes of a key or a tensor's name

_EAGER = 256  # longer arrays are decoded on first use
_STRING, _ARRAY = 8, 9
_NUMBERS = {kind: f"<{code}" for kind, code in enumerate("BbHhIif?..Qqd") if code != "."}
_BY_ID = {type.id: type for type in TYPES.values()}


def read_gguf(path: str | os.PathLike[str]) -> Trace:
    """The weights of a GGUF, or of all the shards of which `path` is one.

    Each leaf's `data` is a `Region`, which gives its file and offset. It is None for an element
    type that ggnb does not know.
    """
    shards = _shards(Path(path))
    file, first = shards[0]
    leaves = Leaves(file.path.name, "weight")
    for shard, header in shards:
        header.read_tensors(shard, leaves)
    expected = first.number_at("split.tensors.count", len(leaves))
    if len(shards) > 1 and expected != len(leaves):
        raise Error(f"The shards of {file.name} hold {len(leaves)} of its {expected} tensors.")
    return leaves.trace(Metadata(first.keys.copy))


def read_keys(buffer: Bytes, name: str) -> dict[str, Any]:
    """The keys of a GGUF header that is held apart from its tensors."""
    return _Header(printable(name), lambda: buffer.data).keys


def _shards(path: Path) -> list[tuple[MappedFile, "_Header"]]:
    def opened(path: Path) -> tuple[MappedFile, _Header]:
        file = MappedFile(path)
        return file, _Header(file.name, file.view)

    file, given = opened(path)
    if (count := given.number_at("split.count", 1)) <= 1:
        return [(file, given)]
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise Error(
            f"{file.name} is one of {count} shards. The others are found by name, so its "
            f"name must end like -{given.number_at('split.no', 0) + 1:05}-of-{count:05}.gguf."
        )
    shards = []
    for number, shard in enumerate(paths):
        if not shard.exists():
            raise Error(f"{file.name} is one of {count} shards, but {shard.name!r} is missing.")
        shards.append((file, given) if shard == path else opened(shard))
        header = shards[-1][1]
        if (found := header.number_at("split.no", number)) != number:
            raise Error(f"{header.name} says that it is shard {found + 1}, not {number + 1}.")
    return shards


class _Cursor:
    """Reads GGUF's values one after another, within the file and the limits."""

    def __init__(self, name: str, content: Callable[[], memoryview], at: int = 0) -> None:
        self.name, self.content = name, content
        self.size = len(content())
        self.view = content()[:MAX_HEADER]
        self.at = at
        self.reading = "its header"
        self.items = self.nested = 0

    def damaged(self, cause: str) -> Error:
        return Error(f"{self.name} is damaged: {printable(self.reading)} {cause}.")

    def limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self.damaged(f"claims {count} {what}, past the limit of {limit}")

    def take(self, size: int) -> memoryview:
        start, self.at = self.at, self.at + size
        if self.at > self.size:
            raise cut_off(self.name, printable(self.reading), self.at, self.size)
        self.limit(self.at, MAX_HEADER, "bytes of header")
        return self.view[start : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def string(self, limit: int = MAX_HEADER) -> str:
        size = self.number("<Q")
        self.limit(size, limit, "bytes of text")
        return str(self.take(size), "utf-8", "backslashreplace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(self._code(kind))
        source, before = (self.name, self.content, self.at), self.items
        length = self._skip_array(1)
        deferred = Deferred(length, lambda: _Cursor(*source).array())
        return deferred if self.items - before > _EAGER else deferred.read()

    def array(self) -> list[Any]:
        """An array that `_skip_array` has checked."""
        kind, length = self.number("<I"), self.number("<Q")
        if kind == _ARRAY:
            return [self.array() for _ in range(length)]
        if kind == _STRING:
            return [self.string() for _ in range(length)]
        dtype = np.dtype(self._code(kind))
        numbers: list[Any] = np.frombuffer(self.take(length * dtype.itemsize), dtype).tolist()
        return numbers

    def _skip_array(self, depth: int) -> int:
        kind, length = self.number("<I"), self.number("<Q")
        self.items += length
        self.limit(self.items, MAX_ITEMS, "array items")
        if kind == _ARRAY:
            self.nested += length
            self.limit(self.nested, MAX_NESTED, "nested arrays")
            self.limit(depth + 1, MAX_DEPTH, "levels of arrays")
            for _ in range(length):
                self._skip_array(depth + 1)
        elif kind == _STRING:
            self._skip_strings(length)
        else:
            self.take(length * struct.calcsize(self._code(kind)))
        return int(length)

    def _skip_strings(self, count: int) -> None:
        """The vocabulary passes through this loop, which is most of the time to open a file."""
        view, at, size_at = self.view, self.at, struct.Struct("<Q").unpack_from
        try:
            for _ in range(count):
                at += size_at(view, at)[0] + 8
        except (struct.error, OverflowError):
            at += 8  # the length that was not there, for `take` to report
        self.take(at - self.at)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"has a value of type {kind}, which GGUF does not define")
        return _NUMBERS[kind]


class _Header(_Cursor):
    """One file's keys, and a cursor at its table of tensors."""

    def __init__(self, name: str, content: Callable[[], memoryview]) -> None:
        super().__init__(name, content)
        if self.view[:4] != GGUF_MAGIC:
            raise Error(f"{name} is not a GGUF file: it starts with {bytes(self.view[:4])!r}.")
        self.take(4)
        version = self.number("<I")
        if version in (2 << 24, 3 << 24):
            raise Error(
                f"{name} is a big-endian GGUF. `gguf-convert-endian FILE little` converts it."
            )
        if version not in (2, 3):
            raise Error(f"{name} is GGUF version {version}; ggnb reads versions 2 and 3.")
        self.tensors, count = self.number("<Q"), self.number("<Q")
        self.limit(self.tensors, MAX_TENSORS, "tensors")
        self.limit(count, MAX_KEYS, "keys")
        self.keys: dict[str, Any] = {}
        for number in range(count):
            self.reading = f"key {number + 1} of {count}"
            key = self.string(MAX_NAME)
            self.reading = f"the key {key[:80]!r}"
            if key in self.keys:
                raise self.damaged("appears twice")
            self.keys[key] = self.value(self.number("<I"))

    def number_at(self, key: str, default: int) -> int:
        number = self.keys.get(key, default)
        if type(number) is not int or number < 0:
            raise Error(f"{self.name} is damaged: {key} is not a whole number.")
        return number

    def read_tensors(self, file: MappedFile, leaves: Leaves) -> None:
        alignment = self.number_at("general.alignment", 32)
        if alignment.bit_count() != 1:
            raise Error(
                f"{self.name} is damaged: general.alignment is {alignment}, not a power of 2."
            )
        table = [self._entry(number, alignment) for number in range(self.tensors)]
        start = self.at + -self.at % alignment
        for name, ne, type_id, offset in table:
            if type_id not in _BY_ID:
                leaves.add_undecodable(name, f"type_{type_id}", ne[::-1])
                continue
            layout = Layout.dense(_BY_ID[type_id], ne)
            data = file.region(start + offset, layout.end, f"the tensor {name[:80]!r}")
            leaves.add(name, layout, data)

    def _entry(self, number: int, alignment: int) -> tuple[str, tuple[int, ...], int, int]:
        self.reading = f"the entry of tensor {number + 1} of {self.tensors}"
        name = self.string(MAX_NAME)
        self.reading = f"the entry of the tensor {name[:80]!r}"
        rank = self.number("<I")
        self.limit(rank, 4, "axes")
        *ne, type_id, offset = struct.unpack(f"<{rank}QIQ", self.take(8 * rank + 12))
        if offset % alignment:
            raise self.damaged(f"has the offset {offset}, which is no multiple of {alignment}")
        return name, tuple(ne), type_id, offset
