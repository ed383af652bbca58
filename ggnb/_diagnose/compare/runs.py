"""Two ggml runs: each node's own error beside the one it inherits, and where the graphs differ.

With f the reference's node in f64, the difference of two results has two parts:

    result - reference = (f(inputs) - f(reference's inputs)) + the rest
                          inherited                             own

Neither is a finding by its size. A finding is a differing input or weight, a stretch that computes
something else from the same values, or a node that `audit` flags.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ggnb._analysis.matching import paired
from ggnb._analysis.measures import nmse
from ggnb._analysis.tokens import nearest, passages, token_leaf
from ggnb._core.errors import Error
from ggnb._core.progress import progress
from ggnb._core.report import Finding, Overview, Report, Table, Unchecked
from ggnb._core.tensor import Tensor
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.value import label_of
from ggnb._diagnose.audit import audit
from ggnb._diagnose.compare import files, inputs
from ggnb._diagnose.compare.divergence import Divergence
from ggnb._diagnose.compare.ledger import Ledger
from ggnb._diagnose.compare.points import consumers_of
from ggnb._diagnose.compare.replay import (
    Buffer,
    Key,
    Replay,
    Stretch,
    computed,
    is_dense,
    keys_of,
    with_views,
)
from ggnb._diagnose.compare.rows import values_of
from ggnb._diagnose.compare.wording import FLOOR, error_text, rounded


def compare_runs(
    mine: Sequence[Trace], theirs: Sequence[Trace], skip: int, chosen: Mapping[Any, Any]
) -> Report:
    """The first `skip` evaluations of each are replayed only for what they leave in the caches."""
    return _Runs(mine, theirs, skip, chosen).report()


class _Runs:
    def __init__(
        self, mine: Sequence[Trace], theirs: Sequence[Trace], skip: int, chosen: Mapping[Any, Any]
    ) -> None:
        self.mine, self.theirs, self.skip = mine, theirs, skip
        self.ledger = Ledger()
        a, b = mine[skip], theirs[skip]
        self.pairing = files.paired_weights(
            a, b, {k: v for k, v in chosen.items() if a[k].tensor.is_leaf}
        )
        files.judge(self.ledger, self.pairing, Replay(a).places)
        self.given: dict[Key, Key | None] = {}
        mine_keys, their_keys = keys_of(a), keys_of(b)
        for weight, pair in self.pairing.pairs.items():
            other = self.pairing.catalogue.values[pair.rows.names[0]]
            if len(pair.rows.names) == 1 and other.ne == weight.ne:
                self.given[mine_keys[weight.tensor]] = their_keys[other.tensor]
        self.weights = set(self.given)
        for key, name in chosen.items():
            if name is not None and a[key].tensor.layout.size != b[name].tensor.layout.size:
                raise Error(
                    f"compare: pairs=: {label_of(a[key])} and {label_of(b[name])} differ in size."
                )
            self.given[mine_keys[a[key].tensor]] = (
                None if name is None else their_keys[b[name].tensor]
            )
        self.states: list[dict[Key, Buffer]] = [{}, {}, {}, {}]
        self.parameters: list[dict[str, Any]] = []
        self.differing: list[set[int]] = [set(), set()]  # on each side, with an error of their own

    def report(self) -> Report:
        checked, unchecked, reason = 0, [], self._tokens()
        shown: tuple[Trace, Trace, dict[Tensor, Tensor], list[dict[str, Any]]] | None = None
        compared = []
        for number, a in enumerate(progress(self.mine, "compare")):
            b = self.theirs[number] if number < len(self.theirs) else None
            reason = reason or _mismatch(a, b, first=not number)
            covered: set[Tensor] = set()
            if b and not reason:
                pairs, rows, covered = self._evaluation(a, b, number + 1 < len(self.mine))
                if number >= self.skip:
                    shown = shown or (a, b, pairs, rows)
                    compared.append((a, b))
            if number >= self.skip:
                nodes = computed(a)
                covered = with_views(covered, nodes)
                checked += sum(node in covered for node in nodes)
                why = reason or "it has no partner with values in the other run"
                unchecked += [Unchecked(a[n].name, n.op, why) for n in nodes if n not in covered]
        a, b, pairs, rows = shown or (self.mine[self.skip], self.theirs[self.skip], {}, [])
        ranked = [(fault.rank[0], fault.finding()) for fault in self.ledger.faults.values()]
        ranked += [(finding.index, finding) for finding in self._audited(compared)]
        weights = sorted(self.pairing.pairs.values(), key=lambda pair: -pair.fit.error)
        tables = {
            "nodes": Table("Each node's error: its own, and what it inherits", rows),
            "parameters": Table("Parameters that differ", self.parameters),
            "weights": Table(
                "Each weight's error, worst first",
                [p.describe(self.pairing.catalogue) for p in weights],
            ),
        }

        def other_side(index: int) -> Array | None:
            other = pairs.get(a.graph[index])
            return b[other].numpy().reshape(a[index].shape) if other and b[other].complete else None

        return Report(
            checked=checked,
            findings=[finding for _, finding in sorted(ranked, key=lambda entry: entry[0])],
            unchecked=unchecked,
            notes=_summary(rows),
            tables={name: table for name, table in tables.items() if table.rows},
            about=Overview("", a, {row["index"]: row["nmse"] for row in rows}, other_side),
        )

    def _tokens(self) -> str | None:
        """Enter a difference in the prompts. Gives the reason if it rules out all the rest."""
        found, wanted = passages(self.mine), passages(self.theirs)
        if not found or not wanted:
            return None
        other = nearest(wanted, [])
        run = nearest(found, other.ids)
        if (
            len(run.ids) > len(other.ids)
            and run.ids[: len(other.ids)] == other.ids
            and run.steps[1:]
        ):
            return None
        if fault := inputs.token_fault(run, other.ids, other.prompt_length, None, whole=True):
            self.ledger.add("tokens", fault)
            if run.prompt_length != other.prompt_length:
                return "the two runs were given different tokens"
        return None

    def _evaluation(
        self, a: Trace, b: Trace, more: bool
    ) -> tuple[dict[Tensor, Tensor], list[dict[str, Any]], set[Tensor]]:
        # The reference's graph on its own values, on this run's, and on this run's weights too.
        own, replays = Replay(a), [Replay(b), Replay(b), Replay(b)]
        base, moved, twin = replays
        given = {
            own.tensors[key]: other and base.tensors.get(other)
            for key, other in self.given.items()
            if key in own.tensors
        }
        pairs = paired(a.graph, b.graph, given)
        for replay, state in zip((own, *replays), self.states, strict=True):
            replay.resume(state)
        self._leaves(own, moved, twin, pairs)
        points = {
            node: other
            for node, other in pairs.items()
            if not node.is_leaf and is_dense(node) and is_dense(other)
            if a.store.has(node) and b.store.has(other)
        }
        for node, other in points.items():
            values = values_of(a[node]).reshape(-1)
            own.fixed[node] = moved.fixed[other] = twin.fixed[other] = values
            base.fixed[other] = values_of(b[other]).reshape(-1)
        divergence = Divergence(self.ledger, own, twin, pairs, points)
        covered = divergence.enter()
        self.parameters = self.parameters or divergence.parameters
        rows = [self._row(own, base, moved, node, other) for node, other in points.items()]
        if more:
            for replay, state in zip((own, *replays), self.states, strict=True):
                state |= replay.state()
        return pairs, rows, covered

    def _leaves(
        self, own: Replay, moved: Replay, twin: Replay, pairs: Mapping[Tensor, Tensor]
    ) -> None:
        """Compare the inputs, and hand this run's leaves to the reference's graph."""
        a, b = own.trace, twin.trace
        consumers = consumers_of(computed(a))
        written = {node.over for node in a.graph.nodes}
        for leaf, other in pairs.items():
            known = a.store.has(leaf) and b.store.has(other) and leaf.layout.type.id >= 0
            if not leaf.is_leaf or not known or (leaf in written and "input" not in leaf.flags):
                continue
            values = functools.partial(_flat, a, leaf)
            if own.keys[leaf] in self.weights:
                twin.leaves[other] = values
            elif not all(
                node.op == "SET_ROWS" and node.reads[1] is leaf for node in consumers.get(leaf, ())
            ):
                twin.leaves[other] = moved.leaves[other] = values
                right = values_of(b[other]).reshape(leaf.shape)
                if leaf is not token_leaf(a.graph) and (
                    fault := inputs.input_fault(a, leaf, b[other].name, right, other.layout.type)
                ):
                    self.ledger.add(("input", own.name(leaf)), fault)

    def _row(
        self, own: Replay, base: Replay, moved: Replay, node: Tensor, other: Tensor
    ) -> dict[str, Any]:
        values, reference = own.fixed[node], base.fixed[other]
        total, parts = nmse(values, reference), [0.0, 0.0]
        if total:
            results = [_result(replay, other) for replay in (moved, base)]
            parts = [total, np.nan]
            if results[0] is not None and results[1] is not None:
                inherited = np.nan_to_num(results[0] - results[1], posinf=0, neginf=0)
                parts = [
                    nmse(values - inherited, reference),
                    nmse(reference + inherited, reference),
                ]
        if parts[0] > FLOOR:
            self.differing[0].add(own.graph.index.of[node])
            self.differing[1].add(base.graph.index.of[other])
        return {
            "index": own.graph.index.of[node],
            "node": own.name(node),
            "op": node.op,
            "reference": base.name(other),
            "nmse": rounded(total),
            "own": rounded(parts[0]),
            "inherited": None if np.isnan(parts[1]) else rounded(parts[1]),
        }

    def _audited(self, compared: Collection[tuple[Trace, Trace]]) -> list[Finding]:
        """Whether an error of a node's own is more than rounding is for `audit` to say."""
        if not self.differing[0]:
            return []
        found = list(audit([a for a, _ in compared]).findings)
        for finding in audit([b for _, b in compared]).findings:
            found.append(
                dataclasses.replace(finding, message=f"In the reference, {finding.message}")
            )
        return found


