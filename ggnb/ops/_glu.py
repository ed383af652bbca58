"""Gated linear units: an activation of one operand, or half of each row, times the other."""

from collections.abc import Callable
from typing import Any

from ggnb.ops import _unary
from ggnb.ops._family import Layout, Namespace, Op, Tensor
from ggnb.ops._math import sigmoid
from ggnb.ops._params import BOOL, F32, Param
from ggnb.ops._rearrange import concat, pad
from ggnb.ops._rules import floats, like, result, same_ne, typed
from ggnb.ops._traits import CANCELS_OPERANDS, F16_TABLE, GATED, OLD_F16_TABLE, Trait
from ggnb.ops._views import view

__all__ = ["geglu", "geglu_erf", "geglu_quick", "reglu", "swiglu", "swiglu_clamp", "swiglu_oai"]


def _shape(a: Tensor, b: Tensor | None = None, **_: Any) -> Layout:
    floats(a)
    typed([a.type], b)
    same_ne(a, b)
    return like(a) if b else result(a.type, a.ne[0] // 2, *a.ne[1:])


def _declare(
    name: str, number: int, gated: Callable[..., Any], *more: Trait, params: Any = (), **rest: Any
) -> Op:
    def formula(xp: Namespace, node: Tensor, a: Any, b: Any, **given: Any) -> Any:
        swapped, half = given.pop("swapped"), node.ne[0]
        if b is None:
            halves = a[..., :half], a[..., half : 2 * half]
            a, b = halves[::-1] if swapped else halves
        return gated(xp, node, a, b, **given)

    params, variant = [Param("swapped", 1, BOOL, False), *params], ("GLU", number)
    return Op(name, _shape, formula, params=params, traits=[GATED, *more], variant=variant, **rest)


def _gated_by(name: str, formula: _unary.Formula) -> Callable[..., Any]:
    return lambda xp, node, gate, up: _unary.looked_up(xp, node, name, formula, gate) * up


def _oai(xp: Namespace, node: Tensor, gate: Any, up: Any, alpha: float, limit: float) -> Any:
    gate = xp.minimum(gate, limit)
    return gate * sigmoid(xp, alpha * gate) * (xp.clip(up, -limit, limit) + 1)


def _clamped(xp: Namespace, node: Tensor, gate: Any, up: Any, limit: float) -> Any:
    return _unary.silu_formula(xp, xp.minimum(gate, limit)) * xp.clip(up, -limit, limit)


def _swiglu_gradient(node: Any, grad: Tensor) -> list[Tensor]:
    a, split = node.src[0], len(node.src) > 1
    order = -1 if node.params["swapped"] else 1
    starts = (0, node.ne[0] * a.nb[0])[::order]
    gate, up = node.src if split else (view(a, node.ne, nb=a.nb, offset=at) for at in starts)
    grads = [_unary.silu_back(grad * up, gate), grad * _unary.silu(gate)]
    if split:
        return grads
    both = concat(grads[::order][0], grads[::order][1], 0)
    return [pad(both, rp0=1) if a.ne[0] % 2 else both]


_LIMIT = Param("limit", 3, F32)

REGLU = _declare("REGLU", 0, lambda xp, node, gate, up: xp.where(gate > 0, gate * up, 0))
GEGLU = _declare("GEGLU", 1, _gated_by("gelu", _unary.gelu_formula), F16_TABLE, CANCELS_OPERANDS)
SWIGLU = _declare("SWIGLU", 2, _gated_by("silu", _unary.silu_formula), gradient=_swiglu_gradient)
SWIGLU_OAI = _declare("SWIGLU_OAI", 3, _oai, params=[Param("alpha", 2, F32), _LIMIT])
GEGLU_ERF = _declare(
    "GEGLU_ERF", 4, _gated_by("gelu_erf", _unary.gelu_erf_formula), CANCELS_OPERANDS
)
GEGLU_QUICK = _declare(
    "GEGLU_QUICK", 5, _gated_by("gelu_quick", _unary.gelu_quick_formula), OLD_F16_TABLE
)
SWIGLU_CLAMP = _declare("SWIGLU_CLAMP", 6, _clamped, params=[_LIMIT])


def swiglu(a: Tensor, b: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """silu(a) · b. Without `b`, the two are the halves of each row, in order unless `swapped`."""
    return SWIGLU(a, b, swapped=swapped)


def reglu(a: Tensor, b: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """relu(a) · b, with operands as for `swiglu`."""
    return REGLU(a, b, swapped=swapped)


def geglu(a: Tensor, b: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gelu(a) · b, with operands as for `swiglu`."""
    return GEGLU(a, b, swapped=swapped)


def geglu_erf(a: Tensor, b: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gelu_erf(a) · b, with operands as for `swiglu`."""
    return GEGLU_ERF(a, b, swapped=swapped)


def geglu_quick(a: Tensor, b: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gelu_quick(a) · b, with operands as for `swiglu`."""
    return GEGLU_QUICK(a, b, swapped=swapped)


def swiglu_oai(
    a: Tensor, b: Tensor | None = None, *, alpha: float, limit: float, swapped: bool = False
) -> Tensor:
    """g · sigmoid(alpha · g) · (u + 1), where g = min(a, limit) and u = clamp(b, ±limit)."""
    return SWIGLU_OAI(a, b, swapped=swapped, alpha=alpha, limit=limit)


def swiglu_clamp(
    a: Tensor, b: Tensor | None = None, *, limit: float, swapped: bool = False
) -> Tensor:
    """silu(min(a, limit)) · clamp(b, ±limit)."""
    return SWIGLU_CLAMP(a, b, swapped=swapped, limit=limit)
