"""The other side of a difference view."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ggnb._analysis.identity import counterpart
from ggnb._analysis.measures import Squares, squares
from ggnb._core import Error, Finding, Report, Trace
from ggnb._core.encode import as_numbers
from ggnb._core.value import Value, label_of, strided_of
from ggnb._render.field import Field


class Reference:
    """For a tensor's index, what it is compared with. `errors` has those already known."""

    def __init__(
        self, other: Callable[[int], Any], errors: Mapping[int, float] | None = None
    ) -> None:
        self._other = other
        self._given = errors is not None
        self._errors = dict(errors or {})

    @staticmethod
    def of(reference: Any, trace: Trace, selected: int | None) -> "Reference":
        if isinstance(reference, Report):
            return _of_report(reference, trace)
        if isinstance(reference, Trace):
            return _of_trace(reference, trace)
        if selected is None:
            raise Error("show: a Value or array is the reference of one tensor; select it first.")
        other = reference if isinstance(reference, Value) else as_numbers("show", reference)
        value = trace[selected]
        if _squeezed(other.shape) != _squeezed(value.shape):
            raise Error(
                f"show: {label_of(value)} has shape {value.shape}, "
                f"but the reference has shape {other.shape}."
            )
        return Reference({selected: other}.get)

    def field(self, value: Value) -> Field | None:
        other = self._other(value.index)
        if isinstance(other, Value):
            if not other.complete:
                return None
            if other.ne == value.ne:
                return Field.of_value(other)
        if other is None or math.prod(other.shape) != value.tensor.layout.size:
            return None
        return Field.of_array(np.asarray(other).reshape(value.ne[::-1]))

    def error(self, value: Value) -> float | None:
        """The NMSE, summed a piece at a time."""
        if self._given or (value.complete and value.index in self._errors):
            return self._errors.get(value.index)
        if not value.complete or (other := self.field(value)) is None:
            return None
        twin = self._other(value.index)
        if isinstance(twin, Value) and _same_memory(value, twin):
            return 0.0
        total = Squares()
        for piece, numbers in Field.of_value(value).pieces():
            total = total.plus(squares(numbers, other.read(piece)))
        self._errors[value.index] = total.nmse
        return total.nmse


def same_evaluation(a: Trace | None, b: Trace) -> bool:
    if a is None or a.about.recording is None:
        return a is b
    return a.about.recording is b.about.recording and a.evaluation == b.evaluation


def findings_in(report: Report, trace: Trace) -> list[Finding]:
    usual = report.about.trace
    return [f for f in report.findings if same_evaluation(f.about.trace or usual, trace)]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def _same_memory(a: Value, b: Value) -> bool:
    """Whether an edit left this tensor alone, in which case nothing need be read."""
    first, second = strided_of(a), strided_of(b)
    return first.layout == second.layout and first.buffer.ctypes.data == second.buffer.ctypes.data


def _of_report(report: Report, trace: Trace) -> Reference:
    own = findings_in(report, trace)
    expected = {finding.index: finding.about.expected for finding in own if finding.about.expected}
    about = same_evaluation(report.about.trace, trace)

    def other(index: int) -> Any:
        found = report.about.reference(index) if about and report.about.reference else None
        return expected[index]() if found is None and index in expected else found

    return Reference(other, report.about.errors if about else {})


def _of_trace(reference: Trace, trace: Trace) -> Reference:
    """Pair by name where the two are runs of one graph; otherwise as `gg.compare` pairs them."""
    others = [counterpart(tensor, trace.graph, reference.graph) for tensor in trace.graph]
    pairs = {i: other for i, other in enumerate(others) if other and other.ne == trace.graph[i].ne}
    own = len(trace.graph.nodes) or len(trace)
    if 2 * sum(index < own for index in pairs) >= own:
        return Reference(lambda index: reference[pairs[index]] if index in pairs else None)
    from ggnb._diagnose.compare import compare

    return _of_report(compare(trace, reference), trace)