def _flat(trace: Trace, leaf: Tensor) -> Array:
    return values_of(trace[leaf]).reshape(-1)


def _result(replay: Replay, node: Tensor) -> Array | None:
    stretch = Stretch(replay, node)
    try:
        return None if stretch.obstacle else stretch.result()
    except Error:
        return None


def _mismatch(a: Trace, b: Trace | None, first: bool) -> str | None:
    """Why two evaluations cannot be compared."""
    if b is None:
        return "the reference has no such evaluation"
    mine, theirs = token_leaf(a.graph), token_leaf(b.graph)
    if mine and theirs and mine.layout.size != theirs.layout.size:
        return "the two runs split their tokens into different batches"
    generated = not first and mine is not None and mine.layout.size == 1
    if generated and mine and theirs and not np.array_equal(a[mine].numpy(), b[theirs].numpy()):
        return "the two runs generated different tokens"
    return None


def _summary(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    if not (first := next((row for row in rows if row["nmse"]), None)):
        return ["The two runs agree to f32's precision."] * bool(rows)
    worst = max(rows, key=lambda row: row["own"])
    return [
        f"The runs first differ at {first['node']} ({first['op']}), by NMSE "
        f"{error_text(first['nmse'])}, and end {error_text(rows[-1]['nmse'])} apart. The largest "
        f"error of a node's own is {error_text(worst['own'])}, at {worst['node']} ({worst['op']})."
    ]
