"""Ops whose results are positions. A NaN ranks last in every order."""

from typing import Any

import numpy as np

from ggnb.ops._family import Layout, Namespace, Op, Tensor, building, declare
from ggnb.ops._params import COUNT, I32, Enum, Param
from ggnb.ops._rules import floats, need, result
from ggnb.ops._traits import SELECTION
from ggnb.ops._views import view

__all__ = ["argmax", "argsort", "argsort_top_k", "top_k"]

_ORDER = Param("order", 0, Enum(asc=0, desc=1))
_K = Param("k", None, COUNT, recover=lambda layout, _: layout.ne[0])


def _argsort_shape(a: Tensor, **_: Any) -> Layout:
    floats(a)
    need(a.ne[0] <= I32.high, "positions must fit in an i32", a)
    return result("i32", *a.ne)


def _argsort(xp: Namespace, node: Tensor, a: Any, *, order: str) -> Any:
    return xp.argsort(a if order == "asc" else -a, axis=-1, stable=True)


ARGSORT = Op("ARGSORT", _argsort_shape, _argsort, params=[_ORDER], traits=[SELECTION])


def argsort(a: Tensor, order: str = "asc") -> Tensor:
    """The positions that sort each row, "asc" or "desc". Equal values keep their order."""
    return ARGSORT(a, order=order)


def _top_k_shape(a: Tensor, *, k: int) -> Layout:
    need(k <= a.ne[0], f"rows must have at least k = {k} elements", a)
    return result("i32", k, *_argsort_shape(a).ne[1:])


@declare(_top_k_shape, params=[_K], traits=[SELECTION])
def TOP_K(xp: Namespace, node: Tensor, a: Any, *, k: int) -> Any:
    ranks = np.arange(k)
    ranks[:2] = ranks[:2][::-1]  # ggml's CPU backend swaps these, so that nobody relies on order.
    return _argsort(xp, node, a, order="desc")[..., ranks]


def top_k(a: Tensor, k: int) -> Tensor:
    """The positions of the `k` largest values of each row, in no particular order."""
    return TOP_K(a, k=k)


def argsort_top_k(a: Tensor, k: int) -> Tensor:
    """The positions of the `k` largest values of each row, largest first: a view of an ARGSORT."""
    with building("argsort_top_k"):
        order = argsort(a, "desc")
        return view(order, top_k(a, k).ne, nb=order.nb)


def _argmax_shape(a: Tensor) -> Layout:
    need(a.ne[2:] == (1, 1), "the operand must be a matrix", a)
    return result("i32", _argsort_shape(a).ne[1])


@declare(_argmax_shape, traits=[SELECTION])
def ARGMAX(xp: Namespace, node: Tensor, a: Any) -> Any:
    if not a.size:
        return xp.zeros(node.ne[0], "int32")
    return a.shape[3] - 1 - xp.argmax(xp.where(xp.isnan(a), -np.inf, a)[..., ::-1], -1)


def argmax(a: Tensor) -> Tensor:
    """The position of the largest value in each row of a matrix; of several, the last."""
    return ARGMAX(a)
