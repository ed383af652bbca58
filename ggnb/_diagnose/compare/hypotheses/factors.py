"""A factor or a constant term is missing."""

import functools
from collections.abc import Iterator

import numpy as np

from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, Parameter, hypothesis
from ggnb._diagnose.compare.hypotheses._sites import Site, activations
from ggnb._diagnose.compare.numbers import literal
from ggnb.ops import _traits as traits


@hypothesis("other scales and offsets", cost=90)
def factors_and_terms(failure: Failure) -> Iterator[Parameter]:
    for site in activations(failure):
        yield Parameter(functools.partial(_scaled, failure, site), 1.0)
    for site in activations(failure):
        yield Parameter(functools.partial(_offset, site), 0.0, (1.0, -1.0))


# Before other ops, since L2_NORM is RMS_NORM over a constant.
@hypothesis("other scales and offsets", cost=16)
def scaled_norms(failure: Failure) -> Iterator[Parameter]:
    """A norm with its weight is right but for a factor."""
    node = failure.point.node
    if any(node.reads[0] is norm and norm.op in traits.ROW_NORM for norm in failure.suspects):
        for site in (site for site in activations(failure) if site.tensor is node):
            yield Parameter(functools.partial(_scaled, failure, site), 1.0)


def _scaled(failure: Failure, site: Site, factor: float) -> Change:
    index = failure.replay.index[site.tensor]
    return Change(
        Kind.MISSING_SCALE,
        site.edits(np.multiply, factor),
        f"{site} lacks a scale; multiplying it by {literal(factor)}",
        f"Scale {site} by {literal(factor)}.",
        detail=site.detail(factor),
        factor=factor,
        patch={index: f"trace[{index}].numpy() * {literal(factor)}"},
    )


def _offset(site: Site, by: float) -> Change:
    text = f"{site} lacks a constant term; adding {literal(by)}"
    edits, fix = site.edits(np.add, np.float64(by)), f"Add {literal(by)} to {site}."
    return Change(Kind.MISSING_BIAS, edits, text, fix, detail=site.detail(by))
