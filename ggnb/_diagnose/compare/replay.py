"""Recomputes parts of a graph in f64, from values that come from somewhere else.

Nothing is rounded to a node's type, and no recorded result is read. A buffer is a flat array of
numbers. A write into a cache is kept as an overlay, so its cost does not grow with the context.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ggnb._backends.reference import NumPy, evaluate
from ggnb._core.errors import Error
from ggnb._core.layout import Layout
from ggnb._core.strided import Strided
from ggnb._core.tensor import Tensor, dependencies
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

Key = tuple[str, str, int]  # name, op and occurrence: a tensor's identity across evaluations
Operands = list[Any]  # by slot: four-axis arrays, or None
Rule = Callable[[Tensor, Operands], Array]
Edit = Callable[[Rule, "Replay"], Rule]  # makes a node compute something else
Edits = Mapping[Tensor, Sequence[Edit]]

TRANSFERS = traits.COPY | {"SET_ROWS"}  # these only move values


class Overlay(NamedTuple):
    """A leaf's or an array's elements, but for those at `places`. Later places prevail."""

    base: Tensor | Array
    places: Array
    values: Array


Buffer = Array | Overlay | Tensor  # a Tensor stands for a leaf as the trace has it


def keys_of(trace: Trace) -> dict[Tensor, Key]:
    seen: Counter[tuple[str, str]] = Counter()
    keys = {}
    for tensor, name in zip(trace.graph, trace.graph.index.names, strict=True):
        keys[tensor] = (name, tensor.op, seen[name, tensor.op])
        seen[name, tensor.op] += 1
    return keys


def computed(trace: Trace) -> list[Tensor]:
    """The nodes that did something, views included."""
    nodes = (node for node in trace.graph.nodes if not node.is_leaf and node.layout.size)
    return [node for node in nodes if "skipped" not in node.flags]


def with_views(covered: set[Tensor], nodes: list[Tensor]) -> set[Tensor]:
    """The covered nodes, and the views through which they read or are read."""
    found = set(covered)
    for node in nodes[::-1]:
        if node in found:
            found.update(source for source in dependencies(node) if source.alias)
        elif node.alias in covered:
            found.add(node)
    return found


def root(owner: Tensor) -> Tensor:
    """The first version of a buffer."""
    while owner.over:
        owner = owner.over
    return owner


def is_dense(node: Tensor) -> bool:
    """Whether the node's result is its whole buffer, in order."""
    whole = node.layout.contiguous and not node.layout.offset and node.layout.end == node.capacity
    return whole and node.op != "SET_ROWS"


def inputs_of(node: Tensor) -> list[Tensor]:
    """The owners of the buffers that a node's result depends on."""
    owners = [owner for slot, owner in enumerate(node.reads) if slot != _written_slot(node)]
    return [owner for owner in (*owners, None if is_dense(node) else node.over) if owner]


def laid_out(flat: Array, layout: Layout) -> Array:
    """The view of `flat` that `layout` describes."""
    start, steps = _in_elements(layout)
    if layout.contiguous:
        return flat[start : start + layout.size].reshape(layout.ne[::-1])
    return as_strided(flat[start:], layout.ne[::-1], [step * flat.strides[0] for step in steps])


