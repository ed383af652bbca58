"""Two model files: each tensor's error, and what a conversion got wrong."""

import math
from collections.abc import Mapping

import numpy as np

from ggnb._analysis.layers import layer_in, unnumbered
from ggnb._analysis.topology import computed, working
from ggnb._core import Array, Table, Tensor, Trace, Value, listed
from ggnb._diagnose.compare import key_faults
from ggnb._diagnose.compare.config import keys
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import error_text
from ggnb._diagnose.compare.sides import Chosen, Shown
from ggnb._diagnose.compare.weights.deviations import TRANSPOSED, ZERO
from ggnb._diagnose.compare.weights.faults import enter_unpaired, enter_weight, notes_on
from ggnb._diagnose.compare.weights.forms import CUSTOMS, PLAIN, Form
from ggnb._diagnose.compare.weights.generated import generated, is_generated
from ggnb._diagnose.compare.weights.judging import Pair
from ggnb._diagnose.compare.weights.names import bias_of
from ggnb._diagnose.compare.weights.orders import described
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.compare.weights.rows import Catalogue
from ggnb._diagnose.compare.weights.scales import enter_scales
from ggnb._diagnose.findings import Ledger, Rank
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb._diagnose.wording import roundings

_CONVENTION = "it differs as in every layer, which the graph may expect; compare a run to find out"
_RUN_IT = "Compare with a run of the reference: --hf, gg.from_transformers or another recording."
_MISSING, _MISORDERED, _KEYS = (-3.0,), (-2.0,), (math.inf,)  # other weights rank by minus error


def against_file(ledger: Ledger, mine: Trace, theirs: Trace, chosen: Chosen) -> Shown:
    pairing = paired_weights(mine, theirs, chosen)
    undecided = judge(ledger, pairing)
    ledger.checked = len(pairing.pairs) + len(pairing.factors) - len(undecided)
    _enter_unchecked(ledger, mine, pairing, undecided)
    entries = keys.compared(mine, theirs)
    key_faults.enter_keys(ledger, mine, entries, _KEYS)
    if lacking := key_faults.lacking(mine, entries, pairing):
        ledger.incomplete(f"{key_faults.named(lacking)}, which its code may have built in", _RUN_IT)
    _find_missing(ledger, pairing, {value.name for value in mine if not value.complete})
    ledger.notes += notes_on(pairing)
    if changed := [p.weight.name for p in pairing.pairs.values() if p.needed != PLAIN]:
        ledger.notes.append(
            f"Changed as converters do, which only a run can confirm: {listed(changed)}."
        )
    if worst := pairing.worst_first():
        errors = (f"{p.weight.name} ({p.weight.type}) {error_text(p.fit.error)}" for p in worst[:3])
        largest = f"Largest NMSE: {', '.join(errors)}."
        ledger.notes.append(largest if worst[0].fit.error else "The values are equal.")
    rows = [pairing.describe(pair.weight) for pair in worst]
    ledger.tables["weights"] = Table("Each tensor's error, worst first", rows)

    def other_side(index: int) -> Array | None:
        if (pair := pairing.pairs.get(mine[index])) is None:
            return None
        return np.array(pair.right(pairing.catalogue)).reshape(pair.weight.shape)

    return Shown(mine, {pair.weight.index: pair.fit.error for pair in worst}, other_side)


def paired_weights(mine: Trace, theirs: Trace, chosen: Chosen) -> Pairing:
    made = generated(theirs.metadata) if keys.own_keys(mine.metadata)[1] else []
    catalogue = Catalogue([*made, *_weights(theirs)])
    given = {mine[k].name: None if v is None else theirs[v].name for k, v in chosen.items()}
    given = {k: name for k, name in given.items() if name is None or name in catalogue.values}
    return Pairing(_weights(mine), catalogue, given, {})


def judge(
    ledger: Ledger, pairing: Pairing, places: Mapping[Tensor, float] | None = None
) -> list[Pair]:
    """Enter the faults among paired weights. Gives those that only a run could judge."""
    undecided, same_format = [], _is_same_format(pairing)
    for pair in pairing.pairs.values():
        place = (places[pair.weight.tensor],) if places else None
        if not same_format:
            pairing.expect(pair, _customary_form(pairing, pair))
        if not same_format and _may_be_meant(pairing, pair):
            undecided.append(pair)
        elif pair.deviation:
            enter_weight(ledger, pair, pairing, place or (-pair.fit.error,))
        else:
            _judge_order(ledger, pairing, pair, same_format, place or _MISORDERED)
    enter_scales(ledger, pairing)
    return undecided


