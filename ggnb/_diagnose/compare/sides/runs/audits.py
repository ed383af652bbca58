"""Where two runs differ, whether a node's own result is wrong is for `audit` to say."""

import math
from collections.abc import Collection

import numpy as np

from ggnb._core import Array, Tensor, Trace
from ggnb._diagnose.audit import Audit
from ggnb._diagnose.compare.sides.runs.overlap import was_fused
from ggnb._diagnose.findings import Ledger, in_reference


class Audits:
    def __init__(self) -> None:
        self._run, self._reference = Audit("the run"), Audit("the reference")
        self._done: dict[int, Array] = {}  # by evaluation and index, in the reference

    def of_run(self, trace: Trace, nodes: Collection[Tensor]) -> None:
        if was_fused(trace):
            self._run.feed(trace)
        elif nodes:
            self._run.feed(trace, nodes)

    def of_reference(self, trace: Trace, number: int, nodes: Collection[Tensor]) -> None:
        """Several of the run's evaluations may ask for the same nodes."""
        done = self._done.setdefault(number, np.zeros(len(trace.graph.nodes), bool))
        index = trace.graph.index.of
        if was_fused(trace) and not done.all():
            done[:] = True
            self._reference.feed(trace)
        elif new := {node for node in nodes if not done[index[node]]}:
            done[[index[node] for node in new]] = True
            self._reference.feed(trace, new)

    def conclude(self, ledger: Ledger) -> bool:
        """Gives whether there is a finding."""
        found = False
        for audit in (self._run, self._reference):
            if audit.shown is None:
                continue
            report = audit.report()
            for finding in report.findings:
                # Other findings rank by index, which orders only one evaluation.
                later = finding.evaluation != report.findings[0].evaluation
                rank = (math.inf, finding.evaluation or 0) if later else ()
                entry = finding if audit is self._run else in_reference(finding)
                ledger.adopt(entry, (*rank, finding.index))
                found = True
            for missing, remedy in report.about.gaps:
                if (missing, remedy) not in ledger.gaps:
                    missing = f"the runs differ, and in the audit of that, {missing}"
                    ledger.incomplete(missing, remedy)
        return found
