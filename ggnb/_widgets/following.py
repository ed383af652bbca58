"""Which reference goes with the evaluation on display."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ggnb._analysis.tokens import token_ids
from ggnb._core import Error, Report, Trace, counted
from ggnb._core.evaluations import Evaluations, is_warmup
from ggnb._widgets import reference as references
from ggnb._widgets.editing import Edited
from ggnb._widgets.reference import Reference, findings_in, same_evaluation


class Side(NamedTuple):
    """How to make an evaluation's Reference, if it has one, and what the user must know of it."""

    make: Callable[[], Reference] | None = None
    note: str = ""
    trace: Trace | None = None  # the other run's evaluation, if that is what it is


class Given(NamedTuple):
    """A user's reference, with the evaluation and tensor that were open when it was given."""

    obj: Any
    source: Trace
    selected: int | None

    def side(self, source: Trace) -> Side:
        obj, moved = self.obj, _has_moved(self.source, source)
        if isinstance(obj, Report):
            return _of_report(obj, source)
        if isinstance(obj, Evaluations):
            return _following(obj, obj.first().evaluation or 0, _first_of(source), source)
        if isinstance(obj, Trace):
            run = obj.about.recording
            # Another evaluation of the same run was chosen for its own sake, so it stays.
            stays = run is source.about.recording and not same_evaluation(obj, self.source)
            if moved and run is not None and not stays:
                return _following(run, obj.evaluation or 0, self.source.evaluation or 0, source)
            note = f"The reference was given for evaluation {self.source.evaluation}."
            return Side(lambda: references.of_trace(obj, source), note if moved else "", obj)
        if moved:
            return Side(note=f"The reference is for evaluation {self.source.evaluation} only.")
        return Side(lambda: references.of_tensor(obj, source, self.selected))


class OtherSide:
    """The user's reference, or else the run without the edits, or else the report's."""

    def __init__(
        self, source: Trace, edited: Edited | None, given: Given | None, report: Report | None
    ) -> None:
        self.side, self._is_edited = Side(), edited is not None
        if given is not None:
            self.side = given.side(source)
        elif report is not None and edited is None:
            self.side = _of_report(report, source)
        if edited and (self.side.make is None or same_evaluation(self.side.trace, source)):
            self.side = Side(lambda: references.of_replay(edited.replay))

    @functools.cached_property
    def _made(self) -> Reference | None:
        made = self.side.make() if self.side.make else None
        return made.measuring() if made and self._is_edited else made

    def check(self) -> None:
        """Raise if the reference does not fit."""
        _ = self._made

    @property
    def reference(self) -> Reference | None:
        try:
            return self._made
        except Error as error:  # it was given for something else than is now shown
            self.side = Side(note=f"The reference does not fit: {error}")
            return None


def _of_report(report: Report, source: Trace) -> Side:
    """A report holds one evaluation's errors. The other evaluations are measured when shown."""
    about = report.about
    if _has_moved(about.trace, source):
        if (recompute := about.recompute) is not None:
            return Side(lambda: Reference(lambda index: recompute(source[index])))
        if isinstance(about.against, Trace):
            against = about.against
            return Side(lambda: references.by_comparing(against, source))
        if isinstance(about.against, Evaluations):
            return _following(about.against, _first(about.against), _first_of(source), source)
        if about.against and about.trace is not None and about.against[0].about.recording:
            return Given(about.against[0], about.trace, None).side(source)
    is_measured = about.errors and same_evaluation(about.trace, source)
    if is_measured or any(f.about.expected for f in findings_in(report, source)):
        return Side(lambda: references.of_report(report, source))
    if about.errors and about.trace is not None and _has_moved(about.trace, source):
        return Side(note=f"The report has errors for evaluation {about.trace.evaluation} only.")
    return Side()


def _has_moved(before: Trace | None, now: Trace) -> bool:
    """Whether `now` is another evaluation of the same run."""
    if before is None or before.about.recording is None:
        return False
    return before.about.recording is now.about.recording and before.evaluation != now.evaluation


def _first(run: Sequence[Trace]) -> int:
    return next((n for n in range(len(run)) if not is_warmup(run, n)), 0)


def _first_of(trace: Trace) -> int:
    return 0 if trace.about.recording is None else _first(trace.about.recording)


def _following(run: Sequence[Trace], theirs: int, mine: int, source: Trace) -> Side:
    """The evaluation of `run` that is as far from `theirs` as `source` is from `mine`."""
    number = theirs + (source.evaluation or 0) - mine
    if not 0 <= number < len(run):
        held = counted(len(run), "evaluation")
        return Side(note=f"The reference has {held}, and none that goes with this one.")
    try:
        other = run[number]
    except Error as error:
        return Side(note=f"The reference's evaluation {number} cannot be read: {error}")
    own, others, note = token_ids(source), token_ids(other), ""
    if own and others and own != others:
        note = f"The reference's evaluation {number} has other tokens than this one."
        if len(own) != len(others):
            return Side(note=note)
    return Side(lambda: references.of_trace(other, source), note, other)
