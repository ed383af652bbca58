"""Whether a cache's type is too coarse: judged by the logits, and verified by a replay."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggnb._analysis import caches, topology
from ggnb._analysis.identity import Key
from ggnb._analysis.token_rows import logits_of, over_cells, token_rows
from ggnb._core import Array, ElementType, Error, Graph, Tensor, Trace, listed
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.buffers import Buffer, read
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import error_text
from ggnb._diagnose.compare.replay import Replay, Segment
from ggnb._diagnose.compare.sides.runs.logits import logit_error
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops import _traits as traits

_REPLAYED = 4  # tokens' logits; each costs as much as an audit of its evaluation
_ACTIVATION_BITS = 8  # what every quantised model rounds its activations to
_FLAGS = {"K": "-ctk", "V": "-ctv"}


class Coarser(NamedTuple):
    role: str  # "K" or "V"
    type: ElementType
    other: ElementType  # the other run's
    writes: Sequence[Tensor]


def _writes(graph: Graph) -> dict[str, list[Tensor]]:
    """The writes into the K and the V caches, in order."""
    found: dict[str, list[Tensor]] = {}
    readers = set[Tensor]()
    for cache in (cache for pool in caches.pools(graph) for cache in pool.caches):
        # Flash attention takes its keys first. Without it, the keys give scores over the cells.
        is_flash = cache.reader.op in traits.FLASH_ATTENTION
        is_keys = cache.reader not in readers if is_flash else cache.reader in over_cells(graph)
        readers.add(cache.reader)
        found.setdefault("K" if is_keys else "V", []).append(cache.write)
    return {role: sorted(some, key=graph.index.of.__getitem__) for role, some in found.items()}


def coarser(graph: Graph, other: Graph) -> list[Coarser]:
    """The caches that `graph` quantises more coarsely, but for any that adds next to nothing."""
    theirs, found = _writes(other), []
    for role, writes in _writes(graph).items():
        type, their_type = (w[0].layout.type for w in (writes, theirs.get(role, writes)))
        if type.quantised and tol.type_noise(type) > tol.type_noise(their_type):
            found.append(Coarser(role, type, their_type, writes))
    worst = max((tol.type_noise(entry.type) for entry in found), default=0)
    return [entry for entry in found if tol.type_noise(entry.type) * tol.COLLAPSED > worst]


class Suspicion:
    """Replays the first evaluations of the run with the coarser caches, and rounds nothing."""

    def __init__(self, trace: Trace, found: Sequence[Coarser]) -> None:
        self.trace, self.found = trace, found
        self.due = 0  # the number of the next evaluation
        self._state: dict[Key, Buffer] = {}
        self._logits: dict[tuple[int, int], Array] = {}  # by evaluation and row
        self._errors: list[tuple[float, float]] = []  # as recorded, and as replayed
        self._failed = False

    @property
    def wants_more(self) -> bool:
        return len(self._errors) < _REPLAYED and not self._failed

    @property
    def is_tested(self) -> bool:
        return bool(self._errors)

    def replay(self, trace: Trace, number: int) -> None:
        """Take the run's next evaluation."""
        self.due = number + 1
        try:
            buffers = self._run(trace)
        except Error:
            self._failed = True
            return
        if node := logits_of(trace.graph):
            rows = token_rows(trace.graph)[node]
            values = rows.take(read(trace.store, buffers[node], node.layout), np.arange(rows.count))
            last = list(zip(rows.tokens(trace.store), values, strict=False))[-_REPLAYED:]
            self._logits |= {(number, row): logits.astype(np.float32) for row, logits in last}

    def _run(self, trace: Trace) -> dict[Tensor, Buffer]:
        """Node by node, so that neither the weights nor all the results are held at once."""
        replay, nodes = Replay(trace), topology.working(trace.graph)
        replay.resume(self._state)
        last_writes, buffers = topology.caches(trace.graph), dict[Tensor, Buffer]()
        uses = Counter(owner for node in nodes for owner in topology.inputs_of(node))
        uses.update([*last_writes.values(), *filter(None, [logits_of(trace.graph)])])
        for node in nodes:
            segment = Segment(replay, node)
            if segment.obstacle:
                raise Error(segment.obstacle)
            buffers[node] = segment.run()
            replay.give(node, buffers[node])
            for owner in topology.inputs_of(node):
                uses[owner] -= 1
                if not uses[owner] and buffers.pop(owner, None) is not None:
                    del replay.leaves[owner]
        self._state |= {replay.keys[leaf]: buffers[last] for leaf, last in last_writes.items()}
        return buffers

    def see(self, number: int, row: int, recorded: Array, other: Array) -> None:
        """Take a token's logits as recorded, and its partner's."""
        if (replayed := self._logits.pop((number, row), None)) is not None:
            self._errors.append((logit_error(recorded, other), logit_error(replayed, other)))

    def fault(self, error: float) -> Mismatch | None:
        """`error` is that of all the paired logits."""
        before, after = (sum(pair[side] for pair in self._errors) for side in (0, 1))
        is_fine = all(entry.type.bits >= _ACTIVATION_BITS for entry in self.found)
        limit = tol.ROUNDED_LOGITS * (tol.MARGIN if is_fine else 1)
        if not after * tol.BETTER < before or error * (1 - after / before) < limit:
            return None
        types = listed(
            f"the {entry.role} cache is {entry.type.name} against {entry.other.name}"
            for entry in self.found
        )
        before, after = before / len(self._errors), after / len(self._errors)
        text = (
            f"{types}, which puts the logits NMSE {error_text(error)} apart. A replay without its "
            f"rounding fits the other run (NMSE {error_text(before)} → {error_text(after)})"
        )
        flags = " ".join(f"{_FLAGS[entry.role]} {entry.other.name}" for entry in self.found)
        writes = [write for entry in self.found for write in entry.writes]
        firsts = [entry.writes[0] for entry in self.found]
        rank = (self.trace.graph.index.of[firsts[0]],)
        fix = f"Try {flags}"
        return Mismatch(self.trace, Kind.CACHE_TYPE, firsts, text, fix, rank=rank, repeats=writes)
