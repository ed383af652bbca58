"""A tensor's axes, such as heads and tokens, are in the wrong order."""

import itertools
from collections.abc import Iterator

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, hypothesis
from ggnb._diagnose.compare.hypotheses._sites import activations

_ORDERS_TRIED = 5  # all the others of three axes
_FIX = "Check the permute and reshape before it."


@hypothesis("other axes", cost=120)
def permuted(failure: Failure) -> Iterator[Change]:
    for site in activations(failure, moved=True):
        long = [axis for axis, n in enumerate(site.tensor.ne[::-1]) if n > 1]
        for order in list(itertools.permutations(long))[1 : 1 + _ORDERS_TRIED]:
            moves = dict(zip(long, order, strict=True))
            axes = [moves.get(axis, axis) for axis in range(4)]
            shown = tuple(3 - axes.index(axis) for axis in (3, 2, 1, 0))
            for move, verb in ((_done, "permuting it by"), (_undone, "undoing a permutation by")):
                text = f"the axes of {site} are in the wrong order; {verb} {shown}"
                detail = site.detail(move, shown)
                yield Change(Kind.AXES, site.edits(move, axes), text, _FIX, detail=detail)


def _done(x: Array, axes: list[int]) -> Array:
    return x.transpose(axes).reshape(x.shape)


def _undone(x: Array, axes: list[int]) -> Array:
    return x.reshape(x.transpose(axes).shape).transpose(np.argsort(axes))
