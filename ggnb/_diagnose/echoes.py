"""Leaves out what one tool only sees, where another has found its cause."""

from dataclasses import replace

from ggnb._analysis import topology
from ggnb._core import Finding, Report, listed
from ggnb._diagnose.audit import Audit
from ggnb._diagnose.kinds import CheckKind, CompareKind
from ggnb.ops import _traits as traits

# The faults that change what attention reads.
_OF_CONTEXTS = {
    CheckKind.CHANGED_CELL,
    CheckKind.EMPTY_CELL,
    CheckKind.MISPLACED_WRITE,
    CheckKind.OTHER_SEQUENCE,
    CheckKind.OTHER_BRANCH,
    CheckKind.FUTURE_TOKEN,
    CheckKind.MISSING_CONTEXT,
    CheckKind.WRONG_SHIFT,
    CheckKind.WRONG_POSITION,
    CheckKind.WRONG_COPY,
    CheckKind.WRONG_RESTORE,
    CheckKind.STALE_CACHE,
}
_WITHOUT_CAUSE = {CompareKind.UNEXPLAINED, CompareKind.DIFFERENCE}
_WITHOUT_KERNEL = {CheckKind.NOT_FINITE, CheckKind.UNDEFINED_RESULT, CheckKind.OVERFLOW}


def without_symptoms(checked: Report, audited: Report) -> Report:
    """check seeks the cause of a NaN in a node's inputs. audit knows when it is not there."""
    ops = {finding.op for finding in audited.findings}
    findings = [
        finding
        for finding in checked.findings
        if not (finding.kind in _WITHOUT_KERNEL and finding.op in ops and _is_wrong(finding))
    ]
    return replace(checked, findings=findings)


def _is_wrong(finding: Finding) -> bool:
    if (trace := finding.about.trace) is None:
        return False
    audit = Audit("", trace[finding.index], search=False, rerun=False)
    audit.feed(trace)
    return bool(audit.ledger.faults)


def without_echoes(compared: Report, checked: Report) -> Report:
    """A note takes the place of each difference in an attention whose context is wrong."""
    causes = [f.evaluation or 0 for f in checked.findings if f.kind in _OF_CONTEXTS]
    echoes = [f for f in compared.findings if causes and _is_echo(f, min(causes))]
    if not echoes:
        return compared
    nodes = listed(dict.fromkeys(finding.node for finding in echoes))
    note = f"Attention also differs from the reference's at {nodes}, as its context does."
    findings = [finding for finding in compared.findings if finding not in echoes]
    return replace(compared, findings=findings, notes=[*compared.notes, note])


def _is_echo(finding: Finding, since: int) -> bool:
    trace = finding.about.trace
    if finding.kind not in _WITHOUT_CAUSE or trace is None or finding.index < 0:
        return False
    if (finding.evaluation or 0) < since:
        return False
    # Without flash attention, the difference shows a few nodes later, before any weight.
    nodes = [trace.graph[finding.index].owner]
    for node in nodes:
        if node.op in traits.ATTENTION:
            return True
        sources = topology.inputs_of(node)
        if not any("weight" in source.flags for source in sources):
            nodes += [source for source in sources if source not in nodes and not source.is_leaf]
    return False