def _enter_unchecked(ledger: Ledger, mine: Trace, pairing: Pairing, undecided: list[Pair]) -> None:
    for pair in undecided:
        ledger.skip(mine, pair.weight.tensor, _CONVENTION)
    if undecided and (found := undecided[0].deviation):
        ledger.incomplete(f"{undecided[0].weight.name} {found.text}, as in every layer", _RUN_IT)
    comparable = set(_weights(mine))
    unpaired = {name for name, partner in pairing.given.items() if partner is None}
    for value in (v for v in mine if v not in pairing.pairs and v not in pairing.factors):
        if value in comparable:
            reason, by_choice = "it has no partner in the reference", value.name in unpaired
            ledger.skip(mine, value.tensor, reason, by_choice=by_choice)
        elif not mine.graph.nodes:
            ledger.skip(mine, value.tensor, "it has no values that ggnb can read")
    enter_unpaired(ledger, pairing.unpaired())
    for node in computed(mine.graph):
        ledger.skip(mine, node, "the reference holds only weights")
    if working(mine.graph):
        ledger.incomplete("a run was asked about, but the reference holds only weights", _RUN_IT)


def _customary_form(pairing: Pairing, pair: Pair) -> Form:
    """What a converter would make of a weight, going by the other layers."""
    usual = pairing.usual_form(pair)
    if usual.offset and not pairing.siblings(pair):  # a last norm is like the layers' norms
        others = (p for p in pairing.pairs.values() if pairing.siblings(p))
        if not any(pairing.usual_form(other).offset for other in others):
            return PLAIN
    if usual.is_customary(pairing.folded):
        return usual
    multiples = (f for f in CUSTOMS if usual.near(f.times(usual.scales[0] / f.scales[0])))
    return next(multiples, PLAIN)


def _may_be_meant(pairing: Pairing, pair: Pair) -> bool:
    """Whether every layer has a change that some converter might make on purpose."""
    found, others = pair.deviation, pairing.siblings(pair)
    if found is None or pair.holds or found.order or found.detail in (ZERO, TRANSPOSED):
        return False
    if pair.form and not pair.form.function and pair.form.scale is not None:
        # A converter's own factor is the root of a size, and a mistake's is round.
        scale = pair.form.scale
        if pair.form.offset or any(keys.same(scale, n) for n in roundings(scale)[:3]):
            return False
    alike = all(p.form == pair.form and p.fit.error < math.inf for p in (pair, *others))
    return alike and bool(others) and pair.needed == PLAIN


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


def _judge_order(ledger: Ledger, pairing: Pairing, pair: Pair, alike: bool, rank: Rank) -> None:
    """Rows must stand as in the reference if the formats are `alike`, else as in other layers."""
    rows, others, weight = pair.rows, pairing.siblings(pair), pair.weight
    alike = alike and len(rows.names) == 1
    unusual = sum(other.rows.transposed != rows.transposed for other in others) > len(others) / 2
    if rows.transposed if alike else unusual:
        text = f"it is transposed, against {pair.called if alike else 'the other layers'}"
    elif not alike and not unusual and _is_turned_alone(pairing, pair):
        text = "it is transposed, against the layers' other matrices"
    elif rows.turned and (alike or sum(not o.rows.turned for o in others) > len(others) / 2):
        text = f"its columns are {described(rows.order)}, against {pair.called}"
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


def _is_turned_alone(pairing: Pairing, pair: Pair) -> bool:
    """A square matrix fits either way, so it should lie as all the oblong ones do."""

    def sides(pair: Pair) -> int:
        plain = len(pair.weight.shape) == 2 and pair.rows.width > 1
        return len({*pair.weight.shape}) if plain and layer_in(pair.weight.name) is not None else 0

    if sides(pair) != 1:
        return False
    oblong = {other.rows.transposed for other in pairing.pairs.values() if sides(other) == 2}
    return oblong == {not pair.rows.transposed}


def _find_missing(ledger: Ledger, pairing: Pairing, unread: set[str]) -> None:
    """The reference's weights that should have had a partner are faults; other spares, a note."""
    if not pairing.pairs:
        return
    used = {unnumbered(name) for pair in pairing.pairs.values() for name in pair.rows.names}
    due, same_format = used | set(map(bias_of, used)), _is_same_format(pairing)
    skipped = {name for name, partner in pairing.given.items() if partner is None} | unread
    spare = []
    for name in (name for name in pairing.unused() if name not in skipped):
        value = pairing.catalogue.values[name]
        if same_format or ((unnumbered(name) in due or is_generated(value)) and not skipped):
            words = "the reference has it, but nothing here holds it", "Convert it too."
            fault = Mismatch(
                value.trace, Kind.WEIGHT_MISSING, [value.tensor], *words, rank=_MISSING
            )
            ledger.add((Kind.WEIGHT_MISSING, unnumbered(name)), fault)
        else:
            spare.append(name)
    if spare:
        ledger.notes.append(f"Only the reference has {listed(spare)}.")
