"""Convolutions. The kernels are the first operand and the input the second.

The keywords s0, p0, d0 (and s1, … for further axes) are each axis's stride, padding and dilation.
"""

import math
from collections.abc import Sequence
from typing import Any

from ggnb.ops import _sliding as sliding
from ggnb.ops._copies import cont
from ggnb.ops._family import Layout, Namespace, Op, Packed, Tensor, building, declare
from ggnb.ops._im2col import im2col, im2col_3d
from ggnb.ops._matmul import mul_mat
from ggnb.ops._params import COUNT, Int, Param
from ggnb.ops._repeat import repeat
from ggnb.ops._rules import floats, has_ne, need, result, typed
from ggnb.ops._sliding import STRIDE, Slide, checked_places, slide_params, slides
from ggnb.ops._traits import CONVOLUTION
from ggnb.ops._views import permute, reshape, reshaped

__all__ = ["conv_1d", "conv_1d_dw", "conv_2d", "conv_2d_dw", "conv_3d"]
__all__ += ["conv_2d_direct", "conv_2d_dw_direct", "conv_3d_direct"]
__all__ += ["conv_transpose_1d", "conv_transpose_2d_p0"]

_COUNTS = [Param("c", 9, COUNT), Param("n", 10, COUNT), Param("oc", 11, COUNT)]
_STRIDE_ONLY = [Param("s0", 0, STRIDE), Param("p0", 1, Int(0, 0)), Param("d0", 2, Int(1, 1))]


def _check_types(a: Tensor, b: Tensor) -> None:
    typed(("f32", "f16"), a)
    floats(b)


def _convolved(xp: Namespace, a: Packed, x: Any, axes: Sequence[Slide], outputs: int) -> Any:
    rows = sliding.columns(xp, x, axes)
    batch, places, taps = rows.shape
    kernels = Packed(a.type, a.data.reshape(outputs, taps))
    return xp.weigh(rows.reshape(batch * places, taps), kernels).reshape(batch, places, outputs).mT


def _conv_2d_shape(a: Tensor, b: Tensor, **p: int) -> Layout:
    _check_types(a, b)
    need(a.ne[2] == b.ne[2], "the kernels and the input must have the same channels", a, b)
    return result(b.type, *checked_places(slides(a.ne[:2], p), b.ne, a, b), a.ne[3], b.ne[3])


@declare(_conv_2d_shape, params=slide_params(2), packed=(0,), traits=[CONVOLUTION])
def CONV_2D(xp: Namespace, node: Tensor, a: Packed, b: Any, **p: int) -> Any:
    return _convolved(xp, a, b, slides(a.data.shape[:1:-1], p), node.ne[2])


def conv_2d_direct(a: Tensor, b: Tensor, **geometry: int) -> Tensor:
    """As `conv_2d`, in one node and without rounding the input to f16."""
    return CONV_2D(a, b, **geometry)


def _conv_3d_shape(a: Tensor, b: Tensor, *, c: int, n: int, oc: int, **p: int) -> Layout:
    _check_types(a, b)
    has_ne(a, "the kernels", *a.ne[:3], c * oc)
    has_ne(b, "the input", *b.ne[:3], c * n)
    return result("f32", *checked_places(slides(a.ne[:3], p), b.ne, a, b), oc * n)


@declare(_conv_3d_shape, params=[*slide_params(3), *_COUNTS], packed=(0,), traits=[CONVOLUTION])
def CONV_3D(xp: Namespace, node: Tensor, a: Packed, b: Any, **p: int) -> Any:
    x = b.reshape(p["n"], p["c"], *b.shape[1:])
    return _convolved(xp, a, x, slides(a.data.shape[:0:-1], p), p["oc"])


def conv_3d_direct(a: Tensor, b: Tensor, *, c: int, n: int, oc: int, **geometry: int) -> Tensor:
    """As `conv_3d`, in one node: `c` channels in, `oc` out, and a batch of `n`."""
    return CONV_3D(a, b, c=c, n=n, oc=oc, **geometry)


