"""Recomputes the segments between checkpoints in f64. No recorded result is read."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis import identity, topology
from ggnb._analysis.identity import Key
from ggnb._backends.reference import NumPy, evaluate
from ggnb._core import Array, Error, Tensor, Trace
from ggnb._diagnose.compare.buffers import Buffer, Overlay, read, written
from ggnb.ops import _traits as traits

Operands = list[Any]  # by slot: four-axis arrays, or None
Rule = Callable[[Tensor, Operands], Array]
Edit = Callable[[Rule, "Replay", Tensor, Operands], Array]  # computes in place of the rule
Edits = Mapping[Tensor, Sequence[Edit]]


def formula(node: Tensor, operands: Operands, float: Any = np.float64) -> Array:
    """What a node computes; of a scatter, only the new rows."""
    if node.op in traits.SCATTER:
        return np.asarray(operands[0])
    large = node.op in traits.PRODUCT or node.op in traits.LOOKUP  # they convert piece by piece
    arrays = [
        x if x is None or x.dtype.kind == "i" or (large and not slot) else x.astype(float)
        for slot, x in enumerate(operands)
    ]
    result = evaluate(node, arrays, NumPy("none", float))
    return result.astype(np.int64) if node.layout.type.integer else result


class Tokens(NamedTuple):
    """What is known of each row of a batch. -1 stands for none."""

    rows: Array  # the reference's
    positions: Array  # the right ones
    keys: Mapping[Tensor | None, Sequence[Array]]  # by mask: each column's position in its sequence


class Replay:
    """One evaluation, with some values replaced and some nodes edited."""

    def __init__(self, trace: Trace, tokens: Tokens | None = None, part: int = 0) -> None:
        self.trace, self.graph, self.tokens = trace, trace.graph, tokens
        self.keys = identity.keys_in(self.graph, part)
        self.tensors = {key: tensor for tensor, key in self.keys.items()}
        self.name, self.index = self.graph.index.name, self.graph.index.of
        # In place of the trace's own leaves, or checkpoints that are fetched only if needed.
        self.leaves: dict[Tensor, Callable[[], Buffer]] = {}
        self.noise: dict[Tensor, float] = {}  # the NMSE of leaves that are not exact
        self.fixed: dict[Tensor, Array] = {}  # the checkpoints: given, not computed
        self.edits: dict[Tensor, list[Edit]] = {}
        self.for_rows: dict[Tensor, Callable[[Array], Array]] = {}  # checkpoints, for other tokens
        # Leaves that the graph's own nodes have made, under edits and `through`; None if unchanged.
        self.edited: dict[Tensor, Callable[[Edits, Collection[Tensor]], Buffer | None]] = {}

    def positions(self, count: int) -> Array:
        """Of `count` tokens: the batch's, if it has so many."""
        if self.tokens is None or len(self.tokens.positions) != count:
            return np.arange(count)
        return self.tokens.positions

    def give(self, leaf: Tensor, buffer: Buffer) -> None:
        self.leaves[leaf] = lambda: buffer

    def given(self, owner: Tensor) -> Buffer:
        if owner in self.fixed:
            return self.fixed[owner]
        return self.leaves[owner]() if owner in self.leaves else owner

    def value(self, tensor: Tensor) -> Array:
        """What the consumers of `tensor` see."""
        owner = tensor.owner
        known = owner.is_leaf or owner in self.fixed
        buffer = self.given(owner) if known else Segment(self, owner).run()
        return read(self.trace.store, buffer, tensor.layout)

    def rule(self, edits: Sequence[Edit], float: Any = np.float64) -> Rule:
        """A node's formula, under these edits."""
        rule: Rule = functools.partial(formula, float=float)
        for edit in reversed(edits):
            rule = functools.partial(edit, rule, self)
        return rule

    def state(self, but: Collection[Tensor] = ()) -> dict[Key, Buffer]:
        """What the evaluation leaves in its caches."""
        caches = topology.caches(self.graph).items()
        segments = {leaf: Segment(self, last) for leaf, last in caches if leaf not in but}
        return {self.keys[leaf]: s.run() for leaf, s in segments.items() if not s.obstacle}

    def resume(self, state: Mapping[Key, Buffer]) -> None:
        for key, buffer in state.items():
            if leaf := self.tensors.get(key):
                if isinstance(buffer, Overlay) and isinstance(buffer.base, Tensor):
                    buffer = buffer._replace(base=leaf)
                self.give(leaf, buffer)


