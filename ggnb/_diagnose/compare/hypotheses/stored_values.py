"""The graph needs a weight in another form than the reference's, or two in each other's place."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ggnb._analysis import topology
from ggnb._analysis.identity import Key
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, Parameter, hypothesis
from ggnb._diagnose.compare.hypotheses._sites import Use, weight_uses, with_values
from ggnb._diagnose.compare.mismatch import Patch
from ggnb._diagnose.compare.replay import Edit, Replay
from ggnb._diagnose.compare.weights import orders
from ggnb._diagnose.compare.weights.forms import CUSTOMS, PLAIN, Form
from ggnb._diagnose.compare.weights.judging import Pair


@hypothesis("what converters do to weights", cost=15)
def unconverted(failure: Failure) -> Iterator[Change]:
    for use in weight_uses(failure):
        if use.pair.needed == PLAIN and use.leaf.layout.size <= tol.SMALL_WEIGHT:
            forms = (f for f in CUSTOMS if f.function or len(use.leaf.shape) == 1)
            yield from (_stored_as(failure, use, form) for form in forms)


@hypothesis("what converters do to weights", cost=36)
def unfolded(failure: Failure) -> Iterator[Change]:
    """Only where the converter folds scales into other weights, and only by those."""
    pairs = failure.pairing.pairs.values()
    if any(
        pair.needed != PLAIN and not pair.needed.function and not pair.needed.offset
        for pair in pairs
    ):
        for use in (u for u in weight_uses(failure) if u.pair.needed == PLAIN and u.leaf.ne[1] > 1):
            scales = sorted(failure.pairing.folded - {1})
            yield from (_stored_as(failure, use, Form((scale,))) for scale in scales)


@hypothesis("other scales and offsets", cost=89)
def offset(failure: Failure) -> Iterator[Parameter]:
    for use in weight_uses(failure):
        if len(use.leaf.shape) == 1 and not use.through and use.pair.needed == PLAIN:
            yield Parameter(functools.partial(_with_offset, failure, use), 0.0, (1.0, -1.0))


@hypothesis("weights in each other's place", cost=28)
def exchanged(failure: Failure) -> Iterator[Change]:
    """The parts of one tensor have no names to tell them apart."""
    return _exchanges(failure, lambda a, b: a.rows.names == b.rows.names)


@hypothesis("weights in each other's place", cost=34)
def exchanged_unnamed(failure: Failure) -> Iterator[Change]:
    named = failure.pairing.named

    def unsure(a: Pair, b: Pair) -> bool:
        return any((named.get(pair.weight.name),) != pair.rows.names for pair in (a, b))

    return _exchanges(failure, lambda a, b: a.rows.names != b.rows.names and unsure(a, b))


@hypothesis("weights in each other's place", cost=29)
def split_otherwise(failure: Failure) -> Iterator[Change]:
    """Two weights are the halves of one tensor's rows, or every other row."""
    uses = sorted(weight_uses(failure), key=lambda use: failure.replay.index[use.node])
    for a, b in itertools.combinations(uses, 2):
        first, second = sorted((a, b), key=lambda use: int(use.pair.rows.row[0]))
        alike = a.pair.rows.sources == b.pair.rows.sources and len(a.pair.rows.sources) == 1
        if (
            alike
            and a.leaf.ne == b.leaf.ne
            and a.pair.rows.width == a.leaf.ne[0]
            and a.node is not b.node
        ):
            each = (use.pair.rows.row.reshape(-1, a.leaf.ne[1]) for use in (first, second))
            rows = np.sort(np.hstack(list(each)))
            ways = {
                "in halves": np.split(rows, 2, axis=1),
                "by turns": [rows[:, ::2], rows[:, 1::2]],
            }
            for way, parts in ways.items():
                if not np.array_equal(parts[0].ravel(), first.pair.rows.row):
                    yield _resplit(failure, list(zip((first, second), parts, strict=True)), way)


