"""Puts what an inquiry found into words."""

from collections.abc import Callable

import numpy as np

from ggnb._core.tensor import Tensor
from ggnb._core.types import Array
from ggnb._diagnose.compare import keys
from ggnb._diagnose.compare.changes import Change, Setting, setting
from ggnb._diagnose.compare.inquiry import Inquiry, Miss
from ggnb._diagnose.compare.ledger import Fault, Ledger, parameter_patch
from ggnb._diagnose.compare.orders import reordering
from ggnb._diagnose.compare.pairing import Pair, Pairing
from ggnb._diagnose.compare.replay import TRANSFERS, Replay
from ggnb._diagnose.compare.wording import FLOOR, error_text, listed, number, unlayered


def enter(ledger: Ledger, inquiry: Inquiry, *, explained_only: bool) -> None:
    """Enter an evaluation's faults."""
    replay = inquiry.replay
    changes = [change for miss in inquiry.misses for change in miss.changes]
    blamed = {culprit for change in changes for culprit in change.culprits}
    # A bias is expected in its weight's order, so it seems wrong where only the weight is.
    biases = (node.reads[1] for c in changes for node in c.through if node.op == "ADD")
    pairs = (inquiry.pairs[bias] for bias in biases if bias in inquiry.convicted)
    blamed |= {p.weight.tensor for p in pairs if p.deviation and p.deviation.kind == "weight-order"}
    for leaf in inquiry.convicted:
        if leaf not in blamed:
            enter_weight(ledger, inquiry.pairs[leaf], inquiry.known.pairing, _rank(replay, leaf))
    settings: dict[int, tuple[Fault, Setting]] = {}
    for miss in inquiry.misses:
        if explained_only and not miss.solved:
            continue
        if not miss.changes:
            ledger.add(("unexplained", unlayered(miss.point.name)), _unexplained(inquiry, miss))
        for change in miss.changes:
            fault = _explained(replay, miss, change)
            gist = (change.kind, fault.culprits[0].op, change.setting or change.gist)
            likeness = (gist if gist[2] else change.recipe, miss.solved)
            if ledger.add(likeness, fault) is fault and change.setting and miss.solved:
                settings[id(fault)] = fault, change.setting
    for fault, changed in settings.values():
        _generalise(inquiry, fault, changed)


def enter_weight(ledger: Ledger, pair: Pair, pairing: Pairing, rank: tuple[float, ...]) -> None:
    found, weight = pair.deviation, pair.weight
    assert found is not None
    fault = Fault(weight.trace, found.kind, f"it {found.text}", found.remedy, rank, [weight.tensor])
    fault.expected = lambda: pairing.catalogue.gather(pair.rows).reshape(weight.shape)
    likeness: object = unlayered(weight.name), unlayered(found.text)
    swapped = [
        other
        for other in (pairing.pairs.values() if pair.holds else ())
        if other.holds
        and (other.holds.content, other.rows.content) == (pair.rows.content, pair.holds.content)  # type: ignore[union-attr]
    ]
    if swapped:
        other = swapped[0].weight
        fault.culprits.append(other.tensor)
        fault.text = f"they are swapped: the first {found.text}"
        fault.patch = {
            a.name: f"trace[{b.name!r}].numpy()" for a, b in ((weight, other), (other, weight))
        }
        likeness = frozenset(map(unlayered, (weight.name, other.name)))
    elif found.scale is not None:
        shifted = f"trace[{weight.name!r}].numpy()"
        if found.offset:
            shifted = f"{shifted} {'-+'[found.offset < 0]} {number(abs(found.offset))}"
            shifted = f"({shifted})" if found.scale != 1 else shifted
        fault.patch = {weight.name: shifted + f" / {number(found.scale)}" * (found.scale != 1)}
    elif source := _from_reference(pair, pairing):
        fault.patch = {weight.name: source}
    if not weight.trace.graph.nodes:
        fault.patch = {}
    ledger.add(likeness, fault)


def _from_reference(pair: Pair, pairing: Pairing) -> str | None:
    """Python for the right values of a weight, if it is one whole tensor of the reference."""
    (name, transposed), *others = pair.rows.sources
    if others or pairing.catalogue.size(name) != pair.weight.tensor.layout.size:
        return None
    source = f"ref[{name!r}].numpy(){'.mT' * transposed}"
    if pair.rows.permuted:
        return reordering(source, pair.rows.row, pair.weight.shape)
    same = transposed or pairing.catalogue.values[name].shape == pair.weight.shape
    return source if same else f"{source}.reshape({pair.weight.shape})"


