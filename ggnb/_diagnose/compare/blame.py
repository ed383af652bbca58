"""Turns what a verification found into faults."""

import functools
from collections.abc import Callable

from ggnb._analysis import topology
from ggnb._analysis.layers import unnumbered
from ggnb._core import Array, Tensor, listed
from ggnb._diagnose.compare.config import effects
from ggnb._diagnose.compare.config.effects import Setting
from ggnb._diagnose.compare.config.keys import Status
from ggnb._diagnose.compare.hypotheses import Change, setting_edit
from ggnb._diagnose.compare.mismatch import Mismatch, parameter_patch
from ggnb._diagnose.compare.numbers import error_text
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.tolerances import FLOOR
from ggnb._diagnose.compare.verify import Miss, Verification
from ggnb._diagnose.compare.weights.faults import enter_lost, enter_weight, is_lost
from ggnb._diagnose.findings import Ledger, Rank
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops import _traits as traits

_SUSPECTS_SHOWN = 5


def enter(ledger: Ledger, done: Verification, *, explained_only: bool) -> None:
    replay = done.replay
    for leaf in _faulty_weights(done):
        enter_weight(ledger, done.pairs[leaf], done.run.pairing, _rank(replay, leaf))
    settings: list[tuple[Mismatch, Change]] = []
    for miss in (miss for miss in done.misses if miss.solved or not explained_only):
        if not miss.changes and (lost := _lost(done, miss)):
            enter_lost(ledger, replay.trace[lost], _rank(replay, lost))
        elif not miss.changes:
            ledger.add((Kind.UNEXPLAINED, unnumbered(miss.point.name)), _unexplained(done, miss))
        for change in (change for change in miss.changes if not _only_arranges(done, change)):
            fault = _explained(replay, miss, change)
            if ledger.add(change.likeness, fault) is fault:
                settings.append((fault, change))
    for fault, change in settings:
        _advise(done, fault, change)


def _lost(done: Verification, miss: Miss) -> Tensor | None:
    """A weight of the segment that is all zero, and so could not be paired."""
    unpaired = (t for t in miss.point.edge if "weight" in t.flags and t not in done.pairs)
    return next((leaf for leaf in unpaired if is_lost(done.replay.trace[leaf])), None)


def _only_arranges(done: Verification, change: Change) -> bool:
    """Whether it finds the order for the right values of a weight that holds none of them."""
    pairs = [done.pairs[leaf] for leaf in change.blamed if leaf in done.blamed]
    unrelated = any(p.deviation and p.deviation.kind is Kind.WEIGHT and not p.form for p in pairs)
    return change.kind is Kind.WEIGHT_ORDER and unrelated


def _faulty_weights(done: Verification) -> list[Tensor]:
    """The blamed weights that no change speaks of."""
    changes = [c for miss in done.misses for c in miss.changes if not _only_arranges(done, c)]
    told = {culprit for change in changes for culprit in change.culprits}
    # A bias is expected in its weight's order, so it seems wrong where only the weight is.
    biases = {owner for change in changes for node in change.through for owner in node.reads[1:]}
    for leaf in biases.intersection(done.blamed):
        if leaf and (found := done.pairs[leaf].deviation) and found.kind is Kind.WEIGHT_ORDER:
            told.add(leaf)
    rest = (leaf for leaf in done.blamed if leaf not in told)
    return sorted(rest, key=functools.partial(_rank, done.replay))


def _explained(replay: Replay, miss: Miss, change: Change) -> Mismatch:
    remaining = miss.outcome.error
    after = error_text(remaining, FLOOR if remaining <= FLOOR else miss.point.limit)
    verb = "fits the reference"
    if len(miss.changes) > 1:
        verb += ", together with the other change here"
    text = f"{change.text} {verb} (NMSE {error_text(miss.error)} → {after})"
    culprits = sorted(change.culprits, key=lambda tensor: _rank(replay, tensor))
    fault = Mismatch(replay.trace, change.kind, culprits, text, change.fix, patch=change.patch)
    fault.rank = _rank(replay, culprits[0])
    if change.setting:
        fault.title = change.setting.title(culprits[0].op)
    if change.setting and change.setting.patchable:
        name, _, new = change.setting
        fault.patch = parameter_patch(replay.trace, culprits, {name: new})
    if right := change.right:
        fault.expected = lambda: right().reshape(culprits[0].shape)
    elif not change.blamed:
        fault.expected = _repaired(replay, culprits[0], change)
    return fault


