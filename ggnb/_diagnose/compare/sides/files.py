"""Two model files: each tensor's error, and what a conversion got wrong."""

import math
from collections.abc import Hashable, Mapping

import numpy as np

from ggnb._analysis.layers import unnumbered
from ggnb._analysis.topology import computed, working
from ggnb._core import Array, Table, Tensor, Trace, Value, listed
from ggnb._diagnose.compare import config
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import error_text
from ggnb._diagnose.compare.sides import Chosen, Shown
from ggnb._diagnose.compare.weights.faults import enter_weight
from ggnb._diagnose.compare.weights.judging import Pair
from ggnb._diagnose.compare.weights.names import bias_of
from ggnb._diagnose.compare.weights.orders import described
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.compare.weights.rows import Catalogue
from ggnb._diagnose.compare.weights.scales import enter_scales
from ggnb._diagnose.findings import Fault, Ledger, Rank
from ggnb._diagnose.kinds import CompareKind as Kind

_CONVENTION = "it differs as in every layer, which the graph may expect; compare a run to find out"
_RUN_IT = "Compare with a run of the reference: --hf, gg.from_transformers or another recording."
_MISSING, _MISORDERED, _KEYS = (-3.0,), (-2.0,), (math.inf,)  # other weights rank by minus error


def against_file(ledger: Ledger, mine: Trace, theirs: Trace, chosen: Chosen) -> Shown:
    pairing = paired_weights(mine, theirs, chosen)
    undecided = judge(ledger, pairing)
    ledger.checked = len(pairing.pairs) + len(pairing.factors) - len(undecided)
    for pair in undecided:
        ledger.skip(mine, pair.weight.tensor, _CONVENTION)
    comparable = set(_weights(mine))
    unpaired = {name for name, partner in pairing.given.items() if partner is None}
    for value in (v for v in mine if v not in pairing.pairs and v not in pairing.factors):
        if value in comparable:
            reason, by_choice = "it has no partner in the reference", value.name in unpaired
            ledger.skip(mine, value.tensor, reason, by_choice=by_choice)
        elif not mine.graph.nodes:
            ledger.skip(mine, value.tensor, "it has no values that ggnb can read")
    for node in computed(mine.graph):
        ledger.skip(mine, node, "the reference holds only weights")
    if working(mine.graph):
        ledger.incomplete("a run was asked about, but the reference holds only weights", _RUN_IT)
    _compare_keys(ledger, mine, theirs)
    _find_missing(ledger, pairing)
    if worst := pairing.worst_first():
        errors = (f"{p.weight.name} ({p.weight.type}) {error_text(p.fit.error)}" for p in worst[:3])
        largest = f"Largest NMSE: {', '.join(errors)}."
        ledger.notes.append(largest if worst[0].fit.error else "The values are equal.")
    rows = [pairing.describe(pair.weight) for pair in worst]
    ledger.tables["weights"] = Table("Each tensor's error, worst first", rows)
    ledger.tables["hyperparameters"] = config.table(mine.metadata, theirs.metadata)

    def other_side(index: int) -> Array | None:
        if (pair := pairing.pairs.get(mine[index])) is None:
            return None
        return np.array(pairing.catalogue.gather(pair.rows)).reshape(pair.weight.shape)

    return Shown(mine, {pair.weight.index: pair.fit.error for pair in worst}, other_side)


def paired_weights(mine: Trace, theirs: Trace, chosen: Chosen) -> Pairing:
    catalogue = Catalogue(_weights(theirs))
    given = {mine[k].name: None if v is None else theirs[v].name for k, v in chosen.items()}
    given = {k: name for k, name in given.items() if name is None or name in catalogue.values}
    return Pairing(_weights(mine), catalogue, given, {})


def judge(
    ledger: Ledger, pairing: Pairing, places: Mapping[Tensor, float] | None = None
) -> list[Pair]:
    """Enter the faults among paired weights. Gives those that only a run could judge.

    Between two formats, a change that every layer shares is taken to be the format's way.
    """
    pairs, same_format = pairing.pairs.values(), _is_same_format(pairing)
    shared = [pair for pair in pairs if _is_in_every_layer(pairing, pair)]
    ways = {
        _manner(pair)
        for pair in shared
        if not same_format
        and not pair.holds
        and pair.fit.error < math.inf
        and pairing.siblings(pair)
    }
    undecided = {pair.weight: pair for pair in shared if _manner(pair) in ways}
    for pair in (pair for pair in pairs if pair.weight not in undecided):
        place = (places[pair.weight.tensor],) if places else None
        if pair.deviation:
            enter_weight(ledger, pair, pairing, place or (-pair.fit.error,))
        else:
            _judge_order(ledger, pairing, pair, same_format, place or _MISORDERED)
    enter_scales(ledger, pairing)
    return list(undecided.values())


