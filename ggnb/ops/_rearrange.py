"""Ops that only move elements: joining, padding and rolling."""

from collections.abc import Mapping
from typing import Any

from ggnb.ops._family import Layout, Namespace, Packed, Tensor, declare
from ggnb.ops._params import BOOL, COUNT, I32, Int, Param
from ggnb.ops._rules import floats, like, need, plain, result, typed
from ggnb.ops._traits import MOVE

__all__ = ["concat", "pad", "pad_reflect_1d", "roll"]


def _concat_shape(a: Tensor, b: Tensor, *, dim: int) -> Layout:
    typed([a.type], b)
    rest = [axis for axis in range(4) if axis != dim]
    need(all(a.ne[i] == b.ne[i] for i in rest), f"only axis {dim} may differ in length", a, b)
    return result(a.type, *(n + b.ne[dim] if axis == dim else n for axis, n in enumerate(a.ne)))


@declare(_concat_shape, params=[Param("dim", 0, Int(0, 3))], packed=(0, 1), traits=[MOVE])
def CONCAT(xp: Namespace, node: Tensor, a: Packed, b: Packed, *, dim: int) -> Packed:
    return Packed(a.type, xp.concatenate([a.data, b.data], 3 - dim))


def concat(a: Tensor, b: Tensor, dim: int) -> Tensor:
    """`a`, then `b`, along axis `dim` of `ne`."""
    return CONCAT(a, b, dim=dim)


_SIDES = [f"{side}p{axis}" for axis in range(4) for side in "lr"]
_WIDTHS = [Param(name, slot, I32, 0) for slot, name in enumerate(_SIDES)]
_CIRCULAR = Param("circular", 8, BOOL, False)


def _pad_shape(a: Tensor, *, circular: bool, **sides: int) -> Layout:
    floats(a)
    ne = [n + sides[f"lp{axis}"] + sides[f"rp{axis}"] for axis, n in enumerate(a.ne)]
    need(min(ne) >= 0, "negative padding cannot remove more than there is", a)
    need(not circular or a.layout.size or 0 in ne, "circular padding needs elements", a)
    return result(a.type, *ne)


def _implicit_padding(params: Mapping[str, Any], layout: Layout, src: Any) -> dict[str, int]:
    """Until September 2025, ggml padded only on the right and kept no parameters."""
    if any(params.values()):
        return {}
    return {f"rp{axis}": layout.ne[axis] - src[0].ne[axis] for axis in range(4)}


@declare(_pad_shape, params=[*_WIDTHS, _CIRCULAR], upgrade=_implicit_padding, traits=[MOVE])
def PAD(xp: Namespace, node: Tensor, a: Any, *, circular: bool, **sides: int) -> Any:
    if not a.size:
        return xp.zeros(node.ne[::-1], xp.float)
    for axis, length in enumerate(node.ne):
        left, right, n = sides[f"lp{axis}"], sides[f"rp{axis}"], a.shape[3 - axis]
        if left or right:
            index = xp.arange(length) - left
            a = xp.take(a, index % n, 3 - axis)
            inside = (index >= 0) & (index < n)
            a = a if circular else xp.where(inside.reshape(-1, *[1] * axis), a, 0)
    return a


def pad(
    a: Tensor,
    *,
    lp0: int = 0,
    rp0: int = 0,
    lp1: int = 0,
    rp1: int = 0,
    lp2: int = 0,
    rp2: int = 0,
    lp3: int = 0,
    rp3: int = 0,
    circular: bool = False,
) -> Tensor:
    """Add `lp<i>` zeros before and `rp<i>` after axis i, or wrap around if `circular`."""
    sides = dict(zip(_SIDES, (lp0, rp0, lp1, rp1, lp2, rp2, lp3, rp3), strict=True))
    return PAD(a, **sides, circular=circular)


def _reflect_shape(a: Tensor, *, p0: int, p1: int) -> Layout:
    floats(a)
    need(max(p0, p1) < a.ne[0], f"rows must be longer than the padding, {p0} and {p1}", a)
    return result(a.type, a.ne[0] + p0 + p1, *a.ne[1:])


@declare(_reflect_shape, params=[Param("p0", 0, COUNT), Param("p1", 1, COUNT)], traits=[MOVE])
def PAD_REFLECT_1D(xp: Namespace, node: Tensor, a: Any, *, p0: int, p1: int) -> Any:
    return xp.pad(a, [(0, 0)] * 3 + [(p0, p1)], mode="reflect")


def pad_reflect_1d(a: Tensor, p0: int, p1: int) -> Tensor:
    """Extend each row by `p0` elements before and `p1` after, mirrored about its ends."""
    return PAD_REFLECT_1D(a, p0=p0, p1=p1)


def _roll_shape(a: Tensor, **_: int) -> Layout:
    plain(a)
    return like(a)


@declare(_roll_shape, params=[Param(f"shift{i}", i, I32, 0) for i in range(4)], traits=[MOVE])
def ROLL(xp: Namespace, node: Tensor, a: Any, **shifts: int) -> Any:
    return xp.roll(a, tuple(shifts.values()), (3, 2, 1, 0))


def roll(a: Tensor, shift0: int = 0, shift1: int = 0, shift2: int = 0, shift3: int = 0) -> Tensor:
    """Move the elements `shift<i>` places up axis i, wrapping around."""
    return ROLL(a, shift0=shift0, shift1=shift1, shift2=shift2, shift3=shift3)
