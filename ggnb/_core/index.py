"""The numbers and names of a graph's tensors, and facts that are worked out once for a graph."""

import fnmatch
import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from ggnb._base.errors import Error, printable, suggestion
from ggnb._base.mistakes import warn
from ggnb._core import near
from ggnb._core.tensor import Tensor

if TYPE_CHECKING:
    from ggnb._core.graph import Graph

T = TypeVar("T")

_NAMESAKES_SHOWN = 12


class Index:
    """Nodes come first, and then leaves. A graph shares its Index with the graphs of its traces."""

    def __init__(self, nodes: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
        self.tensors = (*nodes, *leaves)
        self.of = {tensor: index for index, tensor in enumerate(self.tensors)}
        self.names = [t.name or f"node_{i}" for i, t in enumerate(nodes)]
        self.names += [t.name or f"leaf_{i}" for i, t in enumerate(leaves)]
        self.by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self.by_name.setdefault(name, []).append(index)
        self.gradients: dict[int, int] = {}  # a tensor's index -> its gradient's
        self.twins: Mapping[Tensor, int] = {}  # those of a graph that this one is a copy of
        self._nodes, self._leaves = len(nodes), len(leaves)

    def name(self, tensor: Tensor) -> str:
        return self.names[self.of[tensor]]

    def label(self, tensor: Tensor) -> str:
        """How messages name a tensor: "Qcur-0 (node 5, ROPE)"."""
        index = self.of[tensor]
        name = printable(self.names[index])
        return name if tensor.is_leaf else f"{name} (node {index}, {printable(tensor.op)})"

    def find(self, key: Any) -> int:
        """The index of a tensor that a user gave by index, unique name, Tensor or Value."""
        key = getattr(key, "tensor", key)
        if isinstance(key, Tensor):
            if (found := self.of.get(key, self.twins.get(key))) is None:
                raise Error(f"{key!r} is not in this graph.")
            return found
        if isinstance(key, str):
            return self._named(key)
        try:
            index = operator.index(key)
        except TypeError:
            raise Error(f"A tensor is chosen by index or name, but got {key!r}.") from None
        last = self._nodes or self._leaves
        if not -last <= index < len(self.tensors):
            raise Error(
                f"There is no tensor {index}: the graph has {self._nodes} nodes, "
                f"followed by {self._leaves} leaves."
            )
        return index + last if index < 0 else index

    def has(self, key: Any) -> bool:
        """Whether a name, index, Tensor or Value is of this graph."""
        if isinstance(key, str):
            if key not in self.by_name and "*" in key and self.matching(key):
                warn(f"`in` takes a name, but {key!r} is a glob. Use find({key!r}).")
            return key in self.by_name
        if isinstance(tensor := getattr(key, "tensor", key), Tensor):
            return tensor in self.of
        return isinstance(key, numbers.Integral) and 0 <= int(key) < len(self.tensors)

    def why_none(self, pattern: str) -> str:
        """A closing sentence on a pattern that matches nothing, if it looks like a mistake."""
        return near.of_pattern(pattern, self.by_name, {tensor.op for tensor in self.tensors})

    def matching(self, pattern: str) -> list[int]:
        """The indices of the tensors with this name or, failing that, matching it as a glob."""
        if not isinstance(pattern, str):
            raise Error(f"A name pattern is a string such as 'Qcur-*', but got {pattern!r}.")
        names = [pattern] if pattern in self.by_name else fnmatch.filter(self.by_name, pattern)
        return sorted(index for name in names for index in self.by_name[name])

    def _named(self, name: str) -> int:
        found = self.by_name.get(name)
        if not found:
            hint = suggestion(name, self.by_name) or self.why_none(name)
            if self.matching(name):
                hint = f" For all that match, use find({name!r})."
            elif name.isdecimal():
                hint = f" For the tensor at that index, write {name} without quotes."
            raise Error(f"No tensor is named {name!r}.{hint}")
        if len(found) > 1:
            shown = [f"{i} ({printable(self.tensors[i].op)})" for i in found[:_NAMESAKES_SHOWN]]
            if len(found) > len(shown):
                shown.append("…")
            raise Error(
                f"{len(found)} tensors are named {name!r}: {', '.join(shown)}. "
                f"Choose one by index, or with find({name!r}, op=…)."
            )
        return found[0]


def per_graph(derive: Callable[["Graph"], T]) -> Callable[["Graph"], T]:
    """Remember what `derive` gives for as long as the graph, or a trace of it, lives.

    The result must not depend on values. It would keep the graph alive for ever by referring to
    it, so it refers to `detached(graph)` where it needs one.
    """
    known: WeakKeyDictionary[Index, T] = WeakKeyDictionary()

    @functools.wraps(derive)
    def remembered(graph: "Graph") -> T:
        if graph.index not in known:
            known[graph.index] = derive(graph)
        return known[graph.index]

    return remembered
