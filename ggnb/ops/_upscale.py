"""Resampling. Coordinates are worked out in f32, because that decides which pixels ggml reads."""

from typing import Any

import numpy as np

from ggnb.ops._family import Array, Four, Layout, Namespace, Tensor, building, declare
from ggnb.ops._params import BOOL, POSITIVE, RESULT_NE, Enum, Ne, Param
from ggnb.ops._rules import floats, need, result
from ggnb.ops._traits import CANCELS_PIXELS

__all__ = ["interpolate", "upscale"]

_FLAGS = [
    Param("mode", 0, Enum(nearest=0, bilinear=1, bicubic=2), "nearest", bits=range(8)),
    Param("align_corners", 0, BOOL, False, bits=range(8, 9)),
    Param("antialias", 0, BOOL, False, bits=range(9, 10)),
]


def _shape(a: Tensor, *, ne: Four, mode: str, align_corners: bool, antialias: bool) -> Layout:
    floats(a)
    need(a.layout.size or 0 in ne, "there must be something to resample", a)
    need(mode == "bilinear" or not antialias, "antialias is only for mode 'bilinear'")
    return result(a.type, *ne)


def _cubic(distance: Array) -> Any:
    """Keys' kernel with a = −0.75, as in PyTorch."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return np.where(distance <= 1, near, -0.75 * (((distance - 5) * distance + 8) * distance - 4))


def _taps(old: int, new: int, mode: str, align_corners: bool, antialias: bool) -> tuple[Any, Any]:
    """(new, taps) each: the pixels that make each new one along an axis, and their weights."""
    inset = int(align_corners and min(old, new) > 1)
    factor = np.float32(new - inset) / np.float32(old - inset)
    half = np.float32(0 if align_corners else 0.5)
    pixels = np.arange(new, dtype=np.float32)[:, None]
    if mode == "nearest":
        return np.minimum((pixels / factor).astype(int), old - 1), np.ones((new, 1))
    centre = (pixels + half) / factor
    if antialias:
        reach = max(np.float32(1), 1 / factor)
        first = np.maximum((centre - reach + half).astype(int), 0)
        end = np.minimum((centre + reach + half).astype(int), old)
        index = first + np.arange(max((end - first).max(), 1))
        weights = np.maximum(1 - np.abs(index - centre + half) / reach, 0) * (index < end)
        total = weights.sum(-1, keepdims=True)
        return np.minimum(index, old - 1), weights / np.where(total > 0, total, 1)
    centre = centre - half
    index = np.floor(centre).astype(int) + np.array([0, 1] if mode == "bilinear" else [-1, 0, 1, 2])
    distance = np.abs(index - centre)
    return np.clip(index, 0, old - 1), 1 - distance if mode == "bilinear" else _cubic(distance)


@declare(_shape, params=[RESULT_NE, *_FLAGS], traits=[CANCELS_PIXELS])
def UPSCALE(xp: Namespace, node: Tensor, a: Any, *, ne: Four, **p: Any) -> Any:
    for axis, new in enumerate(ne):
        how = p if axis < 2 else {"mode": "nearest", "align_corners": False, "antialias": False}
        index, weights = _taps(a.shape[3 - axis], new, **how)
        weights = xp.asarray(weights.reshape(*weights.shape, *[1] * axis), xp.float)
        a = (xp.take(a, index, 3 - axis) * weights).sum(4 - axis)
    return a


def interpolate(
    a: Tensor,
    ne: Ne,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    """Resample to `ne`: "nearest", "bilinear" or "bicubic" on axes 0 and 1, nearest on the rest."""
    return UPSCALE(a, ne=ne, mode=mode, align_corners=align_corners, antialias=antialias)


def upscale(a: Tensor, scale_factor: int, *, mode: str = "nearest") -> Tensor:
    """`interpolate` to a whole multiple of axes 0 and 1."""
    with building("upscale", a):
        factor = Param("scale_factor", None, POSITIVE).checked(scale_factor)
        return interpolate(a, (a.ne[0] * factor, a.ne[1] * factor, *a.ne[2:]), mode=mode)
