"""Changes to how a weight is arranged: its rows in another order, or transposed."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ggnb._core.tensor import Tensor
from ggnb._core.types import Array
from ggnb._diagnose.compare.changes import Change, Scene, on_operand
from ggnb._diagnose.compare.pairing import Pair
from ggnb._diagnose.compare.replay import Stretch
from ggnb._diagnose.compare.rows import interleaved, values_of
from ggnb._diagnose.compare.wording import ranges
from ggnb.ops import _traits as traits

_CONVERT = "Check how the converter permutes it."


class Use(NamedTuple):
    node: Tensor
    leaf: Tensor
    pair: Pair
    through: frozenset[Tensor]  # the point between this node and the stretch, if there is one


def oddities(scene: Scene) -> Iterator[Change]:
    """Weights that are not arranged as they are in most other layers."""
    odd = [(use, usual) for use in _uses(scene) if (usual := _usual(scene, use.pair)) is not None]
    for chosen in [odd] * (len(odd) > 1) + [[one] for one in odd]:
        yield _reordered(scene, chosen, ", as the other layers do,")


def arrangements(scene: Scene) -> Iterator[Change]:
    uses = list(_uses(scene))
    heads = sorted({node.ne[0] for node in scene.stretch.nodes if node.op == "ROPE"})
    for count in (2, 1):
        for chosen in itertools.combinations(filter(_has_rows, uses), count):
            sizes = [len(use.pair.rows.row) for use in chosen]
            orders = [[np.arange(size) for size in sizes]]
            for head in (head for head in heads if not any(size % head for size in sizes)):
                orders.append([interleaved(size, head) for size in sizes])
            for new in orders:
                moves = list(zip(chosen, new, strict=True))
                if not any(np.array_equal(use.pair.rows.order, order) for use, order in moves):
                    yield _reordered(scene, moves)
    for use in uses:
        if use.leaf.ne[0] == use.leaf.ne[1]:
            yield _transposed(scene, use)


def described(order: Array) -> str:
    """A row order in words, relative to the reference's."""
    if (head := _head_of(order)) is not None:
        return f"interleaved in heads of {head}"
    if (head := _head_of(np.argsort(order))) is not None:
        return f"de-interleaved in heads of {head}"
    if (blocks := _blocks_of(order)) is not None:
        moved = f"in blocks of {len(order) // len(blocks)}, ordered {blocks}"
        return moved if len(blocks) > 1 else "in the reference's order"
    if _is_rotation(order):
        return f"rotated by {min(-order[0], len(order) - order[0], key=abs)}"
    misplaced = np.flatnonzero(order != np.arange(len(order))).tolist()
    return f"out of place at {ranges(misplaced)}"


def reordering(array: str, chosen: Array, shape: tuple[int, ...]) -> str | None:
    """Python for the rows `chosen` of the expression `array`, if they follow a pattern."""
    width = math.prod(shape) // len(chosen)
    for order, halves in ((chosen, "2, {}"), (np.argsort(chosen), "{}, 2")):
        if (head := _head_of(order)) is not None:
            split = f"(-1, {halves.format(head // 2)}, {width})"
            return f"{array}.reshape{split}.swapaxes(1, 2).reshape{shape}"
    if (blocks := _blocks_of(chosen)) is not None:
        return f"{array}.reshape({len(blocks)}, -1)[{blocks}].reshape{shape}"
    return f"np.roll({array}, {-chosen[0] * width})" if _is_rotation(chosen) else None


def _is_rotation(order: Array) -> bool:
    return np.array_equal(order, np.roll(np.arange(len(order)), -order[0]))


def _blocks_of(order: Array) -> list[int] | None:
    """The order of a few equal blocks, if whole blocks are all that has moved."""
    size = math.gcd(len(order), *(np.flatnonzero(np.diff(order) != 1) + 1))
    return (order[::size] // size).tolist() if len(order) <= 16 * size else None


def _head_of(order: Array) -> int | None:
    head = 2 * int(order[1]) if len(order) > 1 else 0
    regular = head > 2 and len(order) % head == 0
    return head if regular and np.array_equal(order, interleaved(len(order), head)) else None


def _has_rows(use: Use) -> bool:
    return use.pair.rows.width == use.leaf.ne[0]


def _uses(scene: Scene) -> Iterator[Use]:
    """The matrices in the stretch, and those that make the points that it starts from."""
    places = [(node, frozenset[Tensor]()) for node in scene.suspects]
    for point in (owner for owner in scene.stretch.edge if not owner.is_leaf):
        behind = Stretch(scene.replay, point)
        if len(behind.nodes) <= 2 and not behind.obstacle:  # a product, and its bias
            places.append((behind.nodes[0], frozenset([point])))
    for node, through in places:
        leaf = node.src[0] if node.op in (*traits.PRODUCT, "GET_ROWS") else None
        if leaf and (pair := scene.pairs.get(leaf)):
            yield Use(node, leaf, pair, through)


def usual_order(pair: Pair, siblings: list[Pair]) -> Array | None:
    """The order that most of the other layers have, if this one has another."""
    orders = [other.rows.order for other in siblings if len(other.rows.row) == len(pair.rows.row)]
    differing = [order for order in orders if not np.array_equal(order, pair.rows.order)]
    alike = [order for order in differing if np.array_equal(order, differing[len(differing) // 2])]
    return alike[0] if len(alike) > len(orders) / 2 else None


def _usual(scene: Scene, pair: Pair) -> Array | None:
    return usual_order(pair, scene.pairing.siblings(pair))


def _reordered(scene: Scene, moves: list[tuple[Use, Array]], remark: str = "") -> Change:
    edits, patch = {}, {}
    for use, order in moves:
        chosen = np.argsort(use.pair.rows.order)[order]
        shuffle = on_operand(0, lambda w, _, c=chosen: w.reshape(len(c), -1)[c].reshape(w.shape))  # type: ignore[misc]
        edits[use.node] = shuffle
        for point in (point for point in use.through if point.op == "ADD"):  # and so its bias
            edits[point] = on_operand(1, lambda b, _, c=chosen: b[..., c])  # type: ignore[misc]
        if source := reordering(f"trace[{use.pair.weight.name!r}].numpy()", chosen, use.leaf.shape):
            patch[use.pair.weight.name] = source
    first, order = moves[0]
    now, then = described(first.pair.rows.order), described(order)
    text = f"the rows are mis-ordered: they are {now}; having them {then}{remark}"
    return Change(
        "weight-order",
        edits,
        text,
        _CONVERT,
        [use.leaf for use, _ in moves],
        patch=dict(patch.items()) if len(patch) == len(moves) else {},
        through=frozenset().union(*(use.through for use, _ in moves)),
        right=lambda: scene.pairing.catalogue.gather(first.pair.rows.reordered(order)),
    )


def _transposed(scene: Scene, use: Use) -> Change:
    name = use.pair.weight.name
    return Change(
        "weight-order",
        {use.node: on_operand(0, lambda w, _: w.mT)},
        "it is transposed; its transpose",
        "Transpose it in the converter.",
        [use.leaf],
        patch={name: f"trace[{name!r}].numpy().mT"},
        through=use.through,
        right=lambda: values_of(use.pair.weight).mT,
    )
