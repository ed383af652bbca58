"""What one display is showing, and every way to change that. Knows nothing of browsers."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ggnb._analysis.identity import index_in
from ggnb._backends.run import run
from ggnb._core import Error, Graph, Report, Store, Tensor, Trace, counted, graph_of
from ggnb._core.coerce import trace_of
from ggnb._core.value import Value, label_of
from ggnb._diagnose.profile import Profile
from ggnb._formats.ggtrace.recording import Recording
from ggnb._render.field import Field
from ggnb._widgets import colours, elements, metrics
from ggnb._widgets.editing import Edited, Edits
from ggnb._widgets.following import Given, OtherSide
from ggnb._widgets.panels.choice import Choice
from ggnb._widgets.reference import Reference, same_evaluation
from ggnb._widgets.stepping import Cursor, idle

_FIELDS_KEPT = 6


class Session:
    """`source` is the trace as it was given, `edited` after edits, and `trace` after steps too."""

    def __init__(
        self, obj: Any, *, inputs: Mapping[Any, Any] | None = None, backend: str = "native"
    ) -> None:
        self.backend = backend
        self.revision = 0  # rises whenever the display must be brought up to date
        self.selected: int | None = None
        self.breakpoints: list[str] = []
        self.colours = colours.Colours()
        self.panel = Choice()
        self.widget: object = None
        self.source = _blank()
        self._cursor = Cursor(self.source, backend)
        self._edited: Edited | None = None
        self._shelved: list[tuple[Trace, Edits]] = []  # those of the other evaluations
        self._given: Given | None = None
        self._heard: tuple[int, int | None] | None = None  # of the recording, at the last refresh
        self.open(obj, inputs)

    @property
    def trace(self) -> Trace:
        return self._cursor.trace

    @property
    def edited(self) -> Trace:
        return self._cursor.whole

    @property
    def recording(self) -> Sequence[Trace] | None:
        return self.obj if isinstance(self.obj, Recording) else self.source.about.recording

    def notices(self) -> list[str]:
        """What the user must know of the edits, the reference and the breakpoints."""
        kept = [
            f"Evaluation {trace.evaluation} keeps its {counted(len(edits), 'edit')}."
            for trace, edits in self._shelved
            if trace.evaluation is not None
        ]
        unmatched = idle(self.breakpoints, self.trace.graph)
        return list(filter(None, [self._said, *kept, self._other.side.note, *unmatched]))

    # What is shown

    def open(self, obj: Any, inputs: Mapping[Any, Any] | None = None) -> None:
        obj = Graph(obj) if isinstance(obj, Tensor) else obj
        trace = _trace_of(obj)
        if inputs is not None:
            if not isinstance(obj, Graph):
                raise Error("show: inputs= is for a Graph. For a Trace, pass its .graph.")
            trace = run(obj, inputs, until=0, backend=self.backend)
            trace.about.title = "graph"
        self.obj = obj
        self.report = obj if isinstance(obj, Report) else None
        self.finding: int | None = None
        self._unchosen = isinstance(obj, Recording)
        self._unrun = None if inputs is None else trace
        self.replace(trace)
        if isinstance(obj, Value):
            self.selected = obj.index
        if self.report is not None and self.report.findings:
            self.open_finding(0)

    def replace(self, trace: Trace) -> None:
        """Show new values, to which the edits do not apply."""
        lost = len(self.edits) + sum(len(edits) for _, edits in self._shelved)
        self._edited, self._shelved = None, []
        self._given = self._given and self._given._replace(source=trace)
        self.load(trace)
        if lost:
            self._said = f"These are new values, without the earlier {counted(lost, 'edit')}."

    def load(self, trace: Trace) -> None:
        """Show another evaluation, with its edits, and the same tensor if it has that too."""
        if self.selected is not None:
            self.selected = index_in(trace.graph, self.trace.graph, self.selected)
        shelf = [*self._shelved, *([(self.source, self.edits)] if self.edits else [])]
        self._shelved = [entry for entry in shelf if not same_evaluation(entry[0], trace)]
        self.source, self._edited, self._said = trace, None, ""
        self._cursor = Cursor(trace, self.backend)
        if trace is self._unrun:
            self._cursor.move(-1)
        self.colours.move_to(trace.graph)
        self._compare_anew()
        for edits in (edits for other, edits in shelf if same_evaluation(other, trace)):
            try:
                self._apply(edits)
            except Error as error:  # they ran only as far as stepping had come
                self._said = f"This evaluation's edits are undone, since they fail: {error}"

    def reset(self) -> None:
        self._edited = None
        self.load(self.source)

    def _changed(self) -> None:
        self._fields: dict[tuple[int, str], Field | None] = {}
        self.revision += 1

    def open_evaluation(self, number: int) -> None:
        if self.recording is None:
            raise Error("What is shown is no recording, so it has no evaluations.")
        if not 0 <= number < len(self.recording):
            held = f"They are 0 to {len(self.recording) - 1}." if self.recording else "None yet."
            raise Error(f"There is no evaluation {number}. {held}")
        self.finding, self._unchosen = None, False
        self.load(self.recording[number])

    def refresh(self) -> None:
        """Take in what a running program has added to the recording."""
        recording, shown = self.recording, self.source.evaluation
        if not isinstance(recording, Recording):
            return
        recording.refresh()
        if recording and self.trace is self.source:
            # A warm-up is shown only for want of anything else, unless the user asked for it.
            waiting = shown is None or (self.source.warmup and self._unchosen)
            trace = recording.first() if waiting else recording[shown or 0]
            if trace is not self.source:
                self.load(trace)
        if (heard := (len(recording), recording.returncode)) != self._heard:
            self._heard = heard
            self.revision += 1

    def open_finding(self, number: int) -> None:
        assert self.report is not None
        finding = self.report.findings[number]
        self.open_in(finding.about.trace or self.report.about.trace, finding.index)
        self.finding = number

    def open_in(self, trace: Trace | None, index: int) -> None:
        """Select a tensor of one of the report's traces."""
        if trace is not None and not same_evaluation(trace, self.source):
            self.load(trace)
        self.selected = index if 0 <= index < len(self.trace) else None
        self.finding = None
        self.revision += 1

    # Colours and references

    @property
    def colour(self) -> str:
        is_compared = self.is_compared
        if (chosen := self.colours.chosen) and (chosen != "error" or is_compared):
            return chosen
        is_measured = self.report is not None and self.report.about.errors
        if is_compared and (self.edits or self._given or is_measured):
            return "error"
        if isinstance(self.report, Profile) and self.report.checked:
            return "time"
        has_run = self.position is not None or self._cursor.stepper.reached >= 0
        return colours.usual(self.trace, has_run)

    @colour.setter
    def colour(self, colour: Any) -> None:
        self.colours.choose(colour, self.trace.graph)
        self.revision += 1

    def metric(self, name: str) -> metrics.Metric:
        if name == "own" and self.colours.own:
            return self.colours.own.metric
        if name == "error":
            return self.reference.error if self.reference else lambda value: None
        return metrics.BUILT_IN[name]

    @property
    def given_reference(self) -> Any:
        return None if self._given is None else self._given.obj

    def set_reference(self, obj: Any) -> None:
        given = None if obj is None else Given(obj, self.source, self.selected)
        other = OtherSide(self.source, self._edited, given, self.report)
        if given:
            other.check()
        self._given, self._other = given, other
        self._changed()

    def _compare_anew(self) -> None:
        self._other = OtherSide(self.source, self._edited, self._given, self.report)
        self._changed()

    @property
    def is_compared(self) -> bool:
        """Whether there is a `reference`, without the work of making it."""
        return self._other.side.make is not None

    @property
    def reference(self) -> Reference | None:
        return self._other.reference

    def field(self, index: int, mode: str = "value") -> Field | None:
        """A tensor's "value", "reference" or "difference", if all of it is known."""
        if (index, mode) not in self._fields:
            value, field = self.trace[index], None
            if mode == "value" and value.complete and value.tensor.layout.type.id >= 0:
                field = Field.of_value(value)
            elif mode == "reference" and self.reference:
                field = self.reference.field(value)
            elif mode == "difference" and (own := self.field(index)):
                other = self.field(index, "reference")
                field = own.minus(other) if other else None
            if len(self._fields) >= _FIELDS_KEPT:
                del self._fields[next(iter(self._fields))]
            self._fields[index, mode] = field
        return self._fields[index, mode]

    # Stepping

    @property
    def position(self) -> int | None:
        return self._cursor.position

    @contextlib.contextmanager
    def _moving(self) -> Iterator[Cursor]:
        before = self.trace
        try:
            yield self._cursor
        finally:
            if self.trace is not before:
                self.selected = None if self.position == -1 else self.position
                self._changed()

    def step(self, count: int) -> None:
        with self._moving() as cursor:
            cursor.step(count)

    def run_to(self, index: Any) -> None:
        index = self.trace.graph.index.find(index)
        if index >= len(self.trace.graph.nodes):
            raise Error(f"run_to: {label_of(self.trace[index])} is a leaf, not a node.")
        with self._moving() as cursor:
            cursor.move(index)

    def resume(self, seconds: float) -> bool:
        with self._moving() as cursor:
            return cursor.resume(self.breakpoints, seconds)

    def set_breakpoints(self, points: Sequence[str]) -> None:
        self.breakpoints = [str(point) for point in points]
        self.revision += 1

    # Editing

    @property
    def edits(self) -> Edits:
        return Edits() if self._edited is None else self._edited.edits

    @property
    def unedited(self) -> Trace | None:
        """The replay that the edits are compared with, if there are any."""
        return None if self._edited is None else self._edited.replay

    def edit(self, patch: Mapping[Any, Any]) -> None:
        self._apply(self.edits.with_patch(self.trace.graph, patch))

    def edit_elements(self, index: int, box: Sequence[Sequence[int]], text: str) -> None:
        """Hold every element in a box at one number."""
        overlay = elements.overlay_of(self.trace[index], box, text)
        said = elements.side_effects(self.trace[index], overlay)
        self._apply(self.edits.with_overlay(overlay))
        self._said = said

    def _apply(self, edits: Edits) -> None:
        position = self.position
        before = self._edited.before if self._edited else self._cursor.stepper.finished()
        edited = Edited(before, edits, self.backend, position)
        cursor = Cursor(edited.trace, self.backend)
        if position is not None:
            cursor.move(position)
        self._edited, self._cursor, self._said = edited, cursor, ""
        self._compare_anew()


def _blank(title: str = "") -> Trace:
    return Trace(graph_of([], []), Store(), title=title)


def _trace_of(obj: Any) -> Trace:
    if isinstance(obj, Report):
        traces = (*(finding.about.trace for finding in obj.findings), obj.about.trace)
        return next((trace for trace in traces if trace is not None), _blank(obj.about.title))
    if isinstance(obj, Recording) and not obj:
        return _blank(f"{obj.path.name}: no evaluation yet")
    return trace_of(obj, "show")
