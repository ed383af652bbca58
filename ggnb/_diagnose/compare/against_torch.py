"""A ggml run against PyTorch: inputs, then weights, then each stretch between known values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._analysis.tokens import Step, nearest, passages, position_leaf, token_leaf
from ggnb._core.errors import Error, suggestion
from ggnb._core.progress import progress
from ggnb._core.provenance import Provenance
from ggnb._core.report import Overview, Report, Table, Unchecked
from ggnb._core.tensor import Tensor
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.value import Value
from ggnb._core.words import counted
from ggnb._diagnose.compare import inputs, keys, verdicts
from ggnb._diagnose.compare.inquiry import Inquiry, Knowledge
from ggnb._diagnose.compare.ledger import Ledger
from ggnb._diagnose.compare.pairing import Pairing
from ggnb._diagnose.compare.points import Locator, consumers_of, leaf_behind
from ggnb._diagnose.compare.reference import Reference
from ggnb._diagnose.compare.replay import Key, Replay, computed, keys_of, root, with_views
from ggnb._diagnose.compare.rows import values_of
from ggnb._diagnose.compare.wording import listed, rounded
from ggnb.ops._op import OPS


def against_torch(
    traces: Sequence[Trace], earlier: Sequence[Trace], ref: Trace, pairs: Mapping[Any, Any]
) -> Report:
    """`earlier` are replayed only for what they leave in the caches."""
    return _Comparison(traces, earlier, Reference(ref), pairs).report()


class _Comparison:
    def __init__(
        self,
        traces: Sequence[Trace],
        earlier: Sequence[Trace],
        reference: Reference,
        pairs: Mapping[Any, Any],
    ) -> None:
        self.traces, self.reference = traces, reference
        self.ledger = Ledger()
        self.notes = list(reference.trace.about.notes)
        self.left_out = dict.fromkeys(
            traces, "the reference was not run on this evaluation's input"
        )
        self.aligned = True  # whether the run has as many tokens as the reference
        self.input_rows: list[dict[str, Any]] = []
        ids = reference.tokens
        found = passages([*earlier, *traces]) if ids else []
        found = [run for run in found if any(step.trace in self.left_out for step in run.steps)]
        self.replays = list(self._by_tokens(found, ids) if ids and found else self._by_values())
        self.known = self._paired(pairs)

    def _by_tokens(self, found: list[Any], ids: list[int]) -> Iterator[Replay]:
        run, metadata = nearest(found, ids), self.reference.trace.metadata
        if _has_history(run.steps[0]):
            for step in run.steps:
                self.left_out[step.trace] = "it continues evaluations that were not recorded"
            return
        length, last = Provenance.of(metadata).prompt_length or len(ids), run.steps[-1].trace
        # A recorded graph that was run again is one evaluation of who knows how many.
        whole = "ggnb.command" not in last.metadata
        if last.about.recording is not None:
            whole = last.evaluation == len(last.about.recording) - 1
        if fault := inputs.token_fault(
            run, ids, length, Provenance.of(metadata).token_texts, whole
        ):
            self.ledger.add("tokens", fault)
            self.aligned = run.prompt_length == length
        for step in (step for step in run.steps if step.start < len(ids)):
            replay, count = Replay(step.trace, step.start, len(step.ids)), len(step.ids)
            right = np.array((ids[step.start :] + [0] * count)[:count])
            _give(replay, token_leaf(step.trace.graph), right)
            if Provenance.of(metadata).prompt_length and (fault := inputs.position_fault(step)):
                self.ledger.add("positions", fault)
                if (leaf := position_leaf(step.trace.graph)) and leaf.layout.size == count:
                    _give(replay, leaf, step.start + np.arange(count))
            self._give_inputs(replay, self.reference.floats(self.reference.whole.inputs))
            yield replay

    def _by_values(self) -> Iterator[Replay]:
        """The one evaluation whose inputs are most like the reference's."""

        def unlikeness(trace: Trace) -> tuple[int, float]:
            found = self._inputs(trace, self.reference.whole.inputs, ())
            return -len(found), sum(nmse(values_of(trace[leaf]), x) for leaf, _, x in found)

        replay = Replay(min(self.traces, key=unlikeness) if self.traces[1:] else self.traces[0])
        self._give_inputs(replay, self.reference.whole.inputs)
        paired = [row["reference"] for row in self.input_rows]
        if missing := [name for name in self.reference.whole.inputs if name not in paired]:
            self.notes.append(f"No leaf could be paired with the reference's {listed(missing)}.")
        yield replay

    def _inputs(
        self, trace: Trace, names: list[str], taken: Any
    ) -> list[tuple[Tensor, str, Array]]:
        leaves = [t for t in _leaves(trace) if "weight" not in t.flags and t not in taken]
        theirs = {name: self.reference[name] for name in names}
        return list(inputs.paired_inputs(trace, leaves, theirs))

    def _give_inputs(self, replay: Replay, names: list[str]) -> None:
        for leaf, name, right in self._inputs(replay.trace, names, replay.leaves) if names else ():
            value = replay.trace[leaf]
            error = rounded(nmse(values_of(value), right))
            self.input_rows.append(_row(value, name, error))
            if fault := inputs.input_fault(replay.trace, leaf, name, right, leaf.layout.type):
                self.ledger.add(("input", name), fault)
            _give(replay, leaf, right)

    def _paired(self, chosen: Mapping[Any, Any]) -> Knowledge:
        weights: dict[Key, Value] = {}
        biased: dict[Value, Value] = {}
        for replay in self.replays:
            leaves = [t for t in _leaves(replay.trace) if t not in replay.leaves]
            new = [t for t in leaves if _may_be_weight(t) and replay.keys[t] not in weights]
            weights |= {replay.keys[leaf]: replay.trace[leaf] for leaf in new}
            biased |= _biases(replay.trace) if new else {}
        named: dict[str, str | None] = {}
        points: dict[Key, str] = {}
        released: set[Key] = set()
        trace, ref = self.traces[0], self.reference.trace
        identity = keys_of(trace) if chosen else {}
        for key, name in chosen.items():
            value, theirs = trace[key], None if name is None else ref[name]
            if value.tensor.is_leaf:
                if theirs and theirs.name not in self.reference.catalogue.values:
                    hint = suggestion(theirs.name, self.reference.catalogue.values)
                    raise Error(f"compare: pairs=: {theirs.name!r} is not a weight.{hint}")
                named[value.name] = theirs.name if theirs else None
            elif theirs:
                points[identity[value.tensor]] = theirs.name
            else:
                released.add(identity[value.tensor.owner])
        pairing = Pairing(
            list(weights.values()),
            self.reference.catalogue,
            given=named,
            biased=biased,
            optional=self.reference.buffers,
        )
        found = {key: pairing.pairs[v] for key, v in weights.items() if v in pairing.pairs}
        locator = Locator(self.reference)
        return Knowledge(self.reference, pairing, found, points, locator, released=released)

    def report(self) -> Report:
        known, checked = self.known, 0
        unchecked: list[Unchecked] = []
        shown: Inquiry | None = None
        for replay in progress(self.replays, "compare"):
            faults = len(self.ledger.faults)
            inquiry = Inquiry(known, replay)
            inquiry.run()
            verdicts.enter(self.ledger, inquiry, explained_only=not self.aligned)
            if replay is not self.replays[-1]:
                known.state |= replay.state()
            if self.left_out.pop(replay.trace, None):
                nodes = computed(replay.trace)
                reasons = self._reasons(inquiry, nodes)
                checked += len(nodes) - len(reasons)
                unchecked += [Unchecked(replay.name(n), n.op, why) for n, why in reasons.items()]
                first = not any(
                    f.rank > inputs.FIRST for f in list(self.ledger.faults.values())[:faults]
                )
                if shown is None or (first and len(self.ledger.faults) > faults):
                    shown = inquiry
        for trace, reason in self.left_out.items():
            if trace in self.traces:
                unchecked += [Unchecked(trace[n].name, n.op, reason) for n in computed(trace)]
        trace = shown.replay.trace if shown else self.traces[0]
        return Report(
            checked=checked,
            findings=self.ledger.findings(),
            unchecked=unchecked,
            notes=self._notes(trace, checked, len(unchecked)),
            tables=self._tables(trace, shown),
            about=Overview(
                "",
                trace,
                _errors(shown) if shown else {},
                (lambda index: _other_side(shown, index)) if shown else None,
            ),
        )

    def _reasons(self, inquiry: Inquiry, nodes: list[Tensor]) -> dict[Tensor, str]:
        """Why each node that is not covered is not."""
        covered, reasons = set(inquiry.covered), dict(inquiry.obstacles)
        for miss in inquiry.misses if not self.aligned else ():
            if not miss.solved:
                covered -= set(miss.point.nodes)
                reasons |= dict.fromkeys(miss.point.nodes, "it depends on the wrong input")
        covered = with_views(covered, nodes)
        usual = "nothing that it leads to has a counterpart in the reference"
        return {node: reasons.get(node.owner, usual) for node in nodes if node not in covered}

    def _notes(self, trace: Trace, checked: int, unchecked: int) -> list[str]:
        pairing = self.known.pairing
        notes = [*self.notes]
        weights = [w for w in pairing.weights if "weight" in w.tensor.flags or w in pairing.pairs]
        if checked:
            share = 100 * checked // (checked + unchecked)
            paired = f"Paired {len(pairing.pairs)} of {counted(len(weights), 'weight')}"
            notes.append(f"{paired}; replays cover {share}% of the computed nodes.")
        called = [name for name in pairing.unused() if name in self.reference.users]
        if self.replays and (
            unused := [name for name in called if name not in self.reference.buffers]
        ):
            notes.append(f"No weight could be paired with the reference's {listed(unused)}.")
        for key, pair in self.known.pairs.items():
            if pair.deviation and key not in self.known.faulty:
                notes.append(f"{key[0]} {pair.deviation.text}; no replay shows if that is right.")
        if expected := [key[0] for key, faulty in self.known.faulty.items() if not faulty]:
            notes.append(f"Changed in conversion, as the graph expects: {listed(expected)}.")
        differences = keys.differences(trace.metadata, self.reference.trace.metadata)
        return notes + [f"{entry}." for entry in differences]

    def _tables(self, trace: Trace, shown: Inquiry | None) -> dict[str, Table]:
        pairing, points = self.known.pairing, list(self.input_rows)
        weights = [
            pairing.pairs[weight].describe(pairing.catalogue)
            if weight in pairing.pairs
            else {
                "index": weight.index,
                "weight": weight.name,
                "type": weight.type,
                "reference": None,
            }
            for weight in pairing.weights
            if weight in pairing.pairs or "weight" in weight.tensor.flags
        ]
        for point in shown.points.values() if shown else ():
            row = _row(
                trace[point.node], point.name, rounded(point.error) * (point.error > point.limit)
            )
            points.append(row | {"nodes replayed": len(point.nodes)})
        tables = {
            "weights": Table("Weights and their partners", weights),
            "points": Table("Nodes and their partners, each replayed from the ones before", points),
            "hyperparameters": keys.table(trace.metadata, self.reference.trace.metadata),
        }
        return {name: table for name, table in tables.items() if table.rows}


