"""How far each checkpoint is from its partner, and where along the graph that arises.

With f the reference's node in f64, the difference of two results has two parts:

    result - reference = (f(inputs) - f(reference's inputs)) + the rest
                          inherited                             own
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ggnb._analysis import topology
from ggnb._analysis.layers import layers
from ggnb._analysis.measures import nmse
from ggnb._core import Tensor, Trace, listed
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import error_text, rounded
from ggnb._diagnose.compare.replay import Replay, Segment
from ggnb._diagnose.compare.sides import row
from ggnb._diagnose.compare.sides.runs.overlap import Overlap, flat
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops import _traits as traits


class Errors:
    """`detours` are the checkpoints at which the graphs differ by design, as in a rotated basis."""

    def __init__(self, overlap: Overlap, detours: Collection[Tensor]) -> None:
        self.overlap, a, b = overlap, overlap.mine, overlap.theirs
        self.own, self.base = Replay(a), Replay(b)
        self.total: dict[Tensor, float] = {}
        for node, (mine, theirs) in overlap.points.items():
            self.own.leaves[node] = functools.partial(flat, a, node)
            self.base.leaves[theirs.node] = functools.partial(flat, b, theirs.node)
            values, reference = mine.recorded(a), theirs.recorded(b)
            same = np.array_equal(values, reference)
            self.total[node] = 0.0 if same else nmse(values, reference)
        self.along = {node: error for node, error in self.total.items() if node not in detours}

    def differing(self) -> tuple[set[Tensor], set[Tensor]]:
        """Each run's nodes behind the checkpoints that differ."""
        mine, theirs = set[Tensor](), set[Tensor]()
        for node in (node for node, error in self.total.items() if error > tol.FLOOR):
            mine.update(Segment(self.own, node).nodes)
            theirs.update(Segment(self.base, self.overlap.points[node].theirs.node).nodes)
        if mine:  # what is left for later evaluations reaches no checkpoint in this one
            mine.update(topology.caches(self.own.graph).values())
            theirs.update(topology.caches(self.base.graph).values())
        return mine, theirs

    def tell_more(self, rows: Sequence[Mapping[str, Any]]) -> bool:
        """Whether they are much larger than those of a table, or as large and of more nodes."""
        shown = max((row["nmse"] for row in rows), default=0.0)
        largest = max(map(rounded, self.total.values()), default=0.0)
        if len(self.total) > len(rows):
            return largest * tol.COLLAPSED >= shown
        return largest > shown * tol.COLLAPSED

    def rows(self, inputs: Mapping[Tensor, Tensor]) -> list[dict[str, Any]]:
        """For the table. `inputs` are this run's, by the reference's leaf that takes each."""
        overlap, moved = self.overlap, Replay(self.overlap.theirs)
        for other, leaf in inputs.items():
            moved.leaves[other] = functools.partial(flat, overlap.mine, leaf)
        for point in overlap.points.values():
            moved.leaves[point.theirs.node] = functools.partial(overlap.handed_over, point)
        return [self._row(node, moved) for node in self.total]

    def _row(self, node: Tensor, moved: Replay) -> dict[str, Any]:
        (mine, theirs), total = self.overlap.points[node], rounded(self.total[node])
        start = row(self.own.trace[node], self.base.name(theirs.node), total)
        if not total:
            return start | {"own": 0.0, "inherited": 0.0}
        after, before = (Segment(replay, theirs.node).attempt() for replay in (moved, self.base))
        if after is None or before is None:
            return start | {"own": total, "inherited": None}
        values, reference = mine.recorded(self.own.trace), theirs.recorded(self.base.trace)
        inherited = np.nan_to_num(theirs.of(after - before), posinf=0, neginf=0)
        parts = {"own": values - inherited, "inherited": reference + inherited}
        return start | {name: rounded(nmse(part, reference)) for name, part in parts.items()}

    def origin(self) -> str:
        """Where the error first arises, and the last node to make it many times larger."""
        jumps, level = [], tol.FLOOR / tol.PARTLY
        for node, error in self.along.items():
            if error > tol.PARTLY * level:
                jumps.append(node)
            level = max(level, error) if jumps else level
        if not jumps:
            return "Node by node, the two runs agree to f32's precision."
        grown = f" It last grows tenfold at {self._place(jumps[-1])}." if jumps[1:] else ""
        return f"The difference begins at {self._place(jumps[0])}.{grown}"

    def cache_reader(self, node: Tensor) -> Tensor | None:
        """The node that draws on earlier tokens on the way to a checkpoint."""
        segment = Segment(self.own, node)
        held = topology.caches(self.own.graph)
        if not any(owner in held for owner in segment.edge):
            return None
        return next((n for n in segment.nodes if n.op in traits.ATTENTION), node)

    def _place(self, node: Tensor) -> str:
        """A checkpoint with its error, and the types that differ on the way to it."""
        shown, pairs = self.cache_reader(node) or node, self.overlap.pairs
        text = f"{self.own.name(shown)} ({shown.op}, NMSE {error_text(self.total[node])})"
        leaves = (leaf for leaf in Segment(self.own, node).edge if leaf.is_leaf and leaf in pairs)
        types = [
            f"{self.own.name(leaf)} is {leaf.type} against {pairs[leaf].type}"
            for leaf in leaves
            if leaf.type != pairs[leaf].type and "input" not in leaf.flags
        ]
        return f"{text}, where {listed(types)}" if types else text


class Jumps:
    """Finds where a cache gives back something else than both runs put into it."""

    def __init__(self) -> None:
        self.fault: Mismatch | None = None
        self._levels: dict[int | None, float] = {}  # by layer, the most error that went in

    def see(self, errors: Errors, reaches_logits: bool) -> None:
        trace = errors.own.trace
        level = max(_cache_noise(trace), _cache_noise(errors.base.trace))
        for node, error in errors.along.items():
            if error > tol.FLOOR and (reader := errors.cache_reader(node)):
                layer = layers(trace.graph)[errors.own.index[reader]]
                before = self._levels[layer] = max(level, self._levels.get(layer, 0))
                if reaches_logits and error > max(tol.CACHE_JUMP, tol.DRIFT * before):
                    self.fault = self.fault or _jump(trace, reader, before, error)
            level = max(level, error)


def _cache_noise(trace: Trace) -> float:
    noises = (tol.type_noise(leaf.layout.type) for leaf in topology.caches(trace.graph))
    return max(noises, default=0.0)


def _jump(trace: Trace, reader: Tensor, before: float, error: float) -> Mismatch:
    text = (
        f"the runs part here (NMSE {error_text(before)} → {error_text(error)}), though each "
        "computes it rightly: their caches hold different values for the same tokens"
    )
    fix = "Look at what else fills either run's cache: a restored file, a copy or a context shift."
    rank = (trace.graph.index.of[reader],)
    return Mismatch(trace, Kind.DIFFERENCE, [reader], text, fix, rank=rank)


def summary(rows: Sequence[Mapping[str, Any]]) -> str:
    if not (first := next((row for row in rows if row["nmse"]), None)):
        return "The two runs agree to f32's precision."
    worst = max(rows, key=lambda row: row["own"])
    return (
        f"The runs first differ at {first['node']} ({first['op']}), by NMSE "
        f"{error_text(first['nmse'])}, and end {error_text(rows[-1]['nmse'])} apart. The largest "
        f"error of a node's own is {error_text(worst['own'])}, at {worst['node']} ({worst['op']})."
    )
