"""Mamba's state-space ops."""

from typing import Any

from ggnb.ops._family import Layout, Namespace, Tensor, declare
from ggnb.ops._math import softplus
from ggnb.ops._recurrence import SNAPSHOTS, missing_snapshots, recur
from ggnb.ops._rules import floats, has_ne, indices, need, result
from ggnb.ops._traits import RECURRENCE, TENSOR_CORES

__all__ = ["ssm_conv", "ssm_scan"]


def _conv_shape(sx: Tensor, c: Tensor) -> Layout:
    floats(sx, c)
    has_ne(c, "the kernels", max(c.ne[0], 1), sx.ne[1])
    tokens = sx.ne[0] - c.ne[0] + 1
    need(tokens >= 0 and sx.ne[3] == 1, "sx needs ne (width − 1 + tokens, channels, seqs)", sx, c)
    return result("f32", sx.ne[1], tokens, sx.ne[2])


@declare(_conv_shape)
def SSM_CONV(xp: Namespace, node: Tensor, sx: Any, c: Any) -> Any:
    windows = sx[0][..., xp.arange(node.ne[1])[:, None] + xp.arange(c.shape[3])]
    return (windows * c[0, 0, :, None]).sum(-1).mT


def ssm_conv(sx: Tensor, c: Tensor) -> Tensor:
    """Slide each channel's kernel along its row.

    sx: (width − 1 + tokens, channels, seqs). c: (width, channels). Gives (channels, tokens, seqs).
    """
    return SSM_CONV(sx, c)


def _scan_shape(
    s: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, ids: Tensor, *, K: int
) -> Layout:
    floats(s, x, dt, A, B, C)
    indices(ids)
    size, groups, (dim, heads, tokens, seqs) = s.ne[0], B.ne[1], x.ne
    has_ne(s, "the states", size, dim, heads, s.ne[3])
    has_ne(dt, "dt", heads, tokens, seqs)
    has_ne(A, "A", 1 if A.ne[0] == 1 else size, heads)
    has_ne(B, "B", size, groups, tokens, seqs)
    has_ne(C, "C", *B.ne)
    has_ne(ids, "ids", seqs)
    need(groups and heads % groups == 0, "the groups of B must share the heads evenly", B, x)
    return result("f32", x.layout.size + K * size * dim * heads * seqs)


def _unwritten(node: Any) -> slice:
    x = node.src[1]
    return missing_snapshots(x.layout.size, node.layout.size, x.ne[2], node.params["K"])


@declare(
    _scan_shape,
    params=[SNAPSHOTS],
    indices=lambda node: {6: node.src[0].ne[3]},
    partly_read=(0,),
    unwritten=_unwritten,
    traits=[RECURRENCE, TENSOR_CORES],
    upgrade=lambda params, layout, src: {"K": params.get("K") or 1},
)
def SSM_SCAN(
    xp: Namespace, node: Tensor, s: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, ids: Any, K: int
) -> Any:
    def step(state: Any, x: Any, dt: Any, *grouped: Any) -> tuple[Any, Any]:
        B, C = (xp.repeat(g, x.shape[1] // g.shape[1], 1)[:, :, None] for g in grouped)
        state = state * xp.exp(dt * A[0, 0])[:, :, None] + B * (x * dt)[..., None]
        return state, (state * C).sum(-1)

    return recur(xp, step, s[ids[0, 0, 0]], (x, softplus(xp, dt[0, ..., None]), B, C), K)


def ssm_scan(
    s: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, ids: Tensor, *, K: int = 1
) -> Tensor:
    """For each token, with Δ = softplus(dt): s ← s · exp(ΔA) + Δx ⊗ B, and y = s · C.

    s: (state, dim, heads, slots), of which `ids` picks one for each sequence.
    x: (dim, heads, tokens, seqs). dt: (heads, tokens, seqs). A: (state or 1, heads).
    B, C: (state, groups, tokens, seqs). Gives y, then the last `K` states, newest first.
    """
    return SSM_SCAN(s, x, dt, A, B, C, ids, K=K)
