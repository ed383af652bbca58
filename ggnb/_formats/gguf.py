"""GGUF. Only the header is read, and its long arrays are only stepped over.

A file opens if its header can be read. What ggml would have against it is kept as its flaws.
"""

import functools
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggnb._core import Bytes, Error, Trace, printable
from ggnb._core.types import unknown_type
from ggnb._formats import gguf_rules as rules
from ggnb._formats.flaws import CUT_OFF, Flaw
from ggnb._formats.kinds import GGUF_MAGIC
from ggnb._formats.leaves import MAX_RANK, MAX_TENSORS, Leaves, shard_names
from ggnb._formats.mapped import MappedFile, Region, cut_off
from ggnb._formats.metadata import Deferred, Metadata

MAX_HEADER = 2**28  # bytes
MAX_KEYS = 2**16
MAX_ITEMS = 2**23  # in all the arrays of a header together
MAX_NESTED = 2**16  # arrays inside arrays
MAX_DEPTH = 8
MAX_NAME = 2**16  # bytes of a key or a tensor's name

_EAGER = 256  # longer arrays are decoded on first use
_STRING, _ARRAY = 8, 9
_NUMBERS = {kind: code for kind, code in enumerate("BbHhIif?..Qqd") if code != "."}


class _Dialect(NamedTuple):
    """How a file spells its numbers, in the codes of `struct`."""

    order: str = "<"
    length: str = "Q"  # version 1 has lengths of 32 bits


