"""Arithmetic, element by element, and the operators `+ - * /`."""

import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any

from ggnb._core import TYPES, Layout, four
from ggnb._core.tensor import OPERATORS, Tensor
from ggnb.ops import _rules as rules
from ggnb.ops._family import Domain, Namespace, Op, declare
from ggnb.ops._leaves import tensor
from ggnb.ops._math import tiled
from ggnb.ops._params import F32, Param, TypeName
from ggnb.ops._repeat import repeat, summed_to
from ggnb.ops._traits import BINARY, CARRIES_MASK, DIVISION, ELEMENTWISE, MOVE

__all__ = ["add", "add1", "clamp", "div", "mul", "scale", "sub"]

_BOUNDS = [Param("min", 0, F32), Param("max", 1, F32)]
_NUMBER = Param("the other operand", None, F32)


def _fits(b: Tensor, a: Tensor) -> bool:
    return 0 in a.ne or rules.divides(b.ne, a.ne)


def _broadcast_shape(a: Tensor, b: Tensor, *, type: str | None = None) -> Layout:
    rules.weights(a)
    rules.floats(b)
    if not _fits(b, a):
        hint = rules.axis_hint(b) if rules.divides(four(b.shape), a.ne) else ""
        hint = " Only the second operand is repeated." if _fits(a, b) else hint
        rules.need(False, "whole copies of the second operand must fill the first", a, b, hint=hint)
    rules.encodable(TYPES[type or a.type])
    rules.need(not TYPES[type or a.type].integer, f"the result cannot be {type}")
    return rules.result(type or a.type, *a.ne)


def _other_type(layout: Layout, src: Any) -> str | None:
    return None if layout.type == src[0].layout.type else layout.type.name


def _binary(
    name: str, apply: Callable[[Any, Any], Any], gradient: Callable[..., Any], **more: Any
) -> Op:
    def formula(xp: Namespace, node: Tensor, a: Any, b: Any, **_: Any) -> Any:
        return apply(a, tiled(xp, b, a.shape))

    def gradients(node: Any, grad: Tensor) -> list[Tensor]:
        first, second = gradient(grad, *node.src, node)
        return [first, summed_to(second, node.src[1])]

    params = [Param("type", None, TypeName(), None, recover=_other_type)]
    more.setdefault("traits", [BINARY])
    return Op(name, _broadcast_shape, formula, params=params, gradient=gradients, **more)


ADD = _binary("ADD", operator.add, lambda grad, a, b, y: (grad, grad))
SUB = _binary("SUB", operator.sub, lambda grad, a, b, y: (grad, -grad))
MUL = _binary("MUL", operator.mul, lambda grad, a, b, y: (mul(grad, b), mul(grad, a)))
DIV = _binary(
    "DIV",
    operator.truediv,
    lambda grad, a, b, y: (q := div(grad, b), -mul(q, y)),
    traits=[BINARY, DIVISION],
    domain=Domain(1, lambda x: x == 0, "division by zero"),
)


def add(a: Tensor, b: Tensor, *, type: str | None = None) -> Tensor:
    """a + b, with `b` repeated to the shape of `a`. The result has `type`, or that of `a`."""
    return ADD(a, b, type=type)


def sub(a: Tensor, b: Tensor) -> Tensor:
    """a − b, with `b` repeated to the shape of `a`."""
    return SUB(a, b)


def mul(a: Tensor, b: Tensor) -> Tensor:
    """a · b, with `b` repeated to the shape of `a`."""
    return MUL(a, b)


def div(a: Tensor, b: Tensor) -> Tensor:
    """a / b, with `b` repeated to the shape of `a`."""
    return DIV(a, b)


def _add1_shape(a: Tensor, b: Tensor) -> Layout:
    rules.need(b.layout.size == 1, "the second operand must be one number", b)
    return _broadcast_shape(a, b)


ADD1 = Op("ADD1", _add1_shape, ADD.formula, gradient=ADD.gradient, traits=[BINARY])


def add1(a: Tensor, b: Tensor) -> Tensor:
    """a + b for a `b` of one element. ggml 1.0 dropped it."""
    return ADD1(a, b)


SCALE = Op(
    "SCALE",
    rules.elementwise,
    lambda xp, node, a, s, bias: a * s + bias if bias else a * s,
    params=[Param("s", 0, F32), Param("bias", 1, F32, 0.0)],
    gradient=lambda node, grad: [scale(grad, node.params["s"])],
    traits=[ELEMENTWISE, CARRIES_MASK],
)


def scale(a: Tensor, s: float, *, bias: float = 0.0) -> Tensor:
    """s · a + bias."""
    return SCALE(a, s=s, bias=bias)


@declare(rules.elementwise, params=_BOUNDS, traits=[MOVE, ELEMENTWISE])
def CLAMP(xp: Namespace, node: Tensor, a: Any, *, min: float, max: float) -> Any:
    capped = xp.where(a < max, a, max)
    return xp.where(capped > min, capped, min)


def clamp(a: Tensor, min: float, max: float) -> Tensor:
    """`a` limited to [min, max]. As in ggml, NaN becomes `max`."""
    return CLAMP(a, min=min, max=max)


def _operate(op: Op, a: Any, b: Any) -> Tensor:
    """An operator: either side may be the smaller one, a number or an array."""
    if op in (ADD, MUL) and isinstance(a, numbers.Real):
        a, b = b, a
    if isinstance(b, numbers.Real) and op is not DIV:
        number = _NUMBER.checked(b)
        return scale(a, number) if op is MUL else scale(a, 1, bias=number if op is ADD else -number)
    if isinstance(a, numbers.Real) and op is SUB:
        return scale(b, -1, bias=_NUMBER.checked(a))
    a, b = (x if isinstance(x, Tensor) else tensor(x, type="f32") for x in (a, b))
    if a.ne != b.ne and rules.divides(a.ne, b.ne):
        return op(b, a) if op in (ADD, MUL) else op(repeat(a, b), b)
    return op(a, b)


for symbol, op in {"+": ADD, "-": SUB, "*": MUL, "/": DIV}.items():
    OPERATORS[symbol] = functools.partial(_operate, op)
