"""The converter reorders the heads of a layer's weights, and has left one weight out."""

import functools
from collections.abc import Iterator

import numpy as np

from ggnb._analysis import topology
from ggnb._analysis.identity import Key
from ggnb._analysis.layers import layer_in
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, hypothesis, on_operand
from ggnb._diagnose.compare.hypotheses._sites import weight_uses, with_values
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.weights import heads, orders

_FIX = "Have the converter reorder it like the layer's other weights."


@hypothesis("other orders of rows", cost=13)
def rows_like_the_others(failure: Failure) -> Iterator[Change]:
    for use in (use for use in weight_uses(failure) if not use.pair.rows.turned):
        count = next((n for n in use.leaf.shape if n > 1), 1)
        own = use.pair.rows.order if len(use.pair.rows.row) == count else np.arange(count)
        key, undone = failure.replay.keys[use.leaf], np.argsort(own)
        alike = list(heads.orders_for(count, _shuffles(failure, use.leaf)))
        for way, order in enumerate([*alike, np.arange(count)] if alike else ()):
            if not np.array_equal(order, own):
                now, then = orders.described(own), orders.described(order)
                yield Change(
                    Kind.WEIGHT_ORDER,
                    {use.node: with_values(key, functools.partial(_taken, key, undone[order]))},
                    f"the rows are mis-ordered: they are {now}; having them {then}",
                    _FIX if way < len(alike) else "Have the converter leave its order alone.",
                    detail=("heads", way),
                    blamed=[use.leaf],
                    through=use.through,
                )


@hypothesis("other orders of rows", cost=14)
def columns_like_the_others(failure: Failure) -> Iterator[Change]:
    """The weight that takes the checkpoint expects its features in the reference's order."""
    point = failure.point.node
    for node in topology.consumers(failure.replay.graph).get(point, ()):
        leaf = topology.leaf_behind(node, 0) if topology.is_projection(node) else None
        if leaf and leaf in failure.pairs:
            for way, order in enumerate(heads.orders_for(leaf.ne[0], _shuffles(failure, leaf))):
                yield Change(
                    Kind.WEIGHT_ORDER,
                    {point: on_operand(None, _features, np.argsort(order))},
                    f"its columns are not reordered; having them {orders.described(order)}",
                    _FIX,
                    detail=("heads", way),
                    blamed=[leaf],
                )


def _shuffles(failure: Failure, leaf: Tensor) -> heads.Shuffles:
    layer = layer_in(leaf.name)
    return heads.shuffles_in(p for t, p in failure.pairs.items() if layer_in(t.name) == layer)


def _taken(key: Key, rows: Array, replay: Replay) -> Array:
    return replay.value(replay.tensors[key]).reshape(len(rows), -1)[rows]


def _features(x: Array, order: Array) -> Array:
    return x.reshape(-1, len(order))[:, order].reshape(x.shape)
