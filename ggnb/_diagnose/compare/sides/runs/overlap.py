"""One evaluation of each run, and the tokens that both hold."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._analysis import caches, matching, topology
from ggnb._analysis.token_rows import Rows, over_cells, token_rows
from ggnb._base.words import size_text
from ggnb._core import Array, Error, Strided, Tensor, Trace
from ggnb._core.rerun import Outcome
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.replay import Operands, Replay, Rule

Shared = Mapping[int, int]  # a token's row in this run's batch, and in the reference's

_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
_COST = 32  # bytes for each element of a node that differs: both sides in f32, and three f64


class Part(NamedTuple):
    """The rows of a node that belong to the shared tokens; or all of it."""

    node: Tensor
    rows: Rows
    which: Array

    @staticmethod
    def whole(node: Tensor) -> "Part":
        return Part(node, Rows(node.ne, ()), np.zeros(1, int))

    def of(self, values: Array) -> Array:
        return self.rows.take(values, self.which)

    def recorded(self, trace: Trace) -> Array:
        return self.of(flat(trace, self.node))

    def produced(self, trace: Trace) -> Array:
        """Of an output: what the program went on with, after any fused kernels."""
        real = trace.store.left_in_memory(self.node) if was_fused(trace) else None
        if real is None:
            return self.recorded(trace)
        return self.of(Strided(real, self.node.layout).numpy().reshape(-1))


class Point(NamedTuple):
    """A checkpoint: two nodes that should hold the same values."""

    mine: Part
    theirs: Part


class Overlap:
    """`shared` is None for graphs without tokens. `same`: the batches are equal, cell for cell."""

    def __init__(
        self,
        mine: Trace,
        theirs: Trace,
        given: Mapping[Tensor, Tensor | None],
        shared: Shared | None,
        same: bool,
    ) -> None:
        self.mine, self.theirs, self.shared, self.same = mine, theirs, shared, same
        pair = matching.paired if shared is None else matching.paired_by_token
        self.pairs = pair(mine.graph, theirs.graph, given)
        self.points = self.points_for(shared)

    def points_for(self, shared: Shared | None) -> dict[Tensor, Point]:
        """The checkpoints over these tokens, in the order of this run's graph."""
        a, b, found = self.mine, self.theirs, {}
        rows = ({}, {}) if shared is None else (token_rows(a.graph), token_rows(b.graph))
        cells = frozenset() if shared is None else over_cells(a.graph)
        which = functools.cache(functools.partial(self._which, shared or {}))
        for node in topology.working(a.graph):
            other = self.pairs.get(node)
            if other is None or not (_is_known(a, node) and _is_known(b, other)) or node in cells:
                continue
            here, there = rows[0].get(node), rows[1].get(other)
            if here and there and here.shape == there.shape:
                mine, theirs = which((here.picker, here.count), (there.picker, there.count))
                if len(mine):
                    found[node] = Point(Part(node, here, mine), Part(other, there, theirs))
            elif self.same and node.layout.size == other.layout.size:
                found[node] = Point(Part.whole(node), Part.whole(other))
        return found

    def _which(self, shared: Shared, *sides: tuple[Tensor | None, int]) -> tuple[Array, Array]:
        """The rows of the shared tokens, among those that each side's picker has left."""
        mine, theirs = (
            Rows((), (), picker).tokens(trace.store) if picker else range(count)
            for trace, (picker, count) in zip((self.mine, self.theirs), sides, strict=True)
        )
        there = {token: row for row, token in enumerate(theirs)}
        both = [(row, there[shared[t]]) for row, t in enumerate(mine) if shared.get(t) in there]
        return tuple(np.array(both, int).reshape(-1, 2).T)  # type: ignore[return-value]

    def handed_over(self, point: Point) -> Array:
        """The reference's values, with this run's in the shared rows."""
        node, rows, which = point.theirs
        return rows.replaced(flat(self.theirs, node), which, point.mine.recorded(self.mine))

    def other_side(self, index: int) -> Array | None:
        """The reference's values in the shape of this run's; NaN for tokens that it lacks."""
        a, b = self.mine, self.theirs
        tensor = a.graph[index]
        if point := self.points.get(tensor):
            _, rows, which = point.mine
            blank = np.full(tensor.shape, np.nan, np.float32)
            return rows.replaced(blank, which, point.theirs.recorded(b))
        other = self.pairs.get(tensor)
        if other is None or other.layout.size != tensor.layout.size or not b[other].complete:
            return None
        return b[other].numpy().reshape(tensor.shape) if self.same or tensor.is_leaf else None


def flat(trace: Trace, tensor: Tensor) -> Array:
    if _COST * (size := tensor.layout.size) > _MEMORY:
        raise Error(
            f"compare: {trace.graph.index.label(tensor)} has {size:,} elements, which would take "
            f"more than this machine's {size_text(_MEMORY)} to compare. Record a shorter prompt, "
            "or leave the node out with keep=."
        )
    return values_of(trace[tensor]).reshape(-1)


def was_fused(trace: Trace) -> bool:
    """Whether the evaluation was run again undisturbed, and may have given other results."""
    try:
        rerun = trace.store.rerun()
    except Error:
        return False
    return rerun is not None and rerun.outcome is not Outcome.SAME


def _is_known(trace: Trace, node: Tensor) -> bool:
    return not node.is_leaf and topology.is_dense(node) and trace.store.has(node)


def forget_others(replay: Replay, tokens: Sequence[int] | None) -> None:
    """Put zeros in the caches but for these tokens of the batch, or for all of them.

    Two graphs then attend to the same values, wherever and in whatever basis they keep them.
    """
    graph = replay.graph
    pooled = [cache for pool in caches.pools(graph) for cache in pool.caches]
    for cache in (*pooled, *caches.states(graph)):
        replay.leaves[cache.leaf] = functools.partial(np.zeros, cache.leaf.layout.size, np.float32)
    for cache in pooled:
        rows = token_rows(graph).get(cache.write.src[0] or cache.write)
        if rows and tokens is not None:
            others = np.setdiff1d(np.arange(rows.count), tokens)
            replay.edits[cache.write] = [functools.partial(_without, rows, others)]


def _without(
    rows: Rows, others: Array, rule: Rule, replay: Replay, node: Tensor, operands: Operands
) -> Array:
    zeros = np.zeros(operands[0].size // rows.count * len(others))
    return rule(node, [rows.replaced(operands[0], others, zeros), *operands[1:]])