def _repaired(replay: Replay, node: Tensor, change: Change) -> Callable[[], Array] | None:
    """What a node would have computed from its own recorded inputs, with the change."""
    store = replay.trace.store
    if node.op in traits.SCATTER or not all(store.has(owner) for owner in node.reads if owner):
        return None

    def expected() -> Array:
        given = (store.operand(node, slot) for slot in range(len(node.src)))
        operands = [None if operand is None else operand.numpy() for operand in given]
        return replay.rule([change.edits[node]])(node, operands).reshape(node.shape)

    return expected


def _generalise(done: Verification, fault: Mismatch, setting: Setting) -> bool:
    """Extend a wrong parameter to the nodes that share it, unless one of them is right to have it.

    Many of them are too little affected to fail by themselves.
    """
    trace, op, (name, old, new) = done.replay.trace, fault.culprits[0].op, setting
    found = {*fault.culprits, *fault.repeats}
    nodes = [node for node in topology.by_op(trace.graph).get(op, ()) if not node.opaque]
    rest = [n for n in nodes if n not in found and (name == "op" or n.params.get(name) == old)]
    edits = {node: [setting_edit(name, new)] for node in rest}
    everywhere = not any(done.refutes(node, edits) for node in rest)
    if everywhere and name != "op":
        fault.repeats += rest
    fault.patch = parameter_patch(trace, [*fault.culprits, *fault.repeats], {name: new})
    return everywhere


def _advise(done: Verification, fault: Mismatch, change: Change) -> None:
    """Name the key behind a change, if the configuration or the node's place shows which it is."""
    setting = change.setting or (change.factor and Setting(effects.FACTOR, 1.0, change.factor))
    if not setting:
        return
    trace, node, run = done.replay.trace, fault.culprits[0], done.run
    everywhere = not setting.patchable or _generalise(done, fault, setting)
    if entry := effects.confirming(trace, node, setting, run.entries):
        run.told.add(entry.key)
        fault.text += f". {entry}"
        fault.fix = entry.fix or fault.fix
    elif not everywhere:
        fault.fix = f"{fault.fix} Other {node.op} nodes are right as they are."
    else:
        fix = effects.fix_for(trace, node, setting, run.entries) or fault.fix
        fault.fix = " ".join(filter(None, (fix, change.otherwise)))


def _unexplained(done: Verification, miss: Miss) -> Mismatch:
    replay, point, outcome = done.replay, miss.point, miss.outcome
    suspects = [node for node in miss.suspects if node.op not in traits.MOVE] or miss.suspects
    others = [f"{replay.name(node)} ({node.op})" for node in suspects if node is not point.node]
    text = f"it differs from the reference's {point.name} (NMSE {error_text(miss.error)})"
    text += ", though it starts from the reference's own values"
    if others:
        text += f". The fault lies here or in {listed(others, _SUSPECTS_SHOWN)}"
    if unpaired := [
        replay.name(t) for t in point.edge if "weight" in t.flags and t not in done.pairs
    ]:
        text += f". It uses {listed(unpaired)}, for which the reference has no partner"
    if miss.agrees:
        text += f". What it computes is the reference's {miss.agrees}"
    if outcome.tried:
        text += f". Tried in vain: {listed(outcome.tried, len(outcome.tried))}"
    if outcome.exhausted:
        text += ". The search ran out of its budget before it had tried everything"
    hints = []
    if any(entry.status is Status.CONTRADICTS for entry in done.run.entries):
        hints.append("Put the wrong hyperparameter right first: this may follow from it.")
    pairing, users = done.run.pairing, done.run.reference.users
    if unused := [name for name in pairing.unused() if name in users]:
        hints.append(f"No weight could be paired with the reference's {listed(unused)}.")
    fix, rank = " ".join(hints) or None, _rank(replay, point.node)
    return Mismatch(replay.trace, Kind.UNEXPLAINED, [point.node], text, fix, rank=rank)


def _rank(replay: Replay, tensor: Tensor) -> Rank:
    """Execution order, and only then the evaluation: a fault may first show in a later one."""
    return topology.places(replay.graph)[tensor], replay.trace.evaluation or 0
