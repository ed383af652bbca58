"""Sums, means and counts."""

from typing import Any

from ggnb.ops._family import Layout, Op, Tensor
from ggnb.ops._repeat import repeat
from ggnb.ops._rules import elementwise, floats, indices, result, same_ne

__all__ = ["count_equal", "cumsum", "mean", "sum", "sum_rows"]


def _spread(node: Any, grad: Tensor) -> list[Tensor]:
    return [repeat(grad, node.src[0])]


def _sum_shape(a: Tensor) -> Layout:
    floats(a)
    return result(a.type, 1)


SUM = Op("SUM", _sum_shape, lambda xp, node, a: a.sum(), gradient=_spread)


def sum(a: Tensor) -> Tensor:
    """The sum of all elements."""
    return SUM(a)


def _sum_rows_shape(a: Tensor) -> Layout:
    floats(a)
    return result(a.type, 1, *a.ne[1:])


SUM_ROWS = Op("SUM_ROWS", _sum_rows_shape, lambda xp, node, a: a.sum(-1), gradient=_spread)


def sum_rows(a: Tensor) -> Tensor:
    """The sum of each row."""
    return SUM_ROWS(a)


MEAN = Op(
    "MEAN",
    lambda a: result("f32", *_sum_rows_shape(a).ne),
    lambda xp, node, a: a.sum(-1) / a.shape[3],
    gradient=lambda node, grad: _spread(node, grad * (1 / max(node.src[0].ne[0], 1))),
    like=SUM_ROWS,
)


def mean(a: Tensor) -> Tensor:
    """The mean of each row."""
    return MEAN(a)


CUMSUM = Op("CUMSUM", elementwise, lambda xp, node, a: xp.cumsum(a, -1))


def cumsum(a: Tensor) -> Tensor:
    """The running sum along each row."""
    return CUMSUM(a)


def _count_equal_shape(a: Tensor, b: Tensor) -> Layout:
    indices(a, b)
    same_ne(a, b)
    return result("i64", 1)


COUNT_EQUAL = Op("COUNT_EQUAL", _count_equal_shape, lambda xp, node, a, b: (a == b).sum())


def count_equal(a: Tensor, b: Tensor) -> Tensor:
    """In how many places two i32 tensors agree, as an i64."""
    return COUNT_EQUAL(a, b)
