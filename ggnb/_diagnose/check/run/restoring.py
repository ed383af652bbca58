"""A cell that was restored holds what the model would have written for its token.

The evaluation's own graph is run again with the restored tokens in the place of its own.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ggnb._analysis.caches import Cache
from ggnb._analysis.contexts import Batch, Sight, first_values
from ggnb._analysis.masks import hidden
from ggnb._analysis.measures import nmse, type_noise
from ggnb._analysis.tokens import position_leaf, token_leaf
from ggnb._backends.run import run
from ggnb._base.words import plural, ranges
from ggnb._core import Array, Error, Tensor, counted
from ggnb._diagnose.check.ledger import Cause, CheckLedger
from ggnb._diagnose.check.run.wording import called, names
from ggnb._diagnose.kinds import CheckKind as Kind

_RUNS = 16  # of the graph, for each guess
_OFFSETS = (1, -1, 2, -2)  # cells by which a cache may be misplaced
_FIRST_LAYER = 5e-3  # NMSE: activations rounded to 8 bits in another way
_ANY_LAYER = 0.4  # that rounding builds up to 0.24 in a 4-bit model, and another token gives 1 to 2
_FIX = "Check the offsets at which the state is saved and read back."


class Recomputed(NamedTuple):
    cells: Array
    values: Mapping[Tensor, Array]  # by a cache's leaf, with a row for each cell


def judge(batch: Batch, ledger: CheckLedger) -> Iterator[Cause]:
    for sight in (sight for sight in batch.sights if sight.restored):
        trace, cells = batch.trace, np.array(sight.restored)
        if not all(trace.store.has(cache.read) for cache in sight.pool.caches):
            continue
        empty = sight.memory.hashes[cells] == 0
        if (unwritten := cells[empty.all(axis=1)]).size:
            yield _unwritten(batch, sight, unwritten)
        elif cause := _misplaced(batch, sight, ledger):
            yield cause
        elif empty.any():
            place, column = np.argwhere(empty)[0]
            text = (
                f"Cell {cells[place]} of {names(trace, [sight.pool.caches[column]])} is all zero, "
            )
            text += "though the other caches were restored there."
            yield _cause(
                batch, [c for c, e in zip(sight.pool.caches, empty.any(0), strict=True) if e], text
            )


def _unwritten(batch: Batch, sight: Sight, cells: Array) -> Cause:
    row = next(row for row, seen in enumerate(sight.seen) if np.isin(cells, seen).any())
    own, first = int(sight.cells[row]), sight.memory.positions[sight.seen[row]].min()
    if len(cells) == 1 and (lost := sight.replaced.get(own)) and lost.position >= first:
        text = f"{called(batch.trace, batch.tokens[row])} is written to cell {own}, over "
        text += (
            f"{called(batch.trace, lost)}, while its mask shows cell {cells[0]}, which is empty."
        )
        write, fix = sight.pool.caches[0].write, "Check how the cells' indices are computed."
        return Cause(batch.trace, Kind.MISPLACED_WRITE, [write], text, fix, root="over")
    text = f"{called(batch.trace, batch.tokens[row])} sees {plural('cell', len(cells))} "
    text += f"{ranges(cells.tolist())} of {names(batch.trace, sight.pool.caches[:1])}, where every "
    text += "cache is all zero."
    fix = "Check that the mask hides empty cells, and that nothing clears cells in use."
    return Cause(batch.trace, Kind.EMPTY_CELL, [sight.pool.attention], text, fix, root="empty")


def _misplaced(batch: Batch, sight: Sight, ledger: CheckLedger) -> Cause | None:
    """A fault that explains why the restored cells differ from their recomputation."""
    ids = {cell: sight.memory.tokens[cell].id for cell in sight.restored}
    what = f"{counted(len(ids), 'cell')} that no recorded evaluation wrote"
    if not sight.identifiable or (again := _recomputed(batch, sight, ids)) is None:
        ledger.notes.append(
            f"{what} could not be checked, since their tokens cannot be recomputed."
        )
        return None
    wrong = [cache for cache in sight.pool.caches if not _fits(batch, sight, cache, again, 0)]
    if not wrong and None not in ids.values():
        ledger.notes.append(f"Of {what}, {len(again.cells)} were recomputed, and agree.")
        return None
    for offset in _OFFSETS:
        if wrong and _fits(batch, sight, wrong[0], again, offset):
            late = [c for c in sight.pool.caches if _is_nearer(batch, sight, c, again, offset)]
            return _offset(batch, sight, late or wrong[:1], offset)
        # The tokens were told by the first V, which may itself be the one that is misplaced.
        moved = _recomputed(batch, sight, {cell: ids.get(cell + offset) for cell in ids})
        if moved and _fits(batch, sight, sight.pool.caches[0], moved, 0):
            late = [c for c in sight.pool.caches if _fits(batch, sight, c, moved, offset)]
            return _offset(batch, sight, late or [first_values(sight.pool)], offset)
    if (sight.memory.hashes[sight.restored] == 0).any():
        return None
    how = (
        f"differ from their recomputation in {names(batch.trace, wrong)}"
        if wrong
        else "hold no token"
    )
    ledger.incomplete(
        f"some of {what} {how}",
        "That is normal for images, and for a state that was saved after a context shift. "
        "Otherwise, record the run that saved it, or compare with a run that restores nothing.",
    )
    return None


def _offset(batch: Batch, sight: Sight, late: list[Cache], offset: int) -> Cause:
    # Later layers are recomputed from the misplaced cells, but they leave the same ones empty.
    some, empty = sight.pool.caches, sight.memory.hashes[sight.restored].T == 0
    if (vacated := empty[some.index(late[0])]).any():
        late = [
            c for c, own in zip(some, empty, strict=True) if c in late or (own == vacated).all()
        ]
    right = next((cache for cache in sight.pool.caches if cache not in late), late[0])
    way = f"{counted(abs(offset), 'cell')} too {'late' if offset > 0 else 'early'}"
    text = f"{names(batch.trace, late[:1])} was restored {way}: each token's values lie "
    side = "after" if offset > 0 else "before"
    text += f"{side} the cell that {names(batch.trace, [right])} has for it."
    return _cause(batch, late, text)


def _cause(batch: Batch, wrong: list[Cache], text: str) -> Cause:
    cause = Cause(batch.trace, Kind.WRONG_RESTORE, [wrong[0].leaf], text, _FIX, root="restored")
    cause.repeats = [cache.leaf for cache in wrong]
    return cause


def _fits(batch: Batch, sight: Sight, cache: Cache, again: Recomputed, offset: int) -> bool:
    """Whether each recomputed row is the one that lies `offset` cells after its own."""
    limit = _FIRST_LAYER if cache in sight.pool.caches[:2] else _ANY_LAYER
    limit += 4 * type_noise(cache.leaf.layout.type)  # both sides are rounded, and maybe unevenly
    errors = _errors(batch, sight, cache, again, offset)
    return bool(errors) and all(error <= limit for error in errors)


def _is_nearer(batch: Batch, sight: Sight, cache: Cache, again: Recomputed, offset: int) -> bool:
    """Layers after a misplaced one are recomputed from it, and so fit only roughly anywhere."""
    there, here = (np.median(_errors(batch, sight, cache, again, by)) for by in (offset, 0))
    return bool(there < here)


def _errors(
    batch: Batch, sight: Sight, cache: Cache, again: Recomputed, offset: int
) -> list[float]:
    there = np.isin(again.cells + offset, sight.restored)
    held = cache.values(batch.trace.store, cache.read, again.cells[there] + offset)
    return list(map(nmse, again.values[cache.leaf][there], held))


def _recomputed(batch: Batch, sight: Sight, ids: Mapping[int, int | None]) -> Recomputed | None:
    """The caches' rows for a spread of the restored cells, were these their tokens."""
    trace, known = batch.trace, [cell for cell, id in ids.items() if id is not None]
    rows = [row for row, seen in enumerate(sight.seen) if np.isin(known, seen).all()]
    if not known or not rows or batch.states or not batch.told:
        return None
    count = min(len(known), _RUNS * len(rows))
    cells = np.array(known)[np.linspace(0, len(known) - 1, count).round().astype(int)]
    last = max((cache.write for cache in sight.pool.caches), key=trace.graph.index.of.__getitem__)
    found: dict[Tensor, list[Array]] = {cache.leaf: [] for cache in sight.pool.caches}
    for start in range(0, count, len(rows)):
        some = cells[start : start + len(rows)].tolist()
        tokens = {
            row: (ids[c] or 0, int(sight.memory.positions[c]))
            for row, c in zip(rows, some, strict=False)
        }
        try:
            store = run(trace.graph, _inputs(batch, tokens), until=trace[last].index).store
        except Error:
            return None
        for cache in sight.pool.caches:
            found[cache.leaf].append(cache.values(store, cache.write, sight.cells[list(tokens)]))
    return Recomputed(cells, {leaf: np.concatenate(parts) for leaf, parts in found.items()})


def _inputs(batch: Batch, tokens: Mapping[int, tuple[int, int]]) -> dict[Tensor, Array]:
    """The leaves that give some rows another id and position, and show them only what is before."""
    trace = batch.trace
    id_leaf, positions = token_leaf(trace.graph), position_leaf(trace.graph)
    assert id_leaf is not None
    assert positions is not None
    inputs = {
        leaf: trace[leaf].numpy()
        for leaf in (id_leaf, positions, *(s.pool.mask for s in batch.sights))
    }
    for row, (id, position) in tokens.items():
        inputs[id_leaf].reshape(-1)[row] = id
        sections = inputs[positions].reshape(-1, len(batch.tokens))[:, row]
        sections[sections == batch.tokens[row].position] = position
        for sight in batch.sights:
            cells, mask = sight.seen[row], sight.pool.mask
            stream, line = divmod(row, len(batch.tokens) // mask.ne[3])
            terms = inputs[mask].reshape(mask.ne[3], -1, mask.ne[0])[stream, line]
            later = (sight.memory.positions[cells] >= position) & (cells != sight.cells[row])
            terms[np.flatnonzero(~hidden(terms))[later]] = -np.inf
    return inputs
