"""Files of named tensors, as Traces of leaves."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggnb._core import Error, Gap, Layout, Store, Trace, as_bytes, graph_of, listed, printable
from ggnb._core.tensor import LEAF, Flag, Tensor
from ggnb._core.types import TYPES, Array, Bytes, ElementType, type_of_dtype, unknown_type
from ggnb._formats.flaws import FETCH_AGAIN, Flaw

MAX_TENSORS = 2**18
MAX_RANK = 32

_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5,6})\.\w+)", re.ASCII | re.DOTALL)
# For each dtype that ggml lacks, its narrowest type that holds the same numbers.
_WIDER = {
    "bool": "i8",
    "uint8": "i16",
    "uint16": "i32",
    "uint32": "i64",
    "uint64": "i64",
    "float8_e5m2": "f16",
    "float8_e4m3fnuz": "f16",
    "float8_e5m2fnuz": "f16",
    "float8_e8m0fnu": "f32",
}


def shard_names(name: str) -> list[str]:
    """Every file of the set that "m-00002-of-00003.gguf" belongs to; any other name alone."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[4]):
        return [name]
    return [f"{match[1]}{number + 1:05}{match[3]}" for number in range(int(match[4]))]


class StoredArray(NamedTuple):
    """A tensor in its file's own dtype and rank. `read` gives it, in C order or in `shape`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[], Array]


class Leaves(Store):
    """Collects the tensors of one file or of its shards, and is their Trace's store."""

    def __init__(self, title: str, *flags: Flag) -> None:
        super().__init__()
        self.paths: list[Path] = []  # of archives and safetensors, which may be saved back
        self.arrays: dict[str, StoredArray] = {}
        self.flaws: list[Flaw] = []
        self.left_out: dict[str, str] = {}  # the entries that are no tensors, and why
        self.damaged: list[str] = []  # the entries whose values the file should hold, and does not
        self.is_cut_off = False  # so that it is not known what else the file held
        self._title = printable(title)
        self._flags = frozenset(flags)
        self._tensors: dict[str, Tensor] = {}
        self._reasons: dict[Tensor, str] = {}
        self._remarks: dict[str, list[str]] = {}  # the names that each remark is true of

    def add(self, name: str, layout: Layout, data: Callable[[], Bytes] | None) -> Tensor:
        layout.check(f"{self._title}: {printable(name)}")
        if name in self._tensors:
            raise Error(f"{self._title} has two tensors named {name!r}.")
        if len(self._tensors) == MAX_TENSORS:
            raise Error(f"{self._title} is past the limit of {MAX_TENSORS} tensors.")
        leaf = self._tensors[name] = Tensor(LEAF, layout, name=name, flags=self._flags, data=data)
        return leaf

    def add_undecodable(self, name: str, type: str, shape: Sequence[int]) -> None:
        """A tensor whose shape is known, but whose elements ggnb cannot read."""
        reason = f"this ggnb cannot decode the element type {type!r}"
        self.add_unreadable(name, unknown_type(type), shape, reason)

    def add_unreadable(
        self, name: str, type: ElementType, shape: Sequence[int], reason: str
    ) -> None:
        self._reasons[self.add(name, self.layout(name, type, shape), None)] = reason
        self.remark(name, f"Without values, because {reason}")

    def add_damaged(
        self, name: str, type: ElementType | None, shape: Sequence[int], title: str, text: str
    ) -> None:
        """A tensor whose bytes are cut off, or cannot be found. `text` is a sentence on it."""
        self.add_without_values(name, type, shape, "the file is cut off or damaged there")
        self.enter_damage(name, title, text)

    def add_without_values(
        self, name: str, type: ElementType | None, shape: Sequence[int], reason: str
    ) -> None:
        """As `add_unreadable`, but the shape is given up if no layout can have it."""
        type = type or unknown_type("?")
        try:
            Layout.dense(type, _merged(shape)[::-1]).check(name)
        except Error:
            type, shape = unknown_type(type.name), ()
        self.add_unreadable(name, type, shape, reason)

    def enter_damage(self, name: str, title: str, text: str) -> None:
        self.damaged.append(name)
        self.flaws.append(Flaw(title, text, FETCH_AGAIN, name))

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out[name] = reason
        self.remark(name, f"Left out, because {reason}")

    def add_array(
        self, name: str, dtype: np.dtype[Any], shape: Sequence[int], read: Callable[[], Array]
    ) -> None:
        """A tensor of any dtype and rank. `read` gives its elements, in C order or in `shape`."""
        type = type_of_dtype(dtype) or TYPES.get(_WIDER.get(dtype.name, ""))
        if type is None:
            self.add_undecodable(name, dtype.name, shape)
            return
        if type.storage != dtype.name:
            self.remark(name, f"Read as {type.name}, because ggml has no {dtype.name}")

        def data() -> Bytes:
            array = read()
            if dtype.name == "uint64" and array.max(initial=0) >= 2**63:
                raise Error(f"{self._title}: {printable(name)} holds a number too large for i64.")
            return as_bytes(np.require(array, type.dtype, ["ALIGNED"]))

        self.add(name, self.layout(name, type, shape), data)
        self.arrays[name] = StoredArray(dtype, tuple(shape), read)

    def trace(self, metadata: Mapping[str, Any], notes: Sequence[str] = ()) -> Trace:
        remarks = []
        for remark, (first, *rest) in self._remarks.items():
            more = f" and {len(rest)} more" if rest else ""
            remarks.append(f"{remark}: {first}{more}.")
        if titles := dict.fromkeys(flaw.title for flaw in self.flaws if not flaw.is_tolerated):
            remarks.append(f"{'. '.join(titles)}. gg.check has the details.")
        graph = graph_of((), list(self._tensors.values()))
        return Trace(graph, self, title=self._title, metadata=metadata, notes=[*notes, *remarks])

    def why_missing(self, tensor: Tensor) -> str:
        return self._reasons.get(tensor) or super().why_missing(tensor)

    def losses(self) -> list[Gap]:
        missing = [f"{self._title} is cut off"] if self.is_cut_off else []
        if self.damaged:
            missing.append(f"{self._title} lacks the values of {listed(self.damaged)}")
        return [Gap(clause, FETCH_AGAIN) for clause in missing]

    def leaf(self, name: str) -> Tensor:
        return self._tensors[name]

    def unused_name(self, name: str) -> str:
        """A repeated name gets its tensor's index: "w#5"."""
        while name in self._tensors:
            name += f"#{len(self._tensors)}"
        return name

    def __len__(self) -> int:
        return len(self._tensors)

    def layout(self, name: str, type: ElementType, shape: Sequence[int]) -> Layout:
        if len(shape) > 4:
            self.remark(name, "Slowest axes merged, because ggml has only four")
        return Layout.dense(type, _merged(shape)[::-1])

    def remark(self, name: str, remark: str) -> None:
        self._remarks.setdefault(remark, []).append(name)


def _merged(shape: Sequence[int]) -> Sequence[int]:
    return (math.prod(shape[:-3]), *shape[-3:]) if len(shape) > 4 else shape
