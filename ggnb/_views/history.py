"""A run's tokens, followed once and as far as any view has asked."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from ggnb._analysis.caches import Pool
from ggnb._analysis.contexts import Contexts, Sight, key_of
from ggnb._analysis.memory import Token
from ggnb._core import Error, Trace
from ggnb._core.evaluations import Evaluations
from ggnb._views import pytorch

_NUMBERS = itertools.count()

Held = tuple[Token, int]  # by a cell: a token, and its position after any shifts


class History:
    """Refers to no trace, so that it can be kept for as long as its run lives."""

    def __init__(self) -> None:
        self.number = next(_NUMBERS)  # tells it from any other
        self.tokens: list[Token] = []  # restored ones too; each comes after its parent
        self.batches: list[list[Token]] = []  # by evaluation, and then by row
        self.by_context: dict[int, list[Token]] = {}
        self.successors: dict[int | None, Token] = {}  # the first, by its parent's context
        self.lock = threading.Lock()  # a widget asks from a thread of its own
        self._contexts = Contexts()
        self._entered: set[Token] = set()
        self._cells: dict[Hashable, dict[int, list[tuple[int, Held]]]] = {}  # and since when

    def follow(self, traces: Sequence[Trace]) -> None:
        """Take in the next evaluation. One that cannot be read has no tokens."""
        tokens: list[Token] = []
        with contextlib.suppress(Error):
            trace = traces[len(self.batches)]
            if pytorch.is_pytorch(trace):
                tokens = pytorch.tokens_of(trace)
            else:
                batch = self._contexts.follow(trace)
                tokens = batch.tokens
                for sight in batch.sights:
                    self._note(sight)
        for token in tokens:
            self._enter(token)
        self.batches.append(tokens)

    def held(self, number: int, pool: Pool, cell: int) -> Held | None:
        """What a cell held in an evaluation that has been followed."""
        changes = self._cells.get(key_of(pool.caches[0].leaf), {}).get(cell, [])
        return next((held for since, held in reversed(changes) if since <= number), None)

    def _note(self, sight: Sight) -> None:
        cells, memory = self._cells.setdefault(key_of(sight.pool.caches[0].leaf), {}), sight.memory
        used = np.unique(np.concatenate([sight.cells, *sight.seen]))
        for cell, position in zip(used.tolist(), memory.positions[used].tolist(), strict=True):
            if token := memory.tokens.get(cell):
                changes = cells.setdefault(cell, [])
                if not changes or changes[-1][1] != (token, position):
                    changes.append((len(self.batches), (token, position)))

    def _enter(self, last: Token | None) -> None:
        new = []
        while last and last not in self._entered:
            new.append(last)
            last = last.parent
        for token in reversed(new):
            self._entered.add(token)
            self.tokens.append(token)
            self.by_context.setdefault(token.context, []).append(token)
            self.successors.setdefault(token.parent.context if token.parent else None, token)


_HISTORIES: WeakKeyDictionary[Trace | Evaluations, History] = WeakKeyDictionary()


class Run:
    """The evaluations that a trace is one of, with their History. `number` is the trace's."""

    def __init__(self, trace: Trace, *, alone: bool = False) -> None:
        recording = trace.about.recording
        self.traces: Sequence[Trace]
        if isinstance(recording, Evaluations) and trace.evaluation is not None and not alone:
            self.traces, self.number = recording, trace.evaluation
            self.history = _HISTORIES.setdefault(recording, History())
        else:
            apart = Trace(trace.graph, trace.store, title="", metadata=trace.metadata)
            self.traces, self.number = [trace if recording is None else apart], 0
            self.history = _HISTORIES.setdefault(trace, History())

    @staticmethod
    def through(trace: Trace) -> "Run":
        """Followed up to and including a trace, which stands alone if its run leaves it out."""
        run = Run(trace)
        if trace.warmup or run.number >= len(run):
            run = Run(trace, alone=True)
        run.follow(run.number + 1)
        return run

    def __len__(self) -> int:
        """Without the evaluation that a running program may still be writing."""
        return len(self.traces) - bool(getattr(self.traces, "running", False))

    @property
    def batch(self) -> list[Token]:
        return self.history.batches[self.number]

    def follow(self, count: int, seconds: float = math.inf) -> bool:
        """Follow the first `count` evaluations; False if the time ran out first."""
        history, deadline = self.history, time.monotonic() + seconds
        with history.lock:
            while len(history.batches) < min(count, len(self)):
                if time.monotonic() > deadline:
                    return False
                history.follow(self.traces)
        return True
