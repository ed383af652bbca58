"""Checks one evaluation's segments against the reference, and carries on what was learnt."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggnb._analysis import lora
from ggnb._analysis.identity import Key
from ggnb._analysis.layers import unnumbered
from ggnb._analysis.measures import nmse
from ggnb._analysis.topology import inputs_of, is_projection
from ggnb._core import Array, Error, Tensor
from ggnb._diagnose.compare import checkpoints, tolerances as tol
from ggnb._diagnose.compare.buffers import Buffer, values_of
from ggnb._diagnose.compare.checkpoints import Candidate, Checkpoint
from ggnb._diagnose.compare.conditioning import magnified
from ggnb._diagnose.compare.hypotheses import Change, Failure
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.replay import Edit, Edits, Replay, Segment
from ggnb._diagnose.compare.search import Search
from ggnb._diagnose.compare.weights.judging import Pair
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb.ops import _traits as traits

_SUSPECTS = 48  # nodes in one search
_SEARCHES = 6  # that may fail, before only known explanations are tried
_DETOUR = 4  # rounds of checkpoints that a graph may pass by on a way of its own


class Miss(NamedTuple):
    """A checkpoint that its segment does not reach, and the changes that explain it, if any."""

    point: Checkpoint
    error: float
    changes: Sequence[Change]
    remaining: float  # the error after the changes
    suspects: list[Tensor]
    agrees: str | None  # what the node's replayed value is in the reference, if anything

    @property
    def solved(self) -> bool:
        return self.remaining <= self.point.limit


@dataclass
class Run:
    """What holds for all the evaluations of a run."""

    reference: Reference
    pairing: Pairing
    pairs: Mapping[Key, Pair]
    given: Mapping[Key, str]  # the user's checkpoints
    bypassed: set[Key]  # checkpoints that the graph need not pass
    search: Search = field(default_factory=Search)
    caches: dict[Key, Buffer] = field(default_factory=dict)
    repairs: dict[Key, list[Edit]] = field(default_factory=dict)
    verified: set[Key] = field(default_factory=set)  # products that need no second look
    essential: set[str] = field(default_factory=set)  # kinds of checkpoint that cannot be bypassed
    unexplained: set[Key] = field(default_factory=set)
    futile: set[str] = field(default_factory=set)  # kinds of checkpoint where a search has failed
    # For a weight that deviates: whether that is a fault, or what the graph expects.
    faulty: dict[Key, bool] = field(default_factory=dict)


class Verification:
    """One evaluation's checkpoints, misses and blamed weights."""

    def __init__(self, run: Run, replay: Replay) -> None:
        self.run, self.replay = run, replay
        self.pairs = {t: run.pairs[key] for t, key in replay.keys.items() if key in run.pairs}
        self.points: dict[Tensor, Checkpoint] = {}
        self.covered: set[Tensor] = set()
        self.obstacles: dict[Tensor, str] = {}
        self.misses: list[Miss] = []
        self.blamed: list[Tensor] = []  # weights
        self._prepare()
        self._measure_all()
        for point in [point for point in self.points.values() if point.fails]:
            if point.node in self.points:
                self._bypass(point)
        for leaf, pair in self.pairs.items():
            if pair.deviation and replay.keys[leaf] not in run.faulty:
                self._judge(leaf)
        for point in [point for point in self.points.values() if point.fails]:
            if point.node in self.points and replay.keys[point.node] not in run.unexplained:
                self._explain(point)

    def refutes(self, node: Tensor, edits: Edits) -> bool:
        """Whether the edits, of which `node` has one, spoil a segment that fits without them."""
        for point in self.points.values():
            if node in point.nodes:
                segment = Segment(self.replay, point.node)
                before, after = (point.distance(segment.result(some)) for some in (None, edits))
                return after > max(point.limit, tol.MUCH_BETTER * before)
        return False

    def _prepare(self) -> None:
        replay, run = self.replay, self.run
        for leaf in replay.graph:
            if leaf in self.pairs:
                self._load(leaf, run.faulty.get(replay.keys[leaf], False))
            elif leaf.is_leaf and leaf not in replay.leaves and self._is_rounded(leaf):
                replay.noise[leaf] = tol.type_noise(leaf.layout.type)
        replay.resume(run.caches)
        for key in run.repairs.keys() & replay.tensors.keys():
            replay.edits[replay.tensors[key]] = list(run.repairs[key])

    def _measure_all(self) -> None:
        replay, run = self.replay, self.run
        given = {replay.tensors[k]: name for k, name in run.given.items() if k in replay.tensors}
        tokens = checkpoints.token_sets(replay)
        for node, found in checkpoints.candidates(run.reference, replay, self.pairs, given).items():
            if replay.keys[node] not in run.bypassed:
                self._add(node, found, tokens)

    def _add(self, node: Tensor, found: list[Candidate], tokens: list[Array]) -> None:
        """Make a checkpoint of a node, and measure how near its segment comes."""
        key, segment = self.replay.keys[node], Segment(self.replay, node)
        obstacle, values = segment.obstacle, None
        product = len(segment.nodes) == 1 and is_projection(node) and node.src[0] in self.pairs
        try:
            if not obstacle and not (product and key in self.run.verified):
                values = segment.result()
        except Error as error:
            obstacle = f"it cannot be replayed: {error}".removesuffix(".")
        if (point := checkpoints.resolve(self.run.reference, found, tokens, values)) is None:
            return
        point.nodes, point.edge = segment.nodes, segment.edge
        if point.known is not None and values is not None:
            point.expected = np.where(point.known, point.expected, values)
        self.replay.fixed[node] = point.expected = self.run.reference.spool.keep(point.expected)
        if point.for_rows:
            self.replay.for_rows[node] = point.for_rows
        point.for_rows = None  # it holds on to the reference's values for other evaluations
        if obstacle:
            self.obstacles |= dict.fromkeys(segment.nodes, obstacle)
            return
        self.points[node] = point
        self.covered.update(segment.nodes)
        if values is not None:
            point.error, point.limit = self._measure(point, segment)
        if product and point.error <= tol.FLOOR:
            self.run.verified.add(key)

    def _measure(self, point: Checkpoint, segment: Segment) -> tuple[float, float]:
        """The error and its limit, which is a margin over what f32 and inexact leaves cause."""
        if (exact := segment.attempt()) is None:
            return math.inf, tol.FLOOR
        if (error := point.distance(exact)) <= tol.FLOOR:
            return error, tol.FLOOR
        noise = nmse(segment.result(float=np.float32), exact)
        noise = (noise if math.isfinite(noise) else 0.0) + magnified(segment)
        noise += tol.MARGIN * sum(self.replay.noise.get(leaf, 0.0) for leaf in segment.edge)
        return error, max(tol.FLOOR, tol.MARGIN * noise)

    def _now(self, point: Checkpoint, through: Collection[Tensor] = ()) -> tuple[float, float]:
        return self._measure(point, Segment(self.replay, point.node, through))

    @functools.cached_property
    def _followers(self) -> dict[Tensor, list[Checkpoint]]:
        """For each leaf and checkpoint, the checkpoints whose segments start from it."""
        followers: dict[Tensor, list[Checkpoint]] = {}
        for point in self.points.values():
            for owner in point.edge:
                followers.setdefault(owner, []).append(point)
        return followers

    def _bypass(self, point: Checkpoint) -> None:
        """Give up checkpoints that the graph misses, if it gets to the next by a way of its own."""
        group, kind = {point.node}, unnumbered(point.name)
        for _ in range(_DETOUR):
            after = {p for n in group for p in self._followers.get(n, ()) if p.node not in group}
            # If the next ones fit as it is, the difference can only turn out not to matter.
            if not any(p.fails for p in after):
                if not after or point.error < tol.GROSS or kind in self.run.essential:
                    return
                self.run.essential.add(kind)
            now = {p: self._now(p, group) for p in after}
            stuck = [p for p, (e, limit) in now.items() if e > max(limit, p.error / tol.COLLAPSED)]
            if not stuck:
                self.run.essential.discard(kind)
                self._drop(group)
                for other, measures in now.items():
                    other.error, other.limit = measures
                return
            if not all(p.fails for p in stuck):
                return
            beside = {o for p in stuck for o in p.edge if o in self.points and self.points[o].fails}
            group |= (beside - group) or {p.node for p in stuck}

    def _drop(self, nodes: Collection[Tensor]) -> None:
        for node in nodes:
            self.run.bypassed.add(self.replay.keys[node])
            self.replay.fixed.pop(node, None)
            self.points.pop(node, None)
            for point in self._followers.get(node, ()):
                segment = Segment(self.replay, point.node)
                point.nodes, point.edge = segment.nodes, segment.edge
            del self._followers

    def _judge(self, leaf: Tensor) -> None:
        """A deviation is a fault, unless the segment fits better with it than without."""
        if not (points := self._followers.get(leaf)):
            return
        together = [leaf]
        if self.pairs[leaf].holds:  # half of a swap undone is worse than none
            together = [t for t in points[0].edge if t in self.pairs and self.pairs[t].holds]
        for weight in together:
            self._load(weight, True)
        restored = {point: self._now(point) for point in points}
        error, limit = restored[points[0]]
        needed = error > limit and points[0].error < error / tol.BETTER
        for weight in together:
            self.run.faulty[self.replay.keys[weight]] = not needed
            self._load(weight, not needed)
        if not needed:
            self.blamed += together
            for point, (error, limit) in restored.items():
                point.error, point.limit = max(point.error, error), limit

    def _load(self, leaf: Tensor, restored: bool) -> None:
        """Give a weight the reference's values: the right ones, or as the file has changed them."""
        pair, catalogue = self.pairs[leaf], self.run.pairing.catalogue
        found = None if restored else pair.deviation
        exact = leaf.type == "f32"

        def values() -> Array:
            if found is None:
                return pair.right(catalogue)
            if pair.holds:
                return catalogue.gather(pair.holds)
            if found.scale is None or exact:
                return values_of(pair.weight)
            return pair.right(catalogue) * np.float32(found.scale) + np.float32(found.offset)

        self.replay.leaves[leaf] = lambda: values().reshape(-1)
        self.replay.noise[leaf] = 0.0
        if found and not pair.holds and not exact:
            self.replay.noise[leaf] = pair.fit.noise if found.scale is None else pair.fit.slack**2

    def _is_rounded(self, leaf: Tensor) -> bool:
        """Whether an unpaired leaf holds inexact numbers, as masks and caches do not."""
        if leaf.type == "f32" or leaf.layout.type.integer or leaf.layout.type.id < 0:
            return False
        if leaf in lora.factors(self.replay.graph):
            return False  # whatever they add is taken off their weight
        if "weight" in leaf.flags or "input" in leaf.flags or leaf.data is None:
            return "weight" in leaf.flags
        values = values_of(self.replay.trace[leaf])
        return not np.array_equal(values, np.round(values))

    def _explain(self, point: Checkpoint) -> None:
        run, replay = self.run, self.replay
        segment = Segment(replay, point.node)
        if (values := segment.attempt()) is None:
            return  # an earlier repair has made an index invalid
        error, point.limit = self._measure(point, segment)
        if error <= point.limit:
            return  # or has put this right too
        suspects, kind = self._suspects(point, segment), unnumbered(point.name)
        failure = Failure(replay, point, segment, suspects, run.reference, run.pairing, self.pairs)
        thorough = kind not in run.futile and len(run.futile) < _SEARCHES
        changes, remaining = run.search.explain(failure, thorough=thorough) or ((), error)
        if remaining > point.limit:
            run.futile.add(kind)
            run.unexplained.add(replay.keys[point.node])
            if error <= tol.MARGIN * point.limit:
                point.limit *= (
                    tol.MARGIN
                )  # the limit is an estimate, and nothing speaks for a fault
                return
        else:
            for change in changes:
                self._repair(change)
        agrees = None if changes else run.reference.lookup(values, point.limit)
        self.misses.append(Miss(point, error, changes, remaining, suspects, agrees))

    def _repair(self, change: Change) -> None:
        for node, edit in change.edits.items():
            self.replay.edits.setdefault(node, []).append(edit)
            self.run.repairs.setdefault(self.replay.keys[node], []).append(edit)
        self._drop(change.through)

    def _suspects(self, point: Checkpoint, segment: Segment) -> list[Tensor]:
        """The segment's nodes, without those that lead only to values that the reference has."""
        open, lookup = {point.node}, self.run.reference.lookup
        for node in segment.nodes[::-1]:
            buffer = segment.buffers[node]
            inner = node in open and node is not point.node and node.op not in traits.TRANSFER
            if inner and isinstance(buffer, np.ndarray) and lookup(buffer, point.limit):
                open.remove(node)
            if node in open:
                open.update(inputs_of(node))
        return [node for node in segment.nodes if node in open][:_SUSPECTS]