def _row(value: Value, partner: str, error: float) -> dict[str, Any]:
    return {
        "index": value.index,
        "node": value.name,
        "op": value.op,
        "reference": partner,
        "nmse": error,
    }


def _give(replay: Replay, leaf: Tensor | None, values: Array) -> None:
    assert leaf is not None
    replay.leaves[leaf] = lambda: values.reshape(-1)


def _leaves(trace: Trace) -> list[Tensor]:
    """The leaves with values that the graph reads and never writes, in the order of their use."""
    nodes = computed(trace)
    written = {root(node) for node in nodes if node.over} - set(trace.graph.outputs)
    written = {leaf for leaf in written if "input" not in leaf.flags}
    leaves = (owner for owner in consumers_of(nodes) if owner.is_leaf and owner not in written)
    return [t for t in leaves if trace.store.has(t) and t.layout.size and t.layout.type.id >= 0]


def _may_be_weight(leaf: Tensor) -> bool:
    return not leaf.layout.type.integer and leaf.layout.contiguous


def _biases(trace: Trace) -> dict[Value, Value]:
    """For each leaf that is added to a weight's product, that weight."""
    found = {}
    for node in computed(trace):
        if node.op == "ADD" and (bias := leaf_behind(node.reads[1])) and (product := node.reads[0]):
            slot = {"MUL_MAT": 0, "MUL": 1}.get(product.op)
            if slot is not None and (weight := leaf_behind(product.reads[slot])):
                found[trace[bias]] = trace[weight]
    return found


