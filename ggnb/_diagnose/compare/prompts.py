"""Finds the sequence that should begin with the reference's prompt, and judges its tokens."""

import itertools
from collections.abc import Sequence

from ggnb._analysis.chats import Chat
from ggnb._analysis.tokens import Passage, common_prefix, nearest
from ggnb._capture.transformers import Pretrained
from ggnb._core import Provenance, Trace
from ggnb._diagnose.compare import chats, inputs
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb._formats.ggtrace.recording import Recording


class PromptCheck:
    """A fault stands only until a sequence comes that is nearer to the prompt.

    model: judges the turns of a chat that come after those that the reference was run on.
    """

    def __init__(self, reference: Reference, model: Pretrained | None) -> None:
        self._model = model
        self._ids, self._known = reference.tokens or [], reference.provenance
        self._length = self._known.prompt_length or len(self._ids)
        self._best: Passage | None = None
        self._fault: Mismatch | None = None
        self._chats = [Chat.restored(entry) for entry in self._known.chats or ()]
        self._chatting: Passage | None = None  # the sequence that they are about

    @property
    def mistaken(self) -> Sequence[int]:
        """The ids of the sequence whose prompt is wrong, if one is."""
        return self._best.ids if self._best and self._fault else ()

    @property
    def aligned(self) -> bool:
        """Whether that has as many tokens as the right one."""
        return not (self._best and self._fault) or self._best.prompt_length == self._length

    def judge(self, found: Sequence[Passage]) -> None:
        if not found:
            return
        for run in found:
            self._follow_chat(run)
        run, best = nearest(found, self._ids), self._best
        if best and self._agreement(run) <= self._agreement(best):
            return
        self._best = run
        if not (best and not self._fault and self._agreement(best) >= self._length):
            self._fault = self._fault_of(run)
        if not self._fault and self._agreement(run) >= self._length:
            self._best = Passage([], run.ids)  # its evaluations need not be held

    def enter(self, ledger: Ledger) -> None:
        if self._chatting:
            chats.enter_chats(ledger, self._chatting, self._chats)
        best, fault = self._best, self._fault
        if best and not fault and self._agreement(best) < self._length:
            fault = self._fault_of(best)  # the run may since have ended, short of the prompt's end
        if fault:
            ledger.add((Kind.INPUT, "tokens"), fault)

    def _follow_chat(self, run: Passage) -> None:
        begun = [chat for chat in self._chats if run.ids[: len(chat.ids)] == chat.ids]
        if not begun:
            return
        known = len(begun[-1].ids)
        if self._chatting is None or len(self._chatting.ids) < known:
            self._chatting = Passage(run.steps[:1], run.ids[:known])
        ends = itertools.accumulate(map(len, run.batches))
        typed = (end > known and len(ids) > 1 for end, ids in zip(ends, run.batches, strict=True))
        going_on = len(begun) == len(self._chats) and not begun[0].fault
        if self._model and going_on and any(typed):
            self._chats = self._model.chats(run) or self._chats
            self._chatting = Passage(run.steps[:1], run.ids[: len(self._chats[-1].ids)])

    def _fault_of(self, run: Passage) -> Mismatch | None:
        whole = _is_last(run.steps[-1].trace)
        return inputs.token_fault(run, self._ids, self._length, self._known.token_texts, whole)

    def _agreement(self, run: Passage) -> int:
        return common_prefix(run.ids, self._ids)


def _is_last(trace: Trace) -> bool:
    """Whether the program evaluated nothing more, and was not kept from doing so."""
    recording = trace.about.recording
    if isinstance(recording, Recording) and (
        recording.about.is_limited or recording.about.losses()
    ):
        return False
    if recording is not None:
        return trace.evaluation == len(recording) - 1
    # A recorded graph that was run again is one evaluation of who knows how many.
    return Provenance.of(trace.metadata).command is None
