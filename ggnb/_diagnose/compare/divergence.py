"""Finds where two graphs compute different things from the same values."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from ggnb._analysis.measures import nmse
from ggnb._analysis.topology import origins
from ggnb._core.errors import Error
from ggnb._core.tensor import Tensor
from ggnb._diagnose.compare import keys
from ggnb._diagnose.compare.changes import Setting
from ggnb._diagnose.compare.ledger import Fault, Ledger, parameter_patch
from ggnb._diagnose.compare.replay import TRANSFERS, Replay, Stretch
from ggnb._diagnose.compare.settings import HINTS
from ggnb._diagnose.compare.wording import FLOOR, error_text, listed, number, unlayered

_REWRITTEN = 1e-10  # the f32 constants of two ways to write one formula differ by this much


class Divergence:
    """`own` replays one graph and `twin` the other, both in f64 from the first one's values."""

    def __init__(
        self,
        ledger: Ledger,
        own: Replay,
        twin: Replay,
        pairs: Mapping[Tensor, Tensor],
        points: Mapping[Tensor, Tensor],
    ) -> None:
        self.ledger, self.own, self.twin, self.pairs, self.points = ledger, own, twin, pairs, points
        self.sources = origins(own.trace.graph), origins(twin.trace.graph)
        self.parameters: list[dict[str, Any]] = []

    def enter(self) -> set[Tensor]:
        """Enter the faults, and give the nodes that were compared."""
        covered: set[Tensor] = set()
        errors: dict[Tensor, float] = {}
        followers: dict[Tensor, list[Tensor]] = {}
        groups: dict[tuple[str, tuple[Setting, ...]], list[Tensor]] = {}
        for node, other in self.points.items():
            mine, theirs = Stretch(self.own, node), Stretch(self.twin, other)
            for owner in mine.edge:
                followers.setdefault(owner, []).append(node)
            settings = {n: self._settings(n) for n in mine.nodes}
            for changed, some in settings.items():
                if some:
                    groups.setdefault((changed.op, some), []).append(changed)
            alike = len(mine.nodes) == len(theirs.nodes) and all(
                map(self._is_wired_alike, mine.nodes)
            )
            if not alike or any(settings.values()):
                errors[node] = self._error(node)
                if math.isnan(errors[node]):
                    continue
                errors |= dict.fromkeys((n for n, some in settings.items() if some), errors[node])
            covered.update(mine.nodes)
        for (op, changes), nodes in groups.items():
            self._enter_settings(op, changes, nodes, max(errors.get(n, 0.0) for n in nodes))
        explained = {node for nodes in groups.values() for node in nodes}
        wrong = {n: e for n, e in errors.items() if e > _REWRITTEN and n in self.points}
        for node in list(wrong):
            after = followers.get(node, [])
            if node in wrong and after and all(self._error(n, [node]) <= _REWRITTEN for n in after):
                for undone in (node, *after):  # another way to the same next results
                    wrong.pop(undone, None)
        for node, error in wrong.items():
            if explained.isdisjoint(Stretch(self.own, node).nodes):
                self._enter_wiring(node, error)
        return covered

    def _settings(self, node: Tensor) -> tuple[Setting, ...]:
        if (other := self.pairs.get(node)) is None or node.op in TRANSFERS:
            return ()
        names = [name for name in node.params if name in other.params and name not in HINTS]
        found = [Setting("op", node.op, other.op)]
        found += [Setting(name, node.params[name], other.params[name]) for name in names]
        return tuple(entry for entry in found if repr(entry.old) != repr(entry.new))

    def _is_wired_alike(self, node: Tensor) -> bool:
        if (other := self.pairs.get(node)) is None:
            return False
        mine = [source and self.pairs.get(source) for source in self.sources[0][node]]
        views = [[source and _geometry(source) for source in side.src] for side in (node, other)]
        return mine == self.sources[1][other] and views[0] == views[1]

    def _error(self, node: Tensor, through: Collection[Tensor] = ()) -> float:
        """How far apart the two graphs get from the same values; NaN if that is not known."""
        mine = Stretch(self.own, node, through)
        theirs = Stretch(self.twin, self.points[node], [self.points[n] for n in through])
        try:
            return (
                math.nan
                if mine.obstacle or theirs.obstacle
                else nmse(mine.result(), theirs.result())
            )
        except Error:
            return math.nan

    def _enter_settings(
        self, op: str, changes: tuple[Setting, ...], nodes: list[Tensor], error: float
    ) -> None:
        trace = self.own.trace
        for node in nodes:
            self.parameters += [
                {"index": trace[node].index, "node": trace[node].name, "op": op}
                | {"parameter": name, "value": old, "reference": new}
                for name, old, new in changes
            ]
        if not error > FLOOR / 100:
            return
        shown = (
            f"the op is {old}, but the reference's is {new}"
            if name == "op"
            else f"{name} is {number(old)}, but the reference's is {number(new)}"
            for name, old, new in changes
        )
        text = f"{'; '.join(shown)} (NMSE {error_text(error)})"
        alike = sum(n.params == nodes[0].params for n in self.own.by_op[op])
        uniform = len(nodes) == len(self.own.by_op[op])
        flag = alike == len(nodes) and keys.flag_for(trace.metadata, op, changes[0], uniform)
        near = [n for n in nodes[:2] if n is nodes[0] or _layer(n) == _layer(nodes[0]) != ""]
        kind = "op" if changes[0].name == "op" else "parameter"
        fault = Fault(
            trace, kind, text, f"Try {flag}" if flag else None, self._rank(nodes[0]), near, nodes
        )
        fault.patch = parameter_patch(trace, nodes, {name: new for name, _, new in changes})
        self.ledger.add((op, changes), fault)

    def _enter_wiring(self, node: Tensor, error: float) -> None:
        mine = Stretch(self.own, node).nodes
        theirs = Stretch(self.twin, self.points[node]).nodes
        partners = {self.pairs.get(n) for n in mine}
        extra = [n for n in mine if n not in self.pairs and n.op not in TRANSFERS]
        lacking = [n for n in theirs if n not in partners and n.op not in TRANSFERS]

        def named(replay: Replay, nodes: list[Any]) -> str:
            return listed(f"{replay.name(n)}" + f" ({n.op})" * (not n.is_leaf) for n in nodes if n)

        kind, culprit = "structure", node
        if extra and lacking:
            text = f"the way to it, {named(self.own, extra)}, computes something else than "
            text += f"the reference's, {named(self.twin, lacking)}"
        elif extra:
            kind, culprit, text = "extra-op", extra[0], "the reference has no such step"
        elif lacking:
            kind, text = (
                "missing-op",
                f"it lacks the reference's {named(self.twin, lacking)} before it",
            )
        else:
            mine_given, their_given = (
                named(self.own, list(node.src)),
                named(self.twin, list(self.points[node].src)),
            )
            kind, text = (
                "operands",
                f"it reads {mine_given}, where the reference reads {their_given}",
            )
            text = (
                "it reads its operands through other views than the reference"
                if mine_given == their_given
                else text
            )
        fault = Fault(
            self.own.trace,
            kind,
            f"{text} (NMSE {error_text(error)})",
            None,
            self._rank(culprit),
            [culprit],
        )
        self.ledger.add((unlayered(self.own.name(culprit)), unlayered(text)), fault)

    def _rank(self, node: Tensor) -> tuple[float, ...]:
        return (self.own.places[node],)


def _geometry(tensor: Tensor) -> Any:
    """Which elements a view picks, whatever their type."""
    layout = tensor.layout
    steps = [nb * layout.type.block // layout.type.size for nb in layout.nb[1:]]
    dense = layout.contiguous or [layout.nb[0] // layout.type.size, *steps]
    return layout.ne, dense, layout.offset * layout.type.block // layout.type.size


def _layer(node: Tensor) -> str:
    return node.name.rpartition("-")[2] if "-" in node.name else ""
