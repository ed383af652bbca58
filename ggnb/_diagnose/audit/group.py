"""Whether nodes that ran in one go gave what their inputs give.

A fused kernel never shows its intermediate results. So they are recomputed, and may each be off by
their own node's limit. How far that moves the group's results is measured, by moving them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._core import Array, Bytes, Error, Layout, Strided, Tensor, Trace, per_graph
from ggnb._core.graph import Graph
from ggnb._core.rerun import Group, lay_over
from ggnb._diagnose.audit.arithmetic import Arithmetic, Setting, legitimate
from ggnb._diagnose.audit.limits import Case, last_place, limits
from ggnb._diagnose.isolate import Isolated, dense
from ggnb._diagnose.pieces import distinct_rows, pieces
from ggnb._formats.ggtrace.sparse import zeros
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS
from ggnb.ops._sorting import TOP_K

# Each is tried in both directions. A near tie between two values flips in half of them, so one in
# 2^8 is missed; a tie in a quantiser always flips.
_PROBES = 8
_MARGIN = 2  # on the largest move that the probes have seen, which is only a sample
_SEED = 0


class Mismatch(NamedTuple):
    """A result that is beyond its limit."""

    node: Tensor
    wrong: int  # elements
    size: int
    nmse: float
    actual: float  # the worst element
    expected: float


class _Step(NamedTuple):
    """One node, recomputed. Arrays are in f64, with four axes."""

    node: Isolated
    where: Any  # which of the node's elements these are
    values: Array
    limit: Array


class Replay:
    """A group with the operands that it really had."""

    def __init__(self, trace: Trace, group: Group, setting: Setting, backend: str) -> None:
        self.trace, self.group, self.setting, self.backend = trace, group, setting, backend
        self.memory: dict[Tensor, Bytes] = {}  # by root, as it was before the group
        for root, excerpt in reversed(group.operands):
            if root not in self.memory:
                self.memory[root] = zeros(root.capacity)
            lay_over(self.memory[root], excerpt)
        self._needed = {owner for node in group.nodes for owner in node.reads if owner}
        self._arithmetics = 1  # the most that are legitimate for any node

    def has_stepped_results(self) -> bool:
        return all(
            self.trace.store.has(node)
            and all(
                np.array_equal(self.trace.store.buffer(node)[start : start + len(part)], part)
                for start, part in excerpt()
            )
            for node, excerpt in self.group.results.items()
        )

    def has_stepped_operands(self) -> bool:
        """True also of those that the stepped run did not keep."""
        for node in self.group.nodes:
            for slot, owner in enumerate(node.reads):
                stepped = self.trace.store.operand(node, slot)
                if not stepped or not owner or owner in self.group.nodes:
                    continue
                if _root(owner) not in self.memory or _is_destination(node, slot):
                    continue
                real = Strided(self.memory[_root(owner)], stepped.layout)
                if real.elements().tobytes() != stepped.elements().tobytes():
                    return False
        return True

    def mismatch(self, likely: Mapping[Tensor, Arithmetic], thorough: bool) -> Mismatch | None:
        """None if some arithmetic gives the results. An Error says why there is no telling.

        Unless `thorough`, only the `likely` arithmetics are tried, and with one probe.
        """
        steps = self._compute(likely, 0, full_limits=False)
        if not self._compare(steps, {}):
            return None
        misses = []
        for level in range(self._arithmetics + 1 if thorough else 1):
            chosen, number = ({}, level - 1) if level else (likely, 0)
            if not (miss := self._probe(chosen, number, _PROBES if thorough else 1)):
                return None
            misses.append(miss)
        _refuse_undefined(steps)
        return min(misses, key=lambda miss: miss.wrong)

    def _probe(
        self, chosen: Mapping[Tensor, Arithmetic], number: int, probes: int
    ) -> Mismatch | None:
        steps = self._compute(chosen, number, full_limits=True)
        slack = {node: np.zeros_like(steps[node].values) for node in self.group.results}
        random = np.random.default_rng(_SEED)
        for _ in range(probes):
            if not self._compare(steps, slack):
                return None
            moves = {
                node: step.limit * random.choice((-1.0, 1.0), step.limit.shape)
                for node, step in steps.items()
                if node in self._needed
            }
            for way in (moves, {node: -move for node, move in moves.items()}):
                moved = self._compute(chosen, number, full_limits=False, moves=way)
                for node, old in slack.items():
                    change = np.abs(moved[node].values - steps[node].values)
                    if node.layout.type.integer:
                        change[change > 0] = math.inf
                    np.fmax(old, _MARGIN * change, out=old)
        return self._compare(steps, slack)

    def _compute(
        self,
        chosen: Mapping[Tensor, Arithmetic],
        number: int,
        full_limits: bool,
        moves: Mapping[Tensor, Array] | None = None,
    ) -> dict[Tensor, _Step]:
        """A node for which none is `chosen` has its `number`th arithmetic, or else its last."""
        memory, steps = dict(self.memory), {}
        for node in self.group.nodes:
            alone, where = _compact(self._isolate(node, memory))
            candidates = legitimate(alone, self.setting)
            self._arithmetics = max(self._arithmetics, len(candidates))
            arithmetic = chosen.get(node) or candidates[min(number, len(candidates) - 1)]
            step = _Step(alone, where, *self._recompute(alone, arithmetic, full_limits))
            steps[node] = step
            if node not in self._needed:
                continue
            if node.layout.type.quantised:
                raise Error("one of its intermediate results is quantised")
            root = _root(node)
            memory[root] = memory[root].copy() if root in memory else zeros(root.capacity)
            target = Strided(memory[root], node.layout).elements()
            values = step.values + moves[node] if moves else step.values
            target[where] = values.reshape(target[where].shape)
        return steps

    def _isolate(self, node: Tensor, memory: Mapping[Tensor, Bytes]) -> Isolated:
        if node.opaque or node.op not in OPS:
            raise Error(node.opaque or "ggnb does not know one of its ops")
        operands: list[Strided | None] = []
        for slot, (source, owner) in enumerate(zip(node.src, node.reads, strict=True)):
            if source is None or owner is None:
                operands.append(None)
            elif _is_destination(node, slot) or not source.layout.size:
                blank = Layout.dense(source.layout.type, source.ne)
                operands.append(Strided(zeros(blank.end), blank))
            elif _root(owner) in memory:
                operands.append(Strided(memory[_root(owner)], source.layout))
            elif owner.is_leaf and self.trace.store.has(owner):
                operands.append(self.trace.store.operand(node, slot))
            else:
                raise Error(f"an input has no values: {self.trace.store.why_missing(owner)}")
        return Isolated(node.op, node.params, tuple(operands))

    def _recompute(
        self, node: Isolated, arithmetic: Arithmetic, full_limits: bool
    ) -> tuple[Array, Array]:
        type, ne, _, _ = node.graph()[-1].layout
        values, limit = np.zeros(ne[::-1]), np.zeros(ne[::-1])
        blank = Layout.dense(type, ne)
        for piece in pieces(node, Strided(zeros(blank.end), blank)):
            prepared = arithmetic.prepare(piece.node)
            result = prepared.compute(self.backend, arithmetic.rounding).numpy()
            spans = zip(piece.start[::-1], result.shape, strict=True)
            at = tuple(slice(start, start + length) for start, length in spans)
            values[at] = result
            finite = np.where(np.isfinite(values[at]), values[at], 0)
            found = limits(Case(prepared, arithmetic, self.backend, type, finite, finite))
            limit[at] = list(found)[-1] if full_limits else next(found)
            if not type.integer:  # what is stored was rounded from other values than ours
                limit[at] += last_place(type, np.abs(finite))
        return values, np.zeros_like(limit) if type.integer else limit

    def _compare(
        self, steps: Mapping[Tensor, _Step], slack: Mapping[Tensor, Array]
    ) -> Mismatch | None:
        for node, excerpt in self.group.results.items():
            _, where, expected, limit = steps[node]
            stored = Strided(lay_over(zeros(node.capacity), excerpt), node.layout).elements()
            actual = dense(stored[where], node.layout.type).numpy().astype(np.float64)
            actual = actual.reshape(expected.shape)
            if (used := self._used(node)) is not None:
                actual = np.where(used.reshape(expected.shape), actual, expected)
            error = np.abs(actual - expected)
            same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            wrong = ~same & ~(error <= limit + slack.get(node, 0))
            if wrong.any():
                worst = np.where(wrong, np.nan_to_num(error, nan=math.inf), -1).argmax()
                pair = float(actual.flat[worst]), float(expected.flat[worst])
                return Mismatch(node, int(wrong.sum()), wrong.size, nmse(actual, expected), *pair)
        return None

    def _used(self, node: Tensor) -> Array | None:
        """The elements that later nodes read, or None for all. A kernel may leave out the rest,
        as one that routes tokens does with all of ARGSORT's ranks but the first few."""
        graph = self.trace.graph
        views = {view for reader, view in _readers(graph)[node] if reader not in self.group.nodes}
        is_output = any(output.owner is node for output in graph.outputs)
        if (
            not views
            or node.layout in views
            or node.over
            or is_output
            or node.layout.type.quantised
        ):
            return None
        marks = zeros(node.capacity)
        for view in views:
            elements = Strided(marks, view).elements()
            elements.view(f"u{elements.itemsize}")[...] = 1
        elements = Strided(marks, node.layout).elements()
        used: Array = elements.view(f"u{elements.itemsize}") != 0
        return used


