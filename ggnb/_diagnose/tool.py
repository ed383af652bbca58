"""What check, audit and compare have in common: they take a run one evaluation at a time."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Protocol

from ggnb._core import Report, Trace
from ggnb._core.progress import progress
from ggnb._diagnose.findings import amended
from ggnb._diagnose.quoted import with_quoted
from ggnb._diagnose.subject import Subject


class Tool(Protocol):
    """A tool keeps a bounded number of traces, and nothing else that grows with the run.

    What it keeps, be it a trace, a tensor or an array, stays readable and so keeps its space on
    disk. Earlier evaluations cannot be had from `trace.about.recording`, which may also be growing.
    """

    def feed(self, trace: Trace) -> None:
        """Take the next evaluation. Warm-ups come too, with `trace.warmup` set."""

    def fault_count(self) -> int:
        """Changes when `report` may have a new finding, and costs nothing."""

    def report(self) -> Report:
        """What is known so far. It may be asked at any time, and more than once."""


def applied(tool: Tool, subject: Subject, *, warmups: bool = True) -> Report:
    """A tool's report on the whole of a subject. One that ignores warm-ups can be spared them."""
    fed = subject if warmups else dataclasses.replace(subject, warmups=())
    traces = fed.with_warmups()
    if len(fed) > 1:
        traces = progress(traces, "evaluations", len(fed) + len(fed.warmups))
    for trace in in_turn(traces):
        tool.feed(trace)
    return amended(with_quoted(tool.report(), subject), subject.losses, subject.notes)


def in_turn(traces: Iterable[Trace]) -> Iterator[Trace]:
    """The traces to feed. If there are only warm-ups, they are unmarked, so as to be judged."""
    leading: list[Trace] = []
    begun = False
    for trace in traces:
        begun = begun or not trace.warmup
        if not begun:
            leading.append(trace)
            continue
        while leading:
            yield leading.pop(0)
        yield trace
    for trace in map(copy.copy, leading):
        trace.warmup = False
        yield trace
