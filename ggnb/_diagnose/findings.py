"""The one way to group faults, order them, and sum them up into a Report."""

import heapq
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar, cast

from ggnb._analysis.layers import layers
from ggnb._analysis.topology import computed, places
from ggnb._core import LEAF, Array, Tensor, Trace
from ggnb._core.report import Finding, Overview, Report, Site, Table, Unchecked
from ggnb._core.words import counted, listed, ranges
from ggnb._diagnose.kinds import Kind

Rank = tuple[float, ...]  # the lowest is reported first


@dataclass(eq=False)
class Fault:
    """A finding in the making. A tool that has more to say overrides `message` and `advice`."""

    trace: Trace
    kind: Kind
    culprits: Sequence[Tensor]  # where it was first seen; the finding is at the first of them
    text: str
    fix: str | None = None
    _: KW_ONLY
    key: str = ""  # what it is about, if that is no tensor
    rank: Rank | None = None  # by default, when it takes effect
    expected: Callable[[], Array] | None = None  # what the first culprit should hold
    repeats: list[Tensor] = field(default_factory=list)  # elsewhere in the same evaluation
    later: set[Hashable] = field(default_factory=set)  # the other evaluations that have it

    def absorb(self, repeat: Any) -> None:
        """Count another fault, of this one's class, as a repeat."""
        if repeat.trace is self.trace:
            self.repeats += repeat.culprits
        else:
            number = repeat.trace.evaluation
            self.later.add(repeat.trace if number is None else number)

    def elsewhere(self) -> str | None:
        """Its repeats in this evaluation, such as "29 more layers" or "2 other tensors"."""
        others = set(self.repeats) - set(self.culprits)
        if not others:
            return None
        graph = self.trace.graph
        layer = layers(graph)
        own = {layer[graph.index.of[tensor]] for tensor in self.culprits}
        more = {n for t in others if (n := layer[graph.index.of[t]]) is not None} - own
        if not more or None in own:
            return counted(len(others), "other tensor")
        which = "" if more | own >= set(layer) - {None} else f" ({ranges(more)})"
        return counted(len(more), "more layer") + which

    def message(self) -> str:
        later = counted(len(self.later), "later evaluation") if self.later else None
        repeats = listed(filter(None, (self.elsewhere(), later)))
        return f"{self.text} So too in {repeats}." if repeats else self.text

    def advice(self) -> str | None:
        return self.fix

    def finding(self) -> Finding:
        name, index, evaluation, op = self.key, -1, None, LEAF
        if self.culprits:
            first = self.trace[self.culprits[0]]
            name, index, evaluation, op = first.name, first.index, self.trace.evaluation, first.op
        words = self.kind.value, self.message(), self.advice()
        site = Site(self.trace, self.expected)
        return Finding(name, index, evaluation, op, *words, about=site)


F = TypeVar("F", bound=Fault)


class Ledger:
    """What a diagnosis has found, checked and left unchecked so far."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.checked = 0
        self.trivial = 0  # views and the like, which count as checked only if something else was
        self.unchecked: list[Unchecked] = []
        self.notes: list[str] = []
        self.tables: dict[str, Table] = {}
        self.faults: dict[Hashable, Fault] = {}
        self._adopted: dict[Finding, Rank] = {}

    def add(self, likeness: Hashable, fault: F) -> F:
        """Enter a fault, as a repeat of any earlier one with this `likeness`. Gives the first."""
        first = self.faults.setdefault(likeness, fault)
        if first is not fault:
            first.absorb(fault)
        return cast(F, first)

    def adopt(self, finding: Finding, rank: Rank) -> None:
        """Take over another report's finding."""
        self._adopted.setdefault(finding, rank)

    def skip(self, trace: Trace, tensor: Tensor, reason: str) -> None:
        self.unchecked.append(Unchecked(trace.graph.index.name(tensor), tensor.op, reason))

    def cover(
        self,
        trace: Trace,
        covered: Collection[Tensor],
        reason: str,
        reasons: Mapping[Tensor, str] | None = None,
    ) -> None:
        """Count an evaluation's nodes as checked, or else unchecked for their owner's reason."""
        for node in computed(trace.graph):
            if node in covered:
                self.checked += 1
            else:
                self.skip(trace, node, (reasons or {}).get(node.owner, reason))

    def report(
        self,
        trace: Trace | None = None,
        errors: Mapping[int, float] | None = None,
        reference: Callable[[int], Array | None] | None = None,
    ) -> Report:
        """The arguments are what a display shows first; see `Overview`."""
        own = ((fault.finding(), fault.rank) for fault in self.faults.values())
        ranked = [(finding, rank or moment(finding)) for finding, rank in own]
        ranked += self._adopted.items()
        return Report(
            checked=self.checked + self.trivial if self.checked else 0,
            findings=[finding for finding, _ in sorted(ranked, key=lambda entry: entry[1])],
            unchecked=list(self.unchecked),
            notes=list(dict.fromkeys(self.notes)),
            tables=dict(self.tables),
            about=Overview(self.title, trace, errors or {}, reference),
        )


def moment(finding: Finding) -> Rank:
    """When it takes effect. What is about no tensor, such as a key, does so before all else."""
    trace = finding.about.trace
    if trace is None or finding.index < 0:
        return (-1,)
    return finding.evaluation or 0, places(trace.graph)[trace.graph[finding.index]]


def combined(title: str, reports: Mapping[str, Report]) -> Report:
    """Several tools' reports on one run, by tool name, as one. Each tool's own order is kept."""
    ledger = Ledger(title)
    merged = heapq.merge(*(report.findings for report in reports.values()), key=moment)
    for place, finding in enumerate(merged):
        ledger.adopt(finding, (place,))
    ledger.checked = max(report.checked for report in reports.values())
    totals = ", ".join(f"{tool} {report.checked}" for tool, report in reports.items())
    ledger.notes.append(f"Checked by each tool: {totals}.")
    for tool, report in reports.items():
        ledger.unchecked += [u._replace(reason=f"{tool}: {u.reason}") for u in report.unchecked]
        ledger.notes += report.notes
    return ledger.report()
