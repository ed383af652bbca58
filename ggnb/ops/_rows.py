"""Reading, writing and adding rows by index."""

from typing import Any

from ggnb.ops import _rules as rules
from ggnb.ops._copies import cast
from ggnb.ops._family import Four, Layout, Namespace, Packed, Tensor, declare
from ggnb.ops._leaves import tensor
from ggnb.ops._math import tiled
from ggnb.ops._params import RESULT_NE, Ne
from ggnb.ops._traits import LOOKUP, ROUTING, SCATTER
from ggnb.ops._views import reshaped

__all__ = ["add_id", "get_rows", "get_rows_back", "set_rows"]


def _batches(xp: Namespace, node: Tensor) -> tuple[Any, Any]:
    """Indices of axes 3 and 2, to stand beside those of the rows."""
    return xp.arange(node.ne[3])[:, None, None], xp.arange(node.ne[2])[:, None]


def _get_rows_shape(a: Tensor, b: Tensor) -> Layout:
    if a.type != "i32":
        rules.weights(a)
    rules.indices(b)
    rules.need(b.ne[1:] == (*a.ne[2:], 1), "each matrix needs one row of indices", a, b)
    return rules.result("i32" if a.type == "i32" else "f32", a.ne[0], *b.ne[:3])


def _get_rows_gradient(node: Any, grad: Tensor) -> list[Tensor]:
    a, b = node.src
    matrices = a.ne[2] * a.ne[3]
    if matrices > 1:  # GET_ROWS_BACK fills one matrix, so they are stacked.
        rules.need(a.ne[1] * matrices <= 2**24, "a batch of matrices can have at most 2^24 rows", a)
        starts = tensor([[i * a.ne[1]] for i in range(matrices)], type="f32")
        b = cast(cast(b, "f32") + reshaped(starts, (1, *a.ne[2:])), "i32")
    rows, b = reshaped(grad, (a.ne[0], b.layout.size)), reshaped(b, b.layout.size)
    return [reshaped(get_rows_back(rows, b, (a.ne[0], a.ne[1] * matrices)), a)]


@declare(
    _get_rows_shape,
    packed=(0,),
    partly_read=(0,),
    indices=lambda node: {1: node.src[0].ne[1]},
    gradient=_get_rows_gradient,
    traits=[LOOKUP],
)
def GET_ROWS(xp: Namespace, node: Tensor, a: Packed, b: Any) -> Any:
    return xp.decode(Packed(a.type, a.data[*_batches(xp, node), b[0]]))


def get_rows(a: Tensor, b: Tensor) -> Tensor:
    """The rows of `a` at the i32 indices `b`, as f32 (i32 if `a` is)."""
    return GET_ROWS(a, b)


def _get_rows_back_shape(a: Tensor, b: Tensor, *, ne: Four) -> Layout:
    rules.floats(a)
    rules.indices(b)
    rules.has_ne(b, "the indices", b.ne[0])
    rules.has_ne(a, "the rows", ne[0], max(a.ne[1], b.ne[0]))
    rules.need(ne[2:] == (1, 1), f"the result is a matrix, so its ne cannot be {ne}")
    return rules.result("f32", *ne)


@declare(_get_rows_back_shape, params=[RESULT_NE], indices=lambda node: {1: node.ne[1]})
def GET_ROWS_BACK(xp: Namespace, node: Tensor, a: Any, b: Any, *, ne: Four) -> Any:
    zeros, indices = xp.zeros((ne[1], ne[0]), xp.float), b[0, 0, 0]
    return xp.scatter_rows(zeros, (indices,), a[0, 0, : len(indices)], add=True)


def get_rows_back(a: Tensor, b: Tensor, ne: Ne) -> Tensor:
    """A matrix of zeros, to whose rows `b` the first rows of `a` are added."""
    return GET_ROWS_BACK(a, b, ne=ne)


def _set_rows_shape(b: Tensor, c: Tensor, a: Tensor) -> Layout:
    rules.floats(b)
    rules.typed(("i32", "i64"), c)
    rules.weights(a)
    rules.encodable(a.layout.type)
    same = (a.ne[0], *a.ne[2:]) == (b.ne[0], *b.ne[2:])
    rules.need(same, "the destination and the new rows may differ only along axis 1", a, b)
    fits = c.ne[0] == b.ne[1] and c.ne[3] == 1 and rules.divides(c.ne[1:3], b.ne[2:])
    rules.need(fits, "each new row needs one index", b, c)
    return a.layout


@declare(
    _set_rows_shape, packed=(2,), writes=2, indices=lambda node: {1: node.ne[1]}, traits=[SCATTER]
)
def SET_ROWS(xp: Namespace, node: Tensor, b: Any, c: Any, a: Packed) -> Packed:
    if not b.size:
        return a
    index = (*_batches(xp, node), tiled(xp, c[0], b.shape[:3]))
    return Packed(a.type, xp.scatter_rows(a.data, index, xp.encode(b, a.type).data))


def set_rows(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a` after the rows of `b` are written at the indices `c`. Its sources are (b, c, a)."""
    node = SET_ROWS(b, c, a)
    return node.named(f"{a.name} (view)"[:63]) if a.name else node


def _add_id_shape(a: Tensor, b: Tensor, ids: Tensor) -> Layout:
    rules.floats(a, b)
    rules.indices(ids)
    rules.has_ne(b, "the rows to add", a.ne[0], max(b.ne[1], 1))
    rules.has_ne(ids, "the indices", *a.ne[1:3])
    return rules.like(a)


@declare(
    _add_id_shape,
    partly_read=(1,),
    indices=lambda node: {2: node.src[1].ne[1]},
    lowest_index=-1,
    traits=[ROUTING],
)
def ADD_ID(xp: Namespace, node: Tensor, a: Any, b: Any, ids: Any) -> Any:
    return xp.where(ids[0, ..., None] < 0, a, a + b[0, 0][ids[0]])


def add_id(a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    """To each row of `a`, add the row of `b` that `ids` names; −1 adds nothing."""
    return ADD_ID(a, b, ids)
