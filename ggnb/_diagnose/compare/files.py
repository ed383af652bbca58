"""Two model files: each tensor's error, and what a conversion got wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggnb._core.report import Finding, Overview, Report, Table, Unchecked
from ggnb._core.tensor import LEAF
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.value import Value
from ggnb._diagnose.compare import keys, orders
from ggnb._diagnose.compare.ledger import Fault, Ledger
from ggnb._diagnose.compare.pairing import Pair, Pairing
from ggnb._diagnose.compare.replay import computed
from ggnb._diagnose.compare.rows import Catalogue
from ggnb._diagnose.compare.verdicts import enter_weight
from ggnb._diagnose.compare.wording import error_text, listed, unlayered

_CONVENTION = "it differs as in every layer, which the graph may expect; compare a run to find out"


def weights_of(trace: Trace) -> list[Value]:
    """The leaves that can be compared as weights. In a graph, inputs are not among them."""
    leaves = (value for value in trace if value.tensor.is_leaf and value.tensor.layout.size)
    known = [v for v in leaves if v.complete and v.tensor.layout.type.id >= 0]
    if trace.graph.nodes:
        written = {node.over for node in trace.graph.nodes}
        held = (
            v for v in known if v.tensor.data or not v.tensor.flags.isdisjoint(["weight", "param"])
        )
        known = [v for v in held if "input" not in v.tensor.flags and v.tensor not in written]
        return [value for value in known if not value.tensor.layout.type.integer]
    return known


def paired_weights(mine: Trace, theirs: Trace, chosen: Mapping[Any, Any]) -> Pairing:
    given = {
        mine[key].name: None if name is None else theirs[name].name for key, name in chosen.items()
    }
    catalogue = Catalogue(weights_of(theirs))
    given = {k: name for k, name in given.items() if name is None or name in catalogue.values}
    return Pairing(weights_of(mine), catalogue, given=given, biased={})


def judge(ledger: Ledger, pairing: Pairing, rank: Mapping[Any, float] | None = None) -> list[Pair]:
    """Enter the faults among paired weights. Gives those that only a run could judge.

    Between two formats, a change that every layer shares is taken to be the format's way.
    """
    pairs = list(pairing.pairs.values())
    same_format = 2 * sum(p.rows.names == (p.weight.name,) for p in pairs) > len(pairs)

    def manner(pair: Pair) -> Any:
        return pair.deviation and (pair.deviation.kind, pair.deviation.scale, pair.deviation.offset)

    ways = {
        manner(pair)
        for pair in pairs
        if not same_format and pair.deviation and not pair.holds and np.isfinite(pair.fit.error)
        if (others := pairing.siblings(pair)) and all(manner(o) == manner(pair) for o in others)
    }
    undecided = []
    for pair in pairs:
        others = pairing.siblings(pair)
        place = None if rank is None else (rank.get(pair.weight.tensor, np.inf),)
        if manner(pair) in ways and all(manner(other) == manner(pair) for other in others):
            undecided.append(pair)
        elif pair.deviation:
            enter_weight(ledger, pair, pairing, place or (-pair.fit.error,))
        elif text := _misarranged(pair, others, same_format):
            remedy = "Check how the converter permutes it."
            weight = pair.weight
            fault = Fault(
                weight.trace, "weight-order", text, remedy, place or (-2.0,), [weight.tensor]
            )
            ledger.add((unlayered(weight.name), unlayered(text)), fault)
    return undecided


def compare_files(mine: Trace, theirs: Trace, chosen: Mapping[Any, Any]) -> Report:
    pairing, ledger = paired_weights(mine, theirs, chosen), Ledger()
    undecided = judge(ledger, pairing)
    unchecked = [Unchecked(pair.weight.name, LEAF, _CONVENTION) for pair in undecided]
    comparable = set(weights_of(mine))
    for value in mine:
        if (
            value not in pairing.pairs
            and value.tensor.is_leaf
            and (value in comparable or not mine.graph.nodes)
        ):
            lack = (
                "it has no partner in the reference"
                if value in comparable
                else "it has no values that ggnb can read"
            )
            unchecked.append(Unchecked(value.name, LEAF, lack))
    for node in computed(mine):
        unchecked.append(Unchecked(mine[node].name, node.op, "the reference holds only weights"))
    missing, spare = _missing(pairing)
    for value in missing:
        text = "the reference has it, but nothing here holds it"
        fault = Fault(theirs, "weight-missing", text, "Convert it too.", (-3.0,), [value.tensor])
        ledger.add(("missing", unlayered(value.name)), fault)
    differences = keys.differences(mine.metadata, theirs.metadata)
    contradictions = [d for d in differences if d.value is not None and d.their_value is not None]
    findings = ledger.findings() + [
        Finding(d.key, -1, None, LEAF, "hyperparameter", f"{d}.", d.flag and f"Try {d.flag}")
        for d in contradictions
    ]
    worst = sorted(pairing.pairs.values(), key=lambda pair: -pair.fit.error)
    notes = [f"{d}." for d in differences if d not in contradictions]
    notes += [f"Only the reference has {listed(spare)}."] * bool(spare)
    if worst:
        errors = (f"{p.weight.name} ({p.weight.type}) {error_text(p.fit.error)}" for p in worst[:3])
        notes.append(
            f"Largest NMSE: {', '.join(errors)}." if worst[0].fit.error else "The values are equal."
        )
    tables = {
        "weights": Table(
            "Each tensor's error, worst first", [p.describe(pairing.catalogue) for p in worst]
        ),
        "hyperparameters": keys.table(mine.metadata, theirs.metadata),
    }

    def other_side(index: int) -> Array | None:
        if (pair := pairing.pairs.get(mine[index])) is None:
            return None
        return np.array(pairing.catalogue.gather(pair.rows)).reshape(pair.weight.shape)

    return Report(
        checked=len(pairing.pairs) - len(undecided),
        findings=findings,
        unchecked=unchecked,
        notes=notes,
        tables={name: table for name, table in tables.items() if table.rows},
        about=Overview("", mine, {pair.weight.index: pair.fit.error for pair in worst}, other_side),
    )


def _misarranged(pair: Pair, others: Sequence[Pair], same_format: bool) -> str | None:
    same_format = same_format and len(pair.rows.names) == 1

    def transposed(some: Pair) -> bool:
        return any(source.transposed for source in some.rows.sources)

    unlike = sum(transposed(other) != transposed(pair) for other in others) > len(others) / 2
    if transposed(pair) if same_format else unlike:
        return f"it is transposed, against {pair.called if same_format else 'the other layers'}"
    order = orders.described(pair.rows.order)
    if same_format and pair.rows.permuted:
        return f"the rows are mis-ordered: against {pair.called}, they are {order}"
    if not same_format and (usual := orders.usual_order(pair, list(others))) is not None:
        elsewhere = f"in the other layers they are {orders.described(usual)}"
        return f"the rows are mis-ordered: they are {order}; {elsewhere}"
    return None


def _missing(pairing: Pairing) -> tuple[list[Value], list[str]]:
    """The reference's weights that should have had a partner, and the names of the other spares."""
    pairs = pairing.pairs.values()
    if not pairs:
        return [], []
    used = {unlayered(name) for pair in pairs for name in pair.rows.names}
    biased = {name.removesuffix("weight") + "bias" for name in used}
    same_format = 2 * sum(p.rows.names == (p.weight.name,) for p in pairs) > len(pairs)
    skipped = {name for name, partner in pairing.given.items() if partner is None}
    unused = [name for name in pairing.unused() if name not in skipped]
    due = [n for n in unused if same_format or unlayered(n) in used or unlayered(n) in biased]
    due = [] if skipped and not same_format else due
    return [pairing.catalogue.values[n] for n in due], [n for n in unused if n not in due]
