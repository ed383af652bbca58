"""Checkpoints: the nodes whose values the reference knows.

A node that uses a paired weight does what that weight's module did, so the module's input and
output belong before and after it. No activation is matched by its value, which a fault would spoil.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ggnb._analysis import lora, topology
from ggnb._analysis.layers import layers
from ggnb._analysis.measures import nmse
from ggnb._core import Array, Graph, Tensor, listed
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.buffers import laid_out
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.weights.judging import Pair
from ggnb._diagnose.compare.weights.rows import Rows, picked
from ggnb.ops import _traits as traits
from ggnb.ops._arithmetic import ADD, MUL

Pairs = Mapping[Tensor, Pair]


class Role(IntEnum):
    """Why a tensor is taken to belong to a node, most trusted first."""

    GIVEN = 0
    INPUT = 1
    OUTPUT = 2


class Candidate(NamedTuple):
    """`view` should hold the reference's tensor, or the features that `rows` picks from several."""

    view: Tensor
    names: tuple[str, ...]
    role: Role
    rows: Rows | None = None


@dataclass(eq=False)
class Checkpoint:
    node: Tensor
    name: str  # the reference's
    expected: Array  # flat
    known: Array | None  # which elements the reference has, if not all
    for_rows: Callable[[Array], Array] | None = None  # `expected` for as many other tokens
    error: float = 0.0  # before any repair
    limit: float = tol.FLOOR
    nodes: list[Tensor] = field(default_factory=list)  # of its segment
    edge: list[Tensor] = field(default_factory=list)

    @property
    def fails(self) -> bool:
        return self.error > self.limit

    def residual(self, values: Array) -> Array:
        difference = np.where(values == self.expected, 0, values - self.expected)
        return difference if self.known is None else difference[self.known]

    def distance(self, values: Array) -> float:
        chosen = slice(None) if self.known is None else self.known
        return nmse(values[chosen], self.expected[chosen])


def candidates(
    reference: Reference,
    replay: Replay,
    pairs: Pairs,
    given: Mapping[Tensor, str],
    changed: Collection[Tensor] = (),
) -> dict[Tensor, list[Candidate]]:
    """For the nodes of an evaluation, in order, what they may hold.

    changed: the weights whose nodes may do more than their modules, as by a scale folded in.
    """
    found = [Candidate(view, (name,), Role.GIVEN) for view, name in given.items()]
    found += _from_weights(reference, replay.graph, pairs, changed)
    # What one module returns, the graph may finish only where the next one takes it.
    taken = {c.names: c.view.owner for c in found if c.role == Role.INPUT}
    found = [
        c
        for c in found
        if c.role != Role.OUTPUT or c.rows or taken.get(c.names, c.view.owner) is c.view.owner
    ]
    by_owner: dict[Tensor, list[Candidate]] = {}
    for candidate in (*found, *_from_results(reference, replay, pairs)):
        owner = candidate.view.owner
        if topology.is_dense(owner) and owner.layout.size == candidate.view.layout.size:
            by_owner.setdefault(owner, []).append(candidate)
    nodes = [node for node in topology.computed(replay.graph) if node in by_owner]
    if reference.provenance.missing:
        nodes = _without_last_layer(replay.graph, nodes)
    return {node: by_owner[node] for node in nodes}


def _without_last_layer(graph: Graph, nodes: list[Tensor]) -> list[Tensor]:
    """Where a reference breaks off, it cannot show whether the graph makes up for a difference."""
    numbers = [layers(graph)[graph.index.of[node]] for node in nodes]
    if len(set(numbers) - {None}) < 2:
        return []  # what the graph prepares for all layers is not used up yet
    return nodes[: max(place for place, n in enumerate(numbers, 1) if n != numbers[-1])]


