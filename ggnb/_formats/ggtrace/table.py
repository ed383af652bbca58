"""What both forms of a GRPH record share: types, layouts, and the checks on every tensor."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, get_args

from ggnb._core import Error, Graph, Layout, graph_of, printable
from ggnb._core.tensor import Flag, Tensor
from ggnb._core.types import TYPES, ElementType, unknown_type
from ggnb._formats.ggtrace.memory import read_places
from ggnb._formats.ggtrace.plain import expect, natural, text
from ggnb._formats.ggtrace.records import MAX_TENSORS
from ggnb.ops._op import OPS

# A view may repeat its buffer's elements, but not so often that going through them never ends.
_MAX_REPEATS, _ALWAYS_ALLOWED = 2**10, 2**24
_FLAGS = frozenset(get_args(Flag))


class Table(ABC):
    """The tensors of a GRPH record, checked so that any backend may be given them."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self.content = content
        self.entries: list[dict[str, Any]] = expect(content["tensors"], list)
        if len(self.entries) > MAX_TENSORS:
            raise ValueError(f"it has more than the limit of {MAX_TENSORS} tensors")
        self.nodes = natural(content["nodes"], len(self.entries) + 1)
        self.types = {name: _type(text(name), *sizes) for name, sizes in content["types"].items()}
        self.tensors: dict[int, Tensor] = {}  # by index, each after all that it depends on
        self.size = len(self.entries)
        self.reasons: dict[int, str] = {}  # why a tensor has no values, where the table knows
        self.left_out: set[int] = set()  # those of them that lack values by the user's choice
        self.illegal: dict[int, str] = {}  # what is wrong with a recorded layout
        self.places = read_places(content)
        self._layouts: dict[tuple[Any, ...], Layout] = {}
        for index in range(len(self.entries)):
            if index not in self.tensors:
                self.tensors[index] = self.make(index)
        pairs = content.get("gradients", ())
        self.gradients = {natural(of, self.size): natural(by, self.size) for of, by in pairs}
        self.outputs = [natural(index, self.size) for index in self.find_outputs()]

    @abstractmethod
    def make(self, index: int) -> Tensor: ...

    @abstractmethod
    def find_outputs(self) -> list[int]: ...

    def get(self, index: Any) -> Tensor:
        """An earlier node, or a leaf, which is made when it is first needed."""
        if natural(index, len(self.entries)) not in self.tensors:
            if index < self.nodes:
                raise ValueError(f"node {index} is used before it is made")
            self.tensors[index] = self.make(index)
        return self.tensors[index]

    def layout(self, entry: Mapping[str, Any], base: int = 0) -> Layout:
        """Layers repeat, so most layouts have been read before."""
        ne, nb, offset = entry["ne"], entry["nb"], base + natural(entry.get("offset", 0))
        if (key := (entry["type"], offset, *ne, None, *nb)) not in self._layouts:
            (n0, n1, n2, n3), (b0, b1, b2, b3) = map(natural, ne), map(natural, nb)
            type = self.types[entry["type"]]
            self._layouts[key] = Layout(type, (n0, n1, n2, n3), (b0, b1, b2, b3), offset)
        return self._layouts[key]

    def common(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of a Tensor that need no other tensor."""
        backend = entry.get("backend")
        return {
            "name": text(entry["name"]),
            "flags": _FLAGS.intersection(entry.get("flags", ())),
            "backend": None if backend is None else text(backend),
        }

    def graph(self) -> Graph:
        """A graph of new tensors, so that each evaluation's leaves can have their own data."""
        new: dict[Any, Any] = {None: None}
        for old in self.tensors.values():
            new[old] = Tensor(
                old.op,
                old.layout,
                tuple([new[source] for source in old.src]),
                params=old.params,
                name=old.name,
                flags=old.flags,
                reads=tuple([new[owner] for owner in old.reads]),
                alias=new[old.alias],
                over=new[old.over],
                opaque=old.opaque,
                origin=old.origin,
                backend=old.backend,
            )
        tensors = [new[self.tensors[index]] for index in range(self.size)]
        outputs = [tensors[index] for index in self.outputs]
        graph = graph_of(tensors[: self.nodes], tensors[self.nodes :], outputs)
        graph.index.gradients = self.gradients
        return graph


def checked(tensor: Tensor) -> Tensor:
    """`tensor`, opaque if it is unsafe to compute. Raises an Error if it is unsafe to read."""
    label = printable(tensor.name) or "a tensor"
    try:
        _check_layout(tensor.layout, tensor.capacity)
    except Error as error:
        raise Error(f"{label}{error}") from None
    for source, owner in zip(tensor.src, tensor.reads, strict=True):
        if source is None and owner is None:
            continue
        if not (source and owner and (source is owner or source.layout.end <= owner.capacity)):
            raise Error(f"{label}: an operand lies outside the buffer that it is read from.")
    if tensor.opaque or tensor.is_leaf or not (reason := _misplaced(tensor)):
        return tensor
    return dataclasses.replace(tensor, opaque=reason)


@functools.lru_cache(maxsize=1024)
def _check_layout(layout: Layout, capacity: int) -> None:
    layout.check("", capacity)
    if layout.size > max(_ALWAYS_ALLOWED, _MAX_REPEATS * capacity):
        raise Error(f": it repeats each of its bytes more than {_MAX_REPEATS} times.")


def _misplaced(node: Tensor) -> str | None:
    """Shape rules judge operands; this judges where the result is said to lie."""
    op = OPS[node.op]
    if (op.formula is None) != (node.alias is not None):
        return "it is a view of nothing" if op.formula is None else "it has no memory of its own"
    if op.writes in range(len(node.src)) and node.over is None:
        return "it does not lie in the tensor that it writes to"
    if not (node.alias or node.over) and (node.layout.offset or not node.layout.contiguous):
        is_own_order = node.layout == op.shape(*node.src, **node.params)  # such as channels last
        return None if is_own_order else "its result is not contiguous"
    return None


def _type(name: str, block: Any, size: Any) -> ElementType:
    known = TYPES.get(name)
    if known and (known.block, known.size) == (block, size):
        return known
    if not natural(block, 2**16) * natural(size, 2**16):
        raise ValueError(f"the type {name[:40]} has an empty block")
    return unknown_type(f"{name} ({block} in {size} bytes)" if known else name, block, size)
