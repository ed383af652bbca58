"""An operand is broadcast along the wrong axis, or tiled where it should be repeated."""

import itertools
from collections.abc import Iterator

import numpy as np

from ggnb._core import Tensor, trimmed
from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, hypothesis, on_operand
from ggnb.ops import _traits as traits

_FIX = "Reshape the operand before it is broadcast."


@hypothesis("other axes", cost=31)
def broadcasts(failure: Failure) -> Iterator[Change]:
    for node in failure.suspects[::-1]:
        if node.op in traits.BINARY and (b := node.src[1]) and b.ne != node.ne:
            yield from _other_ways(node, b, failure.replay.name(b))


def _other_ways(node: Tensor, b: Tensor, name: str) -> Iterator[Change]:
    for axes in itertools.permutations(range(4)):
        ne = tuple(b.ne[axis] for axis in axes)
        ones, long = ([a for a in axes if (b.ne[a] > 1) == is_long] for is_long in (False, True))
        fits = all(whole % n == 0 for whole, n in zip(node.ne, ne, strict=True))
        if fits and ones == sorted(ones) and (ne != b.ne or long != sorted(long)):
            edit = on_operand(1, np.transpose, [3 - axis for axis in axes[::-1]])
            rank = max(len(trimmed(ne)), len(trimmed(b.ne)))
            text = f"{name} is broadcast along the wrong axis, as ne {b.ne[:rank]}; ne {ne[:rank]}"
            yield Change(Kind.BROADCAST, {node: edit}, text, _FIX, detail=axes)
    for axis, (whole, n) in enumerate(zip(node.ne, b.ne, strict=True)):
        if 1 < n < whole:
            edit = on_operand(1, np.repeat, whole // n, 3 - axis)
            text = f"{name} is tiled along axis {axis}; repeating each element in place"
            yield Change(Kind.BROADCAST, {node: edit}, text, _FIX, detail=axis)