class Replay:
    """One evaluation, with some values replaced and some nodes edited.

    start, count: where the evaluation's tokens lie in their sequence, if it has any.
    """

    def __init__(self, trace: Trace, start: int = 0, count: int | None = None) -> None:
        self.trace, self.graph, self.start, self.count = trace, trace.graph, start, count
        self.keys = keys_of(trace)
        self.tensors = {key: tensor for tensor, key in self.keys.items()}
        self.leaves: dict[Tensor, Callable[[], Buffer]] = {}  # in place of the trace's own
        self.noise: dict[Tensor, float] = {}  # the NMSE of leaves that are not exact
        self.fixed: dict[Tensor, Array] = {}  # nodes whose buffers are given, not computed
        self.edits: dict[Tensor, list[Edit]] = {}

    @functools.cached_property
    def places(self) -> dict[Tensor, float]:
        """Execution order, in which a leaf comes just before its first use."""
        places: dict[Tensor, float] = {}
        for index, node in enumerate(self.graph.nodes):
            for owner in filter(None, node.reads):
                places.setdefault(owner, index - 0.5)
            if not node.is_leaf:
                places[node] = index
        return places

    @functools.cached_property
    def by_op(self) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {}
        for node in computed(self.trace):
            found.setdefault(node.op, []).append(node)
        return found

    def name(self, tensor: Tensor) -> str:
        return self.keys[tensor][0]

    def value(self, tensor: Tensor) -> Array:
        """What the consumers of `tensor` see."""
        owner = tensor.owner
        given = owner.is_leaf or owner in self.fixed
        return self.read(self.given(owner) if given else Stretch(self, owner).run(), tensor.layout)

    def given(self, owner: Tensor) -> Buffer:
        if owner in self.fixed:
            return self.fixed[owner]
        return self.leaves[owner]() if owner in self.leaves else owner

    def read(self, buffer: Buffer, layout: Layout) -> Array:
        if isinstance(buffer, Tensor):
            return Strided(self.trace.store.buffer(buffer), layout).numpy()
        if not isinstance(buffer, Overlay):
            return laid_out(buffer, layout)
        # Unwritten cells may hold anything. They are masked, but 0 × NaN would still be NaN.
        base = self.read(buffer.base, layout)
        result = np.where(np.isfinite(base), base, 0).astype(float)
        start, steps = _in_elements(layout)
        rest, index = buffer.places - start, [np.zeros(len(buffer.places), int)] * 4
        inside = rest >= 0
        for axis in sorted(range(4), key=lambda axis: -steps[axis]):
            if result.shape[axis] > 1 and steps[axis]:
                index[axis], rest = np.divmod(rest, steps[axis])
                inside &= index[axis] < result.shape[axis]
        inside &= rest == 0
        result[tuple(i[inside] for i in index)] = buffer.values[inside]
        return result

    def rule(self, edits: Sequence[Edit], float: Any = np.float64) -> Rule:
        """A node's formula, under these edits."""

        def plain(node: Tensor, operands: Operands) -> Array:
            if node.op == "SET_ROWS":
                return np.asarray(operands[0])
            large = node.op in (*traits.PRODUCT, "GET_ROWS")  # these convert slot 0 piece by piece
            arrays = [
                x if x is None or x.dtype.kind == "i" or (large and not slot) else x.astype(float)
                for slot, x in enumerate(operands)
            ]
            result = evaluate(node, arrays, NumPy("none", float))
            return result.astype(np.int64) if node.layout.type.integer else result

        rule: Rule = plain
        for edit in reversed(edits):
            rule = edit(rule, self)
        return rule

    def state(self) -> dict[Key, Buffer]:
        """What the evaluation leaves in its caches."""
        last = {root(node): node for node in computed(self.trace) if node.over}
        kept: dict[Key, Buffer] = {}
        for leaf, node in last.items():
            stretch = Stretch(self, node) if leaf.is_leaf and "input" not in leaf.flags else None
            if stretch and not stretch.obstacle:
                kept[self.keys[leaf]] = stretch.run()
        return kept

    def resume(self, state: Mapping[Key, Buffer]) -> None:
        for key, buffer in state.items():
            if leaf := self.tensors.get(key):
                if isinstance(buffer, Overlay) and isinstance(buffer.base, Tensor):
                    buffer = buffer._replace(base=leaf)
                self.leaves[leaf] = lambda buffer=buffer: buffer  # type: ignore[misc]