def _explained(replay: Replay, miss: Miss, change: Change) -> Fault:
    after = error_text(miss.remaining, FLOOR if miss.remaining <= FLOOR else miss.point.limit)
    verb = "fits the reference" if miss.solved else "partly explains the difference"
    verb += ", together with the other change here" * (len(miss.changes) > 1)
    text = f"{change.text} {verb} (NMSE {error_text(miss.error)} → {after})"
    culprits = sorted(change.culprits, key=lambda tensor: _rank(replay, tensor))
    rank = _rank(replay, culprits[0])
    fault = Fault(replay.trace, change.kind, text, change.remedy or None, rank, culprits)
    fault.patch = dict(change.patch)
    if change.setting and change.setting.literal:
        fault.patch = parameter_patch(
            replay.trace, culprits, {change.setting.name: change.setting.new}
        )
    if change.right:
        right = change.right
        fault.expected = lambda: right().reshape(culprits[0].shape)
    elif not change.blamed:
        fault.expected = _repaired(replay, culprits[0], change)
    return fault


def _repaired(replay: Replay, node: Tensor, change: Change) -> Callable[[], Array] | None:
    """What a node would have computed from its own recorded inputs, with the change."""
    store = replay.trace.store
    if node.op == "SET_ROWS" or not all(store.has(owner) for owner in node.reads if owner):
        return None

    def expected() -> Array:
        given = (store.operand(node, slot) for slot in range(len(node.src)))
        operands = [None if operand is None else operand.numpy() for operand in given]
        return replay.rule([change.edits[node]])(node, operands).reshape(node.shape)

    return expected


def _generalise(inquiry: Inquiry, fault: Fault, changed: Setting) -> None:
    """Extend a wrong setting to the nodes that share it, unless one of them is right to have it.

    Many of them are too little affected to fail by themselves.
    """
    replay, op = inquiry.replay, fault.culprits[0].op
    name, old, new = changed
    everywhere = uniform = True
    if changed.literal:
        found = {*fault.culprits, *fault.repeats}
        nodes = [node for node in replay.by_op[op] if not node.opaque]
        rest = [n for n in nodes if n not in found and (name == "op" or n.params.get(name) == old)]
        uniform = len(found) + len(rest) == len(nodes)
        edits = {node: [setting(name, new)] for node in rest}
        everywhere = not any(inquiry.refutes(node, edits) for node in rest)
        if everywhere and name != "op":
            fault.repeats += rest
        fault.patch = parameter_patch(replay.trace, [*fault.culprits, *fault.repeats], {name: new})
        if not everywhere:
            fault.remedy = f"{fault.remedy} Other {op} nodes are right as they are."
    if everywhere and (flag := keys.flag_for(replay.trace.metadata, op, changed, uniform)):
        fault.remedy = f"Try {flag}"
    if everywhere and (op, name) == ("ROPE", "mode") and {old, new} == {"normal", "neox"}:
        step = "interleave" if old == "normal" else "stop interleaving"
        fault.remedy = f"{fault.remedy} Or have the converter {step} each head's Q and K rows."


def _unexplained(inquiry: Inquiry, miss: Miss) -> Fault:
    replay, point, known = inquiry.replay, miss.point, inquiry.known
    suspects = [node for node in miss.suspects if node.op not in TRANSFERS] or miss.suspects
    others = [f"{replay.name(node)} ({node.op})" for node in suspects if node is not point.node]
    text = f"it differs from the reference's {point.name} (NMSE {error_text(miss.error)})"
    text += ", though it starts from the reference's own values, and no single change explains that"
    if others:
        text += f". The fault lies here or in {listed(others, 5)}"
    if miss.agrees:
        text += f". What it computes is the reference's {miss.agrees}"
    hints = []
    if unused := [name for name in known.pairing.unused() if name not in known.reference.buffers]:
        hints.append(f"The graph does not use {listed(unused)}.")
    for entry in keys.differences(replay.trace.metadata, known.reference.trace.metadata)[:2]:
        hints.append(f"{entry}." + (f" Try {entry.flag}" if entry.flag else ""))
    rank = _rank(replay, point.node)
    return Fault(replay.trace, "unexplained", text, " ".join(hints) or None, rank, [point.node])


def _rank(replay: Replay, tensor: Tensor) -> tuple[float, ...]:
    """Execution order, and only then the evaluation: a fault may first show in a later one."""
    return (replay.places.get(tensor, np.inf), replay.start)
