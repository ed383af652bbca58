"""Windows laid out as rows, so that a convolution becomes a matrix product; and the way back."""

import math
from collections.abc import Mapping
from typing import Any

from ggnb._core import Four, Layout, Tensor, four, trimmed
from ggnb.ops import _sliding as sliding
from ggnb.ops._family import Namespace, Packed, declare
from ggnb.ops._params import BOOL, POSITIVE, RESULT_NE, Enum, Ne, Param
from ggnb.ops._rules import floats, has_ne, need, result
from ggnb.ops._sliding import EXTENT, STRIDE, Slide, checked_places, slide_params, slides
from ggnb.ops._traits import MOVE

__all__ = ["col2im_1d", "im2col", "im2col_3d", "im2col_back"]

_GEOMETRY = [*slide_params(2), Param("is_2D", 6, BOOL, True)]
_ROW_TYPES = Enum(f32=0, f16=1)
_DST_TYPE = Param("dst_type", None, _ROW_TYPES, "f16", recover=lambda layout, _: layout.type.name)
_PARAMS_2D = [*_GEOMETRY, _DST_TYPE]
_PARAMS_3D = [*slide_params(3), Param("IC", 9, POSITIVE), _DST_TYPE]
_OVERLAP = [Param("s0", 0, STRIDE), Param("oc", 1, POSITIVE), Param("p0", 2, EXTENT, 0)]


def _rows_ne(kernel: Tensor, ne: Four, p: Mapping[str, Any]) -> Four:
    """The `ne` of the im2col of an input with `ne`."""
    rank = 1 + p["is_2D"]
    rule = f"the kernels need the {ne[rank]} channels of an input with ne {trimmed(ne)}"
    need(kernel.ne[rank] == ne[rank], rule, kernel)
    need(rank == 2 or (ne[3] == 1 and not p["p1"]), "in 1-D, the input has 3 axes and p1 is 0")
    places = checked_places(slides(kernel.ne[:rank], p), ne, kernel)
    return four((math.prod(kernel.ne[: rank + 1]), *places, ne[rank + 1]))


def _im2col_shape(a: Tensor, b: Tensor, **p: Any) -> Layout:
    floats(a, b)
    return result(p["dst_type"], *_rows_ne(a, b.ne, p))


def _im2col_gradient(node: Any, grad: Tensor) -> list[Tensor | None]:
    geometry = {param.name: node.params[param.name] for param in _GEOMETRY}
    return [None, im2col_back(grad, *node.src, **geometry)]


@declare(_im2col_shape, params=_PARAMS_2D, packed=(0,), gradient=_im2col_gradient, traits=[MOVE])
def IM2COL(xp: Namespace, node: Tensor, a: Packed, b: Any, **p: Any) -> Any:
    taps = a.data.shape[::-1][: 1 + p["is_2D"]]
    return sliding.columns(xp, b if p["is_2D"] else b[0], slides(taps, p))


def im2col(
    a: Tensor,
    b: Tensor,
    *,
    s0: int = 1,
    s1: int = 1,
    p0: int = 0,
    p1: int = 0,
    d0: int = 1,
    d1: int = 1,
    is_2D: bool = True,
    dst_type: str = "f16",
) -> Tensor:
    """One row for each place of the kernels `a` on `b`, with strides s, padding p and dilation d.

    a: (kw, kh, channels, …), of which only the shape matters. b: (w, h, channels, batch).
    Gives (kw · kh · channels, out w, out h, batch). In 1-D there is no h.
    """
    return IM2COL(a, b, s0=s0, s1=s1, p0=p0, p1=p1, d0=d0, d1=d1, is_2D=is_2D, dst_type=dst_type)


def _back_shape(a: Tensor, b: Tensor, *, ne: Four, **p: Any) -> Layout:
    floats(a, b)
    has_ne(a, "the gradient", *_rows_ne(b, ne, p))
    return result("f32", *ne)


@declare(_back_shape, params=[*_GEOMETRY, RESULT_NE], packed=(1,))
def IM2COL_BACK(
    xp: Namespace, node: Tensor, grad: Any, kernel: Packed, *, ne: Four, **p: Any
) -> Any:
    rank = 1 + p["is_2D"]
    taps, places = kernel.data.shape[::-1][:rank], grad.shape[::-1][1 : rank + 1]
    windows = grad.reshape(ne[rank + 1], math.prod(places), ne[rank], math.prod(taps))
    return sliding.scattered(xp, windows.swapaxes(1, 2), slides(taps, p), ne[:rank], places)


def im2col_back(a: Tensor, b: Tensor, ne: Ne, **geometry: Any) -> Tensor:
    """The gradient `a`, taken back through im2col(b, an input with `ne`, **geometry)."""
    return IM2COL_BACK(a, b, ne=ne, **geometry)


def _im2col_3d_shape(a: Tensor, b: Tensor, *, IC: int, **p: Any) -> Layout:
    floats(a, b)
    need(b.ne[3] % IC == 0, f"axis 3 of the input must hold whole sets of {IC} channels", b)
    width, height, depth = checked_places(slides(a.ne[:3], p), b.ne, a, b)
    return result(p["dst_type"], math.prod(a.ne[:3]) * IC, width, height, depth * (b.ne[3] // IC))


@declare(_im2col_3d_shape, params=_PARAMS_3D, packed=(0,), traits=[MOVE])
def IM2COL_3D(xp: Namespace, node: Tensor, a: Packed, b: Any, *, IC: int, **p: Any) -> Any:
    x = b.reshape(len(b) // IC, IC, *b.shape[1:])
    return sliding.columns(xp, x, slides(a.data.shape[:0:-1], p))


def im2col_3d(a: Tensor, b: Tensor, *, IC: int, dst_type: str = "f16", **geometry: int) -> Tensor:
    """`im2col` in three dimensions, with s0 to s2, p0 to p2 and d0 to d2.

    a: (kw, kh, kd, IC · …). b: (w, h, d, IC · batch).
    Gives (taps · IC, out w, out h, out d · batch).
    """
    return IM2COL_3D(a, b, IC=IC, dst_type=dst_type, **geometry)


def _col2im_shape(a: Tensor, *, s0: int, oc: int, p0: int) -> Layout:
    floats(a)
    fits = a.ne[0] and a.ne[0] % oc == 0 and a.ne[2:] == (1, 1)
    need(fits, f"the operand needs ne (taps · {oc}, length)", a)
    length = (a.ne[1] - 1) * s0 + a.ne[0] // oc - 2 * p0
    need(length > 0 or not a.ne[1], f"cropping {p0} from each end must leave something", a)
    return result(a.type, max(length, 0), oc)


@declare(_col2im_shape, params=_OVERLAP)
def COL2IM_1D(xp: Namespace, node: Tensor, a: Any, *, s0: int, oc: int, p0: int) -> Any:
    places, taps = a.shape[2], a.shape[3] // oc
    windows = a.reshape(places, oc, taps).swapaxes(0, 1)
    return sliding.scattered(xp, windows, [Slide(taps, s0, p0)], node.ne[:1], [places])


def col2im_1d(a: Tensor, *, s0: int = 1, oc: int, p0: int = 0) -> Tensor:
    """Overlap and add the rows (taps · oc, length), `s0` apart; crop `p0` from each end."""
    return COL2IM_1D(a, s0=s0, oc=oc, p0=p0)
