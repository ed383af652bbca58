"""One node with its real operands, apart from its graph."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggnb._backends.plan import Options, Plan
from ggnb._backends.run import execute
from ggnb._core import LEAF, Error, Graph, Layout, Strided, Tensor, Trace, as_bytes, four
from ggnb._core.types import Array, ElementType, type_of_dtype
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS
from ggnb.ops._rules import no_quantiser

_SPARSE = 2**20  # bytes between an operand's elements that are not worth handing to a backend


@dataclass(frozen=True, eq=False)
class Isolated:
    """An op, its parameters and its operands by slot. The operands keep their strides."""

    op: str
    params: Mapping[str, Any]
    operands: tuple[Strided | None, ...]
    unrounded: Array | None = None  # what an operand was before it was rounded to 8-bit codes
    searched: ElementType | None = None  # the result's type, if ggnb has no quantiser for it

    def __getitem__(self, slot: int) -> Strided:
        operand = self.operands[slot]
        assert operand is not None
        return operand

    def get(self, slot: int) -> Strided | None:
        return self.operands[slot] if slot < len(self.operands) else None

    def with_operands(self, new: Mapping[int, Strided | Array]) -> "Isolated":
        """The node with other operands in some slots. An array's dtype gives its type."""
        slots = dict(enumerate(self.operands))
        slots |= {i: x if isinstance(x, Strided) else dense(x) for i, x in new.items()}
        return replace(self, operands=tuple(slots.get(i) for i in range(max(slots) + 1)))

    def leaves(self) -> tuple[Tensor | None, ...]:
        return tuple(leaf_of(x) if x else None for x in self.operands)

    def graph(self) -> Graph:
        """A graph of this one node, over leaves that hold its operands."""
        node = self.unquantised()
        return Graph(OPS[self.op](*node.leaves(), **node.params))

    def unquantised(self) -> "Isolated":
        """If its result's type is `searched`, the node that gives that result's source in f32."""
        if not self.searched:
            return self
        slots = (
            slot for slot, x in enumerate(self.operands) if x and x.layout.type == self.searched
        )
        node = self.with_operands({slot: self[slot].numpy() for slot in slots})
        return (
            replace(node, params={**self.params, "type": "f32"}) if "type" in self.params else node
        )

    def compute(self, backend: str = "reference", rounding: str = "ggml") -> Strided:
        """The node's result. Nodes that differ only in their operands' values share a plan."""
        plain = self.unquantised()
        operands = [_packed(x) if x else None for x in plain.operands]
        layouts = tuple(x.layout if x else None for x in operands)
        plan = _plan(self.op, tuple(plain.params.items()), layouts)
        (node,) = plan.steps
        buffers = {leaf: x.buffer for leaf, x in zip(node.src, operands, strict=False) if x}
        given = [buffers[leaf] for leaf in plan.given]
        return execute(backend, plan, given, Options(rounding)).strided(node)


def isolate(trace: Trace, node: Tensor) -> Isolated:
    """`node` with the operands that it saw; an Error with the bare reason if it cannot be had."""
    if node.opaque or node.op not in OPS:
        raise Error(node.opaque or "ggnb does not know this op")
    return Isolated(node.op, node.params, operands_of(trace, node))


def isolate_searched(trace: Trace, node: Tensor) -> Isolated:
    """`isolate` for a node that is opaque because ggnb cannot quantise to its type."""
    type = node.layout.type
    if node.op not in OPS or node.opaque != no_quantiser(type).removesuffix("."):
        return isolate(trace, node)
    alone = Isolated(node.op, node.params, operands_of(trace, node), searched=type)
    if alone.graph()[-1].ne != node.ne:
        raise Error(node.opaque)
    return alone if node.op in traits.SCATTER else alone.unquantised()  # a cache is cut down first


def operands_of(trace: Trace, node: Tensor) -> tuple[Strided | None, ...]:
    operands = []
    for slot, (source, owner) in enumerate(zip(node.src, node.reads, strict=True)):
        operand = trace.store.operand(node, slot)
        if source is not None and owner is not None and operand is None:
            overwritten = node.op in traits.COPY and slot == OPS[node.op].writes
            if source.layout.size and not overwritten:
                raise Error(f"an input has no values: {trace.store.why_missing(owner)}")
            blank = Layout.dense(source.layout.type, source.ne)
            operand = Strided(np.zeros(blank.end, np.uint8), blank)
        operands.append(operand)
    return tuple(operands)


def dense(elements: Array, type: ElementType | None = None) -> Strided:
    """Stored elements as a contiguous tensor. Only blocks need their `type` given."""
    type = type or type_of_dtype(elements.dtype)
    assert type is not None
    ne = elements.shape[::-1]
    if type.quantised:
        ne = (ne[1] * type.block, *ne[2:])
    return Strided(as_bytes(elements), Layout.dense(type, ne))


def part(tensor: Strided, axis: int, start: int, stop: int) -> Strided:
    """A range along one of ggml's axes, without a copy. On axis 0, only for plain types."""
    type, ne, nb, offset = tensor.layout
    shorter = four([*ne[:axis], min(stop, ne[axis]) - start, *ne[axis + 1 :]])
    return Strided(tensor.buffer, Layout(type, shorter, nb, offset + start * nb[axis]))


def leaf_of(values: Strided) -> Tensor:
    buffer, layout = _packed(values)
    return Tensor(LEAF, layout, data=lambda: buffer)


def _packed(operand: Strided) -> Strided:
    """The same values, in a buffer that holds little else."""
    buffer, layout = operand
    span = layout.end - layout.offset
    if span > _SPARSE and span > 2 * Layout.dense(layout.type, layout.ne).end + _SPARSE:
        return dense(operand.elements(), layout.type)
    return Strided(buffer[layout.offset : layout.end], layout._replace(offset=0))


@functools.lru_cache(maxsize=512)
def _plan(op: str, params: tuple[Any, ...], layouts: tuple[Layout | None, ...]) -> Plan:
    node = OPS[op](*(Tensor(LEAF, x) if x else None for x in layouts), **dict(params))
    return Plan.of(Graph(node), {node}, ())


def on_gpu(node: Tensor) -> bool:
    """Whether the node was recorded on anything but ggml's CPU and BLAS backends."""
    return not (node.backend or "CPU").upper().startswith(("CPU", "BLAS"))
