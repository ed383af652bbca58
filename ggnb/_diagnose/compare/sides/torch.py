"""A ggml run against PyTorch: inputs, then weights, then each segment between checkpoints."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ggnb._analysis import identity, tokens, topology
from ggnb._analysis.masks import hidden, mask_slot
from ggnb._core import Array, Error, Provenance, Table, Tensor, Trace, Value, suggestion
from ggnb._core.progress import progress
from ggnb._core.words import counted, listed
from ggnb._diagnose.compare import blame, chats, config, inputs
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.numbers import rounded
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.sides import Chosen, Shown, row
from ggnb._diagnose.compare.verify import Run, Verification
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.compare.weights.scales import enter_scales
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops._arithmetic import ADD, MUL


def against_torch(
    ledger: Ledger, traces: Sequence[Trace], earlier: Sequence[Trace], ref: Trace, chosen: Chosen
) -> Shown:
    """`earlier` are replayed only for what they leave in the caches."""
    ledger.notes += ref.about.notes
    side = _Inputs(ledger, traces, earlier, Reference(ref))
    run = _paired(traces[0], side.replays, side.reference, chosen)
    shown: Verification | None = None
    for replay in progress(side.replays, "compare"):
        before = list(ledger.faults.values())
        done = Verification(run, replay)
        blame.enter(ledger, done, explained_only=not side.aligned)
        if replay is not side.replays[-1]:
            run.caches |= replay.state()
        if side.left_out.pop(replay.trace, None):
            _count(ledger, done, side.aligned)
            first = len(ledger.faults) > len(before) and all(f.rank == inputs.FIRST for f in before)
            shown = done if first or shown is None else shown
    for trace in (trace for trace in traces if trace in side.left_out):
        for node in topology.computed(trace.graph):
            ledger.skip(trace, node, side.left_out[trace])
    enter_scales(ledger, run.pairing)
    trace = shown.replay.trace if shown else traces[0]
    ledger.notes += _notes(ledger, run, trace, replayed=bool(side.replays))
    weights = [run.pairing.describe(weight) for weight in _listed_weights(run.pairing)]
    ledger.tables["weights"] = Table("Weights and their partners", weights)
    title = "Nodes and their partners, each replayed from the ones before"
    ledger.tables["points"] = Table(title, [*side.rows, *_rows(shown)] if shown else side.rows)
    ledger.tables["hyperparameters"] = config.table(trace.metadata, ref.metadata)
    if shown is None:
        return Shown(trace)
    return Shown(trace, _errors(shown), functools.partial(_other_side, shown))


class _Inputs:
    """The replays of the evaluations that the reference was run on, given its inputs."""

    def __init__(
        self, ledger: Ledger, traces: Sequence[Trace], earlier: Sequence[Trace], ref: Reference
    ) -> None:
        self.ledger, self.reference = ledger, ref
        reason = "the reference was not run on this evaluation's input"
        self.left_out = dict.fromkeys(traces, reason)
        self.aligned = True  # whether the run has as many tokens as the reference
        self.rows: list[dict[str, Any]] = []
        found = tokens.passages([*earlier, *traces]) if ref.tokens else []
        found = [run for run in found if any(step.trace in self.left_out for step in run.steps)]
        if ref.tokens and found:
            self.replays = list(self._by_tokens(tokens.nearest(found, ref.tokens), ref.tokens))
        else:
            self.replays = [self._by_values(traces)]

    def _by_tokens(self, run: tokens.Passage, ids: list[int]) -> Iterator[Replay]:
        if _has_history(run.steps[0]):
            for step in run.steps:
                self.left_out[step.trace] = "it continues evaluations that were not recorded"
            return
        known, last = self.reference.provenance, run.steps[-1].trace
        length = known.prompt_length or len(ids)
        # A recorded graph that was run again is one evaluation of who knows how many.
        whole = Provenance.of(last.metadata).command is None
        if last.about.recording is not None:
            whole = last.evaluation == len(last.about.recording) - 1
        chats.enter_chats(self.ledger, run, known.chats)
        if fault := inputs.token_fault(run, ids, length, known.token_texts, whole):
            self.ledger.add((Kind.INPUT, "tokens"), fault)
            self.aligned = run.prompt_length == length
        for step in (step for step in run.steps if step.start < len(ids)):
            replay, count = Replay(step.trace, step.start, len(step.ids)), len(step.ids)
            if leaf := tokens.token_leaf(replay.graph):
                replay.give(leaf, np.array((ids[step.start :] + [0] * count)[:count]))
            if known.prompt_length and (fault := inputs.position_fault(step)):
                self.ledger.add((Kind.INPUT, "positions"), fault)
                if fault.culprits[0].layout.size == count:
                    replay.give(fault.culprits[0], step.start + np.arange(count))
            self._give(replay, self.reference.floats(self.reference.whole.inputs))
            yield replay

    def _by_values(self, traces: Sequence[Trace]) -> Replay:
        """The one evaluation whose inputs are most like the reference's."""
        names = self.reference.whole.inputs

        def unlikeness(trace: Trace) -> tuple[int, float]:
            found = self._partners(trace, names, ())
            return -len(found), sum(partner.error for partner in found)

        replay = Replay(min(traces, key=unlikeness) if traces[1:] else traces[0])
        self._give(replay, names)
        paired = [row["reference"] for row in self.rows]
        if missing := listed(name for name in names if name not in paired):
            self.ledger.notes.append(f"No leaf could be paired with the reference's {missing}.")
        return replay

    def _partners(
        self, trace: Trace, names: list[str], taken: Collection[Tensor]
    ) -> list[inputs.Partner]:
        leaves = [t for t in _leaves(trace) if "weight" not in t.flags and t not in taken]
        return list(inputs.partners(trace, leaves, {name: self.reference[name] for name in names}))

    def _give(self, replay: Replay, names: list[str]) -> None:
        for leaf, name, right, error in self._partners(replay.trace, names, replay.leaves):
            self.rows.append(row(replay.trace[leaf], name, rounded(error)))
            if fault := inputs.input_fault(replay.trace, leaf, name, right, leaf.layout.type):
                self.ledger.add((Kind.INPUT, leaf.layout.type, name), fault)
            replay.give(leaf, right.reshape(-1))


