"""Failures that a backend's own check has printed. ggnb repeats them, and judges nothing."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ggnb._core import Provenance, Report, Tensor, Trace, Value
from ggnb._diagnose.findings import Fault, Ledger
from ggnb._diagnose.kinds import AuditKind
from ggnb._diagnose.subject import Subject
from ggnb._formats.dumps.outline import Outline

_NO_CAUSE = "ggnb only quotes this: the report lacks the inputs' values, and so shows no cause."
_FIX = (
    "To have the node recomputed from its inputs, run the program under `ggnb diagnose -- COMMAND`."
)


def failures(trace: Trace) -> Mapping[Tensor, str]:
    """They are in the metadata, so that they are saved with the trace. A file may have anything."""
    nodes = trace.graph.nodes
    told = Provenance.of(trace.metadata).failures if nodes and nodes[-1].opaque else None
    found = {}
    for entry in told or ():
        match entry:
            case [int(index), str(words)] if 0 <= index < len(nodes):
                found[nodes[index]] = words
    return found


def enter_quoted(ledger: Ledger, trace: Trace, focus: Value | None) -> None:
    for node, words in failures(trace).items():
        if focus is None or focus.tensor is node:
            fault = Fault(trace, AuditKind.BACKEND_CHECK, [node], f"{words} {_NO_CAUSE}", _FIX)
            ledger.add(node, fault).rank = (False, math.inf)  # the program aborts there


def last_to_fail(subject: Subject) -> Trace | None:
    """The evaluation that has any. It can only be the last."""
    if len(subject) > 1 and not isinstance(subject.first.store, Outline):
        return None
    last = subject.source[subject.numbers[-1]]
    return last if failures(last) else None


def with_quoted(report: Report, subject: Subject) -> Report:
    """A report that has them, whichever tool made it."""
    if (last := last_to_fail(subject)) is None:
        return report
    enter_quoted(ledger := Ledger(""), last, subject.focus)
    new = [found for found in ledger.report().findings if found not in report.findings]
    if not new:
        return report
    gaps = [gap for gap in report.about.gaps if gap not in report.about.shortfalls]
    notes = [note for note in report.notes if note not in map(str, report.about.shortfalls)]
    about = report.about._replace(gaps=gaps, trace=new[0].about.trace)
    return replace(report, findings=[*report.findings, *new], notes=notes, about=about)
