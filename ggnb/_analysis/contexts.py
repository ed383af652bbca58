"""A run as tokens in context: each one's id, position, sequence and cell, and what it could see.

How a program cuts tokens into batches, slots and cells is an accident of the run. A healthy model's
values depend on the context alone.
"""

import contextlib
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggnb._analysis import caches, topology
from ggnb._analysis.caches import Cache, Pool
from ggnb._analysis.masks import hidden, mask_leaves
from ggnb._analysis.memory import Change, Memory, Token, hashed, hashes_of
from ggnb._analysis.restored import identified
from ggnb._analysis.tokens import token_ids, token_positions
from ggnb._core import Array, Error, Tensor, Trace


@dataclass(eq=False)
class Sight:
    """What an evaluation's tokens do with one pool of KV caches."""

    pool: Pool
    memory: Memory  # as this evaluation leaves it, until the next one is followed
    cells: Array  # where each token is written
    seen: list[Array]  # the cells that each sees
    replaced: dict[int, Token] = field(default_factory=dict)  # what those cells held before
    changes: list[Change] = field(default_factory=list)
    restored: list[int] = field(default_factory=list)  # seen, and written by no evaluation
    identifiable: bool = True  # whether their tokens follow from their values


class State(NamedTuple):
    """The recurrent state from which one sequence of a batch goes on."""

    row: int  # of its first token
    cell: int
    token: Token | None  # after which it was written, if that is known
    empty: list[Cache]  # the caches in which it is all zero
    change: Change | None


@dataclass(eq=False)
class Batch:
    """One evaluation's tokens, by row. A shift has none, nor has a warm-up."""

    trace: Trace
    tokens: list[Token] = field(default_factory=list)
    sights: list[Sight] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    told: bool = False  # whether the graph was told the positions; if not, they are counted

    def visible(self, row: int) -> list[tuple[int, Token]]:
        """What a token sees in the pool where it sees most, in order, by position after shifts.

        Ask before the next evaluation is followed.
        """
        if not self.sights:
            return [(token.position, token) for token in self.tokens[row].lineage()]
        sight = max(self.sights, key=lambda sight: len(sight.seen[row]))
        memory, cells = sight.memory, sight.seen[row].tolist()
        found = ((int(memory.positions[c]), memory.tokens[c]) for c in cells if c in memory.tokens)
        return sorted(found, key=lambda entry: entry[0])


