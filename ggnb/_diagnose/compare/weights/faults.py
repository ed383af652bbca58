"""Enters a deviating weight as a fault, with a patch that gives it the right values."""

from ggnb._analysis import lora
from ggnb._analysis.layers import unnumbered
from ggnb._core import Value
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import literal, term
from ggnb._diagnose.compare.weights import orders
from ggnb._diagnose.compare.weights.judging import LOW_RANK, Deviation, Pair
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.findings import Ledger, Rank


def enter_weight(ledger: Ledger, pair: Pair, pairing: Pairing, rank: Rank) -> None:
    found, weight = pair.deviation, pair.weight
    assert found is not None
    fault = Mismatch(weight.trace, found.kind, [weight.tensor], f"it {found.text}", found.fix)
    fault.rank = rank
    fault.expected = lambda: pair.right(pairing.catalogue).reshape(weight.shape)
    likeness: object = unnumbered(weight.name), found.manner, found.detail
    if found.detail == LOW_RANK:
        likeness, fault.title = (found.detail, pair.merge is None), "Difference of low rank"
        if _is_adapted(pairing.catalogue.values[pair.rows.names[0]]):
            fault.fix = "The reference adds a LoRA to it. To judge that, exchange the two sides."
        elif pair.merge:
            fault.text = f"at every scale of its LoRA, {fault.text}"
            fault.fix = "Check that the same adapter was merged, and how it was converted."
    elif other := _swapped_with(pair, pairing):
        fault.culprits = [weight.tensor, other.tensor]
        fault.text = f"they are swapped: the first {found.text}"
        fault.patch = {weight.name: _own(other), other.name: _own(weight)}
        likeness = frozenset(map(unnumbered, (weight.name, other.name)))
    elif source := _undone(weight, found) or _from_reference(pair, pairing):
        fault.patch = {weight.name: source}
    if not weight.trace.graph.nodes:
        fault.patch = {}
    ledger.add(likeness, fault)


def _swapped_with(pair: Pair, pairing: Pairing) -> Value | None:
    if pair.holds is None:
        return None
    wanted = pair.holds.content, pair.rows.content
    others = pairing.pairs.values()
    return next(
        (o.weight for o in others if o.holds and (o.rows.content, o.holds.content) == wanted), None
    )


def _own(weight: Value) -> str:
    return f"trace[{weight.name!r}].numpy()"


def _undone(weight: Value, found: Deviation) -> str | None:
    """Python for a weight without its wrong scale and offset."""
    if found.scale is None:
        return None
    if found.scale == 1:
        return f"{_own(weight)} {term(-found.offset)}"
    shifted = f"({_own(weight)} {term(-found.offset)})" if found.offset else _own(weight)
    return f"{shifted} / {literal(found.scale)}"


def _is_adapted(weight: Value) -> bool:
    return any(use.weight is weight.tensor for use in lora.adapted(weight.trace.graph).values())


def _from_reference(pair: Pair, pairing: Pairing) -> str | None:
    """Python for the right values of a weight, if it is one whole tensor of the reference."""
    (name, transposed), *others = pair.rows.sources
    if others or pair.merge or pairing.catalogue.size(name) != pair.weight.tensor.layout.size:
        return None
    source = f"ref[{name!r}].numpy(){'.mT' if transposed else ''}"
    if pair.rows.permuted:
        return orders.as_python(source, pair.rows.row, pair.weight.shape)
    same = transposed or pairing.catalogue.values[name].shape == pair.weight.shape
    return source if same else f"{source}.reshape({pair.weight.shape})"
