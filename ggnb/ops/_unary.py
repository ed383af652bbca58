"""Functions of one element: ggml's unary ops, and the few that have op numbers of their own."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ggnb._core.blocks.bits import round_away
from ggnb.ops import _math
from ggnb.ops._family import Namespace, Tensor
from ggnb.ops._op import OPS, Domain, Op, building, declare
from ggnb.ops._params import F32, Param
from ggnb.ops._rules import elementwise, pairwise
from ggnb.ops._traits import (
    ACTIVATION,
    CANCELS_ONE,
    CANCELS_OPERANDS,
    CANCELS_RESULTS,
    CARRIES_MASK,
    ELEMENTWISE,
    EXACT,
    F16_TABLE,
    FAST_MATH,
    OLD_F16_TABLE,
    USES_MASK,
    Trait,
)

__all__ = ["abs", "exp", "expm1", "log", "neg", "sgn", "sqr", "sqrt", "step"]
__all__ += ["ceil", "floor", "round", "trunc"]
__all__ += ["cos", "sin", "tanh"]
__all__ += ["elu", "gelu", "gelu_erf", "gelu_quick", "leaky_relu", "relu", "softplus", "xielu"]
__all__ += ["hardsigmoid", "hardswish", "sigmoid", "sigmoid_back", "silu", "silu_back"]

Formula = Callable[[Namespace, Any], Any]


class _Function(Protocol):
    def __call__(self, a: Tensor) -> Tensor: ...


def _declare(
    name: str,
    number: int | None,
    doc: str,
    traits: Sequence[Trait] = (),
    formula: Formula | None = None,
    gradient: Callable[[Tensor, Tensor, Tensor], Tensor | None] | None = None,
    domain: Domain | None = None,
) -> _Function:
    """Declare an op and return its constructor. `gradient` takes `grad`, operand and result.

    The formula is NumPy's function of that name unless one is given.
    """
    function = formula or (lambda xp, x: getattr(xp, name)(x))
    op = Op(
        name.upper(),
        elementwise,
        lambda xp, node, a: looked_up(xp, node, name, function, a),
        gradient=(lambda node, grad: [gradient(grad, node.src[0], node)]) if gradient else None,
        variant=None if number is None else ("UNARY", number),
        traits=[ELEMENTWISE, *traits],
        domain=domain,
    )

    def construct(a: Tensor) -> Tensor:
        return op(a)

    construct.__name__ = construct.__qualname__ = name
    construct.__doc__ = doc
    return construct


def looked_up(xp: Namespace, node: Tensor, name: str, formula: Formula, x: Any) -> Any:
    """`formula(x)`, by way of f16 where ggml has a table for it."""
    tables = {"f32": xp.tables, "f16": ("gelu", "gelu_quick")}.get(node.type, ())
    if xp.rounding == "none" or name not in tables:
        return formula(xp, x)
    entry = xp.round_to(formula(xp, xp.round_to(x, "f16")), "f16")
    return xp.where(x <= -10, 0, xp.where(x >= 10, x, entry)) if name == "gelu" else entry


def gelu_formula(xp: Namespace, x: Any) -> Any:
    return 0.5 * x * (1 + xp.tanh((2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x)))


def gelu_erf_formula(xp: Namespace, x: Any) -> Any:
    return 0.5 * x * (1 + xp.erf(x * 0.5**0.5))


def gelu_quick_formula(xp: Namespace, x: Any) -> Any:
    return x * _math.sigmoid(xp, 1.702 * x)


def silu_formula(xp: Namespace, x: Any) -> Any:
    def slope(x: Any) -> Any:
        return _math.sigmoid(xp, x) * (1 + x * _math.sigmoid(xp, -x))

    return xp.with_slope(x, lambda x: x / (1 + xp.exp(-x)), slope)


def _elu(xp: Namespace, x: Any) -> Any:
    return xp.with_slope(
        x, lambda x: xp.where(x > 0, x, xp.expm1(x)), lambda x: xp.exp(xp.minimum(x, 0))
    )


def _step(xp: Namespace, x: Any) -> Any:
    return (x > 0).astype(xp.float)


def _sign(xp: Namespace, x: Any) -> Any:
    return _step(xp, x) - _step(xp, -x)


def _relu(xp: Namespace, x: Any) -> Any:
    return xp.where(x > 0, x, 0)


def _hardsigmoid(xp: Namespace, x: Any) -> Any:
    return xp.fmin(1, xp.fmax(0, (x + 3) / 6))


_LOG = Domain(0, lambda x: x <= 0, "logarithm of a number that is not positive")
_ROOT = Domain(0, lambda x: x < 0, "square root of a negative number")
_GATE = [ACTIVATION, USES_MASK]
_TABLED = [ACTIVATION, F16_TABLE, CANCELS_OPERANDS]

sqr = _declare("sqr", None, "a².", [ACTIVATION], lambda xp, x: x * x, lambda g, a, y: g * a * 2)
sqrt = _declare("sqrt", None, "√a.", gradient=lambda g, a, y: g / y * 0.5, domain=_ROOT)
log = _declare(
    "log", None, "ln a.", [CARRIES_MASK, FAST_MATH], gradient=lambda g, a, y: g / a, domain=_LOG
)
sin = _declare("sin", None, "sin a.", [FAST_MATH], gradient=lambda g, a, y: g * cos(a))
cos: _Function = _declare("cos", None, "cos a.", [FAST_MATH], gradient=lambda g, a, y: -g * sin(a))
abs = _declare("abs", 0, "The magnitude.", [EXACT], gradient=lambda g, a, y: g * sgn(a))
sgn: _Function = _declare("sgn", 1, "−1, 0 or 1.", [EXACT], _sign, lambda g, a, y: None)
neg: _Function = _declare("neg", 2, "−a.", [EXACT], lambda xp, x: -x, lambda g, a, y: neg(g))
step = _declare("step", 3, "1 where a > 0, else 0.", [EXACT], _step, lambda g, a, y: None)
tanh = _declare("tanh", 4, "tanh a.", [ACTIVATION, FAST_MATH])
elu = _declare("elu", 5, "a if a > 0, else eᵃ − 1.", [FAST_MATH], _elu)
relu = _declare(
    "relu", 6, "a if a > 0, else 0.", [ACTIVATION, EXACT], _relu, lambda g, a, y: g * step(a)
)
sigmoid = _declare(
    "sigmoid", 7, "1 / (1 + e⁻ᵃ).", _GATE, _math.sigmoid, lambda g, a, y: sigmoid_back(g, a)
)
gelu = _declare(
    "gelu", 8, "GELU by its tanh formula, which ggml looks up in f16.", _TABLED, gelu_formula
)
gelu_quick = _declare(
    "gelu_quick", 9, "a · sigmoid(1.702 a).", [ACTIVATION, OLD_F16_TABLE], gelu_quick_formula
)
silu = _declare(
    "silu", 10, "a · sigmoid(a).", [ACTIVATION], silu_formula, lambda g, a, y: silu_back(g, a)
)
hardswish = _declare(
    "hardswish", 11, "a · hardsigmoid(a).", formula=lambda xp, x: x * _hardsigmoid(xp, x)
)
hardsigmoid = _declare("hardsigmoid", 12, "(a + 3) / 6, limited to [0, 1].", formula=_hardsigmoid)
exp = _declare("exp", 13, "eᵃ.", [USES_MASK], gradient=lambda g, a, y: g * y)
expm1 = _declare("expm1", 14, "eᵃ − 1.", [CANCELS_ONE], gradient=lambda g, a, y: g * exp(a))
softplus = _declare(
    "softplus", 15, "ln(1 + eᵃ).", [CANCELS_ONE], _math.softplus, lambda g, a, y: g * sigmoid(a)
)
gelu_erf = _declare(
    "gelu_erf", 16, "a · (1 + erf(a / √2)) / 2.", [ACTIVATION, CANCELS_OPERANDS], gelu_erf_formula
)
floor = _declare("floor", 18, "Round down.", [EXACT])
ceil = _declare("ceil", 19, "Round up.", [EXACT])
round = _declare(
    "round", 20, "Round to the nearest whole number; halves go away from 0.", [EXACT], round_away
)
trunc = _declare("trunc", 21, "Round towards 0.", [EXACT])

GELU, SIGMOID, SILU = OPS["GELU"], OPS["SIGMOID"], OPS["SILU"]

_XIELU_PARAMS = [Param(n, i, F32) for i, n in enumerate(("alpha_n", "alpha_p", "beta", "eps"), 1)]


@declare(elementwise, params=_XIELU_PARAMS, variant=("UNARY", 17), traits=[ELEMENTWISE, FAST_MATH])
def XIELU(
    xp: Namespace, node: Tensor, x: Any, *, alpha_n: float, alpha_p: float, beta: float, eps: float
) -> Any:
    negative = (xp.expm1(xp.fmin(x, eps)) - x) * alpha_n
    return xp.where(x > 0, alpha_p * x * x, negative) + beta * x


def xielu(a: Tensor, *, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Tensor:
    """βa + (p·a² if a > 0, else n·(expm1(min(a, eps)) − a)).

    As in ggml, the node holds p = softplus(alpha_p) and n = β + softplus(alpha_n).
    """
    with building("xielu"):
        params = XIELU.checked({"alpha_n": alpha_n, "alpha_p": alpha_p, "beta": beta, "eps": eps})
    with np.errstate(all="ignore"):
        n, p = np.logaddexp(0, [params["alpha_n"], params["alpha_p"]])
    return XIELU(a, **{**params, "alpha_n": params["beta"] + n, "alpha_p": p})


@declare(elementwise, params=[Param("negative_slope", 0, F32)], traits=[ELEMENTWISE])
def LEAKY_RELU(xp: Namespace, node: Tensor, x: Any, *, negative_slope: float) -> Any:
    return _relu(xp, x) + negative_slope * xp.where(x < 0, x, 0)


def leaky_relu(a: Tensor, negative_slope: float) -> Tensor:
    """a if a > 0, else negative_slope · a."""
    return LEAKY_RELU(a, negative_slope=negative_slope)


@declare(pairwise, traits=[ELEMENTWISE, CANCELS_OPERANDS])
def SILU_BACK(xp: Namespace, node: Tensor, grad: Any, x: Any) -> Any:
    s = _math.sigmoid(xp, x)
    return grad * s * (1 + x * (1 - s))


@declare(pairwise, traits=[ELEMENTWISE, CANCELS_RESULTS])
def SIGMOID_BACK(xp: Namespace, node: Tensor, grad: Any, x: Any) -> Any:
    s = _math.sigmoid(xp, x)
    return grad * s * (1 - s)


def silu_back(a: Tensor, b: Tensor) -> Tensor:
    """The gradient `a`, taken back through silu(b)."""
    return SILU_BACK(a, b)


def sigmoid_back(a: Tensor, b: Tensor) -> Tensor:
    """The gradient `a`, taken back through sigmoid(b)."""
    return SIGMOID_BACK(a, b)
