"""A few nodes with their inputs, in a form that is easy to change."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggnb._analysis.topology import root
from ggnb._capture.ggml.program import is_repacked
from ggnb._core import Bytes, Error, Graph, Store, Tensor, Trace, graph_of, in_order
from ggnb._core.graph import with_values
from ggnb._core.memory import Place
from ggnb._diagnose.isolate import isolate
from ggnb._diagnose.reduce.operand import Operand
from ggnb.ops import _traits as traits
from ggnb.ops._in_place import overwritten_slot
from ggnb.ops._op import OPS


@dataclass(frozen=True)
class Step:
    name: str
    op: str
    params: Mapping[str, Any]
    src: tuple[int | None, ...]  # by slot: the places of earlier parts
    over: int | None = None  # the slot in whose memory it runs, if that is not up to its op


Part = Operand | Step


@dataclass(frozen=True, eq=False)
class Case:
    parts: tuple[Part, ...]
    # Two inputs and an axis on which they stay equally long, as keys and values do. A shape rule
    # may allow more than kernels are written for.
    ties: tuple[tuple[int, int, int], ...] = ()

    @staticmethod
    def of(trace: Trace, nodes: Collection[Tensor]) -> "Case":
        """Each operand that none of `nodes` makes is an input, with the values that it had."""
        parts: list[Part] = []
        places: dict[Any, int] = {}

        def add(key: Any, part: Part) -> int:
            if key not in places:
                places[key] = len(parts)
                parts.append(part)
            return places[key]

        def made(tensor: Tensor) -> int:
            if tensor in places:
                return places[tensor]
            source = made(tensor.src[0] or tensor)
            return add(tensor, Step(name(tensor), tensor.op, tensor.params, (source,)))

        name = trace.graph.index.name
        for node in sorted(nodes, key=trace.graph.index.of.__getitem__):
            src: list[int | None] = []
            operands = zip(node.src, node.reads, isolate(trace, node).operands, strict=True)
            for source, owner, values in operands:
                if source is None or values is None:
                    src.append(None)
                elif owner in places and _is_made_of(source, owner):
                    src.append(made(source))
                else:
                    first = root(owner or source)
                    operand = Operand.of(name(first if first.is_leaf else source), values)
                    if (place := trace.store.place(first)) and is_repacked(place):
                        operand = replace(operand, repacked=place.name)
                    src.append(add((owner, source.layout), operand))
            add(node, Step(name(node), node.op, node.params, tuple(src), _in_place(trace, node)))
        return Case(tuple(parts), tuple(_ties(parts)))

    def with_parts(self, new: Mapping[int, Part]) -> "Case":
        return replace(self, parts=tuple(new.get(n, part) for n, part in enumerate(self.parts)))

    def operands(self) -> dict[int, Operand]:
        used = {place for step in self.steps().values() for place in step.src}
        return {n: p for n, p in enumerate(self.parts) if isinstance(p, Operand) and n in used}

    def steps(self) -> dict[int, Step]:
        return {place: part for place, part in enumerate(self.parts) if isinstance(part, Step)}

    def tensors(self) -> dict[int, Tensor]:
        """By place. Raises an Error if an op's shape rule is broken."""
        made = {place: operand.tensor() for place, operand in self.operands().items()}
        for tensor in made.values():
            tensor.layout.check("an input")
        for a, b, axis in self.ties:
            if a in made and b in made and made[a].ne[axis] != made[b].ne[axis]:
                raise Error("Two inputs that were alike would differ.")
        for place, step in self.steps().items():
            sources = [None if source is None else made[source] for source in step.src]
            node = OPS[step.op](*sources, **step.params)
            if step.over is not None:
                if not (target := sources[step.over]) or target.layout[:2] != node.layout[:2]:
                    raise Error("It cannot run in place.")
                node = replace(node, layout=target.layout, over=target.owner)
            node.origin = None
            made[place] = node.named(step.name)
        return made

    def graph(self) -> Graph:
        made = self.tensors()
        nodes = [made[place] for place in self.steps()]
        order = in_order(nodes)
        used = {owner for node in nodes if not node.alias for owner in node.reads}
        outputs = [node for node in nodes if not node.alias and node not in used]
        for tensor in order:
            tensor.origin = None
        leaves = [tensor for tensor in order if tensor.is_leaf]
        graph = graph_of([tensor for tensor in order if not tensor.is_leaf], leaves, outputs)
        kinds = {made[place]: o.repacked for place, o in self.operands().items() if o.repacked}
        return with_values(graph, Repacking(kinds), {})

    def with_indices_in_range(self, before: "Case") -> "Case":
        """Indices that a smaller table has left out of range move to its last free rows.

        Those that were distinct stay so. Those that were out of range `before` stay as they are.
        """
        made, earlier, new = self.tensors(), before.tensors(), {}
        for place, step in self.steps().items():
            bounds = OPS[step.op].indices
            for slot, bound in bounds(made[place]).items() if bounds else ():
                source = step.src[slot] or 0
                if not isinstance(operand := self.parts[source], Operand) or not bounds:
                    continue
                indices = operand.values.numpy()
                if bound <= indices.max(initial=0) < bounds(earlier[place])[slot]:
                    new[source] = operand.holding(_moved_below(indices, bound, step))
        return self.with_parts(new)


class Repacking(Store):
    """Of where tensors lie, it knows only which leaves are in a special kind of buffer."""

    def __init__(
        self, kinds: Mapping[Tensor, str], buffers: Mapping[Tensor, Bytes] | None = None
    ) -> None:
        super().__init__(buffers)
        self.kinds = kinds

    def place(self, tensor: Tensor) -> Place | None:
        return Place(0, self.kinds[tensor], 0) if tensor in self.kinds else None


def _ties(parts: Sequence[Part]) -> Iterator[tuple[int, int, int]]:
    for step in parts:
        if isinstance(step, Step) and step.op not in traits.PRODUCT:
            inputs = {
                n: p.ne for n, p in enumerate(parts) if isinstance(p, Operand) and n in step.src
            }
            for (a, ne), (b, other) in itertools.combinations(inputs.items(), 2):
                if ne[1:] == other[1:] and math.prod(ne[1:]) > 1:
                    yield from ((a, b, axis) for axis in range(4) if ne[axis] == other[axis])


def _moved_below(indices: Any, bound: int, step: Step) -> Any:
    moved = indices.copy()
    for row in moved.reshape(-1, moved.shape[-1]):
        stray = np.unique(row[row >= bound])
        free = np.setdiff1d(np.arange(max(bound - row.size, 0), bound), row)[::-1]
        if len(free) < len(stray) and step.op not in traits.LOOKUP:
            raise Error("There are too few rows for its indices.")
        free = np.resize(free if len(free) else [bound - 1], len(stray))
        row[row >= bound] = free[np.searchsorted(stray, row[row >= bound])]
    return moved


def _is_made_of(source: Tensor, owner: Tensor | None) -> bool:
    """Whether it is the owner, or a chain of views that starts there."""
    while source is not owner:
        if source.alias is not owner or source.opaque or not source.src or not source.src[0]:
            return False
        source = source.src[0]
    return True


def _in_place(trace: Trace, node: Tensor) -> int | None:
    """The slot that it wrote over: because the program said so, or by the allocator's choice."""
    if (slot := overwritten_slot(node)) is not None or node.op in traits.WRITE:
        return slot
    own = trace.store.place(node)
    for slot, source in enumerate(node.src):
        is_alike = source and source.layout[:3] == node.layout[:3]
        if source and is_alike and own and trace.store.place(source) == own:
            return slot
    return None
