"""Normalisations."""

from typing import Any

from ggnb.ops import _traits as traits
from ggnb.ops._family import Namespace, Op, Tensor, declare
from ggnb.ops._params import F32, POSITIVE, Param
from ggnb.ops._rules import elementwise, pairwise

__all__ = ["group_norm", "l2_norm", "norm", "rms_norm", "rms_norm_back"]

_EPS = [Param("eps", 0, F32)]
_GROUPS_AND_EPS = [Param("n_groups", 0, POSITIVE), Param("eps", 1, F32)]


def _rms_norm(xp: Namespace, node: Tensor, a: Any, *, eps: float) -> Any:
    return a / xp.sqrt((a * a).mean(-1, keepdims=True) + eps)


RMS_NORM = Op(
    "RMS_NORM",
    elementwise,
    _rms_norm,
    params=_EPS,
    gradient=lambda node, grad: [rms_norm_back(grad, node.src[0], **node.params)],
    traits=[traits.ROW_NORM],
)


def rms_norm(a: Tensor, *, eps: float) -> Tensor:
    """a / √(mean(a²) + eps), row by row."""
    return RMS_NORM(a, eps=eps)


@declare(pairwise, params=_EPS)
def RMS_NORM_BACK(xp: Namespace, node: Tensor, grad: Any, x: Any, *, eps: float) -> Any:
    square = (x * x).mean(-1, keepdims=True) + eps
    return (grad - x * (x * grad).mean(-1, keepdims=True) / square) / xp.sqrt(square)


def rms_norm_back(a: Tensor, b: Tensor, *, eps: float) -> Tensor:
    """The gradient `a`, taken back through rms_norm(b)."""
    return RMS_NORM_BACK(a, b, eps=eps)


def _norm(xp: Namespace, node: Tensor, a: Any, *, eps: float) -> Any:
    return _rms_norm(xp, node, a - a.mean(-1, keepdims=True), eps=eps)


NORM = Op("NORM", elementwise, _norm, params=_EPS, traits=[traits.ROW_NORM])


def norm(a: Tensor, *, eps: float) -> Tensor:
    """(a − mean(a)) / √(variance(a) + eps), row by row."""
    return NORM(a, eps=eps)


@declare(elementwise, params=_EPS, traits=[traits.ROW_NORM])
def L2_NORM(xp: Namespace, node: Tensor, a: Any, *, eps: float) -> Any:
    def slope(square: Any) -> Any:  # at 0 it is `eps` that divides, so any finite slope will do
        return 0.5 / xp.sqrt(xp.where(square > 0, square, 1))

    length = xp.with_slope((a * a).sum(-1, keepdims=True), lambda square: xp.sqrt(square), slope)
    return a / xp.fmax(length, eps)


def l2_norm(a: Tensor, *, eps: float) -> Tensor:
    """a / max(√Σa², eps), row by row."""
    return L2_NORM(a, eps=eps)


@declare(elementwise, params=_GROUPS_AND_EPS, traits=[traits.NORM])
def GROUP_NORM(xp: Namespace, node: Tensor, a: Any, *, n_groups: int, eps: float) -> Any:
    batch, channels = a.shape[:2]
    size = -(-channels // n_groups)
    full = channels // size * size  # The channels after these make one smaller group.
    parts = [a[:, :full].reshape(batch, full // size, -1)]
    if full < channels:
        parts.append(a[:, full:].reshape(batch, 1, -1))
    return xp.concatenate([_norm(xp, node, p, eps=eps).reshape(batch, -1) for p in parts], 1)


def group_norm(a: Tensor, n_groups: int, *, eps: float) -> Tensor:
    """`norm` over axes 0 and 1 and each group of ⌈ne2 / n_groups⌉ channels."""
    return GROUP_NORM(a, n_groups=n_groups, eps=eps)