def _depthwise_shape(a: Tensor, b: Tensor, **p: int) -> Layout:
    _check_types(a, b)
    has_ne(a, "the kernels", *a.ne[:2], 1, b.ne[2])
    layout = result(b.type, *checked_places(slides(a.ne[:2], p), b.ne, a, b), *b.ne[2:])
    size, (width, _, channels, _) = layout.type.size, layout.ne
    if not size == b.nb[2] < b.nb[0] < b.nb[1]:
        return layout
    # As in ggml, an input whose channels lie side by side gives such a result.
    return layout._replace(nb=(channels * size, width * channels * size, size, layout.nb[3]))


@declare(_depthwise_shape, params=slide_params(2), traits=[CONVOLUTION])
def CONV_2D_DW(xp: Namespace, node: Tensor, a: Any, b: Any, **p: int) -> Any:
    return (sliding.gathered(xp, b, slides(a.shape[:1:-1], p)) * a.reshape(len(a), 1, -1)).sum(-1)


def conv_2d_dw_direct(a: Tensor, b: Tensor, **geometry: int) -> Tensor:
    """As `conv_2d_dw`, in one node and without rounding the input to f16."""
    return CONV_2D_DW(a, b, **geometry)


def _transposed_shape(a: Tensor, b: Tensor, rank: int, stride: int) -> Layout:
    _check_types(a, b)
    fits = a.ne[rank + 1] == b.ne[rank] and all(a.ne[:rank])
    need(fits, "the kernels need ne (…taps, outputs, the input's channels)", a, b)
    lengths = [(n - 1) * stride + k if n else 0 for n, k in zip(b.ne[:rank], a.ne, strict=False)]
    return result("f32", *lengths, a.ne[rank], b.ne[rank + 1])


def _transposed(xp: Namespace, node: Tensor, a: Packed, b: Any, rank: int, stride: int) -> Any:
    if not b.size:
        return xp.zeros(node.ne[::-1], xp.float)
    taps, places = a.data.shape[::-1][:rank], b.shape[::-1][:rank]
    (outputs, batch), channels = node.ne[rank : rank + 2], b.shape[3 - rank]
    rows = b.reshape(batch, channels, -1).mT.reshape(-1, channels)
    windows = xp.weigh(rows, Packed(a.type, a.data.reshape(channels, -1).T))
    windows = windows.reshape(batch, -1, outputs, math.prod(taps)).swapaxes(1, 2)
    return sliding.scattered(xp, windows, [Slide(k, stride) for k in taps], node.ne[:rank], places)


def _transpose_1d_shape(a: Tensor, b: Tensor, *, s0: int, **_: int) -> Layout:
    need(a.ne[3] == 1 and b.ne[2:] == (1, 1), "the kernels have 3 axes and the input 2", a, b)
    return _transposed_shape(a, b, 1, s0)


@declare(_transpose_1d_shape, params=_STRIDE_ONLY, packed=(0,), traits=[CONVOLUTION])
def CONV_TRANSPOSE_1D(xp: Namespace, node: Tensor, a: Packed, b: Any, *, s0: int, **_: int) -> Any:
    return _transposed(xp, node, a, b, 1, s0)


def conv_transpose_1d(a: Tensor, b: Tensor, *, s0: int = 1, p0: int = 0, d0: int = 1) -> Tensor:
    """Kernels (k, outputs, channels) on (length, channels). As in ggml, p0 is 0 and d0 is 1."""
    return CONV_TRANSPOSE_1D(a, b, s0=s0, p0=p0, d0=d0)


CONV_TRANSPOSE_2D = Op(
    "CONV_TRANSPOSE_2D",
    lambda a, b, *, stride: _transposed_shape(a, b, 2, stride),
    lambda xp, node, a, b, stride: _transposed(xp, node, a, b, 2, stride),
    params=[Param("stride", 0, STRIDE)],
    packed=(0,),
    traits=[CONVOLUTION],
)


def conv_transpose_2d_p0(a: Tensor, b: Tensor, *, stride: int = 1) -> Tensor:
    """Kernels (kw, kh, outputs, channels) on (w, h, channels, batch), without padding."""
    return CONV_TRANSPOSE_2D(a, b, stride=stride)


def _row_type(kernels: Tensor) -> str:
    return "f32" if kernels.type == "bf16" else "f16"


