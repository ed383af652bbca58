"""Points: the nodes whose values the reference knows.

A node that uses a paired weight does what that weight's module did, so the module's input and
output belong before and after it. No activation is matched by its value, which a fault would spoil.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._core.tensor import Tensor
from ggnb._core.types import Array
from ggnb._diagnose.compare.pairing import Pair
from ggnb._diagnose.compare.reference import Call, Reference
from ggnb._diagnose.compare.replay import TRANSFERS, Replay, computed, is_dense, laid_out
from ggnb._diagnose.compare.rows import Rows
from ggnb._diagnose.compare.wording import listed
from ggnb.ops import _traits as traits

GIVEN, INPUT, OUTPUT = range(3)  # who says that a tensor belongs to a node, most trusted first


class Claim(NamedTuple):
    """`view` should hold the reference's tensor, or the features that `rows` picks from several."""

    view: Tensor
    names: tuple[str, ...]
    rank: int
    rows: Rows | None = None


@dataclass(eq=False)
class Point:
    node: Tensor
    name: str  # the reference's
    expected: Array  # flat
    known: Array | None  # which elements the reference has, if not all
    error: float = math.nan  # before any repair
    limit: float = 0.0
    nodes: list[Tensor] = field(default_factory=list)  # of its stretch
    edge: list[Tensor] = field(default_factory=list)

    def residual(self, values: Array) -> Array:
        difference = np.where(values == self.expected, 0, values - self.expected)
        return difference if self.known is None else difference[self.known]

    def distance(self, values: Array) -> float:
        chosen = slice(None) if self.known is None else self.known
        return nmse(values[chosen], self.expected[chosen])


