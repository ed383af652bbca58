"""Two ggml runs: each node's own error beside the one it inherits.

With f the reference's node in f64, the difference of two results has two parts:

    result - reference = (f(inputs) - f(reference's inputs)) + the rest
                          inherited                             own

Neither is a finding by its size. A finding is a differing input or weight, a segment that computes
something else from the same values, or a node that `audit` flags.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis import identity, lora, matching, tokens, topology
from ggnb._analysis.identity import Key
from ggnb._analysis.measures import nmse
from ggnb._core import Array, Error, Table, Tensor, Trace, label_of
from ggnb._core.progress import progress
from ggnb._diagnose.audit import audit
from ggnb._diagnose.compare import inputs
from ggnb._diagnose.compare.buffers import Buffer, values_of
from ggnb._diagnose.compare.numbers import error_text, rounded
from ggnb._diagnose.compare.replay import Replay, Segment
from ggnb._diagnose.compare.sides import Chosen, Shown, files, is_unrecorded, row
from ggnb._diagnose.compare.sides.graphs import Graphs
from ggnb._diagnose.findings import Ledger, in_reference
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops import _traits as traits


class _Compared(NamedTuple):
    """One evaluation of each run."""

    mine: Trace
    theirs: Trace
    pairs: Mapping[Tensor, Tensor]
    rows: Sequence[Mapping[str, Any]]
    covered: set[Tensor]

    def other_side(self, index: int) -> Array | None:
        other = self.pairs.get(self.mine.graph[index])
        if other is None or not self.theirs[other].complete:
            return None
        return self.theirs[other].numpy().reshape(self.mine[index].shape)


def against_run(
    ledger: Ledger, mine: Sequence[Trace], theirs: Sequence[Trace], skip: int, chosen: Chosen
) -> Shown:
    """The first `skip` evaluations of each are replayed only for what they leave in the caches."""
    runs = _Runs(ledger, mine[skip], theirs[skip], chosen)
    reason, compared = _compare_prompts(ledger, mine, theirs), list[_Compared]()
    for number, a in enumerate(progress(mine, "compare")):
        reason = reason or _why_apart(a, theirs[number : number + 1], first=not number)
        done = None if reason else runs.compare(a, theirs[number], more=number + 1 < len(mine))
        if number >= skip:
            covered = topology.with_views(a.graph, done.covered if done else ())
            why = reason or "it has no partner with values in the other run"
            ledger.cover(a, covered, why, by_choice=is_unrecorded(mine, theirs, number))
            if done:
                compared.append(done._replace(rows=[], pairs={}) if compared else done)
    if runs.differ:  # whether an error of a node's own is more than rounding is for audit to say
        audited = audit([done.mine for done in compared])
        for finding in audited.findings:
            ledger.adopt(finding, (finding.index,))
        for missing, remedy in audited.about.gaps:
            if (missing, remedy) not in ledger.gaps:
                ledger.incomplete(f"the runs differ, and in the audit of that, {missing}", remedy)
        for finding in audit([done.theirs for done in compared]).findings:
            ledger.adopt(in_reference(finding), (finding.index,))
    shown = compared[0] if compared else _Compared(mine[skip], theirs[skip], {}, [], set())
    if shown.rows:
        ledger.notes.append(_summary(shown.rows))
    weights = [runs.pairing.describe(pair.weight) for pair in runs.pairing.worst_first()]
    ledger.tables["nodes"] = Table("Each node's error: its own, and what it inherits", shown.rows)
    ledger.tables["parameters"] = Table("Parameters that differ", runs.parameters)
    ledger.tables["weights"] = Table("Each weight's error, worst first", weights)
    return Shown(shown.mine, {row["index"]: row["nmse"] for row in shown.rows}, shown.other_side)


class _Runs:
    def __init__(self, ledger: Ledger, a: Trace, b: Trace, chosen: Chosen) -> None:
        self.ledger = ledger
        leaves = {key: name for key, name in chosen.items() if a[key].tensor.is_leaf}
        self.pairing = files.paired_weights(a, b, leaves)
        files.judge(ledger, self.pairing, topology.places(a.graph))
        self.given: dict[Key, Key | None] = {}
        mine, theirs = identity.keys(a.graph), identity.keys(b.graph)
        for weight, pair in self.pairing.pairs.items():
            other = self.pairing.catalogue.values[pair.rows.names[0]]
            if len(pair.rows.names) == 1 and other.ne == weight.ne:
                self.given[mine[weight.tensor]] = theirs[other.tensor]
        self.weights = set(self.given)
        self.merges = {mine[weight.tensor]: merge for weight, merge in self.pairing.merges.items()}
        for key, name in chosen.items():
            if name is not None and a[key].tensor.layout.size != b[name].tensor.layout.size:
                both = f"{label_of(a[key])} and {label_of(b[name])}"
                raise Error(f"compare: pairs=: {both} differ in size.")
            self.given[mine[a[key].tensor]] = None if name is None else theirs[b[name].tensor]
        self.caches: list[dict[Key, Buffer]] = [{}, {}, {}, {}]  # of each replay
        self.parameters: list[dict[str, Any]] = []
        self.differ = False  # whether any node has an error of its own

    def compare(self, a: Trace, b: Trace, more: bool) -> _Compared:
        # The reference's graph on its own values, on this run's, and on this run's weights too.
        own, base, moved, twin = replays = Replay(a), Replay(b), Replay(b), Replay(b)
        given = {
            own.tensors[key]: base.tensors.get(other) if other else None
            for key, other in self.given.items()
            if key in own.tensors
        }
        merges = {own.tensors[k]: merge for k, merge in self.merges.items() if k in own.tensors}
        given |= lora.merged_nodes(a.graph, b.graph, {leaf: given.get(leaf) for leaf in merges})
        pairs = matching.paired(a.graph, b.graph, given)
        for replay, state in zip(replays, self.caches, strict=True):
            replay.resume(state)
        self._hand_over_leaves(own, moved, twin, pairs)
        for leaf in merges.keys() & pairs.keys():
            twin.leaves[pairs[leaf]] = merges[leaf].flat
        points = {
            node: other
            for node, other in pairs.items()
            if not node.is_leaf and topology.is_dense(node) and topology.is_dense(other)
            if a.store.has(node) and b.store.has(other)
        }
        for node, other in points.items():
            own.fixed[node] = moved.fixed[other] = twin.fixed[other] = _flat(a, node)
            base.fixed[other] = _flat(b, other)
        graphs = Graphs(self.ledger, own, twin, pairs, points)
        self.parameters = self.parameters or graphs.parameters
        rows = [_row(own, base, moved, node, other) for node, other in points.items()]
        self.differ |= any(row["own"] for row in rows)
        if more:
            for replay, state in zip(replays, self.caches, strict=True):
                state |= replay.state()
        return _Compared(a, b, pairs, rows, graphs.covered)

    def _hand_over_leaves(
        self, own: Replay, moved: Replay, twin: Replay, pairs: Mapping[Tensor, Tensor]
    ) -> None:
        """Compare the inputs, and give this run's leaves to the reference's graph."""
        a, b, ids = own.trace, twin.trace, tokens.token_leaf(own.graph)
        for leaf, other in pairs.items():
            known = a.store.has(leaf) and b.store.has(other) and leaf.layout.type.id >= 0
            if not leaf.is_leaf or not known or leaf in topology.caches(a.graph):
                continue
            values, users = (
                functools.partial(_flat, a, leaf),
                topology.consumers(a.graph).get(leaf, ()),
            )
            if own.keys[leaf] in self.weights:
                twin.leaves[other] = values
            elif not all(node.op in traits.SCATTER and node.reads[1] is leaf for node in users):
                twin.leaves[other] = moved.leaves[other] = values
                right = values_of(b[other]).reshape(leaf.shape)
                fault = inputs.input_fault(a, leaf, b[other].name, right, other.layout.type)
                if fault and leaf is not ids:
                    self.ledger.add((Kind.INPUT, own.keys[leaf]), fault)


def _flat(trace: Trace, tensor: Tensor) -> Array:
    return values_of(trace[tensor]).reshape(-1)


def _row(own: Replay, base: Replay, moved: Replay, node: Tensor, other: Tensor) -> dict[str, Any]:
    values, reference = own.fixed[node], base.fixed[other]
    total = nmse(values, reference)
    start = row(own.trace[node], base.name(other), rounded(total))
    if not total:
        return start | {"own": 0.0, "inherited": 0.0}
    after, before = (Segment(replay, other).attempt() for replay in (moved, base))
    if after is None or before is None:
        return start | {"own": rounded(total), "inherited": None}
    inherited = np.nan_to_num(after - before, posinf=0, neginf=0)
    parts = {"own": values - inherited, "inherited": reference + inherited}
    return start | {name: rounded(nmse(part, reference)) for name, part in parts.items()}


def _compare_prompts(ledger: Ledger, mine: Sequence[Trace], theirs: Sequence[Trace]) -> str | None:
    """Enter a difference in the prompts. Gives the reason if it rules out all the rest."""
    found, wanted = tokens.passages(mine), tokens.passages(theirs)
    if not found or not wanted:
        return None
    other = tokens.nearest(wanted, [])
    run = tokens.nearest(found, other.ids)
    if run.steps[1:] and len(run.ids) > len(other.ids) and run.ids[: len(other.ids)] == other.ids:
        return None
    if fault := inputs.token_fault(run, other.ids, other.prompt_length, None, whole=True):
        ledger.add((Kind.INPUT, "tokens"), fault)
        if run.prompt_length != other.prompt_length:
            return "the two runs were given different tokens"
    return None


def _why_apart(a: Trace, others: Sequence[Trace], first: bool) -> str | None:
    """Why an evaluation cannot be compared with the first of `others`."""
    if not others:
        return "the reference has no such evaluation"
    mine, theirs = tokens.token_ids(a), tokens.token_ids(others[0])
    if mine and theirs and len(mine) != len(theirs):
        return "the two runs split their tokens into different batches"
    if mine and theirs and not first and len(mine) == 1 and mine != theirs:
        return "the two runs generated different tokens"
    return None


def _summary(rows: Sequence[Mapping[str, Any]]) -> str:
    if not (first := next((row for row in rows if row["nmse"]), None)):
        return "The two runs agree to f32's precision."
    worst = max(rows, key=lambda row: row["own"])
    return (
        f"The runs first differ at {first['node']} ({first['op']}), by NMSE "
        f"{error_text(first['nmse'])}, and end {error_text(rows[-1]['nmse'])} apart. The largest "
        f"error of a node's own is {error_text(worst['own'])}, at {worst['node']} ({worst['op']})."
    )