class Stretch:
    """The nodes between `target` and the leaves and fixed nodes before it, but for `through`."""

    def __init__(self, replay: Replay, target: Tensor, through: Collection[Tensor] = ()) -> None:
        self.replay, self.target = replay, target
        found, edge, stack = {target}, set(), [target]
        while stack:
            for owner in inputs_of(stack.pop()):
                if owner.is_leaf or (owner in replay.fixed and owner not in through):
                    edge.add(owner)
                elif owner not in found:
                    found.add(owner)
                    stack.append(owner)
        self.nodes = sorted(found, key=replay.graph.index.of.__getitem__)
        self.edge = sorted(edge, key=replay.graph.index.of.__getitem__)
        self.buffers: dict[Tensor, Buffer] = {}
        self._operands: dict[Tensor, Operands] = {}

    @property
    def obstacle(self) -> str | None:
        """Why the stretch cannot be replayed."""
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
            self.buffers = {owner: self.replay.given(owner) for owner in self.edge}
            for node in self.nodes:
                self._operands[node] = self._read(node, self.buffers)
                self.buffers[node] = self._compute(node, self._operands[node], self.buffers, ())
        if not edits and float is np.float64:
            return self.buffers[self.target]
        buffers, changed = dict(self.buffers), set[Tensor]()
        for node in self.nodes:
            if not edits or node in edits or changed.intersection(inputs_of(node)):
                operands = self._read(node, buffers, changed)
                buffers[node] = self._compute(
                    node, operands, buffers, (edits or {}).get(node, ()), float
                )
                changed.add(node)
        return buffers[self.target]

    def result(self, edits: Edits | None = None, float: Any = np.float64) -> Array:
        """The target's values, flat."""
        return self.replay.read(self.run(edits, float), self.target.layout).reshape(-1)

    def operands(self, node: Tensor) -> Operands:
        self.run()
        return self._operands[node]

    def _read(
        self, node: Tensor, buffers: Mapping[Tensor, Buffer], only: Collection[Tensor] | None = None
    ) -> Operands:
        operands: Operands = []
        for slot, (source, owner) in enumerate(zip(node.src, node.reads, strict=True)):
            if source is None or owner is None or slot == _written_slot(node):
                operands.append(None)
            elif only is None or owner in only:
                operands.append(self.replay.read(buffers[owner], source.layout))
            else:
                operands.append(self._operands[node][slot])
        return operands

    def _compute(
        self,
        node: Tensor,
        operands: Operands,
        buffers: Mapping[Tensor, Buffer],
        edits: Sequence[Edit],
        float: Any = np.float64,
    ) -> Buffer:
        rule = self.replay.rule([*self.replay.edits.get(node, ()), *edits], float)
        values = rule(node, list(operands)).reshape(-1)
        if is_dense(node):
            return values
        index = [np.arange(n) for n in node.ne[::-1]]
        grid = list(np.ix_(*index))
        if node.op == "SET_ROWS":
            rows = operands[1][0]
            if rows.size and not 0 <= rows.min() <= rows.max() < node.ne[1]:
                raise Error(f"SET_ROWS got an index outside its {node.ne[1]} rows.")
            grid[2] = rows[np.ix_(index[0] % rows.shape[0], index[1] % rows.shape[1])][..., None]
        start, steps = _in_elements(node.layout)
        places = np.ravel(start + sum(i * step for i, step in zip(grid, steps, strict=True)))
        base = buffers[node.over] if node.over else np.zeros(places.max(initial=0) + 1)
        if not isinstance(base, Overlay):
            return Overlay(base, places, values)
        stay = ~np.isin(base.places, places)
        return Overlay(
            base.base, np.r_[base.places[stay], places], np.r_[base.values[stay], values]
        )


def _written_slot(node: Tensor) -> int | None:
    return OPS[node.op].writes if node.op in OPS else None


def _in_elements(layout: Layout) -> tuple[int, list[int]]:
    """The offset, and the strides in NumPy's axis order, counted in elements."""
    block, size = layout.type.block, layout.type.size
    steps = [nb // size * (block if axis else 1) for axis, nb in enumerate(layout.nb)]
    return layout.offset // size * block, steps[::-1]
