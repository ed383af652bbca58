"""`Trace.experts`: which token went to which expert, and with what weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.routers import Routing, routings
from ggnb._analysis.token_rows import token_rows
from ggnb._core import Array, Strided, Tensor, Trace, counted
from ggnb._core.value import strided_of
from ggnb._views import pytorch
from ggnb._views.partners import Partners
from ggnb._views.sites import Site, numbered, site_of
from ggnb._views.text import shown_rows, table
from ggnb._views.tokens import TextToken, at_rows, batch_of, labels


class Choice(NamedTuple):
    """Of one token, the heaviest first."""

    experts: list[int]
    weights: list[float]

    def differs(self, other: "Choice | None") -> bool:
        return other is not None and set(self.experts) != set(other.experts)


@dataclass(frozen=True, eq=False, repr=False)
class Experts:
    """`experts` and `weights` have a row for each of `tokens`, with the heaviest expert first."""

    layer: int
    tokens: list[TextToken]
    experts: Array
    weights: Array  # as they multiply the experts: after any normalising and scaling
    count: int  # of all the layer's experts

    def __repr__(self) -> str:
        return text_of(self)


def text_of(found: Experts, theirs: Sequence[Choice | None] = ()) -> str:
    """theirs: by token, what a reference chose. It is shown where that differs."""
    mine = list(map(Choice, found.experts.tolist(), found.weights.tolist()))
    differing = {n: other for n, other in enumerate(theirs) if other and mine[n].differs(other)}
    names, rows = labels(found.tokens), []
    for n in shown_rows(len(mine)):
        rows.append(["…"] if n is None else [names[n], "→", *_cells(mine[n])])
        if n in differing:
            rows.append(["  reference", "≠", *_cells(differing[n])])
    title = f"Experts in layer {found.layer}: {found.experts.shape[1]} of {found.count} a token"
    if paired := sum(other is not None for other in theirs):
        title += (
            f"; the reference chooses others for {len(differing)} of {counted(paired, 'token')}"
        )
    return table(title, rows)


def expert_sites(trace: Trace) -> Sequence[Site]:
    if pytorch.is_pytorch(trace):
        routing = pytorch.Modules(trace).routing()
        return [Site(n, ids.tensor, [weights.tensor]) for n, (ids, weights, _) in routing.items()]
    return numbered(trace.graph, [[r.product, *r.nodes] for r in routings(trace.graph)])


def experts(trace: Trace, layer: Any) -> Experts:
    site = site_of("experts", trace, expert_sites(trace), layer, "mixture of experts")
    chosen, count = choices(trace, site)
    ids, weights = zip(*chosen.values(), strict=True)
    tokens = at_rows(batch_of(trace), list(chosen))
    return Experts(site.layer, tokens, np.array(ids), np.array(weights, np.float32), count)


def choices(trace: Trace, site: Site) -> tuple[dict[int, Choice], int]:
    """By the batch's row, and how many experts there are to choose from."""
    if pytorch.is_pytorch(trace):
        *both, count = pytorch.Modules(trace).routing()[site.layer]
        ids, weights = map(pytorch.rows_of, both)
        rows = list(range(len(ids)))
    else:
        routing = next(r for r in routings(trace.graph) if r.product is site.node)
        ids, count = (
            _operand(trace, routing.product, 2)[0, 0],
            (site.node.src[0] or site.node).ne[2],
        )
        weights = np.full(ids.shape, np.nan)
        if routing.weighing:
            weights = _operand(trace, *routing.weighing).reshape(ids.shape)
        rows = _rows(trace, routing, len(ids))
    order = np.argsort(-weights, axis=1, kind="stable")
    ids, weights = (np.take_along_axis(x, order, axis=1).tolist() for x in (ids, weights))
    return dict(zip(rows, map(Choice, ids, weights), strict=True)), count


def their_choices(
    partners: Partners | None, trace: Trace, site: Site, rows: Sequence[int]
) -> dict[int, Choice]:
    """What the reference chose for these rows, in the router that has the same place."""
    if partners is None:
        return {}
    index = [own.node for own in expert_sites(trace) if own.layer == site.layer].index(site.node)

    def read(other: Trace, _: list[int]) -> Mapping[int, Choice]:
        theirs = [own for own in expert_sites(other) if own.layer == site.layer]
        return choices(other, theirs[index])[0] if index < len(theirs) else {}

    return partners.read(rows, read)


def _operand(trace: Trace, node: Tensor, slot: int) -> Array:
    source, owner = node.src[slot], node.reads[slot]
    assert source is not None
    assert owner is not None
    return Strided(strided_of(trace[owner]).buffer, source.layout).numpy()


def _rows(trace: Trace, routing: Routing, count: int) -> list[int]:
    """The last layer may have only the tokens that are output."""
    known = token_rows(trace.graph).get(routing.product.src[1] or routing.product)
    rows = known.tokens(trace.store) if known else []
    return rows if len(set(rows)) == count else list(range(count))


def _cells(choice: Choice) -> list[str]:
    return [f"{weight:.3f} × expert {n}" for n, weight in zip(*choice, strict=True)]
