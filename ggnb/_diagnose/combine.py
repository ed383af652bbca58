"""Several tools' reports on one run, as one."""

import heapq
from collections.abc import Mapping

from ggnb._core.report import Finding, Report
from ggnb._core.tensor import dependencies


def combined(title: str, reports: Mapping[str, Report]) -> Report:
    """Findings come in the order in which they take effect, and each tensor is named once.

    `reports` is by tool name; where two tools name one tensor, the earlier tool speaks.
    """
    findings: dict[tuple[int | None, int], Finding] = {}
    for finding in heapq.merge(*(report.findings for report in reports.values()), key=_moment):
        findings.setdefault((finding.evaluation, finding.index), finding)
    totals = (f"{tool} {report.checked}" for tool, report in reports.items())
    notes = dict.fromkeys(note for report in reports.values() for note in report.notes)
    return Report(
        checked=max(report.checked for report in reports.values()),
        findings=list(findings.values()),
        unchecked=[
            entry._replace(reason=f"{tool}: {entry.reason}")
            for tool, report in reports.items()
            for entry in report.unchecked
        ],
        notes=[f"Checked by each tool: {', '.join(totals)}.", *notes],
        _title=title,
    )


def _moment(finding: Finding) -> tuple[int, float]:
    """A node takes effect when it runs, and a leaf just before the first node that uses it."""
    index: float = finding.index
    if finding._trace is not None and index >= len(nodes := finding._trace.graph.nodes):
        leaf = finding._trace.graph[finding.index]
        index = next((i - 0.5 for i, node in enumerate(nodes) if leaf in dependencies(node)), index)
    return finding.evaluation or 0, index
