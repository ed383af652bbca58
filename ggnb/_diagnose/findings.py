"""The one way to group faults, order them, and sum them up into a Report."""

import copy
import heapq
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, TypeVar, cast

from ggnb._analysis.layers import layers
from ggnb._analysis.topology import computed, places
from ggnb._base.words import counted, listed, plural, ranges
from ggnb._core import LEAF, Array, Gap, Tensor, Trace
from ggnb._core.report import (
    Caption,
    Finding,
    Overview,
    Report,
    Site,
    Table,
    Unchecked,
    caption_of,
    remarks,
)
from ggnb._core.unchecked import Tally, tallied
from ggnb._diagnose.kinds import Kind, title_of
from ggnb.ops import _traits as traits

Rank = tuple[float, ...]  # the lowest is reported first

_PERCENT = 100
_RECORD_IN_FULL = "Record the run in full: with gg.record, and without keep=, layers= or mode=."
_BY_CHOICE = "What was left out on purpose is unchecked, and does not count against the verdict."


@dataclass(eq=False)
class Fault:
    """A finding in the making. A tool that has more to say overrides `message` and `advice`.

    Those two stand alone. `seen` and `fixes` are their forms under a heading that names the place.
    """

    trace: Trace
    kind: Kind
    culprits: Sequence[Tensor]  # where it was first seen; the finding is at the first of them
    text: str
    fix: str | None = None
    _: KW_ONLY
    title: str = ""  # if more exact than its kind's: "Wrong RoPE base"
    key: str = ""  # what it is about, if that is no tensor
    rank: Rank | None = None  # by default, when it takes effect
    expected: Callable[[], Array] | None = None  # what the first culprit should hold
    repeats: list[Tensor] = field(default_factory=list)  # elsewhere in the same evaluation
    later: int = field(default=0, init=False)  # how many other evaluations have it
    _last: Hashable = field(default=None, init=False)  # the latest of those
    _recurrences: int = field(default=0, init=False)  # how many tensors have it in those
    _latest: set[int] = field(default_factory=set, init=False)  # which, in the last of them

    def absorb(self, repeat: Any) -> None:
        """Count another fault, of this one's class, as a repeat."""
        if repeat.trace is self.trace:
            self.repeats += repeat.culprits
            return
        number = repeat.trace.evaluation
        evaluation = repeat.trace if number is None else number
        if evaluation != self._last:
            self.later += 1
            self._last, self._latest = evaluation, set()
        indices = {repeat.trace.graph.index.of[t] for t in (*repeat.culprits, *repeat.repeats)}
        new = (indices or {-1}) - self._latest
        self._latest |= new
        self._recurrences += len(new)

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

    def _so_too(self) -> str:
        later = counted(self.later, "later evaluation") if self.later else None
        repeats = listed(filter(None, (self.elsewhere(), later)))
        return f" So too in {repeats}." if repeats else ""

    def message(self) -> str:
        return self.text + self._so_too()

    def seen(self) -> str:
        return self.message().replace(self._so_too(), "", 1)

    def advice(self) -> str | None:
        return self.fix

    def fixes(self) -> list[str]:
        advice = self.advice()
        return [advice] if advice else []

    def subject(self) -> str:
        """Such as "Qcur-0 and Kcur-0 (ROPE)"."""
        if not self.culprits:
            return self.key
        names = listed(dict.fromkeys(map(self.trace.graph.index.name, self.culprits)))
        return names if self.culprits[0].is_leaf else f"{names} ({self.culprits[0].op})"

    def _layers(self) -> set[int]:
        graph = self.trace.graph
        found = (layers(graph)[graph.index.of[t]] for t in (*self.culprits, *self.repeats))
        return {layer for layer in found if layer is not None}

    def _caption(self) -> Caption:
        where, within = [self.subject()], self._layers()
        others = set(self.repeats) - set(self.culprits)
        if others and len(within) < 2:
            where[0] += f" and {counted(len(others), 'other tensor')}"
        if within:
            where.append(f"{plural('layer', len(within))} {ranges(within, to='–')}")
        if self.later:
            start = f", from {self.trace.evaluation} on" if self.trace.evaluation else ""
            where.append(counted(1 + self.later, "evaluation") + start)
        elif self.trace.evaluation and self.culprits:
            where.append(f"evaluation {self.trace.evaluation}")
        title = self.title or title_of(self.kind)
        origin = self.culprits[0].origin if self.culprits else None
        is_recorded = origin is not None and origin.callers and not self.culprits[0].is_leaf
        built = (self._source() or "") if is_recorded else ""
        return Caption(title, list(filter(None, where)), self.seen(), self.fixes(), built)

    def _source(self) -> str | None:
        origin = self.culprits[0].origin if self.culprits else None
        return str(origin) if origin else None

    def finding(self) -> Finding:
        name, index, evaluation, op = self.key, -1, None, LEAF
        if self.culprits:
            first = self.trace[self.culprits[0]]
            name, index, evaluation, op = first.name, first.index, self.trace.evaluation, first.op
        words = self.kind.value, self.message(), self.advice()
        site = Site(self.trace, self.expected, self._caption())
        layer = min(self._layers(), default=None)
        count = max(len({*self.culprits, *self.repeats}), 1) + self._recurrences
        place, source = (name, index, evaluation, op), self._source()
        return Finding(*place, *words, layer=layer, source=source, count=count, about=site)


