"""Sliding windows in any number of dimensions, for convolution and pooling."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ggnb._core import Tensor
from ggnb.ops._namespace import Namespace
from ggnb.ops._params import Int, Param
from ggnb.ops._rules import need

EXTENT = Int(0, 2**20)  # of a stride, a padding, a dilation or a pooling window
STRIDE = Int(1, EXTENT.high)


class Slide(NamedTuple):
    """How a window moves along one axis: tap j of place i reads i·stride + j·dilation − pad."""

    taps: int
    stride: int = 1
    pad: int = 0
    dilation: int = 1
    overhangs: bool = False  # a window that is too long by less than a stride still has one place

    def places(self, length: int) -> int:
        room = length + 2 * self.pad - (self.dilation * (self.taps - 1) + 1)
        if self.overhangs and length and -self.stride < room < 0:
            return 1
        return max(room // self.stride + 1, 0)


def slide_params(rank: int) -> list[Param]:
    """s0, s1, …, p0, p1, …, d0, d1, …, in the first slots."""
    names = [f"{letter}{axis}" for letter in "spd" for axis in range(rank)]
    return [Param(name, slot, EXTENT, int(name[0] != "p")) for slot, name in enumerate(names)]


def slides(taps: Sequence[int], params: Mapping[str, Any]) -> list[Slide]:
    """One for each axis, in the order of `ne`."""
    is_convolution = "d0" in params  # whose places ggml counts by dividing towards 0
    return [
        Slide(n, params[f"s{axis}"], params[f"p{axis}"], params.get(f"d{axis}", 1), is_convolution)
        for axis, n in enumerate(taps)
    ]


def checked_places(axes: Sequence[Slide], ne: Sequence[int], *shown: Tensor) -> list[int]:
    """How many places the window has along each axis of a tensor with `ne`."""
    need(all(s.taps * s.stride * s.dilation for s in axes), "no window or step can be 0", *shown)
    places = [slide.places(n) for slide, n in zip(axes, ne, strict=False)]
    fits = all(count or not n for count, n in zip(places, ne, strict=False))
    need(fits, "the window must fit in the padded input", *shown)
    return places


def _cells(xp: Namespace, axes: Sequence[Slide], ne: Sequence[int], places: Sequence[int]) -> Any:
    """(*places, *taps) in NumPy's order: the flat index of each tap, or one past the end."""
    flat, inside, step, rank = 0, True, 1, len(axes)
    for axis, (slide, n, count) in enumerate(zip(axes, ne, places, strict=True)):
        starts = xp.arange(count).reshape(-1, *[1] * (rank + axis)) * slide.stride - slide.pad
        index = starts + xp.arange(slide.taps).reshape(-1, *[1] * axis) * slide.dilation
        flat, inside, step = flat + index * step, inside & (index >= 0) & (index < n), step * n
    return xp.where(inside, flat, step)


def gathered(xp: Namespace, x: Any, axes: Sequence[Slide], fill: float = 0) -> Any:
    """(…, *lengths) as (…, places, taps), both flattened. Padding reads as `fill`."""
    lead, ne = x.shape[: -len(axes)], x.shape[::-1][: len(axes)]
    places = [slide.places(n) for slide, n in zip(axes, ne, strict=True)]
    beyond = xp.full((*lead, 1), fill, x.dtype)
    flat = xp.concatenate([x.reshape(*lead, math.prod(ne)), beyond], -1)
    return flat[..., _cells(xp, axes, ne, places).reshape(math.prod(places), -1)]


def scattered(
    xp: Namespace, windows: Any, axes: Sequence[Slide], ne: Sequence[int], places: Sequence[int]
) -> Any:
    """The transpose of `gathered`: (…, places, taps) summed into (…, all the cells of `ne`)."""
    into = xp.zeros((*windows.shape[:-2], math.prod(ne) + 1), xp.float)
    if windows.size:
        cells = _cells(xp, axes, ne, places).reshape(windows.shape[-2:])
        into = xp.scatter_rows(into, (..., cells), windows, add=True)
    return into[..., :-1]


def columns(xp: Namespace, x: Any, axes: Sequence[Slide]) -> Any:
    """(batch, channels, *lengths) as (batch, places, channels · taps)."""
    batch, channels, places, taps = (windows := gathered(xp, x, axes)).shape
    return windows.swapaxes(1, 2).reshape(batch, places, channels * taps)