class Segment:
    """The nodes between `target` and the leaves and checkpoints before it, but for `through`."""

    def __init__(self, replay: Replay, target: Tensor, through: Collection[Tensor] = ()) -> None:
        self.replay, self.target, self.through = replay, target, through
        found, edge, stack = {target}, set(), [target]
        while stack:
            for owner in topology.inputs_of(stack.pop()):
                given = owner in replay.fixed or owner in replay.leaves
                if owner.is_leaf or (given and owner not in through):
                    edge.add(owner)
                elif owner not in found:
                    found.add(owner)
                    stack.append(owner)
        self.nodes = sorted(found, key=replay.index.__getitem__)
        self.edge = sorted(edge, key=replay.index.__getitem__)  # what it starts from
        self.buffers: dict[Tensor, Buffer] = {}
        self._operands: dict[Tensor, Operands] = {}

    @property
    def obstacle(self) -> str | None:
        """Why the segment cannot be replayed."""
        for node in self.nodes:
            if node.opaque:
                return f"it lies beside a {node.op} that ggnb cannot compute: {node.opaque}"
        store, given = self.replay.trace.store, self.replay.leaves
        for leaf in (owner for owner in self.edge if owner.is_leaf and owner not in given):
            if not store.has(leaf) or leaf.layout.type.id < 0:
                return "it needs a weight or input whose values are not known"
        return None

    def run(self, edits: Edits | None = None, float: Any = np.float64) -> Buffer:
        """The target's buffer. After the first run, only what `edits` reach is computed again."""
        if not self.buffers:
            buffers = {owner: self.replay.given(owner) for owner in self.edge}
            for node in self.nodes:
                self._operands[node] = self._read(node, buffers, buffers)
                buffers[node] = self._compute(node, self._operands[node], buffers, (), np.float64)
            self.buffers = buffers
        if not edits and float is np.float64:
            return self.buffers[self.target]
        buffers, changed = dict(self.buffers), set[Tensor]()
        for leaf in self.replay.edited.keys() & self.edge:
            if edits and (buffer := self.replay.edited[leaf](edits, self.through)) is not None:
                buffers[leaf] = buffer
                changed.add(leaf)
        for node in self.nodes:
            if not edits or node in edits or changed.intersection(topology.inputs_of(node)):
                operands, own = self._read(node, buffers, changed), (edits or {}).get(node, ())
                buffers[node] = self._compute(node, operands, buffers, own, float)
                changed.add(node)
        return buffers[self.target]

    def result(self, edits: Edits | None = None, float: Any = np.float64) -> Array:
        """The target's values, flat."""
        return read(self.replay.trace.store, self.run(edits, float), self.target.layout).reshape(-1)

    def attempt(self) -> Array | None:
        """The result, if it can be had."""
        try:
            return None if self.obstacle else self.result()
        except Error:
            return None

    def operands(self, node: Tensor) -> Operands:
        self.run()
        return self._operands[node]

    def _read(self, node: Tensor, buffers: Mapping[Any, Buffer], new: Collection[Any]) -> Operands:
        operands = list(self._operands.get(node) or [None] * len(node.src))
        for slot in topology.read_slots(node):
            if (owner := node.reads[slot]) in new and (source := node.src[slot]):
                operands[slot] = read(self.replay.trace.store, buffers[owner], source.layout)
        return operands

    def _compute(
        self, node: Tensor, operands: Operands, buffers: Any, edits: Sequence[Edit], float: Any
    ) -> Buffer:
        rule = self.replay.rule([*self.replay.edits.get(node, ()), *edits], float)
        values = rule(node, list(operands)).reshape(-1)
        if topology.is_dense(node):
            return values
        rows = operands[1][0] if node.op in traits.SCATTER else None
        return written(buffers.get(node.over), node.layout, values, rows)
