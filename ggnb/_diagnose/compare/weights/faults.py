"""Enters a deviating weight as a fault, with a patch that gives it the right values."""

from collections.abc import Iterator, Sequence

import numpy as np

from ggnb._analysis import lora
from ggnb._analysis.layers import unnumbered
from ggnb._core import Value, listed
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import literal, term
from ggnb._diagnose.compare.weights import orders
from ggnb._diagnose.compare.weights.deviations import LOW_RANK, ZERO, Deviation
from ggnb._diagnose.compare.weights.generated import is_generated
from ggnb._diagnose.compare.weights.judging import Pair
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.findings import Ledger, Rank
from ggnb._diagnose.kinds import CompareKind as Kind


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
    elif found.order:
        likeness, fault.title = found.order, "Experts out of order"
        fault.text = found.text
        restored = f"{_own(weight)}[{np.argsort(found.order).tolist()}]"
        fault.patch = {weight.name: restored} if len(set(found.order)) == len(found.order) else {}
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


def is_lost(weight: Value) -> bool:
    return weight.complete and not values_of(weight).any()


def enter_lost(ledger: Ledger, weight: Value, rank: Rank) -> None:
    words = "it is all zero, unlike anything in the reference", "Convert it again."
    fault = Mismatch(weight.trace, Kind.WEIGHT, [weight.tensor], *words, rank=rank)
    ledger.add((unnumbered(weight.name), ZERO), fault)


def enter_unpaired(ledger: Ledger, weights: Sequence[Value]) -> None:
    if weights:
        names = listed(weight.name for weight in weights)
        remedy = "Give each its partner with pairs=, or None to take its values on trust."
        ledger.incomplete(f"nothing in the reference could be paired with {names}", remedy)


def notes_on(pairing: Pairing) -> Iterator[str]:
    if names := listed(weight.name for weight in pairing.renumbered):
        yield f"The experts have other numbers, in the router too, which is harmless: {names}."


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
    if found.form is None or found.form.scale is None or found.form.function:
        return None
    scale, offset = found.form.scale, found.form.offset
    if scale == 1:
        return f"{_own(weight)} {term(-offset)}"
    shifted = f"({_own(weight)} {term(-offset)})" if offset else _own(weight)
    return f"{shifted} / {literal(scale)}"


def _is_adapted(weight: Value) -> bool:
    return any(use.weight is weight.tensor for use in lora.adapted(weight.trace.graph).values())


def _from_reference(pair: Pair, pairing: Pairing) -> str | None:
    """Python for the right values of a weight, if it is one whole tensor of the reference."""
    (name, transposed), *others = pair.rows.sources
    partner, shape = pairing.catalogue.values[name], pair.weight.shape
    whole = partner.tensor.layout.size == pair.weight.tensor.layout.size
    if others or pair.merge or pair.rows.turned or not whole or is_generated(partner):
        return None
    source: str | None = f"ref[{name!r}].numpy(){'.mT' if transposed else ''}"
    if source and pair.rows.permuted:
        source = orders.as_python(source, pair.rows.row, shape)
    elif not transposed and partner.shape != shape:
        source = f"{source}.reshape({shape})"
    return source and pair.needed.python(source)
