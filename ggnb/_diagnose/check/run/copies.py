"""A cell that is copied from another is copied in every cache."""

from collections.abc import Iterator

import numpy as np

from ggnb._analysis.contexts import Batch, Sight
from ggnb._core import Array
from ggnb._diagnose.check.ledger import Cause
from ggnb._diagnose.check.run.wording import called, names, origin
from ggnb._diagnose.kinds import CheckKind as Kind

_FIRST_LAYER = 2  # caches: its K and V
_TRIED = 64  # cells; a copy that leaves a cache out does so from its start


def judge(batch: Batch) -> Iterator[Cause]:
    for sight in batch.sights:
        changed = {change.cell: change.caches for change in sight.changes}
        for cell in sorted([*changed, *sight.restored])[:_TRIED]:
            if (source := _source(sight, cell)) is None:
                continue
            hashes, some = sight.memory.hashes, sight.pool.caches
            columns = np.flatnonzero(hashes[cell] != hashes[source])
            left = [some[column] for column in columns]
            if cell in changed:
                left_out = not any(cache in changed[cell] for cache in left)
            else:  # a state from a file may differ in later layers, by rounding alone
                left_out = bool((columns < _FIRST_LAYER).any()) or not hashes[cell, columns].any()
            if left and left_out:
                yield _partial(batch, sight, cell, source, columns)
                return


def _source(sight: Sight, cell: int) -> int | None:
    """The cell that the run wrote, and of which at least half of the caches have a copy here."""
    memory = sight.memory
    written = [c for c, token in memory.tokens.items() if token.row is not None and c != cell]
    others = np.setdiff1d(np.array(written, int), sight.cells)
    same = (memory.hashes[others] == memory.hashes[cell]) & (memory.hashes[cell] != 0)
    # The first layer's cells follow from the token and position alone, so others have them too.
    counts = same.sum(axis=1) * same[:, _FIRST_LAYER:].any(axis=1)
    return int(others[counts.argmax()]) if 2 * counts.max(initial=0) >= same.shape[1] else None


def _partial(batch: Batch, sight: Sight, cell: int, source: int, columns: Array) -> Cause:
    trace, token = batch.trace, sight.memory.tokens[source]
    left = [sight.pool.caches[column] for column in columns]
    holds = "holds something else" if sight.memory.hashes[cell, columns[0]] else "is all zero"
    text = f"Cell {cell} is a copy of cell {source} ({called(trace, token)}, {origin(token)}) in "
    text += f"other caches, but in {names(trace, left[:1])} it {holds}."
    fix = "When a sequence is copied, copy its cells in every layer's K and V."
    cause = Cause(trace, Kind.WRONG_COPY, [left[0].leaf], text, fix, root="copy")
    cause.repeats = [cache.leaf for cache in left]
    return cause
