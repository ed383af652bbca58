"""Matrix products."""

import math
from typing import Any

from ggnb.ops._family import Layout, Namespace, Packed, Tensor, declare
from ggnb.ops._math import panels, tiled
from ggnb.ops._params import Enum, Param
from ggnb.ops._repeat import repeat_back
from ggnb.ops._rules import axis_hint, divides, indices, need, result, weights
from ggnb.ops._traits import PRODUCT, ROUTING, TENSOR_CORES
from ggnb.ops._views import reshaped, transpose

__all__ = ["mul_mat", "mul_mat_id", "out_prod"]

_PANEL = 2**22  # how many weights OUT_PROD decodes at a time

# Hints to ggml's backends. They are kept and shown, but do not change what ggnb computes.
Hint = str | None
PRECISION = Enum(f32=10, bf16=15, f16=20, q8=30, q4=40)
_PRECISIONS = [Param("prec", 0, PRECISION, None), Param("src_prec", 3, PRECISION, None)]
_HINTS = [*_PRECISIONS, Param("hint", 1, Enum(src0_is_hadamard=1), None)]


def grouped(x: Any, batch: tuple[int, ...]) -> Any:
    """(n3, n2, rows, k) as (*batch, more rows, k): neighbours that share a matrix are stacked."""
    (n3, n2, rows, k), (m3, m2) = x.shape, batch
    split = x.reshape(m3, n3 // m3, m2, n2 // m2 * rows, k)
    return split.swapaxes(1, 2).reshape(m3, m2, n3 // m3 * (n2 // m2) * rows, k)


def ungrouped(y: Any, shape: tuple[int, ...]) -> Any:
    """Undo `grouped` for an array that had `shape`; the last axis may have changed."""
    (m3, m2, _, k), (n3, n2, rows, _) = y.shape, shape
    split = y.reshape(m3, m2, n3 // m3, n2 // m2 * rows, k)
    return split.swapaxes(1, 2).reshape(n3, n2, rows, k)


def _equal_rows(a: Tensor, b: Tensor) -> None:
    weights(a, b)
    if a.ne[0] != b.ne[0]:
        turned = [t for t, other in ((b, a), (a, b)) if t.shape[0] == other.ne[0]]
        need(False, "rows must be equally long", a, b, hint=axis_hint(turned[0]) if turned else "")


def _shared_batches(a: Tensor, b: Tensor) -> None:
    rule = "along axes 2 and 3, the second operand must be a multiple of the first"
    need(divides(a.ne[2:], b.ne[2:]), rule, a, b)


def _mul_mat_shape(a: Tensor, b: Tensor, **_: Any) -> Layout:
    _equal_rows(a, b)
    _shared_batches(a, b)
    return result("f32", a.ne[1], *b.ne[1:])


def _mul_mat_gradient(node: Any, grad: Tensor) -> list[Tensor]:
    a, b = node.src
    total, inner = out_prod(b, grad), a.ne[0] * a.ne[1]
    for axis, outer in ((2, b.ne[3]), (3, 1)):
        if b.ne[axis] != a.ne[axis]:  # Sum over the neighbours that shared a matrix.
            split = reshaped(total, (inner, b.ne[axis] // a.ne[axis], a.ne[axis] * outer))
            total = repeat_back(split, (inner, 1, split.ne[2]))
        inner *= a.ne[axis]
    return [reshaped(total, a), out_prod(a, transpose(grad))]


@declare(_mul_mat_shape, params=_HINTS, packed=(0,), gradient=_mul_mat_gradient, traits=[PRODUCT])
def MUL_MAT(xp: Namespace, node: Tensor, a: Packed, b: Any, **_: Any) -> Any:
    if not b.size:
        return xp.zeros(node.ne[::-1], xp.float)
    return ungrouped(xp.weigh(grouped(b, a.data.shape[:2]), a), b.shape)


def mul_mat(
    a: Tensor, b: Tensor, *, prec: Hint = None, src_prec: Hint = None, hint: Hint = None
) -> Tensor:
    """Each row of `b` dotted with each row of `a`: (k, m) and (k, n) give (m, n), NumPy's b @ a.T.

    Along axes 2 and 3, neighbouring matrices of `b` share one of `a`.
    """
    return MUL_MAT(a, b, prec=prec, src_prec=src_prec, hint=hint)


def _mul_mat_id_shape(experts: Tensor, b: Tensor, ids: Tensor, **_: Any) -> Layout:
    _equal_rows(experts, b)
    indices(ids)
    need(experts.ne[2] and experts.ne[3] == 1, "the experts must lie along axis 2", experts)
    fits = ids.ne[1:] == (b.ne[2], 1, 1) and b.ne[3] == 1 and divides(b.ne[1:2], ids.ne[:1])
    need(fits, "the rows need ne (k, used or 1, tokens) and the ids (used, tokens)", b, ids)
    return result("f32", experts.ne[1], *ids.ne[:2])


@declare(
    _mul_mat_id_shape,
    params=_PRECISIONS,
    packed=(0,),
    partly_read=(0,),
    indices=lambda node: {2: node.src[0].ne[2]},
    lowest_index=-1,
    traits=[PRODUCT, ROUTING],
)
def MUL_MAT_ID(xp: Namespace, node: Tensor, experts: Packed, b: Any, ids: Any, **_: Any) -> Any:
    """Rows are dealt into equal tiles of one expert each: static shapes, at most twice the work."""
    if not b.size:
        return xp.zeros(node.ne[::-1], xp.float)
    count, pairs, k = experts.data.shape[1], ids.size, b.shape[3]
    shape = (*ids.shape[2:], k)
    rows = xp.broadcast_to(tiled(xp, b[0], shape), shape).reshape(pairs, k)
    chosen = xp.maximum(ids.reshape(pairs), 0)
    height = -(-pairs // count)
    tiles = (pairs + count * (height - 1)) // height

    seen = xp.cumsum(chosen[:, None] == xp.arange(count), 0)  # rows so far, for each expert
    spans = -(-seen[-1] // height)
    place = (xp.cumsum(spans) - spans)[chosen] * height + seen[xp.arange(pairs), chosen] - 1
    dealt = xp.scatter_rows(xp.zeros((tiles * height, k), xp.float), (place,), rows)
    owners = xp.scatter_rows(xp.zeros(tiles, chosen.dtype), (place // height,), chosen)

    def step(_: None, tile: Any) -> tuple[None, Any]:
        return None, xp.weigh(tile[1], Packed(experts.type, experts.data[0, tile[0]]))

    products = xp.scan(step, None, (owners, dealt.reshape(tiles, height, k)))[1]
    return xp.where(ids.reshape(pairs, 1) < 0, 0, products.reshape(tiles * height, -1)[place])


def mul_mat_id(
    experts: Tensor, b: Tensor, ids: Tensor, *, prec: Hint = None, src_prec: Hint = None
) -> Tensor:
    """`mul_mat` of each row of `b` with the expert that `ids` names; −1 gives zeros.

    experts: (k, m, experts). b: (k, used or 1, tokens). ids: (used, tokens).
    """
    return MUL_MAT_ID(experts, b, ids, prec=prec, src_prec=src_prec)


def _out_prod_shape(a: Tensor, b: Tensor) -> Layout:
    weights(a, b)
    need(a.ne[1] == b.ne[1], "both must have the same number of rows", a, b)
    _shared_batches(a, b)
    return result("f32", a.ne[0], b.ne[0], *b.ne[2:])


@declare(_out_prod_shape, packed=(0,), traits=[TENSOR_CORES])
def OUT_PROD(xp: Namespace, node: Tensor, a: Packed, b: Any) -> Any:
    def add_panel(total: Any, panel: Any) -> tuple[Any, Any]:
        return total + xp.matmul(panel[1].mT, xp.decode(Packed(a.type, panel[0]))), 0

    batch, rows = a.data.shape[:2], a.data.shape[2]
    columns = grouped(b.mT, batch).mT
    total = xp.zeros((*batch, columns.shape[3], node.ne[0]), xp.float)
    height = max(_PANEL // (math.prod(batch) * node.ne[0]), 1)
    if rows <= height:
        total = add_panel(total, (a.data, columns))[0]
    else:
        parts = (panels(xp, a.data, height), panels(xp, columns, height))
        total = xp.scan(add_panel, total, parts)[0]
    return ungrouped(total, b.mT.shape)


def out_prod(a: Tensor, b: Tensor) -> Tensor:
    """The sum of the rows' outer products: (m, k) and (n, k) give (m, n), NumPy's b.T @ a."""
    return OUT_PROD(a, b)
