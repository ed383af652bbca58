"""Triangles, diagonals and triangular systems."""

from typing import Any

import numpy as np

from ggnb.ops._family import Layout, Namespace, Op, Tensor, declare
from ggnb.ops._params import COUNT, Enum, Param
from ggnb.ops._rules import elementwise, floats, has_ne, like, need, result
from ggnb.ops._traits import DIVISION, MAKES_MASK, MOVE, TENSOR_CORES, Trait

__all__ = ["diag", "diag_mask_inf", "diag_mask_zero", "solve_tri", "tri"]


def _above(xp: Namespace, node: Tensor) -> Any:
    """How far each element of a matrix is to the right of the diagonal."""
    return xp.arange(node.ne[0]) - xp.arange(node.ne[1])[:, None]


def _tri_shape(a: Tensor, *, type: str) -> Layout:
    need(a.ne[0] == a.ne[1], "the matrices must be square", a)
    return elementwise(a)


@declare(
    _tri_shape,
    params=[Param("type", 0, Enum(upper_diag=0, upper=1, lower_diag=2, lower=3))],
    gradient=lambda node, grad: [tri(grad, **node.params)],
    partly_read=(0,),
    traits=[MOVE],
)
def TRI(xp: Namespace, node: Tensor, a: Any, *, type: str) -> Any:
    inside = _above(xp, node) * (1 if type.startswith("upper") else -1)
    return xp.where(inside >= (0 if type.endswith("diag") else 1), a, 0)


def tri(a: Tensor, type: str) -> Tensor:
    """Keep one triangle: "lower" or "upper", or with the diagonal, "lower_diag" or "upper_diag"."""
    return TRI(a, type=type)


def _diag_shape(a: Tensor) -> Layout:
    floats(a)
    need(a.ne[1] == 1, "each diagonal is one row, so ne1 must be 1", a)
    return result(a.type, a.ne[0], a.ne[0], *a.ne[2:])


DIAG = Op(
    "DIAG", _diag_shape, lambda xp, node, a: xp.where(_above(xp, node) == 0, a, 0), traits=[MOVE]
)


def diag(a: Tensor) -> Tensor:
    """Square matrices with the rows of `a` as their diagonals."""
    return DIAG(a)


def _diag_mask(name: str, value: float, *more: Trait) -> Op:
    return Op(
        name,
        elementwise,
        lambda xp, node, a, n_past: xp.where(_above(xp, node) > n_past, value, a),
        params=[Param("n_past", 0, COUNT, 0)],
        gradient=lambda node, grad: [diag_mask_zero(grad, **node.params)],
        partly_read=(0,),
        traits=[MOVE, *more],
    )


DIAG_MASK_INF = _diag_mask("DIAG_MASK_INF", -np.inf, MAKES_MASK)
DIAG_MASK_ZERO = _diag_mask("DIAG_MASK_ZERO", 0.0)


def diag_mask_inf(a: Tensor, n_past: int = 0) -> Tensor:
    """−inf where column > row + n_past. ggml 1.0 dropped it."""
    return DIAG_MASK_INF(a, n_past=n_past)


def diag_mask_zero(a: Tensor, n_past: int = 0) -> Tensor:
    """0 where column > row + n_past. ggml 1.0 dropped it."""
    return DIAG_MASK_ZERO(a, n_past=n_past)


def _solve_tri_shape(a: Tensor, b: Tensor) -> Layout:
    floats(a, b)
    has_ne(a, "the triangular matrices", b.ne[1], *b.ne[1:])
    return like(b)


@declare(_solve_tri_shape, partly_read=(0,), traits=[DIVISION, TENSOR_CORES])
def SOLVE_TRI(xp: Namespace, node: Tensor, a: Any, b: Any) -> Any:
    rows = xp.arange(a.shape[2])

    def substitute(x: Any, given: Any) -> tuple[Any, Any]:
        i, coefficients, diagonal, target = given
        known = xp.matmul(xp.where(rows < i, coefficients, 0)[..., None, :], x)[..., 0, :]
        row = (target - known) / diagonal[..., None]
        return xp.where(rows[:, None] == i, row[..., None, :], x), i

    by_row = (xp.moveaxis(x, 2, 0) for x in (a, xp.diagonal(a, 0, 2, 3), b))
    return xp.scan(substitute, xp.zeros(b.shape, xp.float), (rows, *by_row))[0]


def solve_tri(a: Tensor, b: Tensor) -> Tensor:
    """X with a @ X = b, in NumPy's terms. Only the lower triangle of `a` is read."""
    return SOLVE_TRI(a, b)
