"""A node's operands are swapped, or one of them is another tensor, or lacks a residual."""

import itertools
from collections.abc import Iterator

import numpy as np

from ggnb._analysis.identity import Key
from ggnb._analysis.layers import unnumbered
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare.hypotheses import (
    Change,
    Failure,
    Kind,
    hypothesis,
    on_operand,
    per_evaluation,
)
from ggnb._diagnose.compare.hypotheses._sites import activations
from ggnb._diagnose.compare.replay import Edit, Operands, Replay, Rule, Segment
from ggnb.ops import _traits as traits
from ggnb.ops._arithmetic import ADD, MUL

_REACH = 64  # how many nodes back another operand is looked for


@hypothesis("other operands", cost=30)
def swapped(failure: Failure) -> Iterator[Change]:
    name = failure.replay.name
    for node in failure.suspects[::-1]:
        given = [(slot, x) for slot, x in enumerate(node.src) if x and not x.layout.type.integer]
        for (i, a), (j, b) in itertools.combinations(given, 2):
            if a.ne == b.ne and node.op not in (ADD.name, MUL.name, *traits.TRANSFER):
                text = f"its operands {name(a)} and {name(b)} are swapped; the other order"
                edits = {node: _swap(i, j)}
                yield Change(Kind.OPERANDS, edits, text, "Swap the two operands.", detail=(i, j))


@hypothesis("other operands", cost=130)
def another_tensor(failure: Failure) -> Iterator[Change]:
    replay = failure.replay
    inputs = [t for t in replay.leaves if t not in failure.pairs and "input" in t.flags]
    for site in activations(failure):
        earlier = replay.graph.nodes[: replay.index[site.node]][-_REACH:]
        for other in dict.fromkeys((*earlier[::-1], *failure.segment.edge, *inputs)):
            if other.ne == site.tensor.ne and other is not site.tensor and _usable(failure, other):
                key = replay.keys[other]
                detail = site.detail(unnumbered(key.name))
                edits = {site.node: per_evaluation(_in_place_of, site.slot, key)}
                text, fix = (
                    f"{site} is the wrong tensor; {key.name}",
                    f"Use {key.name} in its place.",
                )
                yield Change(Kind.OPERANDS, edits, text, fix, detail=detail)
                edits = {site.node: per_evaluation(_added_to, site.slot, key)}
                text, fix = f"{site} lacks a residual; adding {key.name}", f"Add {key.name} to it."
                yield Change(Kind.MISSING_OP, edits, text, fix, detail=detail)


def _swap(i: int, j: int) -> Edit:
    def edit(rule: Rule, _: Replay, node: Tensor, operands: Operands) -> Array:
        given = list(operands)
        given[i], given[j] = given[j], given[i]
        return rule(node, given)

    return edit


def _in_place_of(replay: Replay, slot: int | None, key: Key) -> Edit:
    return on_operand(slot, lambda _: replay.value(replay.tensors[key]))


def _added_to(replay: Replay, slot: int | None, key: Key) -> Edit:
    return on_operand(slot, np.add, replay.value(replay.tensors[key]))


def _usable(failure: Failure, tensor: Tensor) -> bool:
    owner, replay = tensor.owner, failure.replay
    if "skipped" in owner.flags or tensor.layout.type.integer or tensor.op in traits.SCATTER:
        return False
    if owner.is_leaf:
        return owner in failure.segment.edge or owner in replay.leaves
    return owner in replay.fixed or not Segment(replay, owner).obstacle
