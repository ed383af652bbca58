"""Gives two graphs the same values, so that `Graphs` can tell whether they compute the same."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ggnb._analysis import caches, identity, tokens, topology
from ggnb._analysis.identity import Key
from ggnb._analysis.token_rows import token_rows
from ggnb._core import Array, Graph, Tensor, per_graph
from ggnb._diagnose.compare import inputs
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.sides.runs.graphs import Graphs
from ggnb._diagnose.compare.sides.runs.overlap import Overlap, Shared, flat, forget_others
from ggnb._diagnose.compare.sides.runs.partners import Place
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops import _traits as traits

_TRIES = 2  # before two graphs are taken to be equivalent; the first may hold position 0 alone
_REMEMBERED = 256  # pairs of graphs


class Chain(NamedTuple):
    """The shared tokens of one sequence."""

    shared: Shared
    aligned: bool  # whether neither batch has earlier tokens of it


def longest_chain(mine: Sequence[Place], theirs: Sequence[Place], shared: Shared) -> Chain:
    """Of the chains that end in logits, if there are any."""
    here, there = ({place.token: place for place in side} for side in (mine, theirs))

    def merit(row: int) -> tuple[bool, int]:
        return mine[row].predicts and theirs[shared[row]].predicts, mine[row].token.position

    last = max(shared, key=merit)
    a: Place | None = mine[last]
    b: Place | None = theirs[shared[last]]
    chain = {}
    while a and b and a.row in shared:
        chain[a.row] = b.row
        a = here.get(a.token.parent) if a.token.parent else None
        b = there.get(b.token.parent) if b.token.parent else None
    return Chain(chain, aligned=a is None and b is None)


class Judged(NamedTuple):
    covered: Collection[int]  # by index, as the graph may come again
    detours: Collection[int]
    tries: int


class Structure:
    """`merged` gives the run's weights plus their LoRAs, where the reference has them so."""

    def __init__(
        self, ledger: Ledger, weights: Collection[Key], merged: Mapping[Key, Callable[[], Array]]
    ) -> None:
        self.ledger, self.weights, self.merged = ledger, weights, merged
        self.parameters: list[dict[str, Any]] = []
        self._judged: dict[Hashable, Judged] = {}

    def inputs(self, overlap: Overlap) -> dict[Tensor, Tensor]:
        """Compare the inputs. Gives them by the reference's leaf that takes each."""
        a, b, found = overlap.mine, overlap.theirs, {}
        keys, accidents = identity.keys(a.graph), _accidents(overlap)
        for leaf, other in _leaves(overlap):
            if keys[leaf] in self.weights or leaf in accidents:
                continue
            if "input" in leaf.flags and not overlap.same:
                continue
            found[other] = leaf
            if leaf in topology.caches(a.graph) or caches.shifts(a.graph):
                continue  # which cell holds what is an accident too
            if leaf is tokens.token_leaf(a.graph):
                continue  # the prompts are compared as a whole
            right = values_of(b[other]).reshape(leaf.shape)
            if fault := inputs.input_fault(a, leaf, b[other].name, right, other.layout.type):
                self.ledger.add((Kind.INPUT, keys[leaf]), fault)
        return found

    def judge(self, overlap: Overlap, chain: Chain | None, given: dict[Tensor, Tensor]) -> Judged:
        """`given` is what `inputs` gave."""
        a, b = overlap.mine, overlap.theirs
        shared = overlap.shared if overlap.same or chain is None else chain.shared
        aligned = overlap.same or chain is None or chain.aligned
        points = overlap.points if overlap.same else overlap.points_for(shared)
        own, twin = Replay(a), Replay(b)
        key = _outline(a.graph), _outline(b.graph), aligned, tuple(map(own.index.get, points))
        known = self._judged.pop(key, Judged((), (), 0))
        if known.tries < _TRIES:
            weights = {o: leaf for leaf, o in _leaves(overlap) if own.keys[leaf] in self.weights}
            for other, leaf in (weights | given).items():
                values = functools.partial(flat, a, leaf)
                twin.leaves[other] = self.merged.get(own.keys[leaf], values)
            for node, point in points.items():
                own.leaves[node] = functools.partial(flat, a, node)
                twin.leaves[point.theirs.node] = functools.partial(overlap.handed_over, point)
            forget_others(own, None if shared is None else list(shared))
            forget_others(twin, None if shared is None else list(shared.values()))
            graphs = Graphs(self.ledger, own, twin, overlap.pairs, points, aligned)
            self.parameters = self.parameters or graphs.parameters
            covered, detours = ([own.index[n] for n in x] for x in (graphs.covered, graphs.detours))
            known = Judged(covered, detours, known.tries + 1 if graphs.agree else 0)
        self._judged[key] = known
        if len(self._judged) > _REMEMBERED:
            del self._judged[next(iter(self._judged))]
        return known


def _leaves(overlap: Overlap) -> Iterator[tuple[Tensor, Tensor]]:
    """The paired leaves whose values can be exchanged."""
    a, b = overlap.mine.store, overlap.theirs.store
    for leaf, other in overlap.pairs.items():
        known = leaf.is_leaf and a.has(leaf) and b.has(other) and leaf.layout.type.id >= 0
        if known and leaf.layout.size == other.layout.size:
            yield leaf, other


def _accidents(overlap: Overlap) -> set[Tensor | None]:
    """The leaves that only say where things are, and those that the contexts have compared."""
    graph = overlap.mine.graph
    found: set[Tensor | None] = {c.leaf for pool in caches.pools(graph) for c in pool.caches}
    for leaf in graph.leaves:
        users = topology.consumers(graph).get(leaf, ())
        if all(node.op in traits.SCATTER and node.reads[1] is leaf for node in users):
            found.add(leaf)
    for state in caches.states(graph):
        found |= {state.leaf, state.reader.reads[caches.state_indices(state.reader)[0][0]]}
    if overlap.shared is not None:
        found |= {pool.mask for pool in caches.pools(graph)}
        found |= {rows.picker for rows in token_rows(graph).values()}
    return found


@per_graph
def _outline(graph: Graph) -> int:
    """A hash of all that a graph is, but for its values."""
    wiring = map(tuple, topology.source_indices(graph))
    return hash((*((t.op, t.name, t.layout, repr(t.params)) for t in graph), *wiring))
