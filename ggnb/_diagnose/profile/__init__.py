"""`gg.profile`: where a run's time goes, and how that differs from another run's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ggnb._core import Error, Report, counted
from ggnb._core.progress import progress
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.profile.tables import as_text, tables_of
from ggnb._diagnose.profile.timing import Timing
from ggnb._diagnose.subject import Subject, subject_of

_UNTIMED = "it was not timed alone"
_REMEDY = (
    "Each node is timed in a recording without keep=, layers= or mode='structure', "
    "and in a run on any backend but 'jax'."
)
_STEPPING = "Nodes were timed one at a time, which is slower and keeps kernels from being fused."


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Profile(Report):
    """Its `repr` has no times, so that it is the same on every run. `print` gives the tables."""

    subjects: Sequence[Subject] = ()

    def __str__(self) -> str:
        return "\n".join([repr(self), *as_text(self.tables)])

    def to_dict(self) -> dict[str, Any]:
        tables = {name: list(table.rows) for name, table in self.tables.items()}
        return super().to_dict() | {"tables": tables}


def profile(run: Any, other: Any = None) -> Report:
    """Where the time goes: by op, layer, building function, backend and node.

    run: a Recording, a Trace, or the path of a recording.
    other: another such. The tables then hold the differences, run minus other, largest first.

    `print` the report for its tables, or read `report.tables`. `gg.save(report, "run.json")`
    writes a timeline that Perfetto opens.
    """
    subjects = [subject_of("profile", given) for given in (run, other)[: 1 + (other is not None)]]
    ledger = Ledger("profile of " + " against ".join(subject.title for subject in subjects))
    ledger.remedy = _REMEDY
    timings = [_timing(subject, ledger) for subject in subjects]
    ledger.tables = tables_of(timings[0], timings[1] if other is not None else None)
    ledger.notes += _notes(subjects, timings)
    report = ledger.report(subjects[0].first)
    return Profile(**{f.name: getattr(report, f.name) for f in fields(report)}, subjects=subjects)


def _timing(subject: Subject, ledger: Ledger) -> Timing:
    if subject.focus:
        raise Error("profile takes a whole Trace or Recording. Pass value.trace.")
    timing = Timing()
    for trace in progress(subject, "evaluations", len(subject)):
        for node in timing.add(trace):
            ledger.skip(trace, node, _UNTIMED)
        subject.forget_before(trace.evaluation or 0)
    count = sum(total.count for total in timing.by["op"].values())
    ledger.checked += count
    ledger.lose(subject.losses)
    if not count:
        ledger.incomplete(f"no node of {subject.title} has a time", _REMEDY)
    return timing


def _notes(subjects: Sequence[Subject], timings: Sequence[Timing]) -> Iterator[str]:
    if any(node.backend for subject in subjects for node in subject.first.graph.nodes):
        if all(timing.both_ways for timing in timings):
            yield f"{_STEPPING} The table of totals says by how much."
        else:
            yield f"{_STEPPING} To learn by how much, record with fused=True or --fused."
    first, last = timings[0].evaluations, timings[-1].evaluations
    if first != last:
        yield f"The runs differ in length: {counted(first, 'evaluation')} against {last:,}."
    for subject in subjects:
        yield from subject.notes
