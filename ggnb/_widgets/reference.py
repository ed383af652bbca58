"""The other side of a difference view."""

import functools
import math
import os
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
    """For a tensor's index, what it is compared with. `reported` has a Report's own errors."""

    def __init__(
        self, other: Callable[[int], Any], reported: Mapping[int, float] | None = None
    ) -> None:
        self._other = functools.lru_cache(1)(other)  # it may be computed anew each time
        self.reported = reported
        self._measured: dict[int, float] = {}

    def measuring(self) -> "Reference":
        """The same, for values that are no longer the ones that were reported on."""
        return Reference(self._other)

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
        """What a box is labelled with; None for what a Report did not measure."""
        return self.measure(value) if self.reported is None else self.reported.get(value.index)

    def measure(self, value: Value) -> float | None:
        """The NMSE between the two sides on display, summed a piece at a time."""
        if value.complete and value.index in self._measured:
            return self._measured[value.index]
        if not value.complete or (other := self.field(value)) is None:
            return None
        twin = self._other(value.index)
        if isinstance(twin, Value) and _same_memory(value, twin):
            return 0.0
        total = Squares()
        for piece, numbers in Field.of_value(value).pieces():
            total = total.plus(squares(numbers, other.read(piece)))
        self._measured[value.index] = total.nmse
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


def of_tensor(reference: Any, trace: Trace, selected: int | None) -> Reference:
    if isinstance(reference, str | os.PathLike):
        raise Error("show: reference= takes no path. gg.load opens a file.")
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


def of_replay(replay: Trace) -> Reference:
    return Reference(replay.__getitem__)


def of_report(report: Report, trace: Trace) -> Reference:
    own = findings_in(report, trace)
    expected = {finding.index: finding.about.expected for finding in own if finding.about.expected}
    about = same_evaluation(report.about.trace, trace)

    def other(index: int) -> Any:
        found = report.about.reference(index) if about and report.about.reference else None
        return expected[index]() if found is None and index in expected else found

    return Reference(other, report.about.errors if about and report.about.errors else None)


def of_trace(reference: Trace, trace: Trace) -> Reference:
    """Pair by name where the two are runs of one graph; otherwise as `gg.compare` pairs them."""
    others = [counterpart(tensor, trace.graph, reference.graph) for tensor in trace.graph]
    pairs = {i: other for i, other in enumerate(others) if other and other.ne == trace.graph[i].ne}
    own = len(trace.graph.nodes) or len(trace)
    if 2 * sum(index < own for index in pairs) >= own:
        return Reference(lambda index: reference[pairs[index]] if index in pairs else None)
    return by_comparing(reference, trace)


def by_comparing(reference: Trace, trace: Trace) -> Reference:
    from ggnb._diagnose.compare import compare

    return of_report(compare(trace, reference), trace)