def _from_weights(
    reference: Reference, graph: Graph, pairs: Pairs, changed: Collection[Tensor]
) -> list[Candidate]:
    found: list[Candidate] = []
    uses: Counter[tuple[Tensor, str]] = Counter()
    last_use: dict[str, Tensor] = {}  # of the weights whose calls were not recognised
    for node in (node for node in topology.working(graph) if node.op not in traits.TRANSFER):
        for slot in range(len(node.src)):
            leaf = topology.leaf_behind(node, slot)
            if leaf and leaf not in changed and (pair := pairs.get(leaf)) and not pair.rows.turned:
                made = list(_around(reference, node, slot, pair, uses[leaf, node.op]))
                uses[leaf, node.op] += 1
                end = _end_of_module(reference, graph, node, pair, pairs)
                found += [c._replace(view=end) if c.view is node else c for c in made]
                if not made:
                    last_use |= dict.fromkeys(pair.rows.names, end)
    placed = {name for c in found if c.role == Role.OUTPUT for name in c.names}
    # A kernel that is split into several has its result only in their sum.
    parts = Counter(name for pair in pairs.values() for name in pair.rows.names)
    for call in reference.calls[:-1]:
        ends = [last_use[name] for name in call.weights if name in last_use]
        once = all(len(reference.users[name]) == 1 and parts[name] < 2 for name in call.weights)
        plain = call.innermost and len(call.outputs) == 1 and call.outputs[0] not in placed
        if plain and ends and (once or ends[0].op in traits.LOOKUP):
            end = max(ends, key=graph.index.of.__getitem__)
            found.append(Candidate(end, (call.outputs[0],), Role.OUTPUT))
    return found


def _from_results(reference: Reference, replay: Replay, pairs: Pairs) -> Iterator[Candidate]:
    """What the whole module returns belongs to the last of the graph's outputs that fit it."""
    names, graph = reference.floats(reference.whole.outputs), replay.graph
    used = {name for pair in pairs.values() for name in pair.rows.names}
    if reference.users.keys() - used - set(reference.buffers):
        names = names[:1]  # the others may come from a head that the graph leaves out
    returned = [reference.trace[name].tensor for name in names]
    rows = [tensor.ne[0] for tensor in returned if replay.tokens]
    sizes = [tensor.layout.size for tensor in returned]
    outputs = (n for n in topology.computed(graph) if "output" in n.flags or n in graph.outputs)
    fitting = [node for node in outputs if node.layout.size in sizes or node.ne[0] in rows]
    for node, name in itertools.product(fitting[-len(names) :], names):
        yield Candidate(node, (name,), Role.INPUT)


def _around(
    reference: Reference, node: Tensor, slot: int, pair: Pair, use: int
) -> Iterator[Candidate]:
    """What follows from the `use`th time that this op takes a weight."""
    weight, other = node.src[slot], node.src[1 - slot] if slot < 2 and node.src[1:] else None
    if weight is None or other is None:
        return
    if topology.is_projection(node) and slot == 0 and weight.ne == pair.weight.ne:
        ends = [reference.products(source.name) for source in pair.rows.sources]
        if all(len(calls) > use for calls in ends) and len(pair.rows.row) == node.ne[0]:
            yield Candidate(other, (ends[0][use][0],), Role.INPUT)
            yield Candidate(node, tuple(calls[use][1] for calls in ends), Role.OUTPUT, pair.rows)
    elif node.op == MUL.name and len(calls := reference.scalings(pair.rows.names[0])) > use:
        if other.op in traits.NORM and other.src[0]:
            yield Candidate(other.src[0], (calls[use][0],), Role.INPUT)
        yield Candidate(node, (calls[use][1],), Role.OUTPUT)


def _end_of_module(
    reference: Reference, graph: Graph, node: Tensor, pair: Pair, pairs: Pairs
) -> Tensor:
    """The last node that belongs to the same module as `node`: its bias, say."""
    calls = (call for name in pair.rows.names for call in reference.users.get(name, ()))
    own = {name for call in calls for name in call.weights} - set(pair.rows.names)
    if pair.merge and node in lora.adapted(graph):
        node = lora.adapted(graph)[node].result
    later = node
    while own and len(after := topology.consumers(graph).get(later, [])) == 1:
        later = after[0]
        bias = topology.leaf_behind(later, 1) if later.op == ADD.name else None
        if bias and (bias not in pairs or own.intersection(pairs[bias].rows.names)):
            return later
        if later.op not in traits.COPY:
            break
    return node


