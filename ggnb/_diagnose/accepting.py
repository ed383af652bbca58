"""`accept=`: findings that the user knows of, and that should not decide the verdict."""

import fnmatch
import typing
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ggnb._core import Error, Finding, Report, suggestion
from ggnb._diagnose.findings import amended
from ggnb._diagnose.kinds import Kind

_KINDS = [kind.value for kinds in typing.get_args(Kind) for kind in kinds]


class Rule(NamedTuple):
    kind: str
    glob: str  # on the node's name, or the key

    def matches(self, finding: Finding) -> bool:
        named = finding.node == self.glob or fnmatch.fnmatchcase(finding.node, self.glob)
        return named and finding.kind == self.kind


def rules_of(accept: Any) -> list[Rule]:
    """From "KIND" or "KIND:GLOB", or several of those."""
    several = isinstance(accept, Iterable) and not isinstance(accept, str)
    rules = []
    for text in accept if several else [] if accept is None else [accept]:
        if not isinstance(text, str):
            raise Error(f'accept takes "KIND" or "KIND:GLOB", but got {type(text).__name__}.')
        kind, _, glob = map(str.strip, text.partition(":"))
        if kind not in _KINDS:
            raise Error(f"accept: no finding is of the kind {kind!r}.{suggestion(kind, _KINDS)}")
        rules.append(Rule(kind, glob or "*"))
    return rules


def accepting(report: Report, rules: Iterable[Rule]) -> Report:
    """Without the findings that a rule matches, it may turn out that too little was checked."""
    accepted = [f for f in report.findings if any(rule.matches(f) for rule in rules)]
    if not accepted:
        return report
    rest = [finding for finding in report.findings if finding not in accepted]
    report = replace(report, findings=rest, accepted=[*report.accepted, *accepted])
    return report if rest else amended(report, report.about.shortfalls)