F = TypeVar("F", bound=Fault)


class Ledger:
    """What a diagnosis has found, checked and left unchecked so far.

    Its report is incomplete if less is `checked` than `missed`, if nothing is, or if it has `gaps`.
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self.checked = 0
        self.missed: Counter[str] = Counter()  # what was asked about and not checked, by reason
        self.remedy = _RECORD_IN_FULL  # what to do if that is too much
        self.gaps: list[Gap] = []
        self.trivial = 0  # views and the like, which count as checked only if something else was
        self.unchecked = Tally()
        self.notes: list[str] = []
        self.tables: dict[str, Table] = {}
        self.faults: dict[Hashable, Fault] = {}
        self._adopted: dict[Finding, Rank] = {}

    def copy(self) -> "Ledger":
        """One in which conclusions can be entered while this one goes on."""
        other = copy.copy(self)
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    def add(self, likeness: Hashable, fault: F) -> F:
        """Enter a fault, as a repeat of any earlier one with this `likeness`. Gives the first."""
        first = self.faults.setdefault(likeness, fault)
        if first is not fault:
            first.absorb(fault)
        return cast(F, first)

    def adopt(self, finding: Finding, rank: Rank) -> None:
        """Take over another report's finding."""
        self._adopted.setdefault(finding, rank)

    def incomplete(self, missing: str, remedy: str) -> None:
        """Keep the report from being "ok", however much was checked.

        missing: a clause without its full stop, such as "fusion was not judged".
        remedy: whole sentences on how to get it checked.
        """
        if (gap := Gap(missing, remedy)) not in self.gaps:
            self.gaps.append(gap)

    def lose(self, gaps: Iterable[Gap]) -> None:
        """Enter the `losses` of a Subject, a recording or a Store."""
        for gap in gaps:
            self.incomplete(*gap)

    def skip(self, trace: Trace, tensor: Tensor, reason: str, *, by_choice: bool = False) -> None:
        """Enter a tensor as unchecked. `by_choice`: the user left it out, so it is not missed."""
        self.unchecked.append(Unchecked(trace.graph.index.name(tensor), tensor.op, reason))
        if by_choice:
            if not tensor.is_leaf and _BY_CHOICE not in self.notes:
                self.notes.append(_BY_CHOICE)
            return
        self.lose(trace.store.losses())
        self.miss(trace, tensor, reason)

    def miss(self, trace: Trace, tensor: Tensor, reason: str) -> None:
        """Count a tensor against the verdict, unless it computes nothing."""
        if tensor.op not in traits.VIEW:
            self.missed[reason] += 1

    @property
    def percent(self) -> int:
        """How much was checked of what was asked about, views aside."""
        return _PERCENT * self.checked // max(self.checked + self.missed.total(), 1)

    def shortfall(self) -> Gap | None:
        """Says so if too little was checked."""
        if self.checked:
            return under_half(self.checked, self.missed, "tensor", self.remedy)
        return Gap("nothing could be checked", self.remedy)

    def cover(
        self,
        trace: Trace,
        covered: Collection[Tensor],
        reason: str,
        reasons: Mapping[Tensor, str] | None = None,
        *,
        by_choice: bool = False,
    ) -> None:
        """Count an evaluation's nodes as checked, or else unchecked for their owner's reason."""
        for node in computed(trace.graph):
            if node not in covered:
                self.skip(trace, node, (reasons or {}).get(node.owner, reason), by_choice=by_choice)
            elif node.op in traits.VIEW:
                self.trivial += 1
            else:
                self.checked += 1

    def total(self) -> int:
        """The report's `checked`."""
        return self.checked + self.trivial if self.checked else 0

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
        gaps = list(self.gaps)
        # After a finding or a gap, much may be unchecked because of it.
        shortfalls = [] if gaps else list(filter(None, [self.shortfall()]))
        if not ranked:
            gaps += shortfalls
        return Report(
            checked=self.total(),
            findings=[finding for finding, _ in sorted(ranked, key=lambda entry: entry[1])],
            unchecked=self.unchecked.copy(),
            notes=list(dict.fromkeys([*map(str, gaps), *self.notes])),
            tables=dict(self.tables),
            about=Overview(self.title, trace, errors or {}, reference, gaps, shortfalls=shortfalls),
        )


