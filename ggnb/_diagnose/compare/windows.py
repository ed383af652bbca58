"""Sets up the replays of a few evaluations, with the reference run on each of their sequences."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ggnb._analysis import caches, topology
from ggnb._analysis.contexts import Batch, Sight
from ggnb._analysis.lines import Line, Unfollowed
from ggnb._analysis.tokens import common_prefix, token_leaf
from ggnb._capture.transformers import Pretrained
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.cells import Cells, Entry, Filling, Shelf
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.replay import Replay, Tokens

NOT_RUN = "the reference was not run on this evaluation's input"


@dataclass(eq=False)
class Task:
    """One evaluation to replay."""

    batch: Batch
    lines: list[Line]
    entries: dict[Line, list[Entry]] = field(default_factory=dict)  # those that the reference has
    reason: str | None = None  # why it lacks some of the batch's tokens

    @property
    def own(self) -> dict[int, Entry]:
        """By row."""
        found: dict[int, Entry] = {}
        for line, entries in self.entries.items():
            found.update(zip(line.rows, entries[line.start :], strict=False))
        return found

    def old(self, sight: int) -> Cells:
        """The cells of a pool that were written before."""
        found: dict[int, Entry] = {}
        for line, entries in self.entries.items():
            found |= {c: entries[at] for c, at in line.cells[sight].items() if at < line.start}
        return found

    @property
    def pooled(self) -> set[Tensor]:
        return {cache.leaf for sight in self.batch.sights for cache in sight.pool.caches}


class Windows:
    """model: runs the reference on other tokens than its own, if it can be."""

    part = 0  # see `identity.Key`

    def __init__(self, reference: Reference, model: Pretrained | None) -> None:
        self.reference, self.model, self.ids = reference, model, reference.tokens or []
        self._shelf = Shelf()
        self._carried: dict[Hashable, int] = {}  # by cell, the context of each recurrent state
        self._rows: dict[int, int] = {}  # of the open window, by context
        self._several_passes = False

    def task(self, batch: Batch, lines: list[Line], mistaken: Sequence[int]) -> Task:
        """mistaken: a sequence with a wrong prompt, to be given the reference's in its place."""
        task = Task(batch, lines)
        for line in lines:
            replaced = self.model is None and _is_along(line.ids, mistaken)
            ids = self.ids[: len(line.tokens)] if replaced else self._covered(batch, line.ids)
            entries = list(_entries(ids, causal=_is_causal(batch)))
            if line.unfollowed:
                task.reason = line.unfollowed.value
            elif len(ids) <= line.start:
                task.reason = NOT_RUN
            elif not self._has_state(task, line, entries):
                task.reason = Unfollowed.STATE.value
            else:
                task.entries[line] = entries
                if len(ids) < len(line.tokens) and not replaced:
                    task.reason = NOT_RUN
        self._carry(task)
        return task

    @contextlib.contextmanager
    def opened(self, tasks: Sequence[Task]) -> Iterator[Reference]:
        """The reference, with a row for each token that the tasks need."""
        texts = [(task, entries) for task in tasks for entries in task.entries.values()]
        activations: dict[str, Array] = {}
        if self.model is None or all(self._is_own(task, entries) for task, entries in texts):
            self._rows = {entry.context: entry.position for _, some in texts for entry in some}
            yield self.reference
        else:
            self._several_passes, self._rows, passes = True, {}, []
            wanted = {context for task in tasks for context in self._wanted(task)}
            for _, entries in sorted(texts, key=lambda text: -len(text[1])):
                if new := [e for e in entries if e.context in wanted]:
                    wanted -= {entry.context for entry in new}
                    self._rows |= {e.context: row for row, e in enumerate(new, len(self._rows))}
                    passes.append(([e.id for e in entries], [e.position for e in new]))
            activations = self.model.activations(passes)
            yield self.reference.with_rows(activations)
        activations.clear()  # a replay that is kept to be shown would hold them all
        self._shelf.tidy()

    def replay(self, task: Task) -> tuple[Replay, list[Filling]]:
        batch, own = task.batch, task.own
        rows, positions = np.full((2, len(batch.tokens)), -1)
        rows[list(own)] = [self._rows[entry.context] for entry in own.values()]
        for line in task.entries:
            positions[line.rows] = np.arange(line.start, len(line.tokens))
        replay = Replay(batch.trace, Tokens(rows, positions, dict(_keys(task))), self.part)
        if leaf := token_leaf(replay.graph):
            replay.give(leaf, np.array([own[r].id if r in own else 0 for r in range(len(rows))]))
        fillings = []
        for number, sight in enumerate(batch.sights):
            old = task.old(number)
            for cache in sight.pool.caches:
                fillings.append(Filling(replay, cache, self._shelf, sight.cells, old, self._rows))
        if self._several_passes:
            replay.noise |= dict.fromkeys(topology.caches(replay.graph), tol.OTHER_PASS)
        return replay, fillings

    def _covered(self, batch: Batch, ids: list[int]) -> list[int]:
        """As many of the first ids as the reference can give values for."""
        count = self.model.readable(ids) if self.model else common_prefix(ids, self.ids)
        return ids[:count] if _is_causal(batch) or count == len(ids) else []

    def _is_own(self, task: Task, entries: Sequence[Entry]) -> bool:
        ids = [entry.id for entry in entries]
        return ids == (self.ids[: len(ids)] if _is_causal(task.batch) else self.ids)

    def _wanted(self, task: Task) -> Iterator[int]:
        yield from (entry.context for entry in task.own.values())
        for number, sight in enumerate(task.batch.sights):
            shelved = self._shelf.of(sight.pool.caches[0])
            yield from (e.context for e in task.old(number).values() if e.context not in shelved)

    def _has_state(self, task: Task, line: Line, entries: Sequence[Entry]) -> bool:
        """Caches other than KV cells can only be carried on from replay to replay."""
        if not line.start or topology.caches(task.batch.trace.graph).keys() <= task.pooled:
            return True
        cells = {state.row: state.cell for state in task.batch.states}
        return self._carried.get(cells.get(line.rows[0])) == entries[line.start - 1].context

    def _carry(self, task: Task) -> None:
        batch, own = task.batch, task.own
        if not own:
            return
        cells: list[int | None] = [None]
        if batch.states:
            written = caches.states(batch.trace.graph)[0].written(batch.trace.store)
            cells = [] if written is None else written.tolist()
        for number, cell in enumerate(cells, 1):
            self._carried.pop(cell, None)
            if last := own.get(number * len(batch.tokens) // len(cells) - 1):
                self._carried[cell] = last.context


def _is_causal(batch: Batch) -> bool:
    """Whether a token's values are sure not to depend on later ones."""
    return bool(topology.caches(batch.trace.graph))


def _is_along(ids: Sequence[int], other: Sequence[int]) -> bool:
    return 0 < common_prefix(ids, other) == min(len(ids), len(other))


def _entries(ids: Sequence[int], causal: bool) -> Iterator[Entry]:
    context = 0 if causal else hash(tuple(ids))
    for position, id in enumerate(ids):
        context = hash((context, id))
        yield Entry(context, id, position)


def _keys(task: Task) -> Iterator[tuple[Tensor | None, list[Array]]]:
    count = len(task.batch.tokens)
    for number, sight in enumerate(task.batch.sights):
        held = {line: _columns(sight, line, line.cells[number]) for line in task.entries}
        yield sight.pool.mask, _by_row(count, sight.pool.mask.ne[0], held)
    if not _is_causal(task.batch):
        held = {line: {row: at for at, row in enumerate(line.rows)} for line in task.entries}
        yield None, _by_row(count, count, held)


def _columns(sight: Sight, line: Line, cells: dict[int, int]) -> dict[int, int]:
    pool = sight.pool
    stream = line.rows[0] // (pool.tokens // pool.mask.ne[3])
    first = pool.first + stream * pool.caches[0].size
    return {cell - first: at for cell, at in cells.items() if 0 <= cell - first < pool.mask.ne[0]}


def _by_row(rows: int, columns: int, held: dict[Line, dict[int, int]]) -> list[Array]:
    found = [np.full(columns, -1)] * rows
    for line, positions in held.items():
        keys = np.full(columns, -1)
        keys[list(positions)] = list(positions.values())
        for row in line.rows:
            found[row] = keys
    return found