def resolve(
    reference: Reference, found: Sequence[Candidate], tokens: Sequence[Array], values: Array | None
) -> Checkpoint | None:
    """The most trusted candidate that fits the node's size; of those, the nearest to `values`.

    tokens: the sets of the reference's rows that a node of this evaluation may hold.
    """
    for role in Role:
        distinct = {(c.names, c.view.layout): c for c in found if c.role == role}.values()
        options = [point for c in distinct for point in _arrangements(reference, c, tokens)]
        if options[1:] and values is not None:
            errors = [point.distance(values) for point in options]
            best = int(np.argmin(errors))
            return options[best if errors[best] < min(tol.UNRELATED, errors[0] / tol.BETTER) else 0]
        if options:
            return options[0]
    return None


def token_sets(replay: Replay) -> list[Array]:
    """All of an evaluation's tokens, and each selection of them that it goes on with."""
    if replay.tokens is None:
        return []
    found = [replay.tokens.rows]
    for node in topology.working(replay.graph):
        if node.op in traits.LOOKUP and (rows := node.src[0]) and (ids := node.src[1]):
            chosen = not rows.owner.is_leaf and rows.ne[1:] == (len(found[0]), 1, 1)
            if chosen and ids.is_leaf and replay.trace.store.has(ids):
                found.append(found[0].take(replay.trace[ids].numpy().reshape(-1), mode="clip"))
    return list({tuple(tokens): tokens for tokens in found}.values())


def _arrangements(
    reference: Reference, candidate: Candidate, tokens: Sequence[Array]
) -> Iterator[Checkpoint]:
    """The ways to lay the reference's tensor over the view."""
    view, array = candidate.view, _features(reference, candidate)
    if array is None:
        return
    name = listed(candidate.names)
    by_token = reference.by_token(array) if tokens else []
    if not by_token and array.size == view.layout.size:
        for order in _orders(np.squeeze(array), view):
            yield Checkpoint(view.owner, name, _laid(array, order, view), None)
    for table, rows in itertools.product(by_token, tokens):
        if table[0].size * len(rows) == view.layout.size and rows.max() >= 0:
            known = np.broadcast_to(rows >= 0, (len(rows), *table.shape[1:])[::-1]).T
            for order in _orders(np.squeeze(known), view):
                mask = None if rows.min() >= 0 else _laid(known, order, view)
                for_rows = functools.partial(_for_rows, table, order, view)
                yield Checkpoint(view.owner, name, for_rows(rows), mask, for_rows)


def _orders(part: Array, view: Tensor) -> list[tuple[int, ...]]:
    """The orders of its axes that give `part` the view's shape, and last its own."""
    wanted, plain = tuple(n for n in view.shape if n > 1), tuple(range(part.ndim))
    if part.shape == wanted:
        return [plain]
    return [*(o for o in itertools.permutations(plain) if part.transpose(o).shape == wanted), plain]


def _for_rows(table: Array, order: Sequence[int], view: Tensor, rows: Array) -> Array:
    return _laid(picked(table, rows) if rows.min() >= 0 else table[rows], order, view)


def _features(reference: Reference, candidate: Candidate) -> Array | None:
    if not all(map(reference.has, candidate.names)):
        return None
    arrays, rows = [reference[name] for name in candidate.names], candidate.rows
    if rows is None:
        return arrays[0]
    if not rows.origin.any() and np.array_equal(rows.row, np.arange(arrays[0].shape[-1])):
        return arrays[0]
    result = np.zeros((*arrays[0].shape[:-1], len(rows.row)), np.float32)
    for origin, array in enumerate(arrays):
        chosen = rows.origin == origin
        if array.shape[:-1] != result.shape[:-1] or rows.row[chosen].max() >= array.shape[-1]:
            return None
        result[..., chosen] = array[..., rows.row[chosen]]
    return reference.spool.keep(result)


def _laid(part: Array, order: Sequence[int], view: Tensor) -> Array:
    """As the view's owner holds it."""
    array = np.squeeze(part).transpose(order)
    if view.layout.contiguous:
        return array.reshape(-1)
    flat = np.zeros(array.size, array.dtype)
    laid_out(flat, view.layout)[...] = array.reshape(view.ne[::-1])
    return flat
