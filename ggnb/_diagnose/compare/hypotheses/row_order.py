"""A weight's rows are in another order, or it is transposed."""

import itertools
from collections.abc import Iterator

import numpy as np

from ggnb._analysis import topology
from ggnb._core import Array
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, hypothesis, on_operand
from ggnb._diagnose.compare.hypotheses._sites import Use, weight_uses
from ggnb._diagnose.compare.mismatch import Patch
from ggnb._diagnose.compare.weights import orders
from ggnb.ops import _traits as traits
from ggnb.ops._arithmetic import ADD


@hypothesis("other orders of rows", cost=10)
def unlike_the_other_layers(failure: Failure) -> Iterator[Change]:
    usual = (
        (use, failure.pairing.usual_order(use.pair))
        for use in _uses(failure)
        if not use.pair.rows.turned
    )
    odd = [(use, order) for use, order in usual if order is not None]
    remark = ", as the other layers do,"
    if len(odd) > 1:
        yield _reordered(failure, odd, remark)
    yield from (_reordered(failure, [one], remark) for one in odd)


@hypothesis("other orders of rows", cost=60)
def interleaved_or_transposed(failure: Failure) -> Iterator[Change]:
    uses = list(_uses(failure))
    with_rows = [use for use in uses if _has_rows(use)]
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


@hypothesis("other orders of rows", cost=12)
def grouped(failure: Failure) -> Iterator[Change]:
    """A fused matrix has its parts one after another, or in groups with a share of each."""
    consumers = topology.consumers(failure.replay.graph)
    for use in filter(_has_rows, _uses(failure)):
        result = next(iter(use.through), use.node)
        views = [x for n in consumers.get(result, ()) for x in n.src if x and x.owner is result]
        count = len(use.pair.rows.row)
        cuts = sorted({view.layout.offset // view.layout.type.size % count for view in views} | {0})
        sizes = np.diff([*cuts, count]) if cuts[1:] else np.array([count // 2, count - count // 2])
        for groups in (n for n in range(1, min(sizes) + 1) if not (sizes % n).any()):
            order = orders.ungrouped(sizes, groups)
            if not np.array_equal(order, use.pair.rows.order) and (cuts[1:] or _is_gated(failure)):
                yield _reordered(failure, [(use, order)])


def _has_rows(use: Use) -> bool:
    return use.pair.rows.width == use.leaf.ne[0] and not use.pair.rows.turned


def _is_gated(failure: Failure) -> bool:
    return any(node.op in traits.GATED and not any(node.src[1:]) for node in failure.suspects)


def _uses(failure: Failure) -> Iterator[Use]:
    """The matrices, in the order of their use."""
    for use in sorted(weight_uses(failure), key=lambda use: failure.replay.index[use.node]):
        if use.node.op in traits.PRODUCT | traits.LOOKUP and use.node.src[0] is use.leaf:
            yield use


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
        right=lambda: first.pair.needed(
            failure.pairing.catalogue.gather(first.pair.rows.reordered(order))
        ),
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
