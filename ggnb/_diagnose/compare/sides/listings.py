"""Two models, of which at least one is only described: by a listing, or by a configuration."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ggnb._analysis.layers import layer_in, unnumbered
from ggnb._base.words import ranges
from ggnb._core import LEAF, Error, Table, Trace, Value, counted, trimmed
from ggnb._core.unchecked import Unchecked
from ggnb._diagnose.compare import key_faults
from ggnb._diagnose.compare.config import keys
from ggnb._diagnose.compare.config.keys import Entry, Status
from ggnb._diagnose.compare.config.shapes import Axis, Shapes
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.sides import Chosen, Shown
from ggnb._diagnose.compare.weights.names import bias_of, named_partners
from ggnb._diagnose.findings import Fault, Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb._formats.dumps.listed import ARCHITECTURE, Listed, Model

_KEYS, _SHAPES, _MISSING = (0.0,), (1.0,), (2.0,)  # ranks
_CONTEXT = "context_length"


class _Misfit(NamedTuple):
    weight: Value
    text: str
    axis: Axis | None = None  # the first that is wrong, if the configuration tells
    length: int = 0  # which it has


def against_listing(ledger: Ledger, mine: Trace, theirs: Trace, chosen: Chosen) -> Shown:
    if _is_gguf(theirs) and not _is_gguf(mine):
        mine, theirs, chosen = theirs, mine, {b: a for a, b in chosen.items() if b is not None}
    if not _is_gguf(mine):
        raise Error("compare checks a configuration against a GGUF, or against a listing of one.")
    entries = list(_known(ledger, mine, theirs))
    weights, others = _weights(mine), _weights(theirs)
    names = named_partners(weights, others) if weights and others else {}
    names |= {mine[a].name: None if b is None else theirs[b].name for a, b in chosen.items()}
    by_name = {other.name: other for other in others}
    partners = {w: by_name[name] for w in weights if (name := names.get(w.name)) in by_name}
    misfits = list(_misfits(ledger, weights, partners, theirs))
    shapes, entries = ledger.checked, [_confirmed(entry, misfits) for entry in entries]
    key_faults.enter_keys(ledger, mine, entries, _KEYS)
    _count_keys(ledger, entries)
    _enter_misfits(ledger, weights, misfits, entries)
    _enter_missing(ledger, mine, theirs, others, partners)
    if ledger.checked and not ledger.faults:
        agreeing = f"{counted(ledger.checked - shapes, 'key')} and {counted(shapes, 'shape')}"
        ledger.notes.insert(0, f"Nothing contradicts the reference in {agreeing}.")
    rows = [{"index": m.weight.index, "weight": m.weight.name, "shape": m.text} for m in misfits]
    ledger.tables["shapes"] = Table("The shapes that differ", rows)
    return Shown(mine)


def _model(trace: Trace) -> Model | None:
    return trace.store.model if isinstance(trace.store, Listed) else None


def _is_gguf(trace: Trace) -> bool:
    store = trace.store
    return (
        not store.is_configuration if isinstance(store, Listed) else ARCHITECTURE in trace.metadata
    )


def _weights(trace: Trace) -> list[Value]:
    leaves = (trace[leaf] for leaf in trace.graph.leaves)
    return [v for v in leaves if "weight" in v.tensor.flags or not trace.graph.nodes]


def _known(ledger: Ledger, mine: Trace, theirs: Trace) -> Iterator[Entry]:
    """The keys that the listings give well enough to judge. The others are entered as unchecked."""
    own, other = _model(mine), _model(theirs) if _is_gguf(theirs) else None
    names = [trace.metadata.get(ARCHITECTURE) for trace in (mine, theirs)]
    if None not in names and names[0] != names[1]:
        yield Entry(ARCHITECTURE, names[0], ARCHITECTURE, names[1], Status.CONTRADICTS)
        return
    if _is_gguf(theirs) and not keys.own_keys(theirs.metadata)[1]:
        return
    for entry in keys.compared(mine, theirs):
        sides = (own, entry.key, entry.their_value), (other, entry.their_key, entry.value)
        listings = [(model, key, rival) for model, key, rival in sides if model]
        differs = entry.status is not Status.AGREES
        is_near = differs and any(model.may_be(key, rival) for model, key, rival in listings)
        is_last = any(key == model.last for model, key, _ in listings)
        if any(model.lacks(key) for model, key, _ in listings):
            reason = "the listing does not give its whole value"
        elif differs and own and _is_stretched(entry, own):
            reason = "it may be stretched by a factor that the listing lacks"
        elif is_near and (is_last or 0 in (entry.value, entry.their_value)):
            reason = "the listing shows too few of its digits"
        else:
            yield entry._replace(status=Status.AGREES) if is_near else entry
            continue
        ledger.unchecked.append(Unchecked(entry.key, LEAF, reason))


def _is_stretched(entry: Entry, model: Model) -> bool:
    factor = entry.key.removesuffix(_CONTEXT) + "rope.scaling.factor"
    are_counts = type(entry.value) is type(entry.their_value) is int and entry.their_value > 0
    is_multiple = are_counts and entry.value > entry.their_value
    return entry.short == _CONTEXT and is_multiple and model.lacks(factor)


def _confirmed(entry: Entry, misfits: Sequence[_Misfit]) -> Entry:
    """A size that a converter might have meant is wrong, if the tensors that have it are."""
    has_it = (m.axis and entry.short in m.axis.keys and m.length == entry.value for m in misfits)
    is_wrong = entry.status is Status.UNSURE and any(has_it)
    return entry._replace(status=Status.CONTRADICTS) if is_wrong else entry


def _count_keys(ledger: Ledger, entries: Sequence[Entry]) -> None:
    for entry in entries:
        if entry.status is not Status.UNSURE:
            ledger.checked += 1
        elif entry.key != entry.their_key and entry.value is not None:
            reason = f"{entry}, as a converter may intend"
            ledger.unchecked.append(Unchecked(entry.key, LEAF, reason))
        elif entry.key != entry.their_key:
            reason = "the reference states it, but the file has no such key"
            ledger.unchecked.append(Unchecked(entry.key, LEAF, reason))


def _misfits(
    ledger: Ledger, weights: Sequence[Value], partners: dict[Value, Value], theirs: Trace
) -> Iterator[_Misfit]:
    """Counts each shape that the reference determines, by its tensors or by its configuration."""
    same_format, names = _is_gguf(theirs), {weight.name for weight in weights}
    shapes = Shapes({} if same_format else theirs.metadata)
    for weight in weights:
        partner, axes = partners.get(weight), shapes.of(weight.name, names) or []
        found = f"it has ne {trimmed(weight.ne)}"
        wrong = [
            (number, axis)
            for number, axis in enumerate(axes)
            if axis.lengths and all(stated.value != weight.ne[number] for stated in axis.lengths)
        ]
        if partner and same_format and partner.ne != weight.ne:
            yield _Misfit(weight, f"{found}, but the reference's has {trimmed(partner.ne)}")
        elif partner and (
            partner.ne == weight.ne or (not wrong and _lengths(partner) == _lengths(weight))
        ):
            pass  # a converter may transpose it, or drop an axis of 1
        elif wrong and not same_format:
            number, axis = wrong[0]
            name, length = axis.lengths[0]
            right = (
                f"the reference's {name} makes ne{number} {length}"
                if name
                else f"it should have {number} axes"
            )
            yield _Misfit(weight, f"{found}, but {right}", axis, weight.ne[number])
        elif not axes or not all(axis.lengths for axis in axes):
            ledger.skip(weight.trace, weight.tensor, "the reference does not determine its shape")
            continue
        ledger.checked += 1


def _lengths(value: Value) -> list[int]:
    return sorted(n for n in value.ne if n != 1)


def _enter_misfits(
    ledger: Ledger, weights: Sequence[Value], misfits: Sequence[_Misfit], entries: Sequence[Entry]
) -> None:
    """An architecture may have its own shapes. Its keys then agree, and no layer stands alone."""
    agreeing = {entry.short for entry in entries if entry.status is Status.AGREES}
    differing = {e.short for e in entries if e.status is not Status.AGREES and e.value is not None}
    wrong = {misfit.weight for misfit in misfits}
    usual = {unnumbered(weight.name) for weight in weights if weight not in wrong}
    unusual = Counter(unnumbered(weight.name) for weight in wrong)
    for weight, text, axis, length in misfits:
        family = unnumbered(weight.name)
        own = set(axis.keys if axis else ())
        is_custom = own & agreeing and not own & differing and layer_in(weight.name) is not None
        if is_custom and (family not in usual or unusual[family] > 1):
            ledger.checked -= 1
            ledger.skip(
                weight.trace,
                weight.tensor,
                f"{text}, as its architecture may intend",
            )
            continue
        fix = "Check that the reference is this model's, and how the converter makes the tensor."
        fault = Mismatch(weight.trace, Kind.SHAPE, [weight.tensor], text, fix, rank=_SHAPES)
        ledger.add((tuple(own), length) if own else (family, text), fault)


def _place(weight: Value) -> tuple[int | None, int]:
    return layer_in(weight.name), weight.tensor.layout.size


def _enter_missing(
    ledger: Ledger,
    mine: Trace,
    theirs: Trace,
    others: Sequence[Value],
    partners: dict[Value, Value],
) -> None:
    """Only a listing of all its tensors shows that one is not there."""
    model = _model(mine)
    if mine.graph.nodes or not mine.graph.leaves or (model and not model.has_all_tensors):
        return
    held = {layer for leaf in mine.graph.leaves if (layer := layer_in(leaf.name)) is not None}
    count = keys.own_keys(mine.metadata)[1].get("block_count")
    is_likely = held and type(count) is int and max(held) < count <= 2 * len(held) + 1
    if is_likely and (empty := set(range(count or 0)) - held):
        text = f"The file has {count} layers, but no tensor of these: {ranges(empty)}."
        fault = Fault(mine, Kind.WEIGHT_MISSING, [], text, "Convert them too.", rank=_MISSING)
        ledger.add("layers", fault)
    if _is_gguf(theirs) and theirs.graph.nodes:
        return  # a run's weights include copies and adapters
    paired = set(partners.values())
    due = {unnumbered(other.name) for other in paired}
    due |= set(map(bias_of, due))
    spare = [v for v in others if v not in paired and (layer_in(v.name) or 0) in (held or {0})]
    # A tensor whose name the tables do not know may be any of its size in that layer.
    unnamed = {_place(weight) for weight in _weights(mine) if weight not in partners}
    missing = (v for v in spare if unnumbered(v.name) in due and _place(v) not in unnamed)
    for value in spare if _is_gguf(theirs) else missing:
        words = "the reference has it, but nothing here is named for it", "Convert it too."
        fault = Mismatch(theirs, Kind.WEIGHT_MISSING, [value.tensor], *words, rank=_MISSING)
        ledger.add((Kind.WEIGHT_MISSING, unnumbered(value.name)), fault)