def _through_rows(rows: Tensor, kernels: Tensor, outputs: int, places: int, batch: int) -> Tensor:
    """The product of im2col's rows and the kernels, with ne (places, batch, outputs)."""
    taps = rows.ne[0]
    product = mul_mat(reshape(rows, (taps, places * batch)), reshaped(kernels, (taps, outputs)))
    return reshape(product, (places, batch, outputs))


def conv_1d(a: Tensor, b: Tensor, *, s0: int = 1, p0: int = 0, d0: int = 1) -> Tensor:
    """Kernels (k, channels, outputs) on (length, channels, batch), by IM2COL and MUL_MAT."""
    with building("conv_1d", a, b):
        rows = im2col(a, b, s0=s0, p0=p0, d0=d0, s1=0, d1=0, is_2D=False, dst_type=_row_type(a))
        return cont(permute(_through_rows(rows, a, a.ne[2], *rows.ne[1:3]), 0, 2, 1, 3))


def conv_2d(a: Tensor, b: Tensor, **geometry: int) -> Tensor:
    """Kernels (kw, kh, channels, outputs) on (w, h, channels, batch), by IM2COL and MUL_MAT.

    geometry: the strides s0 and s1, padding p0 and p1, and dilations d0 and d1.
    """
    with building("conv_2d", a, b):
        rows = im2col(a, b, **geometry, is_2D=True, dst_type=_row_type(a))
        _, width, height, batch = rows.ne
        product = permute(_through_rows(rows, a, a.ne[3], width * height, batch), 0, 2, 1, 3)
        return cont(product, ne=(width, height, a.ne[3], batch))


def conv_3d(a: Tensor, b: Tensor, *, IC: int, **geometry: int) -> Tensor:
    """Kernels (kw, kh, kd, IC · outputs) on (w, h, d, IC · batch), by IM2COL_3D and MUL_MAT.

    geometry: the strides s0 to s2, padding p0 to p2, and dilations d0 to d2.
    """
    with building("conv_3d", a, b):
        rows = im2col_3d(a, b, IC=IC, dst_type=_row_type(a), **geometry)
        need(a.ne[3] % IC == 0, f"axis 3 must hold whole sets of {IC} channels", a)
        places = checked_places(slides(a.ne[:3], rows.params), b.ne)
        outputs, batch = a.ne[3] // IC, b.ne[3] // IC
        product = permute(_through_rows(rows, a, outputs, math.prod(places), batch), 0, 2, 1, 3)
        return cont(product, ne=(*places, outputs * batch))


def conv_1d_dw(a: Tensor, b: Tensor, *, s0: int = 1, p0: int = 0, d0: int = 1) -> Tensor:
    """One kernel for each channel: (k, 1, channels) on (length, channels, batch)."""
    with building("conv_1d_dw", a, b):
        has_ne(a, "the kernels", a.ne[0], 1, b.ne[1])
        signals = reshaped(b, (b.ne[0], 1, b.ne[1] * b.ne[2]))
        geometry: dict[str, Any] = {"s0": s0, "p0": p0, "d0": d0, "s1": 0, "d1": 0, "is_2D": False}
        rows = im2col(a, signals, **geometry, dst_type=_row_type(a))
        kernels = a if b.ne[2] == 1 else repeat(a, (*a.ne[:3], b.ne[2]))
        product = mul_mat(reshaped(rows, (*rows.ne[:2], *b.ne[1:3])), kernels)
        return reshape(product, (rows.ne[1], *b.ne[1:3]))


def conv_2d_dw(a: Tensor, b: Tensor, **geometry: int) -> Tensor:
    """As `conv_2d`, with one kernel for each channel: (kw, kh, 1, channels)."""
    with building("conv_2d_dw", a, b):
        channels, batch = b.ne[2:]
        need(a.ne[2] * a.ne[3] == channels, "each channel needs one kernel", a, b)
        kernels = reshaped(a, (*a.ne[:2], 1, channels))
        planes = reshaped(b, (*b.ne[:2], 1, channels * batch))
        rows = im2col(kernels, planes, **geometry, is_2D=True, dst_type=_row_type(a))
        taps, width, height, _ = rows.ne
        rows = reshape(rows, (taps, width * height, channels, batch))
        product = mul_mat(reshaped(kernels, (taps, 1, channels)), rows)
        return reshape(product, (width, height, channels, batch))
