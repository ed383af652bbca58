"""What `check`, `audit` and `compare` return."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from ggnb._base.calls import explained
from ggnb._base.errors import Error, printable
from ggnb._base.mistakes import lacks, refusing
from ggnb._base.words import counted
from ggnb._core import absent
from ggnb._core.store import Gap
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.unchecked import Unchecked as Unchecked, by_reason, tallied
from ggnb._core.value import Value

Verdict = Literal["ok", "findings", "incomplete"]

_FINDINGS_SHOWN, _REASONS_SHOWN, _NOTES_SHOWN = 10, 5, 10
_LINE = 88  # columns, after a line's label. A longer sentence stays whole, so that grep finds it.


class Caption(NamedTuple):
    """A finding as displays give it: the parts of its first line, and then what follows."""

    title: str  # "Wrong RoPE base"
    places: Sequence[str]  # "Qcur-0 and Kcur-0 (ROPE)", "layers 0–29"
    seen: str
    fixes: Sequence[str] = ()
    built: str = ""  # the source, unless it is Python's, whose paths differ from run to run


class Site(NamedTuple):
    """The trace that a finding's index counts in, and what should have been there, if known."""

    trace: Trace | None = None
    expected: Callable[[], Array] | None = None
    caption: Caption | None = None


@dataclass(frozen=True)
class Finding:
    """One fault, at the node or weight responsible for it.

    `layer` is the lowest layer that has it in its first evaluation; None outside the layers.
    `count` is how often it was seen: once for each tensor that has it, in each evaluation.
    `source` is the code that built the node, such as "build_attn, llama-graph.cpp:61", if known.
    """

    node: str
    index: int
    evaluation: int | None
    op: str
    kind: str
    message: str
    fix: str | None = None
    _: KW_ONLY
    layer: int | None = None
    count: int = 1
    source: str | None = None
    about: Site = field(default_factory=Site, repr=False, compare=False)

    def __str__(self) -> str:
        title, places, seen, fixes, built = caption_of(self)
        lines = [" · ".join([title, *places])]
        lines += _labelled("Seen", _by_sentences(seen))
        lines += _labelled("Built", [built] if built else [])
        lines += _labelled("Fix", fixes)
        return "\n".join(map(printable, lines))


class Table(NamedTuple):
    """Supporting detail. Each row maps column names to plain values.

    "index" names a tensor, of the row's "evaluation" if it has one.
    """

    title: str
    rows: Sequence[Mapping[str, Any]]


class Overview(NamedTuple):
    """What a display of a report shows first: one evaluation, with its errors."""

    title: str = ""  # "audit of run.ggtrace"
    trace: Trace | None = None
    errors: Mapping[int, float] = {}  # NMSE by tensor index
    reference: Callable[[int], Array | None] | None = None  # the other side of a tensor
    gaps: Sequence[Gap] = ()  # why it is not complete; the report's notes begin with them
    shortfalls: Sequence[Gap] = ()  # those that it would have without its findings
    own_fault: bool = False  # one of those is an exception of ggnb's own
    # For the run's other evaluations: the other run or PyTorch's trace; or what a node should hold.
    against: Sequence[Trace] | Trace | None = None
    recompute: Callable[[Value], Array | None] | None = None


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report:
    """Findings, root cause first, with how much was and was not checked. True only if `ok`."""

    checked: int
    findings: Sequence[Finding] = ()
    accepted: Sequence[Finding] = ()  # those that `accept=` has set aside
    unchecked: Sequence[Unchecked] = ()
    notes: Sequence[str] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)
    about: Overview = field(default_factory=Overview)

    @property
    def verdict(self) -> Verdict:
        """It is "findings" if there is one; else "incomplete", with notes on why, or "ok"."""
        if self.findings:
            return "findings"
        if self.about.gaps or not self.checked:
            return "incomplete"
        return "ok"

    @property
    def ok(self) -> bool:
        return self.verdict == "ok"

    def __bool__(self) -> bool:
        return self.ok

    __getitem__ = __len__ = refusing(absent.NO_LIST)

    @explained
    def raise_if_failed(self, *, strict: bool = False) -> None:
        """Raise a `gg.Error` unless `ok`; with `strict`, also if anything is unchecked."""
        if not self.ok or (strict and self.unchecked):
            raise Error(repr(self))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields = ["node", "index", "evaluation", "op", "kind", "message", "fix"]
        fields += ["layer", "source", "count"]
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "checked": self.checked,
            "unchecked": [_as_dict(*entry) for entry in tallied(self.unchecked)],
            "findings": [{key: getattr(f, key) for key in fields} for f in self.findings],
            "accepted": [{key: getattr(f, key) for key in fields} for f in self.accepted],
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        verdict = counted(len(self.findings), "finding") if self.findings else self.verdict
        totals = f"{self.checked} checked, {len(self.unchecked)} unchecked"
        lines = [f"{self.about.title}: {verdict} ({totals})"]
        for number, finding in enumerate(self.findings[:_FINDINGS_SHOWN], 1):
            lines += f"{number}. {finding}".split("\n")
        lines += _more(len(self.findings) - _FINDINGS_SHOWN, "more finding")
        lines += map(str, self.about.gaps)
        lines += _folded(self.unchecked)
        notes = remarks(self)
        lines += notes[:_NOTES_SHOWN] + _more(len(notes) - _NOTES_SHOWN, "more note")
        return "\n".join(map(printable, lines))


lacks(Finding, absent.OF_FINDING)
lacks(Report, absent.OF_REPORT)


def caption_of(finding: Finding) -> Caption:
    """A finding that no tool made has only its fields to go by."""
    fixes = [finding.fix] if finding.fix else []
    return finding.about.caption or Caption(finding.kind, [finding.node], finding.message, fixes)


def remarks(report: Report) -> list[str]:
    """What was accepted, and the notes that are not about a gap."""
    gaps = set(map(str, report.about.gaps))
    accepted = (caption_of(finding) for finding in report.accepted)
    titles = ["Accepted: " + " · ".join([title, *places]) for title, places, *_ in accepted]
    return [*titles, *(note for note in report.notes if note not in gaps)]


def _as_dict(entry: Unchecked, count: int) -> dict[str, Any]:
    return entry._asdict() if count == 1 else {**entry._asdict(), "count": count}


def _by_sentences(text: str) -> list[str]:
    lines: list[str] = []
    for sentence in re.split(r"(?<=\.) ", text):
        if lines and len(lines[-1]) + len(sentence) < _LINE:
            lines[-1] += f" {sentence}"
        else:
            lines.append(sentence)
    return lines


def _labelled(label: str, lines: Sequence[str]) -> Iterator[str]:
    for line in lines:
        yield f"   {label:<7}{line}"
        label = ""


def _more(count: int, noun: str) -> list[str]:
    return [f"… and {counted(count, noun)}"] if count > 0 else []


def _folded(unchecked: Sequence[Unchecked]) -> Iterator[str]:
    """One line for each of the commonest reasons."""
    counts = by_reason(unchecked)
    for first, count in counts.most_common(_REASONS_SHOWN):
        more = f" and {count - 1} more" if count > 1 else ""
        yield f"Unchecked: {first.node} ({first.op}){more}: {first.reason}"
    yield from _more(len(counts) - _REASONS_SHOWN, "more reason")
