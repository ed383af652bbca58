"""Each token goes to a cell of its own, and a cell keeps what was last written to it."""

from collections.abc import Iterator

import numpy as np

from ggnb._analysis import caches
from ggnb._analysis.contexts import Batch, Sight, State
from ggnb._analysis.memory import Change
from ggnb._core import counted
from ggnb._diagnose.check.ledger import Cause
from ggnb._diagnose.check.run.wording import called, names, origin
from ggnb._diagnose.kinds import CheckKind as Kind


def misplaced(batch: Batch) -> Iterator[Cause]:
    trace, fix = batch.trace, "Check how the cells' indices are computed."
    for sight in batch.sights:
        first, apart = sight.pool.caches[0], False
        for cache in sight.pool.caches:
            cells = cache.written(trace.store)
            if cells is None or not (wrong := np.flatnonzero(cells != sight.cells)).size:
                continue
            row, name, apart = wrong[0], names(trace, [cache]), True
            where = f"cell {cells[row]} of {name}" if cells[row] >= 0 else f"no one cell of {name}"
            text = f"{called(trace, batch.tokens[row])} is written to {where}"
            if cache is not first:
                text += f", but to cell {sight.cells[row]} of {names(trace, [first])}"
            yield Cause(trace, Kind.MISPLACED_WRITE, [cache.write], f"{text}.", fix, root="apart")
        if not apart and (cause := _in_another_stream(batch, sight)):
            yield cause
            continue
        cells, counts = np.unique(sight.cells, return_counts=True)
        if counts.max() > 1:
            cell = cells[counts.argmax()]
            a, b, *_ = (called(trace, batch.tokens[r]) for r in np.flatnonzero(sight.cells == cell))
            text = f"{a} and {b} are both written to cell {cell} of {names(trace, [first])}."
            yield Cause(trace, Kind.MISPLACED_WRITE, [first.write], text, fix, root="shared")


def changed(batch: Batch) -> Iterator[Cause]:
    of_states = [state.change for state in batch.states if state.change]
    for changes in (*(sight.changes for sight in batch.sights), of_states):
        if changes:
            yield _changed(batch, changes)


def wrong_states(batch: Batch) -> Iterator[Cause]:
    """In a hybrid model, the recurrent state must follow the token that attention does."""
    for state in batch.states:
        if batch.sights and (text := _mismatch(batch, state)):
            first, *others = caches.states(batch.trace.graph)
            fix = "Clear, copy and roll back the recurrent state together with the KV cache."
            cause = Cause(batch.trace, Kind.WRONG_STATE, [first.leaf], text, fix, root="state")
            cause.repeats = [cache.leaf for cache in others]
            yield cause


def _in_another_stream(batch: Batch, sight: Sight) -> Cause | None:
    trace, first = batch.trace, sight.pool.caches[0]
    for row, cell in enumerate(sight.cells.tolist()):
        written, read = cell // first.size, sight.pool.attended(row).start // first.size
        if written == read:
            continue
        text = f"{called(trace, batch.tokens[row])} is written to cell {cell} of "
        text += f"{names(trace, [first])}, in stream {written}"
        fix = "Check the stream's offset in the cells' indices"
        if lost := sight.replaced.get(cell):
            text += f", over {called(trace, lost)} ({origin(lost)})"
        else:
            fix += ", and in the view of the cache that attention reads"
        text += f", but it attends to stream {read}."
        return Cause(trace, Kind.MISPLACED_WRITE, [first.write], text, f"{fix}.", root="stream")
    return None


def _changed(batch: Batch, changes: list[Change]) -> Cause:
    trace, (cell, token, some) = batch.trace, changes[0]
    text = f"Cell {cell} of {names(trace, some[:1])} no longer holds {called(trace, token)}, "
    text += f"{origin(token)}, though other caches do"
    if not some[0].values(trace.store, some[0].read, np.array([cell])).any():
        text += ": it is all zero"
    if len(changes) > 1:
        text += f". The same goes for {counted(len(changes) - 1, 'other cell')}"
    fix = "No node wrote there. Look at what copies, restores or clears the cache between "
    fix += "evaluations, and for a kernel that writes outside its result."
    cause = Cause(trace, Kind.CHANGED_CELL, [some[0].leaf], f"{text}.", fix, root="changed")
    cause.repeats = [cache.leaf for change in changes for cache in change.caches]
    return cause


def _mismatch(batch: Batch, state: State) -> str | None:
    trace, token = batch.trace, batch.tokens[state.row]
    start, parent = f"{called(trace, token)} starts from", token.parent
    if parent and len(state.empty) == len(caches.states(trace.graph)):
        return f"{start} an empty recurrent state, though it attends to {called(trace, parent)}."
    if state.token is None or (parent and parent.row is None):
        return None  # restored, from who knows where
    if parent and (parent is state.token or parent.context == state.token.context):
        return None
    should = f"continues {called(trace, parent)}" if parent else "begins a sequence"
    left = f"{called(trace, state.token)} ({origin(state.token)})"
    return f"{start} the recurrent state that {left} left, though it {should}."