def _paired(trace: Trace, replays: Sequence[Replay], reference: Reference, chosen: Chosen) -> Run:
    weights: dict[identity.Key, Value] = {}
    biased: dict[Value, Value] = {}
    for replay in replays:
        leaves = (t for t in _leaves(replay.trace) if t not in replay.leaves)
        plain = (t for t in leaves if not t.layout.type.integer and t.layout.contiguous)
        if new := [leaf for leaf in plain if replay.keys[leaf] not in weights]:
            weights |= {replay.keys[leaf]: replay.trace[leaf] for leaf in new}
            biased.update(_biases(replay.trace))
    named: dict[str, str | None] = {}
    points, bypassed, keys = {}, set(), identity.keys(trace.graph)
    for key, name in chosen.items():
        value, theirs = trace[key], None if name is None else reference.trace[name].name
        if value.tensor.is_leaf:
            if theirs and theirs not in reference.catalogue.values:
                hint = suggestion(theirs, reference.catalogue.values)
                raise Error(f"compare: pairs=: {theirs!r} is not a weight.{hint}")
            named[value.name] = theirs
        elif theirs:
            points[keys[value.tensor]] = theirs
        else:
            bypassed.add(keys[value.tensor.owner])
    pairing = Pairing(list(weights.values()), reference.catalogue, named, biased, reference.buffers)
    found = {key: pairing.pairs[v] for key, v in weights.items() if v in pairing.pairs}
    return Run(reference, pairing, found, points, bypassed)


