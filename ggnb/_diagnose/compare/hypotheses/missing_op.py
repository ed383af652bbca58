"""The reference has a step that the graph lacks."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ggnb._analysis.layers import unnumbered
from ggnb._core import TYPES, Array, Layout, Tensor
from ggnb._diagnose.compare.config.effects import BOUND, SOFT_CAP, Setting
from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, Parameter, hypothesis
from ggnb._diagnose.compare.hypotheses._sites import Site, activations
from ggnb._diagnose.compare.numbers import literal
from ggnb._diagnose.compare.replay import formula
from ggnb.ops import _traits as traits
from ggnb.ops._norms import NORM, RMS_NORM
from ggnb.ops._op import OPS

_USUAL_EPS = {RMS_NORM.name: 1e-6, NORM.name: 1e-5}
_USUAL_CAP = 30.0
_UNUSED_TRIED = 8  # weights, the nearest first


@hypothesis("a step more", cost=100)
def with_an_unused_weight(failure: Failure) -> Iterator[Change | Parameter]:
    unused = failure.spare_weights()
    for name, site in itertools.product(unused[:_UNUSED_TRIED], activations(failure)):
        vector = np.squeeze(failure.reference[name])
        if vector.ndim == 1 and site.tensor.layout.size % vector.size == 0:
            yield from _with_vector(failure, site, name, vector)


@hypothesis("a step more", cost=110)
def without_a_weight(failure: Failure) -> Iterator[Change | Parameter]:
    ops = [*sorted(traits.ACTIVATION), *traits.SOFTMAX]
    for site, op in itertools.product(activations(failure), ops):
        text, edits = f"{site} lacks a {op}; adding one", site.edits(_applied, op, {})
        fix = f"Apply ggml_{op.lower()} to {site}."
        yield Change(Kind.MISSING_OP, edits, text, fix, detail=site.detail(op))
    for site in activations(failure):
        for op, eps in _USUAL_EPS.items():
            yield Parameter(functools.partial(_normed, site, op, None, ""), eps)
        yield Parameter(functools.partial(_capped, site), _USUAL_CAP)


@hypothesis("a step more", cost=109)
def without_a_clamp(failure: Failure) -> Iterator[Change]:
    """Of all that comes from one tensor, such as a fused Q, K and V, to a stated bound."""
    bounds = [e.their_value for e in failure.entries if e.short == "attention.clamp_kqv"]
    for bound, owner in itertools.product(bounds, failure.segment.edge):
        sites = [site for site in activations(failure, moved=True) if site.tensor.owner is owner]
        if sites and not owner.is_leaf and isinstance(bound, int | float):
            yield _clamped(sites, float(bound))


def _with_vector(
    failure: Failure, site: Site, name: str, vector: Array
) -> Iterator[Change | Parameter]:
    fix = f"Convert {name} and use it here."
    pairs = filter(None, map(failure.pairs.get, failure.segment.edge))
    orders = [p.rows.order for p in pairs if len(p.rows.row) == len(vector) and p.rows.permuted]
    for way, bias in enumerate([vector, *(vector[order] for order in orders)]):  # as its weight is
        text, edits = f"{site} lacks a bias; adding {name}", site.edits(_by_rows, np.add, bias)
        yield Change(Kind.MISSING_BIAS, edits, text, fix, detail=site.detail(unnumbered(name), way))
    for gain, shown in ((vector, name), (vector + 1, f"{name} + 1")):
        text = f"{site} lacks a MUL; multiplying by {shown}"
        edits = site.edits(_by_rows, np.multiply, gain)
        yield Change(Kind.MISSING_OP, edits, text, fix, detail=site.detail(unnumbered(shown)))
        for op, eps in _USUAL_EPS.items():
            yield Parameter(functools.partial(_normed, site, op, gain, shown), eps)


def _by_rows(x: Array, apply: Callable[[Array, Array], Array], vector: Array) -> Array:
    return apply(x.reshape(1, 1, -1, len(vector)), vector).reshape(x.shape)


def _applied(x: Array, op: str, params: dict[str, Any]) -> Array:
    """One more op on an array of four axes."""
    layout = Layout.dense(TYPES["f32"], x.shape[::-1])
    return formula(Tensor(op, layout, params=OPS[op].checked(params)), [x])


def _normed(site: Site, op: str, gain: Array | None, name: str, eps: float) -> Change:
    text = f"{site} lacks a {op}; one with eps {literal(eps)}"
    edits = site.edits(_applied, op, {"eps": eps})
    if gain is not None:
        text += f", times {name},"
        edits = site.edits(_by_rows, lambda rows, by: _applied(rows, op, {"eps": eps}) * by, gain)
    fix, detail = f"Apply ggml_{op.lower()} to {site}.", site.detail(op, unnumbered(name), eps)
    return Change(Kind.MISSING_OP, edits, text, fix, detail=detail)


def _capped(site: Site, cap: float) -> Change:
    text = f"{site} lacks a soft cap; {literal(cap)} × tanh(x / {literal(cap)})"
    edits = site.edits(lambda x: cap * np.tanh(x / cap))
    fix, setting = "Add the soft cap.", Setting(SOFT_CAP, None, cap)
    return Change(Kind.MISSING_OP, edits, text, fix, detail=site.detail(cap), setting=setting)


def _clamped(sites: list[Site], bound: float) -> Change:
    text = f"{sites[0]} lacks a CLAMP; one to ±{literal(bound)}"
    edits = {n: e for site in sites for n, e in site.edits(np.clip, -bound, bound).items()}
    fix, setting = f"Apply ggml_clamp to {sites[0]}.", Setting(BOUND, None, bound)
    return Change(Kind.MISSING_OP, edits, text, fix, detail=sites[0].detail(), setting=setting)
