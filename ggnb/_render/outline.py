"""The folded graph as text."""

import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ggnb._analysis.layers import layers
from ggnb._base.mistakes import is_whole
from ggnb._core import Error, Graph, counted, printable, trimmed
from ggnb._render.groups import ROOT, tree
from ggnb._render.labels import labels


class Outline(str):
    """Text that a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def outline(graph: Graph, layer: Any = None) -> Outline:
    """A line for each layer and for each node outside them; or one layer, opened to its nodes."""
    contents = _Contents(graph)
    if layer is None:
        return Outline("\n".join(contents.folded()))
    present = {number for number in layers(graph) if number is not None}
    if not is_whole(layer) or operator.index(layer) not in present:
        have = f"layers {min(present)} to {max(present)}" if present else "no layers"
        raise Error(f"There is no layer {layer!r}: the graph has {have}.")
    for number, group in enumerate(contents.groups):
        if group.label == f"layer {operator.index(layer)}":
            return Outline("\n".join(contents.opened(number)))
    own = (
        index for index in range(len(graph.nodes) or len(graph)) if layers(graph)[index] == layer
    )
    return Outline("\n".join(_line(graph, index) for index in own))


class _Contents:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.groups, parents = tree(graph)
        self._sizes: Counter[int] = Counter()
        # A group's tensors and groups. A group stands where its last node does.
        self._entries: dict[int, dict[tuple[bool, int], None]] = {}
        for index, group in enumerate(parents[: len(graph.nodes) or None]):
            self._entries.setdefault(group, {})[False, index] = None
            while group != ROOT:
                self._sizes[group] += 1
                around = self._entries.setdefault(self.groups[group].parent, {})
                around[True, group] = around.pop((True, group), None)
                group = self.groups[group].parent

    def folded(self) -> Iterator[str]:
        for is_group, which in self._entries.get(ROOT, ()):
            if is_group:
                inner = (self.groups[n].title for is_part, n in self._entries[which] if is_part)
                yield "; ".join(filter(None, (self._head(which), ", ".join(filter(None, inner)))))
            else:
                yield _line(self.graph, which)

    def opened(self, group: int) -> Iterator[str]:
        for is_group, which in self._entries.get(group, ()):
            if is_group:
                yield self._head(which)
                yield from (f"  {line}" for line in self.opened(which))
            else:
                yield _line(self.graph, which)

    def _head(self, number: int) -> str:
        group = self.groups[number]
        function = f" ({group.function})" if group.function else ""
        size = counted(self._sizes[number], "node" if self.graph.nodes else "tensor")
        return f"{group.label}{function}: {size}"


def _line(graph: Graph, index: int) -> str:
    tensor, label = graph[index], labels(graph).get(index)
    name = f"<{label}>" if label else graph.index.names[index]
    op = "" if tensor.is_leaf else f"{tensor.op} "
    return printable(f"#{index} {name}  {op}{tensor.type} {'×'.join(map(str, trimmed(tensor.ne)))}")