def under_half(checked: int, missed: Counter[str], noun: str, remedy: str) -> Gap | None:
    """The gap, if less was checked than missed."""
    if checked >= missed.total():
        return None
    ((reason, _),) = missed.most_common(1)
    share = f"{checked:,} of {counted(checked + missed.total(), noun)}"
    return Gap(f"only {share} could be checked (most often, {reason})", remedy)


def amended(report: Report, gaps: Iterable[Gap], notes: Iterable[str] = ()) -> Report:
    """A report with more gaps, which make it incomplete, and more notes."""
    every = list(dict.fromkeys([*gaps, *report.about.gaps]))
    said = dict.fromkeys([*map(str, every), *report.notes, *notes])
    return replace(report, notes=list(said), about=report.about._replace(gaps=every))


def in_reference(finding: Finding) -> Finding:
    """A finding that is about the other side of a comparison."""
    caption = caption_of(finding)
    caption = caption._replace(places=[*caption.places, "in the reference"])
    about = finding.about._replace(caption=caption)
    return replace(finding, message=f"In the reference, {finding.message}", about=about)


def moment(finding: Finding) -> Rank:
    """When it takes effect. What is about no tensor, such as a key, does so before all else."""
    trace = finding.about.trace
    if trace is None or finding.index < 0:
        return (-1,)
    return finding.evaluation or 0, places(trace.graph)[trace.graph[finding.index]]


def _told_once(reports: Iterable[Report]) -> list[list[Finding]]:
    """Each report's findings, but for those of an earlier one. compare also audits, in part."""
    told: set[Hashable] = set()
    found = []
    for report in reports:
        sites = [(f.kind, f.node, f.index, f.about.trace) for f in report.findings]
        both = zip(report.findings, sites, strict=True)
        found.append([finding for finding, site in both if site not in told])
        told.update(sites)
    return found


def combined(title: str, reports: Mapping[str, Report]) -> Report:
    """Several tools' reports on one run, by tool name, as one. Each tool's own order is kept.

    It is incomplete if any of them is.
    """
    ledger = Ledger(title)
    merged = heapq.merge(*_told_once(reports.values()), key=moment)
    for place, finding in enumerate(merged):
        ledger.adopt(finding, (place,))
    ledger.checked = max((report.checked for report in reports.values()), default=0)
    if totals := ", ".join(f"{tool} {report.checked}" for tool, report in reports.items()):
        ledger.notes.append(f"Checked by each tool: {totals}.")
    for tool, report in reports.items():
        for entry, count in tallied(report.unchecked):
            ledger.unchecked.append(entry._replace(reason=f"{tool}: {entry.reason}"), count)
        ledger.notes += remarks(report)
        for gap in report.about.gaps:
            tools = [name for name, other in reports.items() if gap in other.about.gaps]
            whose = "" if len(tools) == len(reports) > 1 else f"{listed(tools)}: "
            ledger.incomplete(whose + gap.missing, gap.remedy)
    shown = (report.about.trace for report in reports.values())
    whole = ledger.report(next((trace for trace in shown if trace is not None), None))
    each = ((tool, gap) for tool, report in reports.items() for gap in report.about.shortfalls)
    shortfalls = [gap._replace(missing=f"{tool}: {gap.missing}") for tool, gap in each]
    others = (report.about.against for report in reports.values())
    against = next((other for other in others if other is not None), None)
    return replace(whole, about=whole.about._replace(shortfalls=shortfalls, against=against))
