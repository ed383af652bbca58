"""Turns what a verification found into faults."""

from collections.abc import Callable

from ggnb._analysis import topology
from ggnb._analysis.layers import unnumbered
from ggnb._core import Array, Tensor, listed
from ggnb._diagnose.compare import config
from ggnb._diagnose.compare.hypotheses import Change, setting_edit
from ggnb._diagnose.compare.mismatch import Mismatch, parameter_patch
from ggnb._diagnose.compare.numbers import error_text
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.tolerances import FLOOR
from ggnb._diagnose.compare.verify import Miss, Verification
from ggnb._diagnose.compare.weights.faults import enter_weight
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
        if not miss.changes:
            ledger.add((Kind.UNEXPLAINED, unnumbered(miss.point.name)), _unexplained(done, miss))
        for change in miss.changes:
            fault = _explained(replay, miss, change)
            if ledger.add((change.likeness, miss.solved), fault) is fault and miss.solved:
                settings.append((fault, change))
    for fault, change in settings:
        _generalise(done, fault, change)


def _faulty_weights(done: Verification) -> list[Tensor]:
    """The blamed weights that no change speaks of."""
    changes = [change for miss in done.misses for change in miss.changes]
    told = {culprit for change in changes for culprit in change.culprits}
    # A bias is expected in its weight's order, so it seems wrong where only the weight is.
    biases = {owner for change in changes for node in change.through for owner in node.reads[1:]}
    for leaf in biases.intersection(done.blamed):
        if leaf and (found := done.pairs[leaf].deviation) and found.kind is Kind.WEIGHT_ORDER:
            told.add(leaf)
    return [leaf for leaf in done.blamed if leaf not in told]


def _explained(replay: Replay, miss: Miss, change: Change) -> Mismatch:
    after = error_text(miss.remaining, FLOOR if miss.remaining <= FLOOR else miss.point.limit)
    verb = "fits the reference" if miss.solved else "partly explains the difference"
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


def _generalise(done: Verification, fault: Mismatch, change: Change) -> None:
    """Extend a wrong setting to the nodes that share it, unless one of them is right to have it.

    Many of them are too little affected to fail by themselves.
    """
    if change.setting is None:
        return
    trace, op, uniform = done.replay.trace, fault.culprits[0].op, True
    name, old, new = change.setting
    if change.setting.patchable:
        found = {*fault.culprits, *fault.repeats}
        nodes = [node for node in topology.by_op(trace.graph)[op] if not node.opaque]
        rest = [n for n in nodes if n not in found and (name == "op" or n.params.get(name) == old)]
        uniform = len(found) + len(rest) == len(nodes)
        edits = {node: [setting_edit(name, new)] for node in rest}
        everywhere = not any(done.refutes(node, edits) for node in rest)
        if everywhere and name != "op":
            fault.repeats += rest
        fault.patch = parameter_patch(trace, [*fault.culprits, *fault.repeats], {name: new})
        if not everywhere:
            fault.fix = f"{fault.fix} Other {op} nodes are right as they are."
            return
    fix = config.fix_for(trace.metadata, op, change.setting, uniform) or fault.fix
    fault.fix = " ".join(filter(None, (fix, change.otherwise)))


def _unexplained(done: Verification, miss: Miss) -> Mismatch:
    replay, point, reference = done.replay, miss.point, done.run.reference
    suspects = [node for node in miss.suspects if node.op not in traits.TRANSFER] or miss.suspects
    others = [f"{replay.name(node)} ({node.op})" for node in suspects if node is not point.node]
    text = f"it differs from the reference's {point.name} (NMSE {error_text(miss.error)})"
    text += ", though it starts from the reference's own values, and no single change explains that"
    if others:
        text += f". The fault lies here or in {listed(others, _SUSPECTS_SHOWN)}"
    if miss.agrees:
        text += f". What it computes is the reference's {miss.agrees}"
    hints: list[str | None] = []
    if unused := done.run.pairing.unused():
        hints.append(f"The graph does not use {listed(unused)}.")
    for entry in config.differences(replay.trace.metadata, reference.trace.metadata)[:2]:
        hints += [f"{entry}.", entry.fix]
    fix, rank = " ".join(filter(None, hints)), _rank(replay, point.node)
    return Mismatch(replay.trace, Kind.UNEXPLAINED, [point.node], text, fix, rank=rank)


def _rank(replay: Replay, tensor: Tensor) -> Rank:
    """Execution order, and only then the evaluation: a fault may first show in a later one."""
    return topology.places(replay.graph)[tensor], replay.trace.evaluation or 0