def _weights(trace: Trace) -> list[Value]:
    """The leaves that can be compared as weights. In a graph, inputs are not among them."""
    leaves = (value for value in trace if value.tensor.is_leaf and value.tensor.layout.size)
    known = [v for v in leaves if v.complete and v.tensor.layout.type.id >= 0]
    if not trace.graph.nodes:
        return known
    written = {node.over for node in trace.graph.nodes}
    held = (v for v in known if v.tensor.data or v.tensor.flags & {"weight", "param"})
    floats = (value for value in held if not value.tensor.layout.type.integer)
    return [v for v in floats if "input" not in v.tensor.flags and v.tensor not in written]


def _is_same_format(pairing: Pairing) -> bool:
    namesakes = sum(pair.rows.names == (weight.name,) for weight, pair in pairing.pairs.items())
    return 2 * namesakes > len(pairing.pairs)


def _manner(pair: Pair) -> Hashable:
    return pair.deviation.manner if pair.deviation else None


def _is_in_every_layer(pairing: Pairing, pair: Pair) -> bool:
    return bool(pair.deviation) and all(_manner(p) == _manner(pair) for p in pairing.siblings(pair))


def _judge_order(ledger: Ledger, pairing: Pairing, pair: Pair, alike: bool, rank: Rank) -> None:
    """Rows must stand as in the reference if the formats are `alike`, else as in other layers."""
    rows, others, weight = pair.rows, pairing.siblings(pair), pair.weight
    alike = alike and len(rows.names) == 1
    unusual = sum(other.rows.transposed != rows.transposed for other in others) > len(others) / 2
    if rows.transposed if alike else unusual:
        text = f"it is transposed, against {pair.called if alike else 'the other layers'}"
    elif alike and rows.permuted:
        text = f"the rows are mis-ordered: against {pair.called}, they are {described(rows.order)}"
    elif not alike and (usual := pairing.usual_order(pair)) is not None:
        text = f"the rows are mis-ordered: they are {described(rows.order)}; "
        text += f"in the other layers they are {described(usual)}"
    else:
        return
    fix = "Check how the converter permutes it."
    fault = Mismatch(weight.trace, Kind.WEIGHT_ORDER, [weight.tensor], text, fix, rank=rank)
    ledger.add((unnumbered(weight.name), rows.transposed, rows.order.tobytes()), fault)


def _find_missing(ledger: Ledger, pairing: Pairing) -> None:
    """The reference's weights that should have had a partner are faults; other spares, a note."""
    if not pairing.pairs:
        return
    used = {unnumbered(name) for pair in pairing.pairs.values() for name in pair.rows.names}
    due, same_format = used | set(map(bias_of, used)), _is_same_format(pairing)
    skipped = {name for name, partner in pairing.given.items() if partner is None}
    spare = []
    for name in (name for name in pairing.unused() if name not in skipped):
        if same_format or (unnumbered(name) in due and not skipped):
            value = pairing.catalogue.values[name]
            words = "the reference has it, but nothing here holds it", "Convert it too."
            fault = Mismatch(
                value.trace, Kind.WEIGHT_MISSING, [value.tensor], *words, rank=_MISSING
            )
            ledger.add((Kind.WEIGHT_MISSING, unnumbered(name)), fault)
        else:
            spare.append(name)
    if spare:
        ledger.notes.append(f"Only the reference has {listed(spare)}.")


def _compare_keys(ledger: Ledger, mine: Trace, theirs: Trace) -> None:
    for entry in config.differences(mine.metadata, theirs.metadata):
        if entry.value is None or entry.their_value is None:
            ledger.notes.append(f"{entry}.")
        else:
            fault = Fault(mine, Kind.HYPERPARAMETER, [], f"{entry}.", entry.fix, key=entry.key)
            ledger.add(entry.key, fault).rank = _KEYS
