"""Two ggml graphs: where they compute different things from the same values."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

from ggnb._analysis import caches, lora, topology
from ggnb._analysis.layers import layers, unnumbered
from ggnb._analysis.measures import nmse
from ggnb._analysis.token_rows import token_rows
from ggnb._core import Graph, Tensor, listed
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.buffers import in_elements
from ggnb._diagnose.compare.config.effects import Setting, fix_for
from ggnb._diagnose.compare.mismatch import Mismatch, parameter_patch
from ggnb._diagnose.compare.numbers import error_text, literal
from ggnb._diagnose.compare.replay import Replay, Segment
from ggnb._diagnose.compare.sides.runs.overlap import Point
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops import _traits as traits
from ggnb.ops._params import HINTS

Pairs = Mapping[Tensor, Tensor]


class Graphs:
    """`own` replays one graph and `twin` the other, both in f64 from the first one's values.

    aligned: whether the shared tokens come first in their sequence's part of both batches.
    """

    def __init__(
        self,
        ledger: Ledger,
        own: Replay,
        twin: Replay,
        pairs: Pairs,
        points: Mapping[Tensor, Point],
        aligned: bool,
    ) -> None:
        self.ledger, self.own, self.twin, self.pairs, self.points = ledger, own, twin, pairs, points
        self.aligned = aligned
        self.covered: set[Tensor] = set()
        self.detours: set[Tensor] = set()  # checkpoints that differ, on a way to the same results
        self.parameters: list[dict[str, Any]] = []  # rows for the table of those that differ
        self._errors: dict[Tensor, float] = {}
        self._followers: dict[Tensor, list[Tensor]] = {}
        self._differing: dict[tuple[str, tuple[Setting, ...]], list[Tensor]] = {}
        for node in points:
            self._measure(node)
        for (op, settings), nodes in self._differing.items():
            self._enter_settings(op, settings, nodes)
        explained = {node for nodes in self._differing.values() for node in nodes}
        wrong = self._wrong()
        self.agree = not wrong and not self.parameters
        for node in wrong:
            if explained.isdisjoint(Segment(own, node).nodes) and not self._enter_loras(node):
                self._enter_wiring(node)

    def _measure(self, node: Tensor) -> None:
        mine, theirs = Segment(self.own, node), Segment(self.twin, self._partner(node))
        for owner in mine.edge:
            self._followers.setdefault(owner, []).append(node)
        changed = {n: settings for n in mine.nodes if (settings := self._settings(n))}
        for inner, settings in changed.items():
            self._differing.setdefault((inner.op, settings), []).append(inner)
        alike = len(mine.nodes) == len(theirs.nodes) and all(map(self._is_wired_alike, mine.nodes))
        if not (self._can_replay(mine) and self._can_replay(theirs)):
            if changed or not alike:
                return
        elif changed or not alike or not all(map(self._has_like_views, mine.nodes)):
            if math.isnan(error := self._error(node)):
                return
            self._errors |= dict.fromkeys([node, *changed], error)
        self.covered.update(mine.nodes)

    def _wrong(self) -> list[Tensor]:
        """The checkpoints that differ, but for those on another way to the same next results."""
        wrong = {n: e for n, e in self._errors.items() if e > tol.REWRITTEN and n in self.points}
        for node in list(wrong):
            after = self._followers.get(node, []) if node in wrong else []
            if after and all(self._error(n, [node]) <= tol.REWRITTEN for n in after):
                for undone in (node, *after):
                    wrong.pop(undone, None)
                self.detours.add(node)
        return list(wrong)

    def _settings(self, node: Tensor) -> tuple[Setting, ...]:
        if (other := self.pairs.get(node)) is None or node.op in traits.TRANSFER:
            return ()
        names = [name for name in node.params if name in other.params and name not in HINTS]
        found = [Setting("op", node.op, other.op)]
        found += [Setting(name, node.params[name], other.params[name]) for name in names]
        return tuple(entry for entry in found if repr(entry.old) != repr(entry.new))

    def _is_wired_alike(self, node: Tensor) -> bool:
        if (other := self.pairs.get(node)) is None:
            return False
        mine = [self.pairs.get(x) if x else None for x in topology.origins(self.own.graph)[node]]
        return mine == topology.origins(self.twin.graph)[other]

    def _has_like_views(self, node: Tensor) -> bool:
        pairs = zip(node.src, self.pairs[node].src, strict=True)
        return all(
            _geometry(a) == _geometry(b)
            or _reshape(self.own.graph, a) == _reshape(self.twin.graph, b) is not None
            for a, b in pairs
        )

    def _can_replay(self, segment: Segment) -> bool:
        """Only a KV cache can be made to forget the earlier tokens that the other batch lacks."""
        graph = segment.replay.graph
        if self.aligned:
            return True
        if not caches.pools(graph) and any(n.op in traits.ATTENTION for n in segment.nodes):
            return False
        return not any(state.leaf in segment.edge for state in caches.states(graph))

    def _partner(self, node: Tensor) -> Tensor:
        return self.points[node].theirs.node

    def _error(self, node: Tensor, through: Collection[Tensor] = ()) -> float:
        """How far apart the two graphs get from the same values; NaN if that is not known."""
        here = Segment(self.own, node, through)
        there = Segment(self.twin, self._partner(node), list(map(self._partner, through)))
        if not (self._can_replay(here) and self._can_replay(there)):
            return math.nan
        mine, theirs, point = here.attempt(), there.attempt(), self.points[node]
        if mine is None or theirs is None:
            return math.nan
        error = nmse(point.mine.of(mine), point.theirs.of(theirs))
        recorded = nmse(point.mine.recorded(self.own.trace), point.theirs.recorded(self.twin.trace))
        if error <= tol.COLLAPSED * max(recorded, tol.FLOOR):
            return error
        # The runs refute the replay, which lacked something, such as a sparse attention's index.
        return 0.0 if recorded <= tol.FLOOR else math.nan

    def _enter_settings(self, op: str, settings: tuple[Setting, ...], nodes: list[Tensor]) -> None:
        trace, index = self.own.trace, self.own.index
        self.parameters += [
            {"index": index[node], "evaluation": trace.evaluation, "node": self.own.name(node)}
            | {"op": op, "parameter": name, "value": old, "reference": new}
            for node in nodes
            for name, old, new in settings
        ]
        if (error := max(self._errors.get(node, 0.0) for node in nodes)) <= tol.NO_EFFECT:
            return
        text = f"{'; '.join(map(_both_sides, settings))} (NMSE {error_text(error)})"
        every, fix = topology.by_op(trace.graph)[op], None
        if sum(n.params == nodes[0].params for n in every) == len(nodes):
            fix = fix_for(trace, nodes[0], settings[0])
        first, *second = (layers(trace.graph)[index[node]] for node in nodes[:2])
        near = nodes[:2] if first is not None and second == [first] else nodes[:1]
        kind = Kind.OP if settings[0].name == "op" else Kind.PARAMETER
        fault = Mismatch(trace, kind, near, text, fix, rank=(index[nodes[0]],), repeats=list(nodes))
        fault.title = settings[0].title(op)
        fault.patch = parameter_patch(trace, nodes, {name: new for name, _, new in settings})
        self.ledger.add((op, settings), fault)

    def _enter_loras(self, node: Tensor) -> bool:
        """Says whether, on the way to a checkpoint, a weight has more adapters in one graph."""
        error, found = error_text(self._errors[node]), False
        back = {other: leaf for leaf, other in self.pairs.items() if leaf.is_leaf}
        for weight in _adapted_in(Segment(self.own, node)):
            found |= self._enter_lora(weight, error)
        for weight in _adapted_in(Segment(self.twin, self._partner(node))):
            found |= weight in back and self._enter_lora(back[weight], error)
        return found

    def _enter_lora(self, weight: Tensor, error: str) -> bool:
        if not (surplus := self._surplus(weight)):
            return False
        graph = self.own.graph
        alike = [w for w in graph.leaves if self._surplus(w) * surplus > 0]
        names = listed(map(self.own.name, sorted(alike, key=topology.places(graph).__getitem__)))
        if surplus < 0:
            title, text = "Missing LoRA", f"it lacks the LoRA that the reference adds to {names}"
        else:
            title, text = "Extra LoRA", f"it adds a LoRA to {names} that the reference lacks"
        fix = "Give both runs the same adapters. If they have them, check how each is applied."
        culprit, text = topology.consumers(graph)[weight][0].owner, f"{text} (NMSE {error})"
        fault = Mismatch(self.own.trace, Kind.LORA_SCALE, [culprit], text, fix, title=title)
        fault.rank = (self.own.index[culprit],)
        self.ledger.add((Kind.LORA_SCALE, surplus > 0), fault)
        return True

    def _surplus(self, weight: Tensor) -> int:
        """How many more adapters a weight has than its partner."""
        if (other := self.pairs.get(weight)) is None:
            return 0
        here, there = lora.counts(self.own.graph), lora.counts(self.twin.graph)
        return here.get(weight, 0) - there.get(other, 0)

    def _enter_wiring(self, node: Tensor) -> None:
        other = self._partner(node)
        mine, theirs = Segment(self.own, node).nodes, Segment(self.twin, other).nodes
        partners = {self.pairs.get(n) for n in mine}
        extra = [n for n in mine if n not in self.pairs and n.op not in traits.TRANSFER]
        lacking = [n for n in theirs if n not in partners and n.op not in traits.TRANSFER]
        differing = (extra, lacking) if extra or lacking else (node.src, other.src)
        here, there = _named(self.own, differing[0]), _named(self.twin, differing[1])
        if extra and lacking:
            kind = Kind.STRUCTURE
            text = f"the way to it, {here}, computes something else than the reference's, {there}"
        elif extra:
            kind, text = Kind.EXTRA_OP, "the reference has no such step"
        elif lacking:
            kind, text = Kind.MISSING_OP, f"it lacks the reference's {there} before it"
        elif here != there:
            kind, text = Kind.OPERANDS, f"it reads {here}, where the reference reads {there}"
        else:
            kind, text = (
                Kind.OPERANDS,
                "it reads its operands through other views than the reference",
            )
        culprit = extra[0] if kind is Kind.EXTRA_OP else node
        text += f" (NMSE {error_text(self._errors[node])})"
        fault = Mismatch(self.own.trace, kind, [culprit], text, rank=(self.own.index[culprit],))
        involved = (culprit, *differing[0], *differing[1])
        self.ledger.add((kind, *((unnumbered(t.name), t.op) for t in involved if t)), fault)


def _adapted_in(segment: Segment) -> list[Tensor]:
    """The weights whose adapters' terms are among its nodes."""
    nodes, uses = set(segment.nodes), lora.adapted(segment.replay.graph).values()
    return [use.weight for use in uses if any(adapter.node in nodes for adapter in use.adapters)]


def _both_sides(setting: Setting) -> str:
    name, old, new = setting
    if name == "op":
        return f"the op is {old}, but the reference's is {new}"
    return f"{name} is {literal(old)}, but the reference's is {literal(new)}"


def _named(replay: Replay, tensors: Iterable[Tensor | None]) -> str:
    return listed(replay.name(t) + ("" if t.is_leaf else f" ({t.op})") for t in tensors if t)


def _reshape(graph: Graph, tensor: Tensor | None) -> Hashable:
    """The shape of one token's row, if the tensor is all of its owner in order."""
    rows = token_rows(graph).get(tensor) if tensor else None
    if tensor and rows and tensor.layout.fills(tensor.capacity):
        return rows.shape
    return None


def _geometry(tensor: Tensor | None) -> Hashable:
    """Which elements a view picks, whatever their type."""
    if tensor is None:
        return None
    start, steps = in_elements(tensor.layout)
    return tensor.ne, start, tensor.layout.contiguous or tuple(steps)