@per_graph
def _readers(graph: Graph) -> Mapping[Tensor, list[tuple[Tensor, Layout]]]:
    """For each owner, the computing nodes that read its buffer, and through which layout."""
    readers: dict[Tensor, list[tuple[Tensor, Layout]]] = {tensor: [] for tensor in graph}
    for node in graph.nodes:
        for source, owner in zip(node.src, node.reads, strict=True):
            if source and owner and not node.alias:
                readers[owner].append((node, source.layout))
    return readers


def _root(owner: Tensor) -> Tensor:
    while owner.over:
        owner = owner.over
    return owner


def _is_destination(node: Tensor, slot: int) -> bool:
    return node.op in traits.TRANSFER and slot == OPS[node.op].writes


def _compact(node: Isolated) -> tuple[Isolated, Any]:
    """A write into a cache as one into just its rows, with the index that picks those."""
    if node.op not in traits.SCATTER:
        return node, ...
    slot = OPS[node.op].writes or 0
    type, (length, cells, n2, n3), _, _ = node[slot].layout
    indices = node[1].elements()
    if (rows := distinct_rows(node[1], cells)) is None:
        raise Error("it writes no rows, or some that are out of range")
    if rows.size != indices.shape[-1] or (np.diff(np.sort(indices)) == 0).any():
        raise Error("it writes a row twice, or other rows in each plane")
    blank = Layout.dense(type, (length, rows.size, n2, n3))
    renumbered = np.searchsorted(rows, indices).astype(indices.dtype)
    few = node.with_operands({1: renumbered, slot: Strided(zeros(blank.end), blank)})
    return few, np.s_[:, :, rows]


def _refuse_undefined(steps: Mapping[Tensor, _Step]) -> None:
    """Where ggml leaves the result open, a mismatch proves nothing."""
    for step in steps.values():
        stats = [operand.stats() for operand in step.node.operands if operand]
        if np.isnan(step.values).any() or any(s.nan or s.pos_inf for s in stats):
            raise Error("an input holds NaN or Inf, which backends treat differently; see check")
        if step.node.op in traits.SELECTION:
            ranked = np.sort(step.node[0].numpy())
            if step.node.op == TOP_K.name or (ranked[..., 1:] == ranked[..., :-1]).any():
                raise Error("it selects values whose order ggml leaves open")
