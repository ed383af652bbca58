"""A weight's rows are in another order, or it is transposed."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ggnb._core import Array, Tensor
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, hypothesis, on_operand
from ggnb._diagnose.compare.mismatch import Patch
from ggnb._diagnose.compare.replay import Segment
from ggnb._diagnose.compare.weights import orders
from ggnb._diagnose.compare.weights.judging import Pair
from ggnb.ops import _traits as traits
from ggnb.ops._arithmetic import ADD


class Use(NamedTuple):
    node: Tensor
    leaf: Tensor
    pair: Pair
    through: frozenset[Tensor]  # the checkpoint between this node and the segment, if there is one


@hypothesis(cost=10)
def unlike_the_other_layers(failure: Failure) -> Iterator[Change]:
    usual = ((use, failure.pairing.usual_order(use.pair)) for use in _uses(failure))
    odd = [(use, order) for use, order in usual if order is not None]
    remark = ", as the other layers do,"
    if len(odd) > 1:
        yield _reordered(failure, odd, remark)
    yield from (_reordered(failure, [one], remark) for one in odd)


@hypothesis(cost=60)
def interleaved_or_transposed(failure: Failure) -> Iterator[Change]:
    uses = list(_uses(failure))
    with_rows = [use for use in uses if use.pair.rows.width == use.leaf.ne[0]]
    heads = sorted({node.ne[0] for node in failure.segment.nodes if node.op in traits.ROTATION})
    for chosen in (some for count in (2, 1) for some in itertools.combinations(with_rows, count)):
        sizes = [len(use.pair.rows.row) for use in chosen]
        ways = [[np.arange(size) for size in sizes]]
        for head in (head for head in heads if not any(size % head for size in sizes)):
            ways.append([orders.interleaved(size, head) for size in sizes])
        for way in ways:
            moves = list(zip(chosen, way, strict=True))
            if not any(np.array_equal(use.pair.rows.order, order) for use, order in moves):
                yield _reordered(failure, moves)
    yield from (_transposed(use) for use in uses if use.leaf.ne[0] == use.leaf.ne[1])


def _uses(failure: Failure) -> Iterator[Use]:
    """The matrices in the segment, and those that make the checkpoints that it starts from."""
    places = [(node, frozenset[Tensor]()) for node in failure.suspects]
    for point in (owner for owner in failure.segment.edge if not owner.is_leaf):
        behind = Segment(failure.replay, point)
        if len(behind.nodes) <= 2 and not behind.obstacle:  # a product, and its bias
            places.append((behind.nodes[0], frozenset([point])))
    for node, through in places:
        leaf = node.src[0] if node.op in traits.PRODUCT | traits.LOOKUP else None
        if leaf and (pair := failure.pairs.get(leaf)):
            yield Use(node, leaf, pair, through)


def _reordered(failure: Failure, moves: list[tuple[Use, Array]], remark: str = "") -> Change:
    edits, patch = {}, Patch()
    for use, order in moves:
        name, chosen = use.pair.weight.name, np.argsort(use.pair.rows.order)[order]
        edits[use.node] = on_operand(0, _shuffled, chosen)
        for point in (point for point in use.through if point.op == ADD.name):  # and so its bias
            edits[point] = on_operand(1, np.take, chosen, -1)
        if source := orders.as_python(f"trace[{name!r}].numpy()", chosen, use.leaf.shape):
            patch[name] = source
    first, order = moves[0]
    now, then = orders.described(first.pair.rows.order), orders.described(order)
    return Change(
        Kind.WEIGHT_ORDER,
        edits,
        f"the rows are mis-ordered: they are {now}; having them {then}{remark}",
        "Check how the converter permutes it.",
        detail=(first.pair.rows.order.tobytes(), order.tobytes(), remark),
        blamed=[use.leaf for use, _ in moves],
        patch=patch if len(patch) == len(moves) else {},
        through=frozenset().union(*(use.through for use, _ in moves)),
        right=lambda: failure.pairing.catalogue.gather(first.pair.rows.reordered(order)),
    )


def _shuffled(weight: Array, rows: Array) -> Array:
    return np.reshape(weight.reshape(len(rows), -1)[rows], weight.shape)


def _transposed(use: Use) -> Change:
    name = use.pair.weight.name
    return Change(
        Kind.WEIGHT_ORDER,
        {use.node: on_operand(0, np.matrix_transpose)},
        "it is transposed; its transpose",
        "Transpose it in the converter.",
        blamed=[use.leaf],
        patch={name: f"trace[{name!r}].numpy().mT"},
        through=use.through,
        right=lambda: values_of(use.pair.weight).mT,
    )
