"""Pooling, with windows k, strides s and padding p."""

import math
from typing import Any

import numpy as np

from ggnb.ops._family import Layout, Namespace, Op, Tensor, declare
from ggnb.ops._params import Enum, Param
from ggnb.ops._rules import floats, has_ne, need, result
from ggnb.ops._sliding import EXTENT, Slide, checked_places, gathered, scattered, slides

__all__ = ["pool_1d", "pool_2d", "pool_2d_back"]

_LOWEST = float(np.finfo(np.float32).min)  # where ggml starts its search for a maximum


def _params(*names: str) -> list[Param]:
    sizes = (Param(name, slot, EXTENT) for slot, name in enumerate(names, 1))
    return [Param("op", 0, Enum(max=0, avg=1)), *sizes]


def _axes(p: dict[str, Any]) -> list[Slide]:
    return slides([p[name] for name in ("k0", "k1") if name in p], p)


def _shape(a: Tensor, **p: Any) -> Layout:
    floats(a)
    axes = _axes(p)
    need(math.prod(slide.taps for slide in axes) <= 2**24, "a window has at most 2^24 cells")
    return result("f32", *checked_places(axes, a.ne, a), *a.ne[len(axes) :])


def _pool(xp: Namespace, node: Tensor, a: Any, **p: Any) -> Any:
    axes = _axes(p)
    if p["op"] == "max":
        return xp.maximum(gathered(xp, a, axes, _LOWEST).max(-1), _LOWEST)
    windows = gathered(xp, a, axes)
    if node.op == "POOL_2D":
        return windows.mean(-1)
    counts = gathered(xp, xp.ones(a.shape[3], xp.float), axes).sum(-1)
    return windows.sum(-1) / xp.maximum(counts, 1)


def _back_shape(a: Tensor, af: Tensor, **p: Any) -> Layout:
    floats(a)
    has_ne(a, "the gradient", *_shape(af, **p).ne)
    return result("f32", *af.ne)


_PARAMS_2D = _params("k0", "k1", "s0", "s1", "p0", "p1")


@declare(_back_shape, params=_PARAMS_2D)
def POOL_2D_BACK(xp: Namespace, node: Tensor, grad: Any, x: Any, **p: Any) -> Any:
    axes, taps = _axes(p), p["k0"] * p["k1"]
    shares = xp.full(taps, 1 / taps, xp.float)
    if p["op"] == "max":
        shares = xp.arange(taps) == gathered(xp, x, axes, -np.inf).argmax(-1, keepdims=True)
    column = grad.reshape(*grad.shape[:2], -1, 1)
    windows = xp.where(shares != 0, column * shares, 0)
    return scattered(xp, windows, axes, node.ne[:2], grad.shape[:1:-1])


def _gradient(node: Tensor, grad: Tensor) -> list[Tensor]:
    return [POOL_2D_BACK(grad, node.src[0], **node.params)]


POOL_1D = Op("POOL_1D", _shape, _pool, params=_params("k0", "s0", "p0"))
POOL_2D = Op("POOL_2D", _shape, _pool, params=_PARAMS_2D, gradient=_gradient)


def pool_1d(a: Tensor, op: str, *, k0: int, s0: int, p0: int = 0) -> Tensor:
    """The "max" or "avg" of each window along the rows. Padding is left out of an average."""
    return POOL_1D(a, op=op, k0=k0, s0=s0, p0=p0)


def pool_2d(
    a: Tensor, op: str, *, k0: int, k1: int, s0: int, s1: int, p0: int = 0, p1: int = 0
) -> Tensor:
    """The "max" or "avg" of each window on axes 0 and 1. Padding counts as 0 in an average."""
    return POOL_2D(a, op=op, k0=k0, k1=k1, s0=s0, s1=s1, p0=p0, p1=p1)


def pool_2d_back(
    a: Tensor, af: Tensor, op: str, *, k0: int, k1: int, s0: int, s1: int, p0: int = 0, p1: int = 0
) -> Tensor:
    """The gradient `a`, taken back through pool_2d(af)."""
    return POOL_2D_BACK(a, af, op=op, k0=k0, k1=k1, s0=s0, s1=s1, p0=p0, p1=p1)