class Contexts:
    """Follows a run's evaluations, in order."""

    def __init__(self) -> None:
        self._memories: dict[Hashable, Memory] = {}
        self._columns: dict[Hashable, tuple[Memory, int, int]] = {}  # by cache; and its width
        self._numbers = itertools.count()
        self._last: Token | None = None
        self._next = 0  # the number of the evaluation that is due

    def follow(self, trace: Trace) -> Batch:
        """Earlier evaluations of the trace's recording that were passed over are followed first."""
        recording, number = trace.about.recording, trace.evaluation
        if recording is not None and number is not None:
            for earlier in range(self._next, number):
                with contextlib.suppress(Error):  # its cells are then taken for restored ones
                    self._follow(recording[earlier])
            self._next = number + 1
        return self._follow(trace)

    def _follow(self, trace: Trace) -> Batch:
        batch, graph = Batch(trace), trace.graph
        if trace.warmup:
            return batch
        for node, leaf in caches.shifts(graph):
            self._shift(trace, node, leaf)
        ids: Sequence[int | None] | None = token_ids(trace)
        batch.sights = [s for pool in caches.pools(graph) if (s := self._look(trace, pool, ids))]
        ids = ids or ([None] * len(batch.sights[0].cells) if batch.sights else [])
        positions = token_positions(trace, len(ids)) if ids else None
        batch.told = positions is not None
        for sight in batch.sights:
            self._restore(trace, sight, positions)
        batch.states = self._resume(trace, len(ids)) if ids else []
        made: dict[int, Token] = {}
        rows = list(range(len(ids)))
        if positions and batch.sights:
            rows.sort(key=positions.__getitem__)
        for row in rows:
            position = positions[row] if positions else None
            parent = self._parent(batch, row, ids[row], position, made)
            if position is None:
                position = parent.position + 1 if parent else 0
            made[row] = self._token(ids[row], position, parent, trace.evaluation, row)
            for sight in batch.sights:
                sight.memory.put(int(sight.cells[row]), made[row], position)
        batch.tokens = [made[row] for row in range(len(ids))]
        self._keep(batch)
        return batch

    def _token(
        self, id: int | None, position: int, parent: Token | None, *place: int | None
    ) -> Token:
        token = Token(
            id, position, parent, place[0] if place else None, place[1] if place else None
        )
        token.sequence = parent.sequence if parent and not parent.continued else next(self._numbers)
        if parent:
            parent.continued = True
        return token

    def _memory(self, some: Sequence[Cache]) -> Memory:
        keys = tuple(map(key_of, (cache.leaf for cache in some)))
        if keys not in self._memories:
            self._memories[keys] = Memory(some)
        memory = self._memories[keys]
        self._columns |= {key: (memory, n, some[n].width) for n, key in enumerate(keys)}
        return memory

    def _look(self, trace: Trace, pool: Pool, ids: Sequence[int | None] | None) -> Sight | None:
        cells = pool.caches[0].written(trace.store)
        if cells is None or not trace.store.has(pool.mask) or (ids and len(ids) != len(cells)):
            return None
        sight = Sight(pool, self._memory(pool.caches), cells.clip(min=0), pool.seen(trace.store))
        sight.replaced = sight.memory.vacate(sight.cells)
        old = np.setdiff1d(np.concatenate(sight.seen), sight.cells)
        now = hashes_of(trace, pool.caches, old, after=False)
        sight.changes = list(sight.memory.revisit(trace, pool.caches, old, now))
        sight.restored = [cell for cell in old.tolist() if cell not in sight.memory.tokens]
        return sight

    def _restore(self, trace: Trace, sight: Sight, positions: list[int] | None) -> None:
        """Give tokens to the cells that no evaluation wrote. They are taken to lie in order."""
        if not sight.restored:
            return
        memory, cells = sight.memory, np.array(sight.restored)
        found = identified(trace, first_values(sight.pool), cells)
        sight.identifiable = found is not None
        ids = dict(zip(sight.restored, found or [None] * len(cells), strict=True))
        for row in np.argsort(positions or range(len(sight.cells)), kind="stable"):
            old = np.setdiff1d(sight.seen[row], sight.cells).tolist()
            new = [cell for cell in old if cell not in memory.tokens]
            held = {int(memory.positions[c]): memory.tokens[c] for c in old if c in memory.tokens}
            end = positions[row] - (len(sight.seen[row]) - len(old) - 1) if positions else len(old)
            free = [at for at in range(end - len(old), end) if at not in held]
            for cell, position in zip(new, free[len(free) - len(new) :], strict=True):
                held[position] = self._token(ids[cell], position, held.get(position - 1))
                memory.put(cell, held[position], position)
        memory.hold(cells, memory.hashes[cells])

    def _resume(self, trace: Trace, tokens: int) -> list[State]:
        if not (some := caches.states(trace.graph)):
            return []
        ((slot, _),) = caches.state_indices(some[0].reader)
        if (indices := trace.store.operand(some[0].reader, slot)) is None:
            return []
        memory, cells = (
            self._memory(some),
            indices.numpy().reshape(-1).clip(0, some[0].capacity - 1),
        )
        if tokens % len(cells):
            return []
        now = hashes_of(trace, some, cells, after=False)
        changes = {change.cell: change for change in memory.revisit(trace, some, cells, now)}
        found = []
        for n, cell in enumerate(cells.tolist()):
            empty = [] if now is None else list(itertools.compress(some, now[n] == 0))
            token = None if len(empty) == len(some) else memory.tokens.get(cell)
            found.append(State(n * tokens // len(cells), cell, token, empty, changes.get(cell)))
        return found

    def _parent(
        self, batch: Batch, row: int, id: int | None, position: int | None, made: dict[int, Token]
    ) -> Token | None:
        if batch.sights:
            sight = max(batch.sights, key=lambda sight: len(sight.seen[row]))
            cell = None if position is None else misnumbered(batch.trace, sight, row, id, position)
            if cell is not None:
                return sight.memory.tokens[cell]
            return _latest(sight.memory, sight.seen[row], position)
        if batch.states:
            starts = {state.row: state for state in batch.states}
            if row not in starts:
                return made[row - 1]
            known = starts[row].token or len(starts[row].empty) == len(
                caches.states(batch.trace.graph)
            )
            return starts[row].token if known else self._token(None, (position or 0) - 1, None)
        # With no cache to read, a sequence goes on for as long as its positions rise.
        before = made.get(row - 1) or (self._last if topology.caches(batch.trace.graph) else None)
        if position is None and row and _is_apart(batch.trace, row):
            return None
        return before if before and (position is None or position > before.position) else None

    def _keep(self, batch: Batch) -> None:
        trace = batch.trace
        self._last = batch.tokens[-1] if batch.tokens else self._last
        rerun = trace.store.rerun()
        for sight in batch.sights:
            held = sight.cells
            if rerun and any(group.overwritten for group in rerun.groups):  # audit blames those
                held = np.union1d(held, np.concatenate(sight.seen))
            sight.memory.hold(held, hashes_of(trace, sight.pool.caches, held, after=True))
        some = caches.states(trace.graph)
        if batch.states and (cells := some[0].written(trace.store)) is not None:
            memory, each = self._memory(some), len(batch.tokens) // len(batch.states)
            for cell, token in zip(cells.tolist(), batch.tokens[each - 1 :: each], strict=True):
                memory.put(cell, token, token.position)
            memory.hold(cells, hashes_of(trace, some, cells, after=True))

    def _shift(self, trace: Trace, node: Tensor, leaf: Tensor) -> None:
        known, distances = self._columns.get(key_of(leaf)), trace.store.operand(node, 1)
        if known is None or distances is None:
            return
        (memory, column, width), by = known, distances.numpy().reshape(-1)
        cells = np.array([cell for cell in memory.tokens if cell < len(by)], int)
        last = topology.caches(trace.graph)[leaf]
        if trace.store.has(leaf) and trace.store.has(last):
            cache = Cache(leaf, last, node, leaf, width)
            before = hashed(cache.contents(trace.store, leaf, cells))
            after = hashed(cache.left(trace.store, cells))
            intact = before == memory.hashes[cells, column]
            memory.hashes[cells[intact], column] = after[intact]
        turned = [self._columns.get(key_of(other)) for _, other in caches.shifts(trace.graph)]
        if known is [entry for entry in turned if entry and entry[0] is memory][-1]:
            memory.positions[cells] += by[cells]
            memory.moved[cells] |= by[cells] != 0
            memory.hold(cells, memory.hashes[cells])


def key_of(leaf: Tensor) -> Hashable:
    """A cache's identity from one evaluation to the next. Two models' caches share their names."""
    return leaf.name, leaf.layout


def first_values(pool: Pool) -> Cache:
    """The first layer's V, which follows its K."""
    return pool.caches[:2][-1]


def _is_apart(trace: Trace, row: int) -> bool:
    """Whether, in a graph without a cache, every mask hides from a token the one before it."""
    masks = [mask for mask in mask_leaves(trace.graph) if trace.store.has(mask)]
    if topology.caches(trace.graph) or not masks or any(row >= min(m.ne[:2]) for m in masks):
        return False
    cell = [np.array([at]) for at in (0, 0, row, row - 1)]
    return all(hidden(trace.store.take(mask, cell)).all() for mask in masks)


def misnumbered(trace: Trace, sight: Sight, row: int, id: int | None, position: int) -> int | None:
    """The cell of the token that a row goes on from, if its position is not the one after that.

    It does go on from there if it sees one unbroken chain of tokens, all written before it.
    """
    memory, own = sight.memory, sight.cells[row]
    cells = sight.seen[row][sight.seen[row] != own]
    cells = cells[np.argsort(memory.positions[cells], kind="stable")]
    if id is None or not len(cells) or memory.positions[cells[-1]] == position - 1:
        return None
    if len(cells) == len(sight.seen[row]) or np.isin(cells, sight.cells[row:]).any():
        return None
    tokens = [memory.tokens.get(cell) for cell in cells.tolist()]
    if any(token is None or token.id is None for token in tokens):
        return None
    linked = memory.contexts[cells[1:], 1] == memory.contexts[cells[:-1], 0]
    linked |= memory.moved[cells[1:]]  # a shift drops tokens from between them
    last = memory.tokens[int(cells[-1])]
    if last.row is None or memory.moved[cells[-1]] or not linked.all():
        return None
    if request := trace.about.request:
        asked = (zip(part.tokens, part.positions, strict=True) for part in request.parts)
        return None if (id, position) in itertools.chain(*asked) else int(cells[-1])
    if position > last.position:  # a wrong mask may hide the tokens between
        hidden = any(t.parent is last for cell, t in memory.tokens.items() if cell != own)
        return None if hidden else int(cells[-1])
    # Two sequences of one batch are often at one position.
    return None if position == last.position and cells[-1] in sight.cells else int(cells[-1])


def _latest(memory: Memory, cells: Array, position: int | None) -> Token | None:
    """The token before `position` among `cells`. Of two there, one that nothing continues yet."""
    if position is not None:
        cells = cells[memory.positions[cells] <= position]
    for cell in cells[np.argsort(-memory.positions[cells], kind="stable")].tolist():
        if cell in memory.tokens:
            at = memory.positions[cell]
            there = (memory.tokens.get(c) for c in cells[memory.positions[cells] == at].tolist())
            rivals = [token for token in there if token]
            if at != position or rivals[0].id is None:  # an image's tokens may share a position
                return min(rivals[::-1], key=lambda token: token.continued)
    return None
