"""`ggnb replay`: each evaluation of a run on a given build of ggml, and an audit of the results."""

import collections
from collections.abc import Iterator
from typing import Any

from ggnb._backends.changes import unchanged
from ggnb._capture.ggml import Build
from ggnb._capture.ggml.replay import replayed
from ggnb._core import Error, Report, Trace, counted, listed, printable
from ggnb._core.progress import progress
from ggnb._diagnose.audit import Audit
from ggnb._diagnose.findings import amended
from ggnb._diagnose.subject import Subject, subject_of
from ggnb._formats.ggtrace.store import interruption
from ggnb._formats.ggtrace.writer import write_traces


def replay(obj: Any, library: Any, device: str | None = None, out: Any = None) -> Report:
    """Each evaluation starts from its own recorded inputs and caches. `out` keeps the results."""
    subject = subject_of("replay", obj)
    if not subject.first.graph.nodes:
        raise Error(f"replay: {subject.title} has no nodes to compute. It takes a recording.")
    with Build(library, device, recorded=True) as build:
        audit, notes = Audit(f"{subject.title} on {build.title}"), list[str]()
        audit.ledger.remedy = "Choose a build and a device that can run these nodes."
        traces = _audited(subject, build, audit, notes)
        if out is None:
            collections.deque(traces, maxlen=0)
        else:
            write_traces(traces, out)
    recorded_on = {node.backend for node in subject.first.graph.nodes} - {None, "CPU", "BLAS"}
    if device is None and recorded_on:
        names = printable(listed(sorted(map(str, recorded_on))))
        notes.append(f"It was recorded on {names}, but ran on the CPU. --device chooses another.")
    # A crash of the recorded program took nothing from what is replayed.
    last = interruption(subject.source[subject.numbers[-1]])
    return amended(audit.report(), [] if last and last.crashed else subject.losses, notes)


def _audited(subject: Subject, build: Build, audit: Audit, notes: list[str]) -> Iterator[Trace]:
    for done, original in enumerate(progress(subject, "evaluations", len(subject)), 1):
        trace = replayed(build, unchanged(original.graph))
        trace.evaluation, trace.about.request = original.evaluation, original.about.request
        audit.feed(trace)
        notes += (note for note in trace.about.notes if note not in notes)
        yield trace
        subject.forget_before(original.evaluation or 0)
        if interruption(trace) and done < len(subject):
            notes.append(
                f"After the crash, {counted(len(subject) - done, 'evaluation')} did not run."
            )
            return
