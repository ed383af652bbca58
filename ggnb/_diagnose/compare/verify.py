"""Checks one evaluation's segments against the reference, and carries on what was learnt."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggnb._analysis import lora, topology
from ggnb._analysis.identity import Key
from ggnb._analysis.layers import unnumbered
from ggnb._analysis.measures import nmse
from ggnb._analysis.topology import inputs_of, is_projection
from ggnb._core import Array, Error, Tensor
from ggnb._diagnose.compare import checkpoints, tolerances as tol
from ggnb._diagnose.compare.buffers import Buffer, values_of
from ggnb._diagnose.compare.checkpoints import Candidate, Checkpoint
from ggnb._diagnose.compare.conditioning import magnified
from ggnb._diagnose.compare.config.keys import Entry
from ggnb._diagnose.compare.conversions import Conversions
from ggnb._diagnose.compare.hypotheses import Change, Failure
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.replay import Edit, Edits, Replay, Segment
from ggnb._diagnose.compare.search import Outcome, Search
from ggnb._diagnose.compare.weights.forms import Form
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
    outcome: Outcome
    suspects: list[Tensor]
    agrees: str | None = None  # what the node's replayed value is in the reference, if anything

    @property
    def changes(self) -> Sequence[Change]:
        return self.outcome.changes

    @property
    def solved(self) -> bool:
        return bool(self.changes)

    @property
    def likeness(self) -> Hashable:
        """What the same segment has in common in every layer."""
        return unnumbered(self.point.name), *(
            node.op for node in self.suspects if node.op not in traits.MOVE
        )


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
    missed: set[str] = field(default_factory=set)  # kinds of checkpoint that have been searched
    unexplained: set[Key] = field(default_factory=set)
    futile: dict[str, Outcome] = field(default_factory=dict)  # searches that failed, by kind
    forms: dict[Key, Form | None] = field(default_factory=dict)  # that the graph expects
    entries: Sequence[Entry] = ()  # the GGUF's keys beside the configuration
    told: set[str] = field(default_factory=set)  # the keys that a finding speaks of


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
        self.conversions = Conversions(replay, run.pairing, self.pairs, run.forms)
        self._prepare()
        self._measure_all()
        self._bypass_all()
        if self._judge_weights():
            self._bypass_all()
        for point in [point for point in self.points.values() if point.fails]:
            if point.node in self.points and replay.keys[point.node] not in run.unexplained:
                self._explain(point)
        self._confirm()
        for point in (point for point in self.points.values() if point.limit > tol.GROSS):
            self._doubt(point, "the rounding of a weight without a partner could hide a fault")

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
            if leaf.is_leaf and leaf not in replay.leaves and self._is_rounded(leaf):
                replay.noise[leaf] = tol.type_noise(leaf.layout.type)
        replay.resume(run.caches)
        for key in run.repairs.keys() & replay.tensors.keys():
            replay.edits[replay.tensors[key]] = list(run.repairs[key])

    def _measure_all(self) -> None:
        replay, run = self.replay, self.run
        given = {replay.tensors[k]: name for k, name in run.given.items() if k in replay.tensors}
        tokens = checkpoints.token_sets(replay)
        changed = {leaf for leaf in self.pairs if not self.conversions.keeps_module(leaf)}
        candidates = checkpoints.candidates(run.reference, replay, self.pairs, given, changed)
        for node, found in candidates.items():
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
        floor, tokens = tol.FLOOR, self.replay.tokens
        if tokens and any(node.op in traits.RECURRENCE for node in segment.nodes):
            floor *= float(np.clip(tokens.positions.max() + 1, 1, tol.LONGEST_CHUNK))
        if (exact := segment.attempt()) is None:
            return math.inf, floor
        if (error := point.distance(exact)) <= floor:
            return error, floor
        noise = nmse(segment.result(float=np.float32), exact)
        noise = (noise if math.isfinite(noise) else 0.0) + magnified(segment)
        noise += tol.MARGIN * sum(self.replay.noise.get(leaf, 0.0) for leaf in segment.edge)
        return error, max(floor, tol.MARGIN * noise)

    def now(self, point: Checkpoint, through: Collection[Tensor] = ()) -> tuple[float, float]:
        return self._measure(point, Segment(self.replay, point.node, through))

    @functools.cached_property
    def _followers(self) -> dict[Tensor, list[Checkpoint]]:
        """For each leaf and checkpoint, the checkpoints whose segments start from it."""
        followers: dict[Tensor, list[Checkpoint]] = {}
        for point in self.points.values():
            for owner in point.edge:
                followers.setdefault(owner, []).append(point)
        return followers

    def _bypass_all(self) -> None:
        for point in [point for point in self.points.values() if point.fails]:
            if point.node in self.points:
                self._bypass(point)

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
            now = {p: self.now(p, group) for p in after}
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

    def _judge_weights(self) -> bool:
        """Whether any weight now has another form."""
        before = dict(self.conversions.loaded)
        for leaf in sorted(
            self.conversions.open, key=topology.places(self.replay.graph).__getitem__
        ):
            if leaf in self.conversions.open and (points := self._followers.get(leaf)):
                together = [t for t in points[0].edge if t in self.conversions.open]
                points = [p for p in self.points.values() if not {*together}.isdisjoint(p.edge)]
                self.blamed += self.conversions.decide(together, _Probe(self, points))
                for point in points:
                    point.error, point.limit = self.now(point)
        return before != self.conversions.loaded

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
        given = run.reference, run.pairing, self.pairs, run.entries
        thorough = kind not in run.futile and len(run.futile) < _SEARCHES
        # For one token, any fault that only changes a length looks like a missing scale.
        alone = point.node.layout.size == point.node.ne[0] and kind in run.missed
        wary = alone or point.expected.size < tol.FEWEST_FITTED or error <= tol.MARGIN * point.limit
        failure = Failure(replay, point, segment, suspects, *given, wary)
        run.missed.add(kind)
        outcome = run.search.explain(failure, thorough=thorough)
        for change in outcome.changes:
            self._repair(change)
        if outcome.changes:
            self.misses.append(Miss(point, error, outcome, suspects))
            return
        if error <= tol.MARGIN * point.limit:  # the limit is an estimate
            self._doubt(point, "it differs from the reference by little more than rounding does")
            return
        outcome = run.futile.setdefault(
            kind, outcome if thorough else outcome._replace(exhausted=True)
        )
        run.unexplained.add(replay.keys[point.node])
        agrees = run.reference.lookup(values, point.limit)
        self.misses.append(Miss(point, error, outcome, suspects, agrees))

    def _confirm(self) -> None:
        """A change that fits in fewer layers than it fails in has done so by chance."""
        votes: Counter[Hashable] = Counter()
        for miss in self.misses:
            votes[miss.likeness] += 1 if miss.solved else -1
        for place, miss in enumerate(self.misses):
            if miss.solved and votes[miss.likeness] <= 0:
                outcome = self.run.futile[unnumbered(miss.point.name)]
                self.misses[place] = miss._replace(outcome=outcome)

    def _doubt(self, point: Checkpoint, reason: str) -> None:
        self.covered -= set(point.nodes)
        self.obstacles |= dict.fromkeys(point.nodes, reason)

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


class _Probe(NamedTuple):
    done: Verification
    points: Sequence[Checkpoint]

    def measure(self) -> tuple[float, bool]:
        measures = [self.done.now(point) for point in self.points]
        return sum(error for error, _ in measures), all(e <= limit for e, limit in measures)

    def residual(self) -> Array | None:
        parts = []
        for point in self.points:
            if (values := Segment(self.done.replay, point.node).attempt()) is None:
                return None
            parts.append(point.residual(values) / (np.linalg.norm(point.expected) or 1))
        return np.concatenate(parts)
