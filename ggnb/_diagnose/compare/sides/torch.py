"""Evaluations against PyTorch: inputs, then weights, then each segment between checkpoints."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ggnb._analysis import identity, topology
from ggnb._base.words import counted, listed
from ggnb._core import Array, Error, Table, Tensor, Trace, Value, suggestion
from ggnb._diagnose.compare import blame, inputs, key_faults
from ggnb._diagnose.compare.config import keys as gguf_keys
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.numbers import rounded
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.sides import Chosen, Shown, row
from ggnb._diagnose.compare.verify import Run, Verification
from ggnb._diagnose.compare.weights.faults import enter_unpaired, notes_on
from ggnb._diagnose.compare.weights.forms import PLAIN
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.compare.weights.scales import enter_scales
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops._arithmetic import ADD, MUL

_KEYS = (inputs.FIRST[0], 1.0)  # the rank of a wrong key: after the inputs, before all else


class Verifier:
    """Enters the replays of one run in a ledger."""

    def __init__(self, ledger: Ledger, reference: Reference, chosen: Chosen) -> None:
        self.ledger, self.reference, self.chosen = ledger, reference, chosen
        self._run: Run | None = None
        self._weights: dict[identity.Key, Value] = {}
        self._coming: Sequence[tuple[Trace, int]] = ()
        self._first: Trace | None = None
        self._shown: Verification | None = None
        self._inputs: dict[str, dict[str, Any]] = {}  # rows of the table, by the reference's name

    def expect(self, traces: Sequence[Trace], parts: Sequence[int] = ()) -> None:
        """Weights pair best all at once, and an evaluation without outputs lacks the last ones."""
        self._coming = list(zip(traces, parts or [0] * len(traces), strict=True))

    def give(self, replay: Replay, names: list[str]) -> None:
        """Judge the leaves that stand for these inputs of the reference, and replace them."""
        for leaf, name, right, error in _partners(
            replay.trace, self.reference, names, replay.leaves
        ):
            self._inputs.setdefault(name, row(replay.trace[leaf], name, rounded(error)))
            if fault := inputs.input_fault(replay.trace, leaf, name, right, leaf.layout.type):
                self.ledger.add((Kind.INPUT, leaf.layout.type, name), fault)
            replay.give(leaf, right.reshape(-1))

    def verify(
        self, replay: Replay, reference: Reference, aligned: bool = True, *, counts: bool = True
    ) -> Verification:
        """aligned: whether the run has as many tokens as `reference`, which holds their rows."""
        ledger, before = self.ledger, list(self.ledger.faults.values())
        done = Verification(dataclasses.replace(self._paired(replay), reference=reference), replay)
        blame.enter(ledger, done, explained_only=not aligned)
        if counts:
            _count(ledger, done, aligned)
            first = len(ledger.faults) > len(before) and all(f.rank == inputs.FIRST for f in before)
            if first or self._shown is None:
                self._shown = done
        return done

    def by_values(self, trace: Trace) -> Shown:
        """Compare a single evaluation, whose inputs are found by their values."""
        replay, names = Replay(trace), self.reference.whole.inputs
        self.give(replay, names)
        if missing := listed(name for name in names if name not in self._inputs):
            self.ledger.notes.append(f"No leaf could be paired with the reference's {missing}.")
        self.verify(replay, self.reference)
        return self.conclude(self.ledger, trace)

    def conclude(self, ledger: Ledger, first: Trace) -> Shown:
        """Give a ledger its notes and tables."""
        shown, ref = self._shown, self.reference.trace
        trace = shown.replay.trace if shown else first
        run = self._run or _run_of(trace, {}, self.reference, self.chosen)
        enter_scales(ledger, run.pairing)
        ledger.notes[:0] = ref.about.notes
        if missing := self.reference.provenance.missing:
            lacks = f"the reference's checkpoint lacks {listed(missing)}, which its result needs"
            ledger.incomplete(lacks, "Compare with a checkpoint that has all of its weights.")
        ledger.notes += _notes(ledger, run, trace, replayed=self._run is not None)
        weights = [run.pairing.describe(weight) for weight in _listed_weights(run.pairing)]
        ledger.tables["weights"] = Table("Weights and their partners", weights)
        title = "Nodes and their partners, each replayed from the ones before"
        rows = [*self._inputs.values(), *(_rows(shown) if shown else ())]
        ledger.tables["points"] = Table(title, rows)
        key_faults.enter_keys(ledger, trace, run.entries, _KEYS, run.told)
        enter_unpaired(ledger, [w for w in run.pairing.unpaired() if "weight" in w.tensor.flags])
        _enter_undecided(ledger, run)
        if shown is None:
            return Shown(trace)
        return Shown(trace, _errors(shown), functools.partial(_other_side, shown), ref)

    def _paired(self, replay: Replay) -> Run:
        """Pairs the weights anew whenever there are more."""
        count, self._first = len(self._weights), self._first or replay.trace
        if self._run is None:
            leaves = [leaf for leaf in _leaves(replay.trace) if leaf not in replay.leaves]
            self._take(replay.trace, leaves, replay.keys)
        for trace, part in self._coming:
            leaves = [leaf for leaf in _leaves(trace) if "weight" in leaf.flags]
            self._take(trace, leaves, identity.keys_in(trace.graph, part))
        self._coming = ()
        if self._run is None or len(self._weights) > count:
            new = _run_of(self._first, self._weights, self.reference, self.chosen)
            self._run = dataclasses.replace(self._run or new, pairing=new.pairing, pairs=new.pairs)
        return self._run

    def _take(
        self, trace: Trace, leaves: Sequence[Tensor], keys: Mapping[Tensor, identity.Key]
    ) -> None:
        for leaf in leaves:
            if not leaf.layout.type.integer and leaf.layout.contiguous:
                self._weights.setdefault(keys[leaf], trace[leaf])


def unlikeness(trace: Trace, reference: Reference) -> tuple[int, float]:
    """Of an evaluation's inputs and the reference's."""
    found = _partners(trace, reference, reference.whole.inputs, ())
    return -len(found), sum(partner.error for partner in found)


def _partners(
    trace: Trace, reference: Reference, names: list[str], taken: Collection[Tensor]
) -> list[inputs.Partner]:
    leaves = [t for t in _leaves(trace) if "weight" not in t.flags and t not in taken]
    return list(inputs.partners(trace, leaves, {name: reference[name] for name in names}))


def _run_of(
    trace: Trace, weights: Mapping[identity.Key, Value], reference: Reference, chosen: Chosen
) -> Run:
    biased: dict[Value, Value] = {}
    for holder in dict.fromkeys(weight.trace for weight in weights.values()):
        biased.update(_biases(holder))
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
    pairing = Pairing(
        list(weights.values()), reference.catalogue, named, biased, reference.optional
    )
    found = {key: pairing.pairs[v] for key, v in weights.items() if v in pairing.pairs}
    entries = gguf_keys.compared(trace, reference.trace)
    return Run(reference, pairing, found, points, bypassed, entries=entries)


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


def _count(ledger: Ledger, done: Verification, aligned: bool) -> None:
    graph, covered, reasons = done.replay.graph, set(done.covered), dict(done.obstacles)
    for miss in (miss for miss in done.misses if not aligned and not miss.solved):
        covered -= set(miss.point.nodes)
        reasons |= dict.fromkeys(miss.point.nodes, "it depends on the wrong input")
    usual = "nothing that it leads to has a counterpart in the reference"
    ledger.cover(done.replay.trace, topology.with_views(graph, covered), usual, reasons)


def _listed_weights(pairing: Pairing) -> list[Value]:
    return [w for w in pairing.weights if "weight" in w.tensor.flags or w in pairing.pairs]


def _enter_undecided(ledger: Ledger, run: Run) -> None:
    """The weights that deviate, and that replays took as they are, or not at all."""
    if unknown := listed(key.name for key, form in run.forms.items() if form is None):
        remedy = "Check the converter's change by hand, and pass pairs={name: None} for each."
        ledger.incomplete(f"what the converter has done to {unknown} is not known", remedy)
    for key, pair in run.pairs.items():
        customary = pair.form and pair.form.is_customary(run.pairing.folded)
        if pair.deviation and key not in run.forms and not customary:
            missing = f"no replay shows whether {key.name} is right: it {pair.deviation.text}"
            ledger.incomplete(missing, ledger.remedy)


def _notes(ledger: Ledger, run: Run, trace: Trace, replayed: bool) -> Iterator[str]:
    if ledger.checked:
        weights = counted(len(_listed_weights(run.pairing)), "weight")
        paired = f"Paired {len(run.pairing.pairs)} of {weights}"
        yield f"{paired}; replays cover {ledger.percent}% of the computed nodes."
    if replayed and (unused := [n for n in run.pairing.unused() if n in run.reference.users]):
        yield f"No weight could be paired with the reference's {listed(unused)}."
    yield from notes_on(run.pairing)
    changed = [key for key, form in run.forms.items() if form != PLAIN]
    if expected := [key.name for key in changed if not run.pairs[key].deviation]:
        yield f"Changed in conversion, as the graph expects: {listed(expected)}."
    lacking = key_faults.lacking(trace, run.entries, run.pairing)
    if unseen := [e for e in lacking if e.short == gguf_keys.WINDOW_KEY and e.key not in run.told]:
        yield f"Beyond that many tokens it will matter that {key_faults.named(unseen)}."
    for family, error in run.search.dropped.items():
        yield f"The search dropped {family}, by a fault in ggnb itself: {error}. Please report it."


def _rows(done: Verification) -> Iterator[dict[str, Any]]:
    for point in done.points.values():
        error = rounded(point.error) if point.fails else 0.0
        start = row(done.replay.trace[point.node], point.name, error)
        yield start | {"nodes replayed": len(point.nodes)}


def _errors(done: Verification) -> dict[int, float]:
    """Each segment's error at its checkpoint, or at the nodes that turned out to cause it.

    The nodes within a segment are not measured, nor a product that an earlier evaluation verified.
    """
    errors = {node: p.error for node, p in done.points.items() if p.error and not p.fails}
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
