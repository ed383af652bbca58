"""What a healthy run satisfies from evaluation to evaluation, and from request to request."""

from ggnb._analysis import caches
from ggnb._analysis.contexts import Batch, Contexts
from ggnb._analysis.tokens import token_leaf
from ggnb._core import Error, Trace, listed
from ggnb._diagnose.check.ledger import CheckLedger
from ggnb._diagnose.check.run import cells, copies, prompt, restoring
from ggnb._diagnose.check.run.adapters import Adapters
from ggnb._diagnose.check.run.outputs import Outputs
from ggnb._diagnose.check.run.repeats import Repeats
from ggnb._diagnose.check.run.shifts import Shifts
from ggnb._diagnose.check.run.states import States
from ggnb._diagnose.check.run.visibility import Visibility
from ggnb._diagnose.kinds import Kind


class RunChecks:
    def __init__(self, ledger: CheckLedger) -> None:
        self.ledger, self.contexts = ledger, Contexts()
        self.shifts, self.visibility, self.repeats = Shifts(), Visibility(ledger), Repeats()
        self.states = States(ledger)
        self.adapters, self.outputs = Adapters(), Outputs()
        self._broken: Kind | None = None  # other kinds of fault after this one may follow from it
        self._has_tokens = False  # other graphs may use their buffers in any way

    def feed(self, trace: Trace) -> None:
        self._has_tokens = self._has_tokens or token_leaf(trace.graph) is not None
        if not self._has_tokens:
            return
        try:
            batch = self.contexts.follow(trace)
            if not trace.warmup:
                self._judge(batch)
        except Error as error:  # part of the file is damaged
            self.ledger.incomplete("the caches could not be followed", str(error))

    def _judge(self, batch: Batch) -> None:
        if batch.tokens and (left := caches.unfollowed(batch.trace.graph)):
            names = listed(dict.fromkeys(map(batch.trace.graph.index.name, left)))
            note = f"Whether cells keep their contents is not checked for {names}."
            if note not in self.ledger.notes:
                self.ledger.notes.append(note)
        # A wrong cell makes the view of it wrong too, so the first that speaks has the cause.
        for causes in (
            self.shifts.judge(batch),
            cells.misplaced(batch),
            copies.judge(batch),
            cells.changed(batch),
            restoring.judge(batch, self.ledger),
            self.visibility.judge(batch),
            cells.wrong_states(batch),
            self.states.judge(batch),
            prompt.misjoined(batch),
        ):
            if found := [cause for cause in causes if self._broken in (None, cause.kind)]:
                self._broken = found[0].kind
                for cause in found:
                    self.ledger.enter(cause)
                break
        if self._broken is None:  # these two rely on the sequences, and leave them sound
            for cause in filter(None, (self.adapters.judge(batch), self.outputs.judge(batch))):
                self.ledger.enter(cause)
        if not self.ledger.faults and (repeat := self.repeats.judge(batch)):
            self.ledger.enter(repeat)
