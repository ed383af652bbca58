"""What `check`, `audit` and `compare` return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from ggnb._core.errors import Error, printable
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.words import counted

_SHOWN = 10


class Site(NamedTuple):
    """The trace that a finding's index counts in, and what should have been there, if known."""

    trace: Trace | None = None
    expected: Callable[[], Array] | None = None


@dataclass(frozen=True)
class Finding:
    """One fault, at the node or weight responsible for it."""

    node: str
    index: int
    evaluation: int | None
    op: str
    kind: str
    message: str
    fix: str | None = None
    _: KW_ONLY
    about: Site = field(default_factory=Site, repr=False, compare=False)

    def __str__(self) -> str:
        return printable(f"{self.message} {self.fix}" if self.fix else self.message)


class Unchecked(NamedTuple):
    """A node that could not be judged."""

    node: str
    op: str
    reason: str


class Table(NamedTuple):
    """Supporting detail. Each row maps column names to plain values; "index" names a tensor."""

    title: str
    rows: Sequence[Mapping[str, Any]]


class Overview(NamedTuple):
    """What a display of a report shows first: one evaluation, with its errors."""

    title: str = ""  # "audit of run.ggtrace"
    trace: Trace | None = None
    errors: Mapping[int, float] = {}  # NMSE by tensor index
    reference: Callable[[int], Array | None] | None = None  # the other side of a tensor


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report:
    """Findings, root cause first, with how much was and was not checked."""

    checked: int
    findings: Sequence[Finding] = ()
    unchecked: Sequence[Unchecked] = ()
    notes: Sequence[str] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)
    about: Overview = field(default_factory=Overview)

    @property
    def ok(self) -> bool:
        """Something was checked, and nothing was found."""
        return self.checked > 0 and not self.findings

    def raise_if_failed(self, *, strict: bool = False) -> None:
        """Raise a `gg.Error` unless `ok`; with `strict`, also if anything is unchecked."""
        if not self.ok or (strict and self.unchecked):
            raise Error(repr(self))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields = ("node", "index", "evaluation", "op", "kind", "message", "fix")
        return {
            "ok": self.ok,
            "checked": self.checked,
            "unchecked": [entry._asdict() for entry in self.unchecked],
            "findings": [{key: getattr(f, key) for key in fields} for f in self.findings],
        }

    def __repr__(self) -> str:
        count = len(self.findings)
        verdict = counted(count, "finding") if count else "ok"
        if not count and not self.checked:
            verdict = "nothing could be checked"
        totals = f"{self.checked} checked, {len(self.unchecked)} unchecked"
        lines = [f"{self.about.title}: {verdict} ({totals})"]
        lines += [f"{n}. {finding}" for n, finding in enumerate(self.findings[:_SHOWN], 1)]
        if count > _SHOWN:
            lines.append(f"… and {count - _SHOWN} more findings")
        reasons: dict[str, list[Unchecked]] = {}
        for entry in self.unchecked:
            reasons.setdefault(entry.reason, []).append(entry)
        for reason, (first, *rest) in list(reasons.items())[:_SHOWN]:
            more = f" and {len(rest)} more" if rest else ""
            lines.append(f"Unchecked: {first.node} ({first.op}){more}: {reason}")
        return "\n".join(map(printable, (*lines, *self.notes)))
