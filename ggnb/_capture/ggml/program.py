"""A plan's pure graph as the tensors of a ggml graph, which writes in place."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ggnb._backends.plan import Plan
from ggnb._core import LEAF, Layout, Tensor
from ggnb._core.memory import Place
from ggnb._core.tensor import buffers_used
from ggnb.ops import _traits as traits
from ggnb.ops._copies import CONT, DUP
from ggnb.ops._op import OPS
from ggnb.ops._params import encode
from ggnb.ops._releases import must_be_contiguous, op_params
from ggnb.ops._views import VIEW

Places = Callable[[Tensor], Place | None]

_INPUT, _OUTPUT = 1, 2  # GGML_TENSOR_FLAG_*


@dataclass(eq=False)
class Made:
    """One tensor of ggml's. A leaf holds the buffer of `tensor`, and a node computes it."""

    op: str
    layout: Layout
    name: str
    src: list["Made | None"] = field(default_factory=list)
    _: KW_ONLY
    view_src: "Made | None" = None
    tensor: Tensor | None = None  # None for a view or a copy that the graph does not have

    @property
    def root(self) -> "Made":
        return self.view_src or self

    @property
    def computes(self) -> bool:
        return self.op != LEAF and self.op not in traits.VIEW


class Program:
    """The nodes keep their order, and the views between them, since backends fuse by both.

    `place` knows where a recorded program had the leaves, if the graph's own store does not.
    """

    def __init__(
        self, plan: Plan, place: Places | None = None, *, whole_caches: bool = False
    ) -> None:
        self.plan, self.outputs = plan, plan.graph.outputs
        self.place = place or plan.graph.store.place
        self.leaves: list[Made] = []
        self.nodes: list[Made] = []
        self.made: dict[Tensor, Made] = {}
        self.memory: dict[Tensor, Made] = {}  # for each owner, the root that holds its buffer
        self._last_use = {owner: node for node in plan.steps for owner in buffers_used(node)}
        written = {node.over for node in plan.steps}
        for owner in filter(self._last_use.__contains__, plan.given):
            self.memory[owner] = self._leaf(owner)
            if self.memory[owner].layout == owner.layout:
                self.made[owner] = self.memory[owner]
            if whole_caches and owner in written:  # the recorder saves only what some node views
                leaf = self.memory[owner]
                self._add(Made(VIEW.name, leaf.layout, leaf.name, [leaf], view_src=leaf))
        steps, views = set(plan.steps), _views_used(plan)
        for node in plan.graph.nodes:
            if node in steps:
                self._step(node)
            elif node in views and node.alias in self.memory and not node.is_leaf:
                self._view(node, self.memory[node.owner])
        self.repacked = self._find_repacked()
        self.tensors = [*self.leaves, *self.nodes]
        self.number = {made: number for number, made in enumerate(self.tensors)}

    def unchanging(self) -> list[Made]:
        """The leaves that no node may write to. An optimiser's step updates its moments too."""
        written = {made.root for made in self.nodes if made.computes}
        steps = (made for made in self.nodes if made.op in traits.UPDATE)
        written |= {source.root for step in steps for source in step.src if source}
        return [leaf for leaf in self.leaves if leaf not in written]

    def _leaf(self, owner: Tensor) -> Made:
        type, ne, _, _ = layout = owner.layout
        if layout != Layout.dense(type, ne) or layout.end != owner.capacity:
            layout = Layout.dense(type, [-(-owner.capacity // type.size) * type.block])
        self.leaves.append(Made(LEAF, layout, self.plan.graph.index.name(owner), tensor=owner))
        return self.leaves[-1]

    def _find_repacked(self) -> dict[Made, tuple[str, list[Made]]]:
        """The leaves that the recorded program had repacked: the kind of buffer, and the users."""
        users: dict[Made | None, list[Made]] = {}
        for node in self.nodes:
            for source in node.src:
                users.setdefault(source, []).append(node)
        return {
            leaf: (place.name, users[leaf])
            for leaf in self.leaves
            if leaf.tensor and leaf in users and (place := self.place(leaf.tensor))
            if is_repacked(place)
            if all(user.computes and leaf not in user.src[1:] for user in users[leaf])
        }

    def _add(self, made: Made) -> Made:
        self.nodes.append(made)
        return made

    def _operand(self, source: Tensor, root: Made) -> Made:
        """The layout of `source` in the memory of `root`."""
        if (made := self.made.get(source)) is None or made.root is not root:
            name = self.plan.graph.index.name(source)
            made = self._add(Made(VIEW.name, source.layout, name, [root], view_src=root))
            self.made[source] = made
        return made

    def _view(self, node: Tensor, root: Made) -> None:
        source = node.src[0] if node.src else None
        if source is None or node.opaque or node.reads[0] is not node.alias:
            self._operand(node, root)
            return
        name, src = self.plan.graph.index.name(node), self._operand(source, root)
        made = Made(node.op, node.layout, name, [src], view_src=root, tensor=node)
        self.made[node] = self._add(made)

    def _step(self, node: Tensor) -> None:
        name = self.plan.graph.index.name(node)
        target = self._target(node, node.over) if node.over else None
        src: list[Made | None] = []
        for slot, (source, owner) in enumerate(zip(node.src, node.reads, strict=True)):
            if source is None or owner is None:
                src.append(None)
                continue
            operand = self._operand(source, (owner is node.over and target) or self.memory[owner])
            is_refused = must_be_contiguous(node.op, slot) and not source.layout.contiguous
            if is_refused and node.backend is None:  # a recorded node has met its constructor
                dense = Layout.dense(source.layout.type, source.ne)
                operand = self._add(Made(CONT.name, dense, f"{operand.name} (cont)", [operand]))
            src.append(operand)
        made = self._add(Made(node.op, node.layout, name, src, view_src=target, tensor=node))
        self.made[node], self.memory[node] = made, made.root

    def _target(self, node: Tensor, over: Tensor) -> Made:
        """Where a write goes: into a copy, if a later node needs the version before it."""
        root = self.memory[over]
        if self._last_use[over] is node:
            return root
        if over in self.plan.given:
            return self._leaf(over)
        return self._add(Made(DUP.name, root.layout, f"{root.name} (copy)", [root]))

    def specs(self, keys: dict[Made, Any] | None = None) -> list[dict[str, Any]]:
        """The tensors as the child takes them. A leaf with a key stays there, as a weight."""
        return [self._spec(made, (keys or {}).get(made)) for made in self.tensors]

    def _spec(self, made: Made, key: Any) -> dict[str, Any]:
        type, ne, nb, offset = made.layout
        src = [source and self.number[source] for source in made.src]
        tensor, variant = made.tensor, OPS[made.op].variant if made.op != LEAF else None
        raw = encode(VIEW, {"offset": offset}) if made.op == VIEW.name else b""
        if tensor and made.op != LEAF:
            raw = op_params(tensor)
        # A cast names itself as its destination.
        is_cast = made.op in traits.COPY and OPS[made.op].writes == len(src)
        flags = _INPUT if tensor and made.op == LEAF and "input" in tensor.flags else 0
        if tensor and made.op != LEAF and ("output" in tensor.flags or tensor in self.outputs):
            flags = _OUTPUT
        kind, users = self.repacked.get(made, (None, ()))
        return {
            "name": made.name.encode(errors="replace"),
            "op": made.op,
            "family": variant and variant[0],
            "type": (type.name, type.block, type.size),
            "ne": tuple(map(int, ne)),
            "nb": tuple(map(int, nb)),
            "op_params": raw,
            "src": [*src, self.number[made]] if is_cast else src,
            "operands": len(src),
            "view": made.view_src and self.number[made.view_src],
            "offset": int(offset),
            "flags": flags,
            "computes": made.computes,
            "key": key,
            "repacking": kind and (kind, [self.number[user] for user in users]),
        }


def is_repacked(place: Place | None) -> bool:
    """Whether it is in a buffer whose weights have another layout, and kernels of their own."""
    return place is not None and bool(re.fullmatch("CPU_(?!Mapped).*|AMX", place.name))


def _views_used(plan: Plan) -> set[Tensor]:
    found: set[Tensor] = set()
    waiting = [source for node in plan.steps for source in node.src]
    while waiting:
        if (source := waiting.pop()) and source.alias and source not in found:
            found.add(source)
            waiting += source.src
    return found