def _has_history(step: Step) -> bool:
    """Whether the first evaluation of a passage attends to cells that it did not write."""
    for node in computed(step.trace) if step.positions and step.positions[0] else ():
        slots = list(OPS[node.op].slots) if node.op in OPS else []
        if "mask" in slots and (mask := step.trace.store.operand(node, slots.index("mask"))):
            return bool((mask.numpy()[0, 0] > -np.inf).any(axis=0).sum() > len(step.ids))
    return False


def _errors(inquiry: Inquiry) -> dict[int, float]:
    """Each stretch's error at its point, or at the nodes that turned out to cause it."""
    index = inquiry.replay.graph.index.of
    errors = dict.fromkeys(inquiry.covered, 0.0)
    for miss in inquiry.misses:
        culprits = [tensor for change in miss.changes for tensor in change.culprits]
        errors |= dict.fromkeys(culprits or [miss.point.node], miss.error)
    errors |= {leaf: inquiry.pairs[leaf].fit.error for leaf in inquiry.convicted}
    return {index[tensor]: error for tensor, error in errors.items()}


def _other_side(inquiry: Inquiry, index: int) -> Array | None:
    """A tensor as the reference has it, or as it follows from the reference's values."""
    replay = inquiry.replay
    tensor = replay.graph[index]
    if tensor.owner in inquiry.covered or tensor.owner in replay.leaves:
        return np.array(replay.value(tensor)).reshape(tensor.shape)
    return None
