"""Checks one evaluation against PyTorch, and carries what was learnt on to the next."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._core.errors import Error
from ggnb._core.tensor import Tensor
from ggnb._core.types import Array
from ggnb._diagnose.compare.changes import Change, Scene
from ggnb._diagnose.compare.explain import Explainer
from ggnb._diagnose.compare.pairing import Pair, Pairing
from ggnb._diagnose.compare.points import Claim, Locator, Point, resolve, token_sets
from ggnb._diagnose.compare.reference import Reference
from ggnb._diagnose.compare.replay import TRANSFERS, Buffer, Edit, Key, Replay, Stretch, inputs_of
from ggnb._diagnose.compare.rows import values_of
from ggnb._diagnose.compare.weights import type_noise
from ggnb._diagnose.compare.wording import FLOOR, unlayered

_GROSS = 1e-4  # a difference this large cannot vanish downstream by mere dilution
_SUSPECTS = 48
_SEARCHES = 6  # that may fail, before only known explanations are tried


class Miss(NamedTuple):
    """A point that its stretch does not reach, and the changes that explain it, if any."""

    point: Point
    error: float
    changes: Sequence[Change]
    remaining: float  # the error after the changes
    suspects: list[Tensor]
    agrees: str | None  # what the node's replayed value is in the reference, if anything

    @property
    def solved(self) -> bool:
        return self.remaining <= self.point.limit


@dataclass
class Knowledge:
    """What holds for all the evaluations of a run."""

    reference: Reference
    pairing: Pairing
    pairs: Mapping[Key, Pair]
    given: Mapping[Key, str]  # the user's points
    locator: Locator
    explainer: Explainer = field(default_factory=Explainer)
    state: dict[Key, Buffer] = field(default_factory=dict)  # of the caches
    edits: dict[Key, list[Edit]] = field(default_factory=dict)  # the repairs so far
    released: set[Key] = field(default_factory=set)  # points that the graph need not pass
    verified: set[Key] = field(default_factory=set)  # products that need no second look
    material: set[str] = field(default_factory=set)  # the kinds of point that cannot be dropped
    unexplained: set[Key] = field(default_factory=set)
    futile: set[str] = field(default_factory=set)  # the kinds of point where a search has failed
    # For a weight that deviates: whether that is a fault, or what the graph expects.
    faulty: dict[Key, bool] = field(default_factory=dict)


class Inquiry:
    def __init__(self, known: Knowledge, replay: Replay) -> None:
        self.known, self.replay = known, replay
        self.pairs = {t: known.pairs[key] for t, key in replay.keys.items() if key in known.pairs}
        self.points: dict[Tensor, Point] = {}
        self.covered: set[Tensor] = set()
        self.obstacles: dict[Tensor, str] = {}
        self.misses: list[Miss] = []
        self.convicted: list[Tensor] = []  # weights
        for leaf in replay.graph:
            if leaf in self.pairs:
                self._load(leaf, known.faulty.get(replay.keys[leaf], False))
            elif leaf.is_leaf and leaf not in replay.leaves and self._is_rounded(leaf):
                replay.noise[leaf] = type_noise(leaf.layout.type)
        replay.resume(known.state)
        for key, edits in known.edits.items():
            if key in replay.tensors:
                replay.edits[replay.tensors[key]] = list(edits)

    def run(self) -> None:
        replay, known = self.replay, self.known
        given = {replay.tensors[k]: name for k, name in known.given.items() if k in replay.tensors}
        tokens = token_sets(replay)
        for node, claims in known.locator.claims(replay, self.pairs, given).items():
            if replay.keys[node] not in known.released:
                self._survey(node, claims, tokens)
        for point in self._failing():
            if point.node in self.points:
                self._release(point)
        for leaf, pair in self.pairs.items():
            if pair.deviation and replay.keys[leaf] not in known.faulty:
                self._judge(leaf)
        for point in self._failing():
            if point.node in self.points and replay.keys[point.node] not in known.unexplained:
                self._explain(point)

    def refutes(self, node: Tensor, edits: Mapping[Tensor, list[Edit]]) -> bool:
        """Whether the edits, of which `node` has one, spoil a stretch that fits without them."""
        for point in self.points.values():
            if node in point.nodes:
                stretch = Stretch(self.replay, point.node)
                after = point.distance(stretch.result(edits))
                return after > max(point.limit, 4 * point.distance(stretch.result()))
        return False

    def _survey(self, node: Tensor, claims: list[Claim], tokens: list[Array]) -> None:
        """Make a point of a node, and measure how near its stretch comes."""
        replay, key = self.replay, self.replay.keys[node]
        stretch = Stretch(replay, node)
        obstacle, values = stretch.obstacle, None
        trusted = key in self.known.verified and self._is_plain_product(stretch)
        try:
            values = None if obstacle or trusted else stretch.result()
        except Error as error:
            obstacle = f"it cannot be replayed: {error}".removesuffix(".")
        if (point := resolve(self.known.reference, claims, tokens, values)) is None:
            return
        point.nodes, point.edge, point.error, point.limit = stretch.nodes, stretch.edge, 0.0, FLOOR
        if point.known is not None and values is not None:
            point.expected = np.where(point.known, point.expected, values)
        replay.fixed[node] = point.expected
        if obstacle:
            self.obstacles |= dict.fromkeys(stretch.nodes, obstacle)
            return
        self.points[node] = point
        self.covered.update(stretch.nodes)
        if values is not None:
            point.error, point.limit = self._measure(point, stretch)
        if point.error <= FLOOR and self._is_plain_product(stretch):
            self.known.verified.add(key)

    def _is_plain_product(self, stretch: Stretch) -> bool:
        node = stretch.target
        return len(stretch.nodes) == 1 and node.op == "MUL_MAT" and node.src[0] in self.pairs

    def _measure(self, point: Point, stretch: Stretch) -> tuple[float, float]:
        """The error, and the limit: ten times what f32, and any inexact leaf, would cause."""
        exact = stretch.result()
        if (error := point.distance(exact)) <= FLOOR:
            return error, FLOOR
        noise = nmse(stretch.result(float=np.float32), exact)
        noise = noise if math.isfinite(noise) else 0.0
        noise += 10 * sum(self.replay.noise.get(leaf, 0.0) for leaf in stretch.edge)
        return error, max(FLOOR, 10 * noise)

    def _now(self, point: Point, through: Collection[Tensor] = ()) -> tuple[float, float]:
        stretch = Stretch(self.replay, point.node, through)
        try:
            return (math.inf, FLOOR) if stretch.obstacle else self._measure(point, stretch)
        except Error:
            return math.inf, FLOOR

    def _failing(self) -> list[Point]:
        return [point for point in self.points.values() if point.error > point.limit]

    @functools.cached_property
    def _followers(self) -> dict[Tensor, list[Point]]:
        """For each leaf and point, the points whose stretches start from it."""
        followers: dict[Tensor, list[Point]] = {}
        for point in self.points.values():
            for owner in point.edge:
                followers.setdefault(owner, []).append(point)
        return followers

    def _release(self, point: Point) -> None:
        """Give up points that the graph misses if it gets to the next ones by a way of its own."""
        group, kind = {point.node}, unlayered(point.name)
        for _ in range(4):
            later = {
                p for node in group for p in self._followers.get(node, ()) if p.node in self.points
            }
            after = sorted((p for p in later if p.node not in group), key=self._place)
            # If the next points fit as it is, the difference can only turn out not to matter.
            if all(p.error <= p.limit for p in after):
                if not after or point.error < _GROSS or kind in self.known.material:
                    return
                self.known.material.add(kind)
            now = {p: self._now(p, group) for p in after}
            stuck = [p for p, (error, limit) in now.items() if error > max(limit, p.error / 100)]
            if not stuck:
                self.known.material.discard(kind)
                for node in group:
                    self._drop(node)
                for other, measures in now.items():
                    other.error, other.limit = measures
                return
            if any(p.error <= p.limit for p in stuck):
                return
            beside = {o for p in stuck for o in p.edge if o in self.points} - group
            beside = {node for node in beside if self.points[node].error > self.points[node].limit}
            group |= beside or {p.node for p in stuck}

    def _drop(self, node: Tensor) -> None:
        self.known.released.add(self.replay.keys[node])
        self.replay.fixed.pop(node, None)
        self.points.pop(node, None)
        for point in self._followers.get(node, ()):
            stretch = Stretch(self.replay, point.node)
            point.nodes, point.edge = stretch.nodes, stretch.edge
        del self._followers

    def _judge(self, leaf: Tensor) -> None:
        """A deviation is a fault, unless the stretch fits better with it than without."""
        if not (points := self._followers.get(leaf)):
            return
        together = [leaf]
        if self.pairs[leaf].holds:  # half of a swap undone is worse than none
            together = [t for t in points[0].edge if t in self.pairs and self.pairs[t].holds]
        for weight in together:
            self._load(weight, True)
        restored = {point: self._now(point) for point in points}
        error, limit = restored[points[0]]
        needed = error > limit and points[0].error < error / 2
        for weight in together:
            self.known.faulty[self.replay.keys[weight]] = not needed
            self._load(weight, not needed)
        if needed:
            return
        self.convicted += together
        for point, (error, limit) in restored.items():
            point.error, point.limit = max(point.error, error), limit

    def _load(self, leaf: Tensor, restored: bool) -> None:
        """Give a weight the reference's values: the right ones, or as the file has changed them."""
        pair, gather = self.pairs[leaf], self.known.pairing.catalogue.gather
        found = None if restored else pair.deviation
        exact = leaf.type == "f32"

        def values() -> Array:
            if found is None or pair.holds:
                return gather(pair.holds if found and pair.holds else pair.rows).reshape(-1)
            if found.scale is None or exact:
                return values_of(pair.weight).reshape(-1)
            return gather(pair.rows).reshape(-1) * np.float32(found.scale) + np.float32(
                found.offset
            )

        self.replay.leaves[leaf] = values
        self.replay.noise[leaf] = 0.0
        if found and not pair.holds and not exact:
            self.replay.noise[leaf] = pair.fit.noise if found.scale is None else pair.fit.slack**2

    def _is_rounded(self, leaf: Tensor) -> bool:
        """Whether an unpaired leaf holds inexact numbers, as masks and caches do not."""
        if leaf.type == "f32" or leaf.layout.type.integer or leaf.layout.type.id < 0:
            return False
        if "weight" in leaf.flags or "input" in leaf.flags or leaf.data is None:
            return "weight" in leaf.flags
        values = values_of(self.replay.trace[leaf])
        return not np.array_equal(values, np.round(values))

    def _explain(self, point: Point) -> None:
        known, replay = self.known, self.replay
        stretch = Stretch(replay, point.node)
        try:
            error, point.limit = self._measure(point, stretch)
        except Error:
            return  # an earlier repair has made an index invalid
        if error <= point.limit:
            return  # or has put this right too
        suspects = self._suspects(point, stretch)
        scene = Scene(replay, point, stretch, suspects, known.reference, known.pairing, self.pairs)
        kind = unlayered(point.name)
        thorough = kind not in known.futile and len(known.futile) < _SEARCHES
        changes, remaining = known.explainer.explain(scene, thorough=thorough) or ((), error)
        if remaining > point.limit:
            known.futile.add(kind)
            known.unexplained.add(replay.keys[point.node])
            if error <= 10 * point.limit:
                point.limit *= 10  # the floor is an estimate, and nothing speaks for a fault
                return
        else:
            for change in changes:
                self._repair(change)
        agrees = None if changes else known.reference.lookup(stretch.result(), point.limit)
        self.misses.append(Miss(point, error, changes, remaining, suspects, agrees))

    def _repair(self, change: Change) -> None:
        for node, edit in change.edits.items():
            self.replay.edits.setdefault(node, []).append(edit)
            self.known.edits.setdefault(self.replay.keys[node], []).append(edit)
        for node in change.through:
            self._drop(node)

    def _suspects(self, point: Point, stretch: Stretch) -> list[Tensor]:
        """The stretch's nodes, without those that lead only to values that the reference has."""
        stretch.run()
        open, lookup = {point.node}, self.known.reference.lookup
        for node in stretch.nodes[::-1]:
            buffer = stretch.buffers[node]
            inner = node in open and node is not point.node and node.op not in TRANSFERS
            if inner and isinstance(buffer, np.ndarray) and lookup(buffer, point.limit):
                open.remove(node)
            if node in open:
                open.update(inputs_of(node))
        return [node for node in stretch.nodes if node in open][:_SUSPECTS]

    def _place(self, point: Point) -> int:
        return self.replay.graph.index.of[point.node]
