"""Ops that make values rather than transform them."""

import math
from typing import Any

import numpy as np

from ggnb._core.layout import MAX_ELEMENTS, Layout
from ggnb.ops._family import Namespace, Packed, Tensor, declare
from ggnb.ops._math import padded
from ggnb.ops._params import COUNT, F32, POSITIVE, Param
from ggnb.ops._rules import elementwise, floats, has_ne, need, result
from ggnb.ops._traits import CANCELS_RESULTS, MAKES_MASK, MOVE

__all__ = ["arange", "fill", "timestep_embedding"]

_RANGE = [Param("start", 0, F32), Param("stop", 1, F32), Param("step", 2, F32)]
_TIMESTEP = [Param("dim", 0, COUNT), Param("max_period", 1, POSITIVE)]
_VALUE = Param("c", 0, F32)


@declare(elementwise, params=[_VALUE], packed=(0,), partly_read=(0,), traits=[MOVE, MAKES_MASK])
def FILL(xp: Namespace, node: Tensor, a: Packed, *, c: float) -> Any:
    return xp.full(node.ne[::-1], c, xp.float)


def fill(a: Tensor, c: float) -> Tensor:
    """A tensor like `a` with `c` everywhere."""
    return FILL(a, c=c)


def _arange_shape(*, start: float, stop: float, step: float) -> Layout:
    with np.errstate(all="ignore"):
        count = np.ceil((np.float32(stop) - np.float32(start)) / np.float32(step))
    need(0 <= count <= MAX_ELEMENTS, f"steps of {step} do not lead from {start} to {stop}")
    return result("f32", int(count))


@declare(_arange_shape, params=_RANGE, traits=[CANCELS_RESULTS])
def ARANGE(xp: Namespace, node: Tensor, *, start: float, stop: float, step: float) -> Any:
    return start + step * xp.arange(node.ne[0], dtype=xp.float)


def arange(start: float, stop: float, step: float = 1.0) -> Tensor:
    """start, start + step, … up to but without `stop`, in f32."""
    return ARANGE(start=start, stop=stop, step=step)


def _timestep_shape(timesteps: Tensor, *, dim: int, max_period: int) -> Layout:
    floats(timesteps)
    has_ne(timesteps, "the timesteps", timesteps.ne[0])
    return result("f32", dim, timesteps.ne[0])


@declare(_timestep_shape, params=_TIMESTEP, traits=[CANCELS_RESULTS])
def TIMESTEP_EMBEDDING(
    xp: Namespace, node: Tensor, timesteps: Any, *, dim: int, max_period: int
) -> Any:
    half = dim // 2
    if not half:
        return xp.zeros(node.ne[::-1], xp.float)
    speeds = np.exp(-math.log(max_period) * np.arange(half) / half)
    angles = timesteps.reshape(-1, 1) * xp.asarray(speeds, xp.float)
    return padded(xp, xp.concatenate([xp.cos(angles), xp.sin(angles)], 1), 1, dim)


def timestep_embedding(timesteps: Tensor, dim: int, *, max_period: int = 10000) -> Tensor:
    """For each t, the cosines and then the sines of t · max_period^(−i / ⌊dim / 2⌋)."""
    return TIMESTEP_EMBEDDING(timesteps, dim=dim, max_period=max_period)
