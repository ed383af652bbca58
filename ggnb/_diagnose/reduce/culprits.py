"""The nodes that a finding is about."""

from collections.abc import Sequence

from ggnb._core import Error, Finding, Tensor, Trace, printable
from ggnb._diagnose.isolate import isolate
from ggnb._diagnose.kinds import AuditKind, CheckKind
from ggnb._formats.ggtrace.store import interruption

_LONGEST = 32  # as the recorder's fused groups


def culprits_of(finding: Finding, caller: str) -> tuple[Trace, Sequence[Tensor]]:
    """Its own node comes first. Raises an Error unless they can be computed apart."""
    trace = finding.about.trace
    if finding.kind not in {*AuditKind, CheckKind.CRASH}:
        raise Error(
            f"{caller}: this takes the fault of a kernel, which is a finding of audit or a crash, "
            f"but the finding about {printable(finding.node)} is of the kind {finding.kind!r}."
        )
    if trace is None or not 0 <= finding.index < len(trace.graph.nodes):
        raise Error(f"{caller}: the finding about {printable(finding.node)} has no node.")
    node = trace.graph[finding.index]
    others: Sequence[Tensor] = ()
    if finding.kind == AuditKind.FUSED_KERNEL and (rerun := trace.store.rerun()):
        others = next((group.nodes for group in rerun.groups if node in group.nodes), ())
    elif finding.kind == CheckKind.CRASH and (end := interruption(trace)):
        others = [trace.graph[index] for index in end.nodes[:_LONGEST]]
    try:
        isolate(trace, node)
    except Error as error:
        label = trace.graph.index.label(node)
        raise Error(f"{caller}: {label} cannot be computed apart: {error}.") from None
    return trace, list(dict.fromkeys([node, *others]))
