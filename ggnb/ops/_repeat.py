"""Broadcasting made explicit, and its gradient."""

from collections.abc import Sequence
from typing import Any

from ggnb._core import Four, Layout, Tensor, trimmed
from ggnb.ops._family import Namespace, declare
from ggnb.ops._params import RESULT_NE, Ne
from ggnb.ops._rules import divides, floats, need, plain, result
from ggnb.ops._traits import MOVE

__all__ = ["repeat", "repeat_back"]


def _split(part: Sequence[int], whole: Sequence[int]) -> list[int]:
    """The NumPy shape of `whole` with each axis split into copies and `part`."""
    return [n for p, w in zip(part[::-1], whole[::-1], strict=True) for n in (w // p, p)]


def _repeat_shape(a: Tensor, *, ne: Four) -> Layout:
    plain(a)
    need(0 in ne or divides(a.ne, ne), f"whole copies must fill ne {trimmed(ne)}", a)
    return result(a.type, *ne)


@declare(
    _repeat_shape,
    params=[RESULT_NE],
    gradient=lambda node, grad: [summed_to(grad, node.src[0])],
    traits=[MOVE],
)
def REPEAT(xp: Namespace, node: Tensor, a: Any, *, ne: Four) -> Any:
    return xp.broadcast_to(a[None, :, None, :, None, :, None], _split(a.shape[::-1], ne))


def repeat(a: Tensor, ne: Ne) -> Tensor:
    """`a` tiled to fill `ne`."""
    return REPEAT(a, ne=ne)


def _repeat_back_shape(a: Tensor, *, ne: Four) -> Layout:
    floats(a)
    rule = f"the operand must be whole copies of ne {trimmed(ne)}"
    need(0 in a.ne or divides(ne, a.ne), rule, a)
    return result(a.type, *ne)


@declare(
    _repeat_back_shape, params=[RESULT_NE], gradient=lambda node, grad: [repeat(grad, node.src[0])]
)
def REPEAT_BACK(xp: Namespace, node: Tensor, a: Any, *, ne: Four) -> Any:
    if not a.size:
        return xp.zeros(ne[::-1], xp.float)
    return a.reshape(_split(ne, a.shape[::-1])).sum((0, 2, 4, 6))


def repeat_back(a: Tensor, ne: Ne) -> Tensor:
    """The sum of the tiles of `a` that have this `ne`."""
    return REPEAT_BACK(a, ne=ne)


def summed_to(grad: Tensor, source: Tensor) -> Tensor:
    """The gradient of a `source` that was broadcast to the shape of `grad`."""
    return grad if grad.ne == source.ne else repeat_back(grad, source)
