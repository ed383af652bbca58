"""Softmax and cross-entropy."""

from typing import Any

import numpy as np

from ggnb.ops._family import Layout, Namespace, Tensor, declare
from ggnb.ops._math import softmax, tiled
from ggnb.ops._params import F32, Param
from ggnb.ops._rules import divides, floats, has_ne, like, need, pairwise, result
from ggnb.ops._traits import CANCELS_ONE, SOFTMAX

__all__ = ["cross_entropy_loss", "cross_entropy_loss_back", "soft_max", "soft_max_back"]

SCALING = [Param("scale", 0, F32, 1.0), Param("max_bias", 1, F32, 0.0)]


def check_masking(
    a: Tensor, cells: int, mask: Tensor | None, sinks: Tensor | None, max_bias: float
) -> None:
    """The rules for scores with ne (cells, *a.ne[1:])."""
    floats(mask, sinks)
    has_ne(sinks, "sinks, one for each head,", a.ne[2])
    need(mask or not max_bias > 0, "max_bias scales the mask, so it needs one")
    if mask:
        fits = mask.ne[0] == cells and mask.ne[1] >= a.ne[1] and divides(mask.ne[2:], a.ne[2:])
        rule = f"the mask needs ne ({cells}, {a.ne[1]} or more) and must repeat along axes 2 and 3"
        need(fits, rule, mask, a)


def mask_term(xp: Namespace, mask: Any, shape: tuple[int, ...], max_bias: float) -> Any:
    """What a mask adds to scores of this shape: with ALiBi, each head has its own slope."""
    term = tiled(xp, mask[:, :, : shape[2]], (*shape[:3], mask.shape[3]))
    if not max_bias > 0:
        return term
    head, first = np.arange(shape[1]), 2 ** (shape[1].bit_length() - 1)
    steps = np.where(head < first, head + 1, head - first + 0.5)
    return term * xp.asarray(2.0 ** (-max_bias * steps / first), xp.float)[:, None, None]


def powers(xp: Namespace, scores: Any, sinks: Any, floor: float = -np.inf) -> tuple[Any, Any]:
    """The numerators and the denominator of a softmax, in which a sink takes its share."""
    top = xp.maximum(scores.max(-1, keepdims=True), floor)
    if sinks is None:
        numerators = xp.exp(scores - top)
        return numerators, numerators.sum(-1, keepdims=True)
    sinks = sinks.reshape(-1, 1, 1)
    top = xp.maximum(top, sinks)
    numerators = xp.exp(scores - top)
    return numerators, numerators.sum(-1, keepdims=True) + xp.exp(sinks - top)


def _shape(a: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None, **p: Any) -> Layout:
    floats(a)
    check_masking(a, a.ne[0], mask, sinks, p["max_bias"])
    return like(a)


@declare(
    _shape,
    params=SCALING,
    gradient=lambda node, grad: [soft_max_back(grad, node, scale=node.params["scale"])],
    partly_read=(1,),
    traits=[SOFTMAX],
)
def SOFT_MAX(xp: Namespace, node: Tensor, a: Any, mask: Any, sinks: Any, **p: float) -> Any:
    scores = a * p["scale"]
    if mask is not None:
        scores = scores + mask_term(xp, mask, a.shape, p["max_bias"])
    numerators, total = powers(xp, scores, sinks)
    return numerators / total


def soft_max(
    a: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    max_bias: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """softmax(scale · a + slope · mask) of each row. Heads lie along axis 2.

    max_bias: above 0, gives each head its ALiBi slope. sinks: one more logit for each head.
    """
    return SOFT_MAX(a, mask, sinks, scale=scale, max_bias=max_bias)


@declare(pairwise, params=SCALING)
def SOFT_MAX_BACK(xp: Namespace, node: Tensor, grad: Any, y: Any, **p: float) -> Any:
    return p["scale"] * y * (grad - (grad * y).sum(-1, keepdims=True))


def soft_max_back(a: Tensor, b: Tensor, *, scale: float = 1.0, max_bias: float = 0.0) -> Tensor:
    """The gradient `a`, taken back through the `soft_max` whose result is `b`."""
    return SOFT_MAX_BACK(a, b, scale=scale, max_bias=max_bias)


def _loss_shape(a: Tensor, b: Tensor) -> Layout:
    return result(pairwise(a, b).type.name, 1)


@declare(
    _loss_shape,
    gradient=lambda node, grad: [cross_entropy_loss_back(grad, *node.src)],
    traits=[CANCELS_ONE],
)
def CROSS_ENTROPY_LOSS(xp: Namespace, node: Tensor, logits: Any, labels: Any) -> Any:
    shifted = logits - logits.max(-1, keepdims=True, initial=-np.inf)
    logs = shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))
    return -(labels * logs).sum() / np.prod(logits.shape[:3]).item()


def cross_entropy_loss(a: Tensor, b: Tensor) -> Tensor:
    """The mean over rows of −Σ b · ln softmax(a). Each row of the labels `b` should sum to 1."""
    return CROSS_ENTROPY_LOSS(a, b)


def _loss_back_shape(a: Tensor, b: Tensor, c: Tensor) -> Layout:
    floats(a)
    has_ne(a, "the gradient", 1)
    return pairwise(b, c)


@declare(_loss_back_shape)
def CROSS_ENTROPY_LOSS_BACK(
    xp: Namespace, node: Tensor, grad: Any, logits: Any, labels: Any
) -> Any:
    return (softmax(xp, logits) - labels) * grad / (logits.size // logits.shape[3])


def cross_entropy_loss_back(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The gradient `a`, taken back through cross_entropy_loss(b, c) to the logits `b`."""
    return CROSS_ENTROPY_LOSS_BACK(a, b, c)
