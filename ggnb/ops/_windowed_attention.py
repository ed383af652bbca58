"""The windows and relative positions of Segment Anything's image encoder."""

from typing import Any

from ggnb.ops._family import Layout, Namespace, Tensor, building, declare
from ggnb.ops._math import padded
from ggnb.ops._params import COUNT, POSITIVE, Param
from ggnb.ops._rules import floats, has_ne, like, need, result, same_ne
from ggnb.ops._traits import MOVE

__all__ = ["add_rel_pos", "get_rel_pos", "win_part", "win_unpart"]

_WINDOW = Param("w", 2, POSITIVE)
_GRID = [Param("npx", 0, COUNT), Param("npy", 1, COUNT)]


def _length(name: str, axis: int) -> Param:
    return Param(name, None, COUNT, recover=lambda layout, _: layout.ne[axis])


def _counts(w: int, *lengths: int) -> list[int]:
    return [-(-n // w) for n in lengths]


def _part_shape(a: Tensor, *, npx: int, npy: int, w: int) -> Layout:
    floats(a)
    has_ne(a, "the image", *a.ne[:3])
    need([npx, npy] == _counts(w, *a.ne[1:3]), f"{npx} × {npy} windows of {w} must cover it", a)
    return result("f32", a.ne[0], w, w, npx * npy)


@declare(_part_shape, params=[*_GRID, _WINDOW], traits=[MOVE])
def WIN_PART(xp: Namespace, node: Tensor, a: Any, *, npx: int, npy: int, w: int) -> Any:
    return padded(xp, padded(xp, a, 1, w), 2, w).reshape(npy, w, npx, -1).swapaxes(1, 2)


def win_part(a: Tensor, w: int) -> Tensor:
    """Cut (channels, width, height) into windows (channels, w, w, count), padded with zeros."""
    with building("win_part", a):
        npx, npy = _counts(_WINDOW.checked(w), *a.ne[1:3])
        return WIN_PART(a, npx=npx, npy=npy, w=w)


def _unpart_shape(a: Tensor, *, w0: int, h0: int, w: int) -> Layout:
    floats(a)
    npx, npy = _counts(w, w0, h0)
    has_ne(a, "the windows", a.ne[0], w, w, max(npx * npy, a.ne[3]))
    return result("f32", a.ne[0], w0, h0)


_IMAGE = [_length("w0", 1), _length("h0", 2)]


@declare(_unpart_shape, params=[*_IMAGE, Param("w", 0, POSITIVE)], traits=[MOVE])
def WIN_UNPART(xp: Namespace, node: Tensor, a: Any, *, w0: int, h0: int, w: int) -> Any:
    npx, npy = _counts(w, w0, h0)
    image = a[: npx * npy].reshape(npy, npx, w, -1).swapaxes(1, 2)
    return image.reshape(npy * w, npx * w, -1)[:h0, :w0]


def win_unpart(a: Tensor, w0: int, h0: int, w: int) -> Tensor:
    """Put the windows of `win_part` together as (channels, w0, h0)."""
    return WIN_UNPART(a, w0=w0, h0=h0, w=w)


def _get_shape(a: Tensor, *, qh: int, kh: int) -> Layout:
    floats(a)
    need(qh == kh, f"qh and kh must be equal, not {qh} and {kh}")
    has_ne(a, "the table", a.ne[0], 2 * kh - 1)
    return result("f16", a.ne[0], kh, qh)


@declare(_get_shape, params=[_length("qh", 2), _length("kh", 1)], traits=[MOVE])
def GET_REL_POS(xp: Namespace, node: Tensor, a: Any, *, qh: int, kh: int) -> Any:
    return a[0, 0][xp.arange(qh)[:, None] - xp.arange(kh) + kh - 1]


def get_rel_pos(a: Tensor, qh: int, kh: int) -> Tensor:
    """For query i and key j, row i − j + kh − 1 of the table `a`, in f16."""
    return GET_REL_POS(a, qh=qh, kh=kh)


def _add_shape(a: Tensor, pw: Tensor, ph: Tensor) -> Layout:
    floats(a, pw, ph)
    same_ne(pw, ph)
    has_ne(a, "the scores", pw.ne[0] ** 2, pw.ne[1] * pw.ne[2], pw.ne[3])
    return like(a)


@declare(_add_shape, ignored=(0,))
def ADD_REL_POS(xp: Namespace, node: Tensor, a: Any, pw: Any, ph: Any) -> Any:
    return a + (ph[..., None] + pw[..., None, :]).reshape(a.shape)


def add_rel_pos(a: Tensor, pw: Tensor, ph: Tensor) -> Tensor:
    """To each query's score for the key at (x, y), add its pw[x] + ph[y]."""
    return ADD_REL_POS(a, pw, ph)