def read_gguf(path: str | os.PathLike[str]) -> Trace:
    """The weights of a GGUF, or of all the shards of which `path` is one.

    Each leaf's `data` is a `Region`, which gives its file and offset. It is None for an element
    type that ggnb does not know, and for a tensor that is cut off.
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

    def __init__(
        self, name: str, content: Callable[[], memoryview], at: int, dialect: _Dialect
    ) -> None:
        self.name, self.content, self.dialect = name, content, dialect
        self.size = len(content())
        self.view = content()[:MAX_HEADER]
        self.at = at
        self.reading = "its header"
        self.items = self.nested = 0
        self.is_nested = False  # whether the last value was an array of arrays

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
        code = self.dialect.order + code
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def length(self) -> Any:
        return self.number(self.dialect.length)

    def string(self, limit: int = MAX_HEADER) -> str:
        size = self.length()
        self.limit(size, limit, "bytes of text")
        return str(self.take(size), "utf-8", "backslashreplace")

    def value(self, kind: int) -> Any:
        self.is_nested = False
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(self._code(kind))
        source, before = (self.name, self.content, self.at, self.dialect), self.items
        length = self._skip_array(1)
        deferred = Deferred(length, lambda: _Cursor(*source).array())
        return deferred if self.items - before > _EAGER else deferred.read()

    def array(self) -> list[Any]:
        """An array that `_skip_array` has checked."""
        kind, length = self.number("I"), self.length()
        if kind == _ARRAY:
            return [self.array() for _ in range(length)]
        if kind == _STRING:
            return [self.string() for _ in range(length)]
        dtype = np.dtype(self.dialect.order + self._code(kind))
        numbers: list[Any] = np.frombuffer(self.take(length * dtype.itemsize), dtype).tolist()
        return numbers

    def _skip_array(self, depth: int) -> int:
        kind, length = self.number("I"), self.length()
        self.items += length
        self.limit(self.items, MAX_ITEMS, "array items")
        if kind == _ARRAY:
            self.is_nested = True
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
        length = struct.Struct("".join(self.dialect))
        view, at, size_at, step = self.view, self.at, length.unpack_from, length.size
        try:
            for _ in range(count):
                at += size_at(view, at)[0] + step
        except (struct.error, OverflowError):
            at += step  # the length that was not there, for `take` to report
        self.take(at - self.at)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"has a value of type {kind}, which GGUF does not define")
        return _NUMBERS[kind]


class _Header(_Cursor):
    """One file's keys, and a cursor at its table of tensors."""

    def __init__(self, name: str, content: Callable[[], memoryview]) -> None:
        super().__init__(name, content, 0, _Dialect())
        if self.view[:4] != GGUF_MAGIC:
            raise Error(f"{name} is not a GGUF file: it starts with {bytes(self.view[:4])!r}.")
        version = self.take(8)[4:]
        self.is_big_endian = version[:2] == bytes(2) and any(version)
        self.version = int.from_bytes(version, "big" if self.is_big_endian else "little")
        self.dialect = _Dialect(
            ">" if self.is_big_endian else "<", "I" if self.version == 1 else "Q"
        )
        self.flaws: list[Flaw] = [*rules.of_version(name, self.version, self.is_big_endian)]
        if self.flaws:  # which may be why the rest cannot be read
            order = "big-endian, " if self.is_big_endian else ""
            self.name = f"{name} ({order}GGUF version {self.version})"
        self.tensors, count = self.length(), self.length()
        self.limit(self.tensors, MAX_TENSORS, "tensors")
        self.limit(count, MAX_KEYS, "keys")
        self.keys: dict[str, Any] = {}
        self.alignment = rules.DEFAULT_ALIGNMENT
        for number in range(count):
            self.reading = f"key {number + 1} of {count}"
            self._key()

    def _key(self) -> None:
        key = self.string(MAX_NAME)
        self.reading = f"the key {key[:80]!r}"
        kind = self.number("I")
        value = self.value(kind)
        self.flaws += rules.of_key(key, key in self.keys, self.is_nested)
        if key == rules.ALIGNMENT and key not in self.keys:
            self.alignment, flaws = rules.alignment_of(value, kind)
            self.flaws += flaws
        self.keys.setdefault(key, value)

    def number_at(self, key: str, default: int) -> int:
        number = self.keys.get(key, default)
        if type(number) is not int or number < 0:
            raise Error(f"{self.name} is damaged: {key} is not a whole number.")
        return number

    def read_tensors(self, file: MappedFile, leaves: Leaves) -> None:
        read = [self._entry(number) for number in range(self.tensors)]
        start, damaged = self.at + -self.at % self.alignment, len(leaves.damaged)
        leaves.flaws += self.flaws
        table = []
        for entry in read:
            if (name := leaves.unused_name(entry.name)) != entry.name:
                leaves.flaws.append(rules.repeated_name(entry.name, name))
                entry = entry._replace(name=name)
            leaves.flaws += rules.of_entry(entry)
            self._add(file, leaves, entry, start + entry.offset)
            table.append(entry)
        leaves.flaws += rules.of_offsets(table, self.alignment)
        if table and len(leaves.damaged) == damaged:
            end = start + max(entry.offset + (entry.size or 0) for entry in table)
            leaves.flaws += rules.of_padding(file.name, start, end, file.size, self.alignment)

    def _add(self, file: MappedFile, leaves: Leaves, entry: rules.Entry, at: int) -> None:
        name, type, shape = entry.name, entry.type, entry.ne[::-1]
        if type is None or entry.size is None:
            called = rules.type_name(entry)
            reason = f"this ggnb cannot decode the element type {called!r}"
            reason = f"no {called} tensor can have its shape" if type else reason
            leaves.add_without_values(name, unknown_type(called), shape, reason)
        elif entry.size and at + entry.size > file.size:
            error = cut_off(file.name, f"the tensor {name[:80]!r}", at + entry.size, file.size)
            leaves.add_damaged(name, type, shape, CUT_OFF, str(error))
        elif self.is_big_endian and type.quantised:
            leaves.add_without_values(name, type, shape, "ggnb decodes no big-endian blocks")
        else:
            region = file.region(at, entry.size, name)
            data = functools.partial(_swapped, region, type.size) if self.is_big_endian else region
            try:
                leaves.add(name, leaves.layout(name, type, shape), data)
            except Error:  # it is empty, but has vast axes
                leaves.add_without_values(name, type, shape, "its shape is past ggnb's limit")

    def _entry(self, number: int) -> rules.Entry:
        self.reading = f"the entry of tensor {number + 1} of {self.tensors}"
        (order, length), before = self.dialect, self.at
        name = self.string(MAX_NAME)
        name_size = self.at - before - struct.calcsize(length)
        self.reading = f"the entry of the tensor {name[:80]!r}"
        rank = self.number("I")
        self.limit(rank, MAX_RANK, "axes")
        code = f"{order}{rank}{length}IQ"
        *ne, type_id, offset = struct.unpack(code, self.take(struct.calcsize(code)))
        return rules.entry_of(name, name_size, ne, type_id, offset)


def _swapped(region: Region, width: int) -> Bytes:
    return region().reshape(-1, width)[:, ::-1].flatten()
