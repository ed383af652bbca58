"""A whole ggml run against PyTorch, a window of evaluations at a time."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ggnb._analysis import caches
from ggnb._analysis.contexts import Batch
from ggnb._analysis.lines import Line, Lines, Unfollowed, passages
from ggnb._analysis.tokens import history, token_leaf
from ggnb._capture.transformers import Pretrained, model_behind
from ggnb._core import Error, Gap, Provenance, Trace
from ggnb._diagnose.check.run.shifts import Shifts
from ggnb._diagnose.compare import inputs
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.prompts import PromptCheck
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.sides import Chosen, Shown
from ggnb._diagnose.compare.sides.torch import Verifier, unlikeness
from ggnb._diagnose.compare.sides.torch_stages import Front, front_input
from ggnb._diagnose.compare.windows import NOT_RUN, Task, Windows
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind

# A window ends at either. The reference runs once in each, and its values for the tokens are held.
_EVALUATIONS, _TOKENS = 32, 64
_SHIFTS = "it shifts the cache, which the reference never does"
_REBUILT = (
    "Restored and shifted cells were replayed with the reference's K and V for their tokens. "
    "What the run's own cells hold is for gg.check to judge."
)
_EMBEDDINGS = Gap(
    "the run takes embeddings in place of tokens, and the reference did not compute them",
    "Compare what makes them by itself, with gg.from_torch on that module.",
)
_OTHER_MODEL = "it runs another model than the first evaluation does"


class AgainstTorch:
    """Takes a run's evaluations in order, and keeps no more of them than one window's.

    reference: its Trace, or a model that is to be run on the first window.
    """

    def __init__(self, ledger: Ledger, reference: Trace | Pretrained, chosen: Chosen) -> None:
        self.ledger, self._given, self._chosen = ledger, reference, chosen
        self._window: dict[Trace, bool] = {}  # whether each was asked about
        self._tokens = 0
        self._run: _Run | None = None

    def catch_up(self, first: Trace) -> None:
        """Replay the evaluations before `first`, only for what they leave in the caches."""
        for trace in history(first)[:-1]:
            self.feed(trace, asked=False)

    def feed(self, trace: Trace, *, asked: bool = True) -> None:
        self._window[trace] = asked
        if leaf := token_leaf(trace.graph):
            self._tokens += leaf.ne[0]
        # The first window should hold the whole prompt.
        if len(self._window) >= _EVALUATIONS or (self._run and self._tokens >= _TOKENS):
            self.flush()

    def flush(self) -> None:
        """Compare the evaluations that are waiting."""
        window, self._window, self._tokens = self._window, {}, 0
        if not window:
            return
        if self._run is None:
            given = self._given
            ref = given.like(list(window)) if isinstance(given, Pretrained) else given
            self._run = _Run(self.ledger, ref, self._chosen)
        self._run.compare(window)

    def conclude(self, ledger: Ledger) -> Shown:
        """Enter what holds for the run as a whole: in a copy of the ledger, if more may follow."""
        if self._run is None:
            raise Error("compare: the reference could not be run on the run's tokens.")
        return self._run.conclude(ledger)


class _Run:
    def __init__(self, ledger: Ledger, ref: Trace, chosen: Chosen) -> None:
        self.ledger, self.reference, self.chosen = ledger, Reference(ref), chosen
        self.verifier = Verifier(ledger, self.reference, chosen)
        self.lines = Lines(self.reference.tokens or ())
        self.windows = Windows(self.reference, model_behind(ref))
        self.prompt = PromptCheck(self.reference, self.windows.model)
        self.shifts = Shifts()  # the reference makes none, so they are held to the run's own RoPE
        name = front_input(self.reference)
        self.front = Front(ledger, self.verifier, self.windows.model, name) if name else None
        self.first: Trace | None = None
        self.by_tokens = False  # until an evaluation has tokens, `likest` is the one to compare
        self.likest: Trace | None = None

    def compare(self, window: dict[Trace, bool]) -> None:
        asked = [trace for trace in window if window[trace]]
        self.first = self.first or next(iter(asked), None)
        if self.front:
            for windows, tasks in self.front.compare(window):
                self._replay(windows, tasks, window)
            return
        followed = list(self._follow(window)) if self.reference.tokens else []
        self.by_tokens |= any(lines for _, lines in followed)
        if not self.by_tokens:
            self._choose([*filter(None, [self.likest]), *asked])
            return
        if self.likest:
            self.ledger.cover(self.likest, (), NOT_RUN)
            self.likest = None
        self.prompt.judge(passages(followed))
        tasks = [self.windows.task(batch, lines, self.prompt.mistaken) for batch, lines in followed]
        self.verifier.expect([task.batch.trace for task in tasks if task.entries])
        self._replay(self.windows, tasks, window)

    def conclude(self, ledger: Ledger) -> Shown:
        if self.likest:
            return Verifier(ledger, self.reference, self.chosen).by_values(self.likest)
        assert self.first is not None
        self.prompt.enter(ledger)
        return self.verifier.conclude(ledger, self.first)

    def _follow(self, window: dict[Trace, bool]) -> Iterator[tuple[Batch, list[Line]]]:
        for trace, asked in window.items():
            followed = self.lines.follow(trace)
            if self.first is None or _is_one_model(trace, self.first):
                yield followed
            elif asked:
                self.ledger.cover(trace, (), _OTHER_MODEL)

    def _choose(self, traces: Collection[Trace]) -> None:
        """Keep the one evaluation whose inputs are most like the reference's."""
        self.likest = next(iter(traces), None)
        if len(traces) > 1:
            self.likest = min(traces, key=lambda trace: unlikeness(trace, self.reference))
        for trace in (trace for trace in traces if trace is not self.likest):
            self.ledger.cover(trace, (), NOT_RUN)

    def _replay(self, windows: Windows, tasks: Sequence[Task], asked: dict[Trace, bool]) -> None:
        with windows.opened(tasks) as reference:
            for task in tasks:
                self._work(windows, task, reference, asked[task.batch.trace])

    def _work(self, windows: Windows, task: Task, reference: Reference, asked: bool) -> None:
        trace, reason = task.batch.trace, task.reason
        for cause in self.shifts.judge(task.batch):
            if asked:
                self.ledger.add(cause.likeness, cause)
        if task.entries:
            replay, fillings = windows.replay(task)
            if _REBUILT not in self.ledger.notes and any(map(_is_rebuilt, task.entries)):
                self.ledger.notes.append(_REBUILT)
            if task.batch.told and self.reference.provenance.prompt_length:
                self._check_positions(task, replay)
            self.verifier.give(replay, reference.floats(reference.whole.inputs))
            aligned = self.prompt.aligned or self.windows.model is not None
            done = self.verifier.verify(replay, reference, aligned, counts=asked and not reason)
            done.run.caches |= replay.state(but=task.pooled)
            own, failed = task.own, any(point.fails for point in done.points.values())
            for filling in fillings:
                filling.shelve(own, again=failed)
            replay.for_rows.clear()
        elif not reason:
            reason = _SHIFTS if caches.shifts(trace.graph) else NOT_RUN
        if asked and reason:
            self.ledger.cover(trace, (), reason)
        if asked and reason == Unfollowed.EMBEDDINGS.value:
            self.ledger.incomplete(*_EMBEDDINGS)

    def _check_positions(self, task: Task, replay: Replay) -> None:
        told = [token.position for token in task.batch.tokens]
        known = replay.positions(len(told))
        right = np.where(known < 0, told, known).tolist()
        if fault := inputs.position_fault(replay.trace, told, right):
            self.ledger.add((Kind.INPUT, "positions"), fault)
            if fault.culprits[0].layout.size == len(right):
                replay.give(fault.culprits[0], np.array(right))


def _is_rebuilt(line: Line) -> bool:
    return line.shifted or line.tokens[0].row is None


def _is_one_model(*traces: Trace) -> bool:
    """A graph without weights, such as a shift, names none."""
    paths = (Provenance.of(trace.metadata).model_paths for trace in traces)
    return len({some[0] for some in paths if some}) <= 1