def consumers_of(nodes: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For each owner, the nodes that read its buffer."""
    consumers: dict[Tensor, list[Tensor]] = {}
    for node in nodes:
        for owner in dict.fromkeys(node.reads) if not node.alias else ():
            if owner:
                consumers.setdefault(owner, []).append(node)
    return consumers


def leaf_behind(owner: Tensor | None) -> Tensor | None:
    """The leaf that `owner` is, or is a plain copy of."""
    while owner and owner.op in traits.COPY:
        owner = owner.reads[0]
    return owner if owner and owner.is_leaf else None


class Locator:
    """Finds the claims on an evaluation's nodes."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._ends: dict[tuple[str, str], list[tuple[str, str]]] = {}

    def claims(
        self, replay: Replay, pairs: Mapping[Tensor, Pair], given: Mapping[Tensor, str]
    ) -> dict[Tensor, list[Claim]]:
        nodes = computed(replay.trace)
        consumers = consumers_of(nodes)
        found = [Claim(view, (name,), GIVEN) for view, name in given.items()]
        uses: Counter[tuple[Tensor, str]] = Counter()
        last_use: dict[str, Tensor] = {}
        for node in (node for node in nodes if not node.alias and node.op not in TRANSFERS):
            for slot, leaf in enumerate(map(leaf_behind, node.reads)):
                if leaf and (pair := pairs.get(leaf)):
                    made = list(self._around(node, slot, pair, uses[leaf, node.op]))
                    uses[leaf, node.op] += 1
                    end = self._end(node, pair, pairs, consumers)
                    found += [c._replace(view=end) if c.view is node else c for c in made]
                    last_use |= dict.fromkeys(() if made else pair.rows.names, end)
        claimed = {name for claim in found if claim.rank == OUTPUT for name in claim.names}
        for call in self.reference.calls[:-1]:
            ends = [last_use[name] for name in call.weights if name in last_use]
            once = all(len(self.reference.users[name]) == 1 for name in call.weights)
            plain = call.innermost and len(call.outputs) == 1 and call.outputs[0] not in claimed
            if plain and ends and (once or ends[0].op == "GET_ROWS"):
                end = max(ends, key=replay.graph.index.of.__getitem__)
                found.append(Claim(end, (call.outputs[0],), OUTPUT))
        # What one module returns, the graph may finish only where the next one takes it.
        taken = {claim.names: claim.view.owner for claim in found if claim.rank == INPUT}
        found = [
            claim
            for claim in found
            if claim.rank != OUTPUT or claim.rows or claim.names not in taken
            or taken[claim.names] is claim.view.owner
        ]  # fmt: skip
        found += self._results(replay, nodes, pairs)
        by_owner: dict[Tensor, list[Claim]] = {}
        for claim in found:
            owner = claim.view.owner
            if (
                not owner.is_leaf
                and is_dense(owner)
                and owner.layout.size == claim.view.layout.size
            ):
                by_owner.setdefault(owner, []).append(claim)
        return {node: by_owner[node] for node in nodes if node in by_owner}

    def _results(
        self, replay: Replay, nodes: list[Tensor], pairs: Mapping[Tensor, Pair]
    ) -> Iterator[Claim]:
        """What the whole module returns belongs to the last of the graph's outputs that fit it."""
        names = self.reference.floats(self.reference.whole.outputs)
        used = {name for pair in pairs.values() for name in pair.rows.names}
        if self.reference.users.keys() - used - set(self.reference.buffers):
            names = names[:1]  # the others may come from a head that the graph leaves out
        returned = [self.reference.trace[name].tensor for name in names]
        rows = [tensor.ne[0] for tensor in returned if replay.count]
        outputs = (node for node in nodes if "output" in node.flags or node in replay.graph.outputs)
        sizes = [tensor.layout.size for tensor in returned]
        fitting = [node for node in outputs if node.layout.size in sizes or node.ne[0] in rows]
        for node, name in itertools.product(fitting[-len(names) :], names):
            yield Claim(node, (name,), INPUT)

    def _around(self, node: Tensor, slot: int, pair: Pair, use: int) -> Iterator[Claim]:
        """The claims that follow from the `use`th time that this op takes a weight."""
        weight, other = node.src[slot], node.src[1 - slot] if slot < 2 and node.src[1:] else None
        if weight is None or other is None:
            return
        if node.op == "MUL_MAT" and slot == 0 and weight.ne == pair.weight.ne:
            ends = [self._calls(source.name, "product") for source in pair.rows.sources]
            if all(len(calls) > use for calls in ends) and len(pair.rows.row) == node.ne[0]:
                yield Claim(other, (ends[0][use][0],), INPUT)
                yield Claim(node, tuple(calls[use][1] for calls in ends), OUTPUT, pair.rows)
        elif node.op == "MUL" and len(calls := self._calls(pair.rows.names[0], "scaling")) > use:
            if other.op.endswith("NORM") and other.src[0]:
                yield Claim(other.src[0], (calls[use][0],), INPUT)
            yield Claim(node, (calls[use][1],), OUTPUT)

    def _calls(self, weight: str, kind: str) -> list[tuple[str, str]]:
        if (weight, kind) not in self._ends:
            ends = getattr(self.reference, kind)
            calls: list[Call] = self.reference.users.get(weight, [])
            self._ends[weight, kind] = list(filter(None, (ends(call, weight) for call in calls)))
        return self._ends[weight, kind]

    def _end(
        self,
        node: Tensor,
        pair: Pair,
        pairs: Mapping[Tensor, Pair],
        consumers: Mapping[Tensor, list[Tensor]],
    ) -> Tensor:
        """The last node that belongs to the same module: its bias, say."""
        calls = (call for name in pair.rows.names for call in self.reference.users.get(name, ()))
        own = {name for call in calls for name in call.weights} - set(pair.rows.names)
        end = node
        while own and len(after := consumers.get(node, [])) == 1:
            node = after[0]
            bias = leaf_behind(node.reads[-1]) if node.op == "ADD" else None
            if bias and (bias not in pairs or own.intersection(pairs[bias].rows.names)):
                return node
            if node.op not in traits.COPY:
                break
        return end


def resolve(
    reference: Reference, claims: Sequence[Claim], tokens: Sequence[Array], values: Array | None
) -> Point | None:
    """The most trusted claim that fits the node's size; of those, the nearest to `values`.

    tokens: the sets of the reference's tokens that a node of this evaluation may hold.
    """
    for rank in sorted({claim.rank for claim in claims}):
        options = []
        for claim in {(c.names, c.view.layout): c for c in claims if c.rank == rank}.values():
            owner = claim.view.owner
            for array, known in _arrangements(reference, claim, tokens):
                flat, mask = (
                    None if x is None else _as_owner(x, claim.view) for x in (array, known)
                )
                if flat is not None and (mask is None or mask.any()):
                    options.append(Point(owner, listed(claim.names), flat, mask))
        if options[1:] and values is not None:
            errors = [point.distance(values) for point in options]
            best = int(np.argmin(errors))
            return options[best if errors[best] < min(0.5, errors[0] / 2) else 0]
        if options:
            return options[0]
    return None


def token_sets(replay: Replay) -> list[Array]:
    """All of an evaluation's tokens, and each selection of them that it goes on with."""
    if replay.count is None:
        return []
    everything = replay.start + np.arange(replay.count)
    found: dict[Tensor | None, Array] = {None: everything}
    for node in computed(replay.trace):
        if node.op == "GET_ROWS" and (rows := node.src[0]) and (ids := node.src[1]):
            chosen = not rows.owner.is_leaf and rows.ne[1:] == (replay.count, 1, 1)
            if chosen and ids.is_leaf and replay.trace.store.has(ids):
                found[ids] = everything.take(replay.trace[ids].numpy().reshape(-1), mode="clip")
    return list({tuple(tokens): tokens for tokens in found.values()}.values())


def _arrangements(
    reference: Reference, claim: Claim, tokens: Sequence[Array]
) -> Iterator[tuple[Array, Array | None]]:
    """The ways to lay the reference's tensor over the view, each with the part that is known."""
    array = _features(reference, claim)
    if array is None:
        return
    size, total = claim.view.layout.size, len(reference.tokens or ())
    choices: list[tuple[Array, Array | None]] = []
    array = array[None] if total == 1 else array
    axes = [axis for axis, n in enumerate(array.shape) if n == total and tokens]
    for axis, chosen in itertools.product(axes, tokens):
        if array.size // total * len(chosen) == size:
            part = np.moveaxis(array, axis, 0)[np.minimum(chosen, total - 1)]
            known = np.broadcast_to(
                (chosen < total).reshape(-1, *[1] * (part.ndim - 1)), part.shape
            )
            choices.append((part, None if chosen.max() < total else known))
    if not axes and array.size == size:
        choices.append((array, None))
    wanted = tuple(n for n in claim.view.shape if n > 1)
    for part, mask in choices:
        squeezed = np.squeeze(part)
        orders = itertools.permutations(range(squeezed.ndim))
        fitting = [order for order in orders if tuple(squeezed.shape[a] for a in order) == wanted]
        plain = tuple(range(squeezed.ndim))
        for order in [plain] if squeezed.shape == wanted else [*fitting, plain]:
            yield (
                squeezed.transpose(order),
                mask if mask is None else np.squeeze(mask).transpose(order),
            )


def _features(reference: Reference, claim: Claim) -> Array | None:
    arrays, rows = [reference[name] for name in claim.names], claim.rows
    if rows is None:
        return arrays[0]
    result = np.zeros((*arrays[0].shape[:-1], len(rows.row)), np.float32)
    for origin, array in enumerate(arrays):
        chosen = rows.origin == origin
        if array.shape[:-1] != result.shape[:-1] or rows.row[chosen].max() >= array.shape[-1]:
            return None
        result[..., chosen] = array[..., rows.row[chosen]]
    return result


def _as_owner(array: Array, view: Tensor) -> Array:
    if view.layout.contiguous:
        return array.reshape(-1)
    flat = np.zeros(array.size, array.dtype)
    laid_out(flat, view.layout)[...] = array.reshape(view.ne[::-1])
    return flat
