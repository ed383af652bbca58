"""DeepSeek V4's hyper-connections: several residual streams, mixed before and after each block."""

from typing import Any

from ggnb.ops._family import Layout, Namespace, Tensor, declare
from ggnb.ops._math import sigmoid, softmax
from ggnb.ops._params import BOOL, F32, Int, Param
from ggnb.ops._rules import floats, has_ne, result

__all__ = ["dsv4_hc_comb", "dsv4_hc_post", "dsv4_hc_pre"]

_STREAMS = 4  # the only number that ggml's DSV4_HC_COMB takes
_MIXES = (2 + _STREAMS) * _STREAMS


def _comb_shape(mixes: Tensor, scale: Tensor, base: Tensor, **_: Any) -> Layout:
    floats(mixes, scale, base)
    has_ne(mixes, "mixes", _MIXES, mixes.ne[1])
    has_ne(scale, "scale", max(scale.ne[0], 3))
    has_ne(base, "base", _MIXES)
    return result("f32", _STREAMS, _STREAMS, mixes.ne[1])


@declare(_comb_shape, params=[Param("eps", 0, F32), Param("n_iter", 1, Int(1, 10_000))])
def DSV4_HC_COMB(
    xp: Namespace, node: Tensor, mixes: Any, scale: Any, base: Any, *, eps: float, n_iter: int
) -> Any:
    def balanced(x: Any, axis: int) -> Any:
        return x / (x.sum(axis, keepdims=True) + eps)

    logits = (mixes * scale[0, 0, 0, 2] + base)[..., 2 * _STREAMS :]
    comb = balanced(softmax(xp, logits.reshape(-1, _STREAMS, _STREAMS)) + eps, -2)
    if n_iter == 1:
        return comb
    rounds = (xp.arange(n_iter - 1),)
    return xp.scan(lambda x, _: (balanced(balanced(x, -1), -2), 0), comb, rounds)[0]


def dsv4_hc_comb(mixes: Tensor, scale: Tensor, base: Tensor, *, eps: float, n_iter: int) -> Tensor:
    """For each token, a 4 × 4 softmax of (scale[2] · mixes + base)[8:], after Sinkhorn rounds."""
    return DSV4_HC_COMB(mixes, scale, base, eps=eps, n_iter=n_iter)


def _pre_shape(x: Tensor, weights: Tensor, *, scale: float, gated: bool) -> Layout:
    floats(x, weights)
    has_ne(x, "the streams", *x.ne[:3])
    has_ne(weights, "the weights", *(x.ne if gated else x.ne[1:]))
    return result("f32", x.ne[0], x.ne[2])


@declare(_pre_shape, params=[Param("scale", 0, F32, 1.0), Param("gated", 1, BOOL, False)])
def DSV4_HC_PRE(
    xp: Namespace, node: Tensor, x: Any, weights: Any, *, scale: float, gated: bool
) -> Any:
    return scale * (x * (sigmoid(xp, weights) if gated else weights[0, ..., None])).sum(2)


def dsv4_hc_pre(x: Tensor, weights: Tensor, *, scale: float = 1.0, gated: bool = False) -> Tensor:
    """scale · the weighted sum of the streams x: (width, streams, tokens).

    weights: (streams, tokens); or, if `gated`, logits shaped like `x`, which go through a sigmoid.
    """
    return DSV4_HC_PRE(x, weights, scale=scale, gated=gated)


def _post_shape(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None = None) -> Layout:
    floats(x, residual, post, comb)
    (width, tokens), streams = x.ne[:2], residual.ne[1]
    has_ne(x, "x", width, tokens)
    has_ne(residual, "the residual", width, streams, tokens)
    has_ne(post, "post", streams, tokens)
    has_ne(comb, "comb", streams, streams, tokens)
    return result("f32", *residual.ne)


@declare(_post_shape)
def DSV4_HC_POST(xp: Namespace, node: Tensor, x: Any, residual: Any, post: Any, comb: Any) -> Any:
    mixed = residual if comb is None else xp.matmul(comb.mT, residual)
    return x[0, :, :, None] * post[0, ..., None] + mixed


def dsv4_hc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None = None) -> Tensor:
    """New streams: post · x, plus the `residual` streams, mixed by `comb` if it is given."""
    return DSV4_HC_POST(x, residual, post, comb)