def _resplit(failure: Failure, parts: list[tuple[Use, Array]], way: str) -> Change:
    edits = {}
    for use, rows in parts:
        pair = replace(use.pair, rows=replace(use.pair.rows, row=rows.reshape(-1)))
        right = functools.partial(_fixed, functools.partial(pair.right, failure.pairing.catalogue))
        edits[use.node] = with_values(failure.replay.keys[use.leaf], right)
    return Change(
        Kind.WEIGHT_ORDER,
        edits,
        f"they are split wrongly from {pair.partner}; taking its rows {way}",
        "Check how the converter splits it.",
        detail=way,
        blamed=[use.leaf for use, _ in parts],
        through=frozenset().union(*(use.through for use, _ in parts)),
    )


def _exchanges(failure: Failure, possible: Callable[[Pair, Pair], bool]) -> Iterator[Change]:
    uses = sorted(weight_uses(failure), key=lambda use: failure.replay.index[use.node])
    for a, b in itertools.combinations(uses, 2):
        if (
            a.leaf.layout.size == b.leaf.layout.size
            and a.node is not b.node
            and possible(a.pair, b.pair)
        ):
            held = f"part of {a.pair.partner}" if a.pair.partner == b.pair.partner else "values"
            turned = a.pair.rows.transposed != b.pair.rows.transposed
            edits, patch = dict[Tensor, Edit](), Patch()
            for use, partner in ((a, b), (b, a)):
                own, other = (failure.replay.keys[x.leaf] for x in (use, partner))
                edits[use.node] = with_values(own, functools.partial(_others, other, turned))
                source = f"trace[{other.name!r}].numpy(){'.mT' if turned else ''}"
                patch[own.name] = f"{source}.reshape{use.leaf.shape}"
            yield Change(
                Kind.WEIGHT_SWAP,
                edits,
                f"they are swapped: each holds the other's {held}; the reverse",
                "Check how the converter splits and names them.",
                blamed=[a.leaf, b.leaf],
                patch=patch,
                through=a.through | b.through,
            )


@hypothesis("other orders of rows", cost=11)
def columns_in_order(failure: Failure) -> Iterator[Change]:
    catalogue = failure.pairing.catalogue
    for use in (use for use in weight_uses(failure) if use.pair.rows.turned):
        rows, key = use.pair.rows, failure.replay.keys[use.leaf]
        if rows.permuted and not rows.transposed:
            ordered = replace(use.pair, rows=rows.reordered(np.arange(len(rows.row))))
            right = functools.partial(ordered.right, catalogue)
            yield Change(
                Kind.WEIGHT_ORDER,
                {use.node: with_values(key, functools.partial(_fixed, right))},
                f"its columns are {orders.described(rows.order)}; the reference's order",
                "Check how the converter permutes it.",
                blamed=[use.leaf],
                through=use.through,
                right=right,
            )


def _fixed(values: Callable[[], Array], _: Replay) -> Array:
    return values()


def _others(key: Key, turned: bool, replay: Replay) -> Array:
    values = replay.value(replay.tensors[key])
    return values.mT if turned else values


def _with_offset(failure: Failure, use: Use, by: float) -> Change:
    return _stored_as(failure, use, Form(offset=by))


def _stored_as(failure: Failure, use: Use, form: Form) -> Change:
    pair, right = use.pair, functools.partial(use.pair.right, failure.pairing.catalogue, form)
    users = topology.consumers(failure.replay.graph)[use.leaf]
    source = form.python(f"trace[{pair.weight.name!r}].numpy()")
    kind = (
        Kind.WEIGHT_OFFSET if form.offset else Kind.WEIGHT if form.function else Kind.WEIGHT_SCALE
    )
    return Change(
        kind,
        dict.fromkeys(
            users, with_values(failure.replay.keys[use.leaf], functools.partial(_fixed, right))
        ),
        f"it holds the reference's values as they are; {form.text(pair.partner)}",
        f"Have the converter store {form.text(pair.partner)}.",
        detail=form,
        blamed=[use.leaf],
        patch={pair.weight.name: source} if source else {},
        through=use.through,
        right=right,
    )
