"""Copies, conversions, and writes into part of a tensor."""

import functools
import math
from typing import Any

from ggnb._core import TYPES, Four, Layout, Tensor
from ggnb.ops._family import Namespace, Op, Packed, building
from ggnb.ops._leaves import tensor
from ggnb.ops._params import COUNT, LENGTHS, Ne, Param, TypeName
from ggnb.ops._repeat import repeat
from ggnb.ops._rules import encodable, floats, label, like, need, plain, typed
from ggnb.ops._traits import CARRIES_MASK, COPY, MOVE
from ggnb.ops._views import reshaped, same_size, view

__all__ = ["acc", "cast", "cont", "cpy", "dup", "set"]

Step = int | None  # a stride in bytes; None for that of a contiguous tensor


def converted(xp: Namespace, node: Tensor, a: Packed, b: Any = None, **_: Any) -> Any:
    """`a` for a result of the node's type: its very bytes, if it has that type."""
    return a if a.type == node.layout.type else xp.decode(a)


def _copy_gradient(node: Any, grad: Tensor) -> list[Tensor | None]:
    return [reshaped(grad, node.src[0]), None]


_copy = functools.partial(Op, formula=converted, gradient=_copy_gradient, traits=[COPY])
DUP = _copy("DUP", lambda a: like(a), packed=(0,))


def dup(a: Tensor) -> Tensor:
    """A contiguous copy."""
    return DUP(a)


def _cont_shape(a: Tensor, *, ne: Four | None = None) -> Layout:
    same_size(a, ne or a.ne)
    return Layout.dense(a.layout.type, ne or a.ne)


def _new_ne(layout: Layout, src: Any) -> Four | None:
    return None if layout.ne == src[0].ne else layout.ne


_NEW_NE = Param("ne", None, LENGTHS, None, recover=_new_ne)
CONT = _copy("CONT", _cont_shape, params=[_NEW_NE], packed=(0,), suffix="cont")


def cont(a: Tensor, *, ne: Ne | None = None) -> Tensor:
    """A contiguous copy, reshaped if `ne` is given."""
    return CONT(a, ne=ne)


def _cpy_shape(a: Tensor, b: Tensor | None = None, *, type: str | None = None) -> Layout:
    need((b is None) != (type is None), "it needs either a destination or a type")
    layout = b.layout if b else Layout.dense(TYPES[type or a.type], a.ne)
    need(a.layout.size == layout.size, "both must have the same number of elements", a, b)
    if layout.type != a.layout.type:
        encodable(layout.type)
    return layout


def _cast_type(layout: Layout, src: Any) -> str | None:
    return None if len(src) > 1 else layout.type.name


_CAST_TYPE = Param("type", None, TypeName(), None, recover=_cast_type)
CPY = _copy("CPY", _cpy_shape, params=[_CAST_TYPE], packed=(0, 1), writes=1, suffix="copy")


def cpy(a: Tensor, b: Tensor) -> Tensor:
    """`b` after the elements of `a` are written to it in order, converted to its type."""
    node = CPY(a, b)
    return node.named(f"{b.name} (copy of {a.name})"[:63]) if b.name else node


def cast(a: Tensor, type: str) -> Tensor:
    """A copy in another type. Floats become integers by truncation."""
    return CPY(a, type=type)


_WINDOW = [Param(name, slot, COUNT) for slot, name in enumerate(("nb1", "nb2", "nb3", "offset"))]


def _window_shape(a: Tensor, b: Tensor, *, nb1: int, nb2: int, nb3: int, offset: int) -> Layout:
    type = a.layout.type
    window = Layout(type, b.ne, (type.size, nb1, nb2, nb3), offset)
    window.check(f"the place of {label(b)} in {label(a)}", like(a).end)
    return like(a)


def _set_shape(a: Tensor, b: Tensor, **window: int) -> Layout:
    plain(a)
    typed([a.type], b)
    return _window_shape(a, b, **window)


def _acc_shape(a: Tensor, b: Tensor, **window: int) -> Layout:
    floats(a, b)
    return _window_shape(a, b, **window)


def _write(xp: Namespace, node: Tensor, a: Any, b: Any, **window: int) -> Any:
    if not b.size:
        return a
    start = window["offset"] // node.layout.type.size
    steps = [window[f"nb{3 - axis}"] // node.layout.type.size for axis in range(3)]
    run = math.gcd(a.size, b.shape[3], start, *steps)  # so many elements always move together
    index = start // run + xp.arange(b.shape[3] // run)
    for axis, step in enumerate(steps):
        index = index + step // run * xp.arange(b.shape[axis]).reshape(-1, *[1] * (3 - axis))
    runs = b.reshape(*index.shape, run)
    return xp.scatter_rows(a.reshape(-1, run), (index,), runs, add=node.op == "ACC")


def _window_gradient(node: Any, grad: Tensor) -> list[Tensor]:
    b, size = node.src[1], node.layout.type.size
    window = {name: value // size * 4 for name, value in node.params.items()}
    *nb, offset = window.values()
    inside = view(grad if grad.layout.contiguous else cont(grad), b.ne, nb=nb, offset=offset)
    return [grad if node.op == "ACC" else SET(grad, zeros(b.ne), **window), inside]


_windowed = functools.partial(Op, params=_WINDOW, gradient=_window_gradient, ignored=(4,))
SET = _windowed("SET", _set_shape, _write, partly_read=(0,), traits=[MOVE])
ACC = _windowed("ACC", _acc_shape, _write, traits=[CARRIES_MASK])


def _into(op: Op, a: Tensor, b: Tensor, nb: tuple[Step, ...], offset: int) -> Tensor:
    with building(op.name.lower(), a, b):
        nb1, nb2, nb3 = (own if n is None else n for n, own in zip(nb, like(a).nb[1:], strict=True))
        return op(a, b, nb1=nb1, nb2=nb2, nb3=nb3, offset=offset)


def set(
    a: Tensor, b: Tensor, *, nb1: Step = None, nb2: Step = None, nb3: Step = None, offset: int = 0
) -> Tensor:
    """A contiguous copy of `a` with `b` written at these byte strides, by default the copy's."""
    return _into(SET, a, b, (nb1, nb2, nb3), offset)


def acc(
    a: Tensor, b: Tensor, *, nb1: Step = None, nb2: Step = None, nb3: Step = None, offset: int = 0
) -> Tensor:
    """As `set`, but `b` is added to what is there."""
    return _into(ACC, a, b, (nb1, nb2, nb3), offset)


def zeros(ne: Four) -> Tensor:
    return repeat(tensor(0.0), ne)
