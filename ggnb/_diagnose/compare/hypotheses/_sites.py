"""The places in a segment where a step may be missing."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.identity import Key
from ggnb._analysis.layers import unnumbered
from ggnb._analysis.masks import mask_slot
from ggnb._analysis.topology import leaf_behind, read_slots
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare.buffers import laid_out
from ggnb._diagnose.compare.hypotheses import Failure, on_operand
from ggnb._diagnose.compare.replay import Edit, Operands, Replay, Rule, Segment
from ggnb._diagnose.compare.weights.judging import Pair
from ggnb.ops import _traits as traits

_LARGE = 2**22  # elements; a weight of this size is not worth permuting on a guess


class Site(NamedTuple):
    """An operand of `node`, or with no slot its result."""

    node: Tensor
    slot: int | None
    tensor: Tensor
    name: str

    def __str__(self) -> str:
        return "its result" if self.slot is None else f"its operand {self.name}"

    def detail(self, *more: Hashable) -> Hashable:
        return self.slot, unnumbered(self.name), *more

    def edits(self, change: Callable[..., Array], *arguments: Any) -> dict[Tensor, Edit]:
        return {self.node: on_operand(self.slot, change, *arguments)}


def activations(failure: Failure, *, moved: bool = False) -> Iterator[Site]:
    """The result and the operands before it. `moved` adds those of copies, and views of weights."""
    target = failure.point.node
    yield Site(target, None, target, "")
    for site, leaf in _operands(failure):
        viewed = moved and site.tensor is not leaf and site.tensor.layout.size < _LARGE
        if viewed or (leaf not in failure.pairs and (moved or site.node.op not in traits.TRANSFER)):
            yield site


class Use(NamedTuple):
    node: Tensor
    leaf: Tensor
    pair: Pair
    through: frozenset[Tensor]  # the checkpoint between this node and the segment, if there is one


def weight_uses(failure: Failure) -> list[Use]:
    """The weights in the segment, and those that make the checkpoints that it starts from."""
    places = [(node, frozenset[Tensor]()) for node in failure.suspects[::-1]]
    for point in (owner for owner in failure.segment.edge if not owner.is_leaf):
        behind = Segment(failure.replay, point)
        if len(behind.nodes) <= 2 and not behind.obstacle:  # a product, and its bias
            places += [(node, frozenset([point])) for node in behind.nodes]
    found: dict[Tensor, Use] = {}
    for node, through in places:
        for leaf in filter(None, node.reads):
            if pair := failure.pairs.get(leaf):
                found.setdefault(leaf, Use(node, leaf, pair, through))
    return list(found.values())


def _operands(failure: Failure) -> Iterator[tuple[Site, Tensor | None]]:
    for node in failure.suspects[::-1]:
        for slot in read_slots(node):
            source = node.src[slot]
            if source and slot < 3 and slot != mask_slot(node) and not source.layout.type.integer:
                yield Site(node, slot, source, failure.replay.name(source)), leaf_behind(node, slot)


def with_values(key: Key, values: Callable[[Replay], Array]) -> Edit:
    """Other values for a weight, through whichever view a node reads it."""

    def edit(rule: Rule, replay: Replay, node: Tensor, operands: Operands) -> Array:
        given, flat = list(operands), np.reshape(values(replay), -1)
        for slot, (source, owner) in enumerate(zip(node.src, node.reads, strict=True)):
            if source and owner and replay.keys[owner] == key:
                given[slot] = laid_out(flat, source.layout)
        return rule(node, given)

    return edit
