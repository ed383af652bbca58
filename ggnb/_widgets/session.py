"""What one display is showing, and every way to change that. Knows nothing of browsers."""

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ggnb._analysis.identity import index_in
from ggnb._core import Error, Graph, Report, Store, Tensor, Trace, graph_of, per_graph
from ggnb._core.coerce import trace_of
from ggnb._core.value import Value, label_of
from ggnb._formats.ggtrace import Recording
from ggnb._render.field import Field
from ggnb._widgets import metrics
from ggnb._widgets.live import Stepper, run_quietly
from ggnb._widgets.reference import Reference, same_evaluation

_SCANNED = 2**28  # leaves are measured unasked only up to this many elements in all
_FIELDS_KEPT = 6


class OwnColour(NamedTuple):
    given: Any
    metric: metrics.Metric


class Session:
    """`source` is the trace as it was given, `edited` after edits, and `trace` after steps too."""

    def __init__(
        self, obj: Any, *, inputs: Mapping[Any, Any] | None = None, backend: str = "native"
    ) -> None:
        self.backend = backend
        self.revision = 0  # rises whenever the display must be brought up to date
        self.selected: int | None = None
        self.breakpoints: list[str] = []
        self._colour: Any = None
        self.own: OwnColour | None = None
        self.widget: object = None
        self._heard: tuple[int, int | None] | None = None  # of the recording, at the last refresh
        self.given_reference: Any = None
        self._reference_for: int | None = None
        self.trace = _blank()
        self.open(obj, inputs)

    def open(self, obj: Any, inputs: Mapping[Any, Any] | None = None) -> None:
        obj = Graph(obj) if isinstance(obj, Tensor) else obj
        trace = _trace_of(obj)
        if inputs is not None:
            if not isinstance(obj, Graph):
                raise Error("show: inputs= is for a Graph. For a Trace, pass its .graph.")
            trace = run_quietly(obj, inputs, until=0, backend=self.backend)
            trace.about.title = "graph"
        self.obj = obj
        self.report = obj if isinstance(obj, Report) else None
        self.finding: int | None = None
        self._unchosen = isinstance(obj, Recording)
        self.load(trace)
        if inputs is not None:
            self._move(-1)
        if isinstance(obj, Value):
            self.selected = obj.index
        if self.report is not None and self.report.findings:
            self.open_finding(0)

    def load(self, trace: Trace) -> None:
        """Show another trace, with the same tensor selected if it has that too."""
        if self.selected is not None:
            self.selected = index_in(trace.graph, self.trace.graph, self.selected)
        self.source = self.edited = self.trace = trace
        self.position: int | None = None
        self.edits: dict[Any, Any] = {}
        self._stepper: Stepper | None = None
        self._unedited: Trace | None = None
        self._reference: Reference | None = None
        if self.own:
            try:
                self.own = OwnColour(self.own.given, metrics.users(self.own.given, trace.graph))
            except Error:  # the numbers were for another graph
                self.own = None
                self._colour = None if self._colour == "own" else self._colour
        self._changed()

    def reset(self) -> None:
        self.load(self.source)

    def _changed(self) -> None:
        self._fields: dict[tuple[int, str], Field | None] = {}
        self.revision += 1

    @property
    def recording(self) -> Sequence[Trace] | None:
        return self.obj if isinstance(self.obj, Recording) else self.source.about.recording

    def open_evaluation(self, number: int) -> None:
        if self.recording is None or not 0 <= number < len(self.recording):
            raise Error(f"There is no evaluation {number}.")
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
        if self._colour is not None:
            return str(self._colour)
        reported = self.report is not None and self.report.about.errors
        if self.edits or self.given_reference is not None or reported:
            return "error"
        nodes = self.trace.graph.nodes
        if not nodes:
            return "largest" if self.measured else "op"
        if self.trace.store.corners(nodes[0]) and not self.trace[0].complete:
            return "nonfinite"
        return "largest" if self.position is not None or self.stepper.reached >= 0 else "op"

    @colour.setter
    def colour(self, colour: Any) -> None:
        names = (*metrics.NAMES, "own") if self.own else metrics.NAMES
        if colour is not None and not (isinstance(colour, str) and colour in names):
            self.own, colour = OwnColour(colour, metrics.users(colour, self.trace.graph)), "own"
        self._colour = colour
        self.revision += 1

    @property
    def measured(self) -> int:
        """How many tensors are coloured, from the first: a large model's weights are left out."""
        graph = self.trace.graph
        return len(graph) if _elements_in_leaves(graph) <= _SCANNED else len(graph.nodes)

    def metric(self, name: str) -> metrics.Metric:
        if name == "own" and self.own:
            return self.own.metric
        if name == "error":
            return self.reference.error if self.reference else lambda value: None
        return metrics.BUILT_IN[name]

    def set_reference(self, given: Any) -> None:
        given = given.first() if isinstance(given, Recording) else given
        self._reference = None if given is None else Reference.of(given, self.edited, self.selected)
        self.given_reference, self._reference_for = given, self.selected
        self._changed()

    @property
    def reference(self) -> Reference | None:
        if self._reference is None and (other := self._other_side()) is not None:
            try:
                self._reference = Reference.of(other, self.edited, self._reference_for)
            except Error:  # it was given for a trace that is no longer shown
                self._reference = Reference(lambda index: None)
        return self._reference

    def _other_side(self) -> Any:
        """The user's reference, or else the values before the edits, or else the report's."""
        report = self.report
        if report is not None and not report.about.errors:
            report = report if any(f.about.expected for f in report.findings) else None
        choices = (self.given_reference, self._unedited, report)
        return next((choice for choice in choices if choice is not None), None)

    def field(self, index: int, mode: str = "value") -> Field | None:
        """A tensor's "value", "reference" or "difference", if all of it is known."""
        if (index, mode) not in self._fields:
            value, field = self.trace[index], None
            if mode == "value" and value.complete and value.tensor.layout.type.id >= 0:
                field = Field.of_value(value)
            elif mode == "reference" and self.reference:
                field = self.reference.field(value)
            elif mode == "difference":
                own, other = self.field(index), self.field(index, "reference")
                field = own.minus(other) if own and other else None
            if len(self._fields) >= _FIELDS_KEPT:
                del self._fields[next(iter(self._fields))]
            self._fields[index, mode] = field
        return self._fields[index, mode]

    # Stepping and editing

    @property
    def stepper(self) -> Stepper:
        self._stepper = self._stepper or Stepper(self.edited, self.backend)
        return self._stepper

    def _start(self) -> int:
        """Where stepping goes on from. A finished trace is replayed from its start."""
        if self.stepper.last < 0:
            raise Error("There are no nodes to step through.")
        if self.position is not None:
            return self.position
        return -1 if self.stepper.reached == self.stepper.last else self.stepper.reached

    def _move(self, position: int) -> None:
        position = max(-1, min(position, self.stepper.last))
        self.trace = self.stepper.at(position)
        self.position = position
        self.selected = position if position >= 0 else None
        self._changed()

    def step(self, count: int) -> None:
        start = self._start()
        self._move((self.stepper.reached if count < 0 and self.position is None else start) + count)

    def set_breakpoints(self, points: Sequence[str]) -> None:
        self.breakpoints = [str(point) for point in points]
        self.revision += 1

    def run_to(self, index: Any) -> None:
        index = self.trace.graph.index.find(index)
        if index > self.stepper.last:
            raise Error(f"run_to: {label_of(self.trace[index])} is a leaf, not a node.")
        self._move(index)

    def resume(self, seconds: float) -> bool:
        """Run to the next breakpoint or the end; False if the time ran out first."""
        deadline = time.monotonic() + seconds
        position, stepper, hit = self._start(), self.stepper, None
        try:
            while hit is None and position < stepper.last:
                stop = min(position + max(32, stepper.last // 100), stepper.last)
                hit = stepper.next_break(position + 1, stop, self.breakpoints)
                position = stop if hit is None else hit
                if time.monotonic() > deadline:
                    break
        except Error:
            self._move(stepper.reached)
            raise
        self._move(position)
        return hit is not None or position == stepper.last

    def edit(self, patch: Mapping[Any, Any]) -> None:
        if not isinstance(patch, Mapping):
            raise Error(f"edit takes a dict like gg.run's patch, but got {type(patch).__name__}.")
        edits = dict(self.edits)
        for key, change in patch.items():
            key = key if isinstance(key, str) else self.trace.graph.index.find(key)
            earlier = edits.pop(key, None)
            merge = isinstance(change, Mapping) and isinstance(earlier, Mapping)
            edits[key] = {**earlier, **change} if merge else change
        before = self._unedited
        if before is None:
            with contextlib.suppress(Error):  # the edit may be what mends the run
                self.stepper.reach(self.stepper.last)
            before = self.stepper.at(self.stepper.reached)
        rerun = functools.partial(run_quietly, before.graph, patch=edits, backend=self.backend)
        try:
            after = rerun()
        except Error:
            if self.position is None or self.position < 0:
                raise
            after = rerun(until=self.position)
        after.about.title = f"{self.source.about.title}, edited"
        self.edits, self._unedited, self._stepper, self._reference = edits, before, None, None
        self.edited = self.trace = after
        if self.position is not None:
            self.trace = self.stepper.at(self.position)
        self._changed()


@per_graph
def _elements_in_leaves(graph: Graph) -> int:
    return sum(leaf.layout.size for leaf in graph.leaves)


def _blank(title: str = "") -> Trace:
    return Trace(graph_of([], []), Store(), title=title)


def _trace_of(obj: Any) -> Trace:
    if isinstance(obj, Report):
        traces = (*(finding.about.trace for finding in obj.findings), obj.about.trace)
        return next((trace for trace in traces if trace is not None), _blank(obj.about.title))
    if isinstance(obj, Recording) and not obj:
        return _blank(f"{obj.path.name}: no evaluation yet")
    return trace_of(obj, "show")