def _leaves(trace: Trace) -> list[Tensor]:
    """The leaves with values that the graph reads, in the order of their use, but for caches."""
    graph = trace.graph
    caches = topology.caches(graph).keys() - set(graph.outputs)
    leaves = (t for t in topology.consumers(graph) if t.is_leaf and t not in caches)
    return [t for t in leaves if trace.store.has(t) and t.layout.size and t.layout.type.id >= 0]


def _biases(trace: Trace) -> Iterator[tuple[Value, Value]]:
    """Each leaf that is added to a weight's product, and that weight."""
    for node in topology.by_op(trace.graph).get(ADD.name, ()):
        bias, product = topology.leaf_behind(node, 1), node.reads[0]
        if bias and product and (product.op == MUL.name or topology.is_projection(product)):
            weight = topology.leaf_behind(product, 1 if product.op == MUL.name else 0)
            if weight:
                yield trace[bias], trace[weight]


def _has_history(step: tokens.Step) -> bool:
    """Whether the first evaluation of a passage attends to cells that it did not write."""
    if not step.positions or not step.positions[0]:
        return False
    for node in topology.working(step.trace.graph):
        if (slot := mask_slot(node)) is not None and (mask := step.trace.store.operand(node, slot)):
            return bool((~hidden(mask.numpy()[0, 0])).any(axis=0).sum() > len(step.ids))
    return False


def _count(ledger: Ledger, done: Verification, aligned: bool) -> None:
    graph, covered, reasons = done.replay.graph, set(done.covered), dict(done.obstacles)
    for miss in (miss for miss in done.misses if not aligned and not miss.solved):
        covered -= set(miss.point.nodes)
        reasons |= dict.fromkeys(miss.point.nodes, "it depends on the wrong input")
    usual = "nothing that it leads to has a counterpart in the reference"
    ledger.cover(done.replay.trace, topology.with_views(graph, covered), usual, reasons)


def _listed_weights(pairing: Pairing) -> list[Value]:
    return [w for w in pairing.weights if "weight" in w.tensor.flags or w in pairing.pairs]


def _notes(ledger: Ledger, run: Run, trace: Trace, replayed: bool) -> Iterator[str]:
    if ledger.checked:
        weights = counted(len(_listed_weights(run.pairing)), "weight")
        paired = f"Paired {len(run.pairing.pairs)} of {weights}"
        yield f"{paired}; replays cover {ledger.percent}% of the computed nodes."
    if replayed and (unused := [n for n in run.pairing.unused() if n in run.reference.users]):
        yield f"No weight could be paired with the reference's {listed(unused)}."
    for key, pair in run.pairs.items():
        if pair.deviation and key not in run.faulty:
            yield f"{key.name} {pair.deviation.text}; no replay shows if that is right."
    if expected := [key.name for key, faulty in run.faulty.items() if not faulty]:
        yield f"Changed in conversion, as the graph expects: {listed(expected)}."
    yield from (f"{e}." for e in config.differences(trace.metadata, run.reference.trace.metadata))


def _rows(done: Verification) -> Iterator[dict[str, Any]]:
    for point in done.points.values():
        error = rounded(point.error) if point.fails else 0.0
        start = row(done.replay.trace[point.node], point.name, error)
        yield start | {"nodes replayed": len(point.nodes)}


def _errors(done: Verification) -> dict[int, float]:
    """Each segment's error at its checkpoint, or at the nodes that turned out to cause it."""
    errors = dict.fromkeys(done.covered, 0.0)
    for miss in done.misses:
        culprits = [tensor for change in miss.changes for tensor in change.culprits]
        errors |= dict.fromkeys(culprits or [miss.point.node], miss.error)
    errors |= {leaf: done.pairs[leaf].fit.error for leaf in done.blamed}
    return {done.replay.index[tensor]: error for tensor, error in errors.items()}


def _other_side(done: Verification, index: int) -> Array | None:
    """A tensor as the reference has it, or as it follows from the reference's values."""
    tensor = done.replay.graph[index]
    if tensor.owner in done.covered or tensor.owner in done.replay.leaves:
        return np.array(done.replay.value(tensor)).reshape(tensor.shape)
    return None
