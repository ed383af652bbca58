"""A context shift turns each layer's K as the RoPE that wrote it would have."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ggnb._analysis import caches
from ggnb._analysis.contexts import Batch, Sight, key_of
from ggnb._analysis.measures import nmse
from ggnb._core import Array, Error, Strided, Tensor, Trace, counted, listed
from ggnb._diagnose.check.ledger import Cause
from ggnb._diagnose.check.run.wording import called
from ggnb._diagnose.isolate import Isolated, dense
from ggnb._diagnose.kinds import CheckKind as Kind
from ggnb._diagnose.wording import number

_SAME_TURN = 1e-10  # NMSE; two spellings of one rotation agree to f32's 1e-14
_DISTANCES = np.array([0, 1, -1000], np.int32)  # the far one shows the slowest frequencies
_SECTIONS = 4  # a multimodal RoPE takes so many positions for a token, which are alike for text


class Rotation(NamedTuple):
    """A RoPE apart from its graph."""

    node: Isolated  # on a head of ones at each of `_DISTANCES`
    pool: Hashable

    def turned(self) -> Array:
        return self.node.compute(rounding="none").numpy()[0, :, 0].astype(float)


class Shifts:
    def __init__(self) -> None:
        self._writers: dict[Hashable, Rotation | None] = {}  # by cache; None if it is not turned
        self._left_out: dict[Hashable, int | None] = {}  # caches, by the shift's evaluation

    def judge(self, batch: Batch) -> Iterator[Cause]:
        trace = batch.trace
        for pool in caches.pools(trace.graph):
            for cache in (c for c in pool.caches if key_of(c.leaf) not in self._writers):
                node, first = caches.rotation_of(cache), key_of(pool.caches[0].leaf)
                if node is None or _is_known(trace, node):
                    found = _rotation(trace, node, first) if node else None
                    self._writers[key_of(cache.leaf)] = found
        shifted = {key_of(leaf): (node, leaf) for node, leaf in caches.shifts(trace.graph)}
        for key in (key for key in shifted if key in self._writers):
            yield from _compared(trace, *shifted[key], self._writers[key])
        pools = {w.pool for key, w in self._writers.items() if w and key in shifted}
        for key, writer in self._writers.items():
            if writer and writer.pool in pools and key not in shifted:
                self._left_out[key] = trace.evaluation
        yield from self._unshifted(trace)

    def _unshifted(self, trace: Trace) -> Iterator[Cause]:
        """A shift's graph lacks the caches that it leaves out, so their next reader names them."""
        leaves = (cache.leaf for pool in caches.pools(trace.graph) for cache in pool.caches)
        if not (left := [leaf for leaf in leaves if key_of(leaf) in self._left_out]):
            return
        number, *_ = [self._left_out.pop(key_of(leaf)) for leaf in left]
        text = "The shift" if number is None else f"The shift in evaluation {number}"
        text += f" leaves out {listed(map(trace.graph.index.name, left))}, "
        text += "whose keys keep their old positions."
        fix = "Shift every layer."
        yield Cause(trace, Kind.WRONG_SHIFT, left[:1], text, fix, root="left out", repeats=left)


def disordered_keys(batch: Batch, sight: Sight, row: int) -> Cause | None:
    """A shift may drop tokens or squeeze them together, but it keeps them in their order."""
    token, memory, cells = batch.tokens[row], sight.memory, sight.seen[row]
    if not memory.moved[cells].any():
        return None
    cells = cells[np.argsort(memory.positions[cells], kind="stable")]
    # `found` has the place of the token that each one follows, where that is seen too.
    contexts, parents = memory.contexts[cells].T
    order = np.argsort(contexts)
    found = order[np.searchsorted(contexts[order], parents).clip(max=len(cells) - 1)]
    positions, moved = memory.positions[cells], memory.moved[cells]
    swapped = (contexts[found] == parents) & (positions[found] > positions) & (moved | moved[found])
    if not swapped.any():
        return None
    trace, place = batch.trace, int(swapped.argmax())
    first, second = (memory.tokens[int(cells[at])] for at in (found[place], place))
    text = f"{called(trace, token)} sees {called(trace, first)} and then {called(trace, second)}, "
    text += f"but after a shift their keys are at {positions[found[place]]} and {positions[place]}."
    fix = "Turn each cell's keys by its new position less its old one. Check the sign."
    return Cause(trace, Kind.WRONG_SHIFT, [sight.pool.caches[0].leaf], text, fix, root="distance")


