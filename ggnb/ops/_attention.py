"""Fused attention."""

from typing import Any

import numpy as np

from ggnb.ops._family import Layout, Namespace, Packed, Tensor, declare
from ggnb.ops._math import panels
from ggnb.ops._matmul import PRECISION, grouped, ungrouped
from ggnb.ops._params import COUNT, F32, Param
from ggnb.ops._rules import divides, floats, has_ne, indices, need, result, weights
from ggnb.ops._softmax import SCALING, check_masking, mask_term, powers
from ggnb.ops._traits import FLASH_ATTENTION

__all__ = ["flash_attn_ext"]

_SCORES = 2**24  # With more scores than this, the queries are taken in turns.
_LOWEST = float(np.finfo(np.float32).min)


def _shape(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_rows: Tensor | None = None,
    **p: Any,
) -> Layout:
    floats(q)
    weights(k, v)
    indices(kv_rows)
    need(q.ne[0] == k.ne[0], "queries and keys must be equally long", q, k)
    need(k.ne[1] == v.ne[1], "there must be one value for each key", k, v)
    for shared in (k, v):
        rule = "along axes 2 and 3, q must be a multiple of k and of v"
        need(divides(shared.ne[2:], q.ne[2:]), rule, q, shared)
    if kv_rows:
        has_ne(kv_rows, "kv_rows", kv_rows.ne[0], q.ne[3])
        need(mask, "kv_rows needs a mask")
        need(k.ne[1] and k.ne[3] == v.ne[3] == 1, "kv_rows picks from one set of rows", k, v)
    check_masking(q, kv_rows.ne[0] if kv_rows else k.ne[1], mask, sinks, p["max_bias"])
    return result("f32", v.ne[0], q.ne[2], q.ne[1], q.ne[3])


def _mix(xp: Namespace, shares: Any, v: Any) -> Any:
    return ungrouped(xp.matmul(grouped(shares, v.shape[:2]), v), shares.shape)


def _mix_visible(xp: Namespace, shares: Any, v: Any, visible: Any) -> Any:
    """`_mix`, where a value that is not finite reaches only the queries that can see it."""
    seen = xp.broadcast_to(visible, shares.shape).astype(xp.float)
    out = _mix(xp, shares, xp.where(xp.isfinite(v), v, 0))
    for infinity in (np.inf, -np.inf):  # A NaN counts as both.
        hit = _mix(xp, seen, (xp.isnan(v) | (v == infinity)).astype(xp.float)) > 0
        out = xp.where(hit, out + infinity, out)
    return out


def _attend(
    xp: Namespace, q: Any, k: Packed, v: Any, term: Any, sinks: Any, scale: float, cap: float
) -> Any:
    scores = ungrouped(xp.weigh(grouped(q, k.data.shape[:2]), k), q.shape) * scale
    if cap:
        scores = cap * xp.tanh(scores / cap)
    visible = term != -np.inf
    shares, total = powers(xp, xp.where(visible, scores + term, -np.inf), sinks, _LOWEST)
    mixed = xp.cond(
        xp.isfinite(v).all(),
        lambda: _mix(xp, shares, v),
        lambda: _mix_visible(xp, shares, v, visible),
    )
    return mixed / xp.where(total == 0, 1, total)


@declare(
    _shape,
    params=[
        *SCALING,
        Param("logit_softcap", 2, F32, 0.0),
        Param("prec", 3, PRECISION, None),
        Param("n_kv_max", 4, COUNT, 0),
    ],
    packed=(1, 2),
    partly_read=(3,),
    indices=lambda node: {5: node.src[1].ne[1]} if any(node.src[5:]) else {},
    lowest_index=-(2**31),
    traits=[FLASH_ATTENTION],
)
def FLASH_ATTN_EXT(
    xp: Namespace,
    node: Tensor,
    q: Any,
    k: Packed,
    v: Packed,
    mask: Any,
    sinks: Any,
    kv_rows: Any,
    **p: Any,
) -> Any:
    if kv_rows is not None:
        rows = xp.maximum(kv_rows[0, 0], 0)
        k, v = (Packed(x.type, x.data[0][:, rows].swapaxes(0, 1)) for x in (k, v))
    values = xp.decode(v)
    tokens, cells = q.shape[2], values.shape[2]
    if not cells:
        return xp.zeros(node.ne[::-1], xp.float)
    if mask is None:
        mask = xp.zeros((1, 1, tokens, 1), xp.float)

    def step(_: None, part: Any) -> tuple[None, Any]:
        term = mask_term(xp, part[1], part[0].shape, p["max_bias"])
        if kv_rows is not None:
            term = xp.where(kv_rows[0, 0, :, None, None] < 0, -np.inf, term)
        out = _attend(xp, part[0], k, values, term, sinks, p["scale"], p["logit_softcap"])
        return None, out.swapaxes(1, 2)

    height = max(_SCORES // (q.shape[0] * q.shape[1] * cells), 1)
    if tokens <= height:
        return step(None, (q, mask))[1]
    out = xp.scan(step, None, tuple(panels(xp, x[:, :, :tokens], height) for x in (q, mask)))[1]
    return out.swapaxes(0, 1).reshape(q.shape[0], -1, *out.shape[3:])[:, :tokens]


def flash_attn_ext(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    max_bias: float = 0.0,
    logit_softcap: float = 0.0,
    sinks: Tensor | None = None,
    kv_rows: Tensor | None = None,
    prec: str | None = None,
    n_kv_max: int = 0,
) -> Tensor:
    """softmax(scale · q·k + slope · mask) · v. Cells whose mask is −inf are not read.

    q: (d, tokens, heads). k: (d, cells, kv heads). v: (dv, cells, kv heads). mask: (cells, tokens).
    The result is (dv, heads, tokens). `max_bias` and `sinks` are as for `soft_max`.
    logit_softcap: other than 0, a score s becomes cap · tanh(s / cap) before the mask is added.
    kv_rows: (cells, ne3), the row of k and v for each column of the mask; negative for none.
    """
    params = {"max_bias": max_bias, "logit_softcap": logit_softcap, "n_kv_max": n_kv_max}
    return FLASH_ATTN_EXT(q, k, v, mask, sinks, kv_rows, scale=scale, prec=prec, **params)
