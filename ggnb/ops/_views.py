"""Views: other layouts over the same bytes."""

import math
from collections.abc import Sequence
from typing import Any

from ggnb._core import Error, Four, Layout, Tensor, four, trimmed
from ggnb.ops._op import Op, building
from ggnb.ops._params import RESULT_NE, SIZE, Int, Ints, Ne, Param
from ggnb.ops._rules import label, need

__all__ = ["permute", "reshape", "transpose", "view"]

_STRIDES = Param("nb", None, Ints(4, SIZE), recover=lambda layout, _: layout.nb)


def same_size(a: Tensor, ne: Sequence[int]) -> None:
    size = math.prod(ne)
    rule = f"ne {trimmed(ne)} holds {size} elements and the operand must hold as many"
    need(size == a.layout.size, rule, a)


def _reshape_shape(a: Tensor, *, ne: Four) -> Layout:
    same_size(a, ne)
    if not a.layout.contiguous:
        raise Error(
            f"the operand must be contiguous, but {label(a)} has ne {trimmed(a.ne)} and nb {a.nb}. "
            "Copy it with ops.cont(…, ne=…)."
        )
    return Layout.dense(a.layout.type, ne, a.layout.offset)


RESHAPE = Op(
    "RESHAPE",
    _reshape_shape,
    params=[RESULT_NE],
    gradient=lambda node, grad: [reshaped(grad, node.src[0])],
    suffix="reshaped",
)


def reshape(a: Tensor, ne: Ne) -> Tensor:
    """The elements of a contiguous tensor, in the same order, with another `ne`."""
    return RESHAPE(a, ne=ne)


def reshaped(a: Tensor, ne: Ne) -> Tensor:
    """`a` with another `ne`, by the cheapest op that does it."""
    from ggnb.ops._copies import cont

    if RESULT_NE.checked(ne) == a.ne:
        return a
    return reshape(a, ne) if a.layout.contiguous else cont(a, ne=ne)


def _view_shape(a: Tensor, *, ne: Four, nb: Four, offset: int) -> Layout:
    layout = Layout(a.layout.type, ne, nb, a.layout.offset + offset)
    what = f"out of range for {label(a)}" if layout.end > a.capacity else label(a)
    layout.check(what, a.capacity)
    return layout


def viewed(node: Tensor) -> Tensor:
    """The nearest tensor under a VIEW that is contiguous and has all of its elements."""
    base = node
    while base.alias and base.src[0]:
        base = base.src[0]
        inside = base.layout.offset <= node.layout.offset and node.layout.end <= base.layout.end
        if base.layout.contiguous and inside:
            return base
    raise Error(f"it reaches outside the tensor that {label(base)} wrote.")


def _view_gradient(node: Tensor, grad: Tensor) -> list[Tensor]:
    """The gradient of `viewed(node)`, which need not be the source."""
    from ggnb.ops._copies import acc, zeros

    base, size = viewed(node), node.layout.type.size
    nb = [step // size * 4 if n > 1 else 0 for n, step in zip(node.ne, node.nb, strict=True)]
    if nb[0] != 4 and node.ne[0] > 1:  # ACC has no nb0, so the axes move up by one.
        need(node.ne[3] == 1, "a view with four axes must have contiguous rows", node)
        grad, nb = reshaped(grad, (1, *node.ne[:3])), [4, *nb[:3]]
    offset = (node.layout.offset - base.layout.offset) // size * 4
    return [acc(zeros(base.ne), grad, nb1=nb[1], nb2=nb[2], nb3=nb[3], offset=offset)]


_WINDOW = [RESULT_NE, _STRIDES, Param("offset", 0, SIZE)]
VIEW = Op("VIEW", _view_shape, params=_WINDOW, gradient=_view_gradient, suffix="view")


def view(a: Tensor, ne: Ne, *, nb: int | Sequence[int] | None = None, offset: int = 0) -> Tensor:
    """A window on the bytes of `a`, which starts `offset` bytes after the first of them.

    `nb` holds strides in bytes: one for each axis of `ne`, or, as `ggml_view_2d` to `_4d` take
    them, one for each axis but the first. Without it the view is contiguous.
    """
    with building("view", a):
        type, lengths = a.layout.type, four(RESULT_NE.checked(ne))
        rank = len(ne) if isinstance(ne, Sequence) else len(trimmed(lengths))
        given = [] if nb is None else list(nb) if isinstance(nb, Sequence) else [nb]
        strides = given if given and len(given) >= rank else [type.size, *given]
        if given and len(strides) not in (rank, 4):
            raise Error(f"ne has {rank} axes, so nb needs {rank - 1} or {rank}, but got {nb}.")
        strides = list(_STRIDES.checked((*strides, 0, 0, 0)[:4]))[: len(strides)]
        for n in Layout.dense(type, lengths).blocks[len(strides) - 1 : 3]:
            strides.append(strides[-1] * n)
        return VIEW(a, ne=lengths, nb=strides, offset=offset)


def _permute_shape(a: Tensor, *, axes: Sequence[int] = (1, 0, 2, 3)) -> Layout:
    need(sorted(axes) == [0, 1, 2, 3], f"each of 0, 1, 2 and 3 must occur once in the axes {axes}")
    if a.layout.type.quantised and axes[0] != 0:
        raise Error(
            f"{label(a)} is {a.type}, whose blocks must stay along axis 0. "
            "Convert it with ops.cast(…, 'f32')."
        )
    origins = _inverse(axes)
    ne, nb = ([steps[axis] for axis in origins] for steps in (a.ne, a.nb))
    return Layout(a.layout.type, four(ne), four(nb), a.layout.offset)


def _inverse(axes: Sequence[int]) -> list[Any]:
    return [axes.index(axis) for axis in range(4)]


PERMUTE = Op(
    "PERMUTE",
    _permute_shape,
    params=[Param("axes", 0, Ints(4, Int(0, 3)))],
    gradient=lambda node, grad: [permute(grad, *_inverse(node.params["axes"]))],
    suffix="permuted",
)


def permute(a: Tensor, axis0: int, axis1: int, axis2: int = 2, axis3: int = 3) -> Tensor:
    """Move axis i of `a` to position `axis<i>`; NumPy's `transpose` takes the inverse."""
    return PERMUTE(a, axes=(axis0, axis1, axis2, axis3))


TRANSPOSE = Op(
    "TRANSPOSE", _permute_shape, gradient=lambda node, grad: [transpose(grad)], suffix="transposed"
)


def transpose(a: Tensor) -> Tensor:
    """Swap axes 0 and 1."""
    return TRANSPOSE(a)