def misplaced_keys(batch: Batch, sight: Sight, row: int) -> Cause | None:
    """The program has moved earlier tokens to new positions, and their keys have not followed.

    That shows when a token sees one earlier token of its own sequence for each position before its
    own, yet their keys are turned to other positions.
    """
    token, memory, cells = batch.tokens[row], sight.memory, sight.seen[row]
    if (
        len(cells) != token.position + 1
        or (np.sort(memory.positions[cells]) == np.arange(len(cells))).all()
    ):
        return None
    seen = {cell: memory.tokens[cell] for cell in cells.tolist() if cell in memory.tokens}
    earlier = [
        cell for cell, other in seen.items() if other.row is not None and other not in batch.tokens
    ]
    earlier.sort(key=lambda cell: (seen[cell].evaluation or 0, seen[cell].position))
    wrong = [(place, cell) for place, cell in enumerate(earlier) if memory.positions[cell] != place]
    if not wrong or len(seen) < len(cells) or any(other.row is None for other in seen.values()):
        return None
    if not {*seen[earlier[-1]].lineage()} >= {seen[cell] for cell in earlier}:
        return None
    trace, (place, cell) = batch.trace, wrong[0]
    turned = "a shift has turned its keys to" if memory.moved[cell] else "its keys are still at"
    text = f"By what {called(trace, token)} sees, {called(trace, seen[cell])} has moved to "
    text += f"position {place}, but {turned} {memory.positions[cell]}."
    if len(wrong) > 1:
        text += f" The same goes for {counted(len(wrong) - 1, 'other cell')}."
    fix = "Turn the keys of every cell whose position changes, by just that distance."
    return Cause(trace, Kind.WRONG_SHIFT, [sight.pool.caches[0].leaf], text, fix, root="distance")


def _is_known(trace: Trace, node: Tensor) -> bool:
    factors = node.reads[2] if len(node.reads) > 2 else None
    return not node.opaque and (factors is None or trace.store.has(factors))


def _rotation(trace: Trace, node: Tensor, pool: Hashable) -> Rotation:
    positions = node.src[1].layout.size // node.ne[2] if node.src[1] else 1
    factors: Strided | None = trace.store.operand(node, 2)
    ones = np.ones((1, len(_DISTANCES), 1, node.ne[0]), np.float32)
    operands = [dense(ones), dense(np.tile(_DISTANCES, min(positions, _SECTIONS)))]
    copied = dense(factors.numpy().copy()) if factors else None  # it outlives the evaluation
    return Rotation(Isolated(node.op, node.params, (*operands, copied)), pool)


def _compared(trace: Trace, node: Tensor, leaf: Tensor, writer: Rotation | None) -> Iterator[Cause]:
    label, name = trace.graph.index.label(node), trace.graph.index.name(leaf)
    if writer is None:
        text = (
            f"{label} turns {name} in a context shift, but no RoPE turned what was written there."
        )
        yield Cause(trace, Kind.WRONG_SHIFT, [node], text, "Leave it as it is.", root="unturned")
        return
    if not _is_known(trace, node):
        return
    shift = _rotation(trace, node, None)
    try:
        wanted, done = writer.turned(), shift.turned()
    except Error:
        return
    # The keys already have the writer's magnitude, which a distance of 0 shows.
    size = min(wanted.shape[1], done.shape[1])
    gain, right = done[0, 0], (wanted / wanted[0])[:, :size]
    if nmse(done[:, :size], right) <= _SAME_TURN:
        return
    differences = list(_differences(shift.node, writer.node))
    if nmse((done / done[0])[:, :size], right) <= _SAME_TURN or not differences:
        differences = [("attn_factor", f"it also multiplies them by {number(gain)}")]
    text = f"{label} turns the keys in {name} for a context shift, but "
    text += f"{'; '.join(words for _, words in differences)}."
    fix = "Give the shift's RoPE the parameters of that layer's own, without scaling K again."
    root = tuple(parameter for parameter, _ in differences)
    yield Cause(trace, Kind.WRONG_SHIFT, [node], text, fix, root=root)


def _differences(shift: Isolated, writer: Isolated) -> Iterator[tuple[str, str]]:
    for name, value in shift.params.items():
        if name not in ("attn_factor", "sections") and value != writer.params.get(name):
            old, new = (
                number(v, 7) if isinstance(v, float) else repr(v)
                for v in (writer.params.get(name), value)
            )
            yield name, f"its {name} is {new}, and they were written with {old}"
    mine, theirs = (x.numpy().tolist() if x else None for x in (shift.get(2), writer.get(2)))
    if mine != theirs:
        yield "factors", "its frequency factors are not those that they were written with"
