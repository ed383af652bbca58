"""What audit says of a case, on a build that runs under the recorder."""

import contextlib
import functools
from collections.abc import Collection, Hashable

from ggnb._backends.changes import unchanged
from ggnb._backends.plan import Plan
from ggnb._capture.ggml import Build, Crash
from ggnb._capture.ggml.build import other_values
from ggnb._capture.ggml.program import Program
from ggnb._capture.ggml.replay import replayed
from ggnb._core import Finding, Graph, Trace
from ggnb._diagnose.audit import Audit
from ggnb._diagnose.kinds import AuditKind, CheckKind
from ggnb._diagnose.reduce.case import Case
from ggnb._diagnose.reduce.shapes import Shows
from ggnb._diagnose.reduce.trial import GARBAGE, Trial

_MOST_REFUSALS = 30  # in one search, since an audit takes far longer than a trial does
_RACE_RUNS = 100


class Witness:
    """It runs cases as `trial` does. Only audit's first finding counts, at one of `ops`."""

    def __init__(self, build: Build, trial: Trial, finding: Finding, ops: Collection[str]) -> None:
        self.build, self.trial, self.finding, self.ops = build, trial, finding, ops
        self.audited = functools.cache(self._audited)

    def suspects(self, case: Case) -> bool:
        """As `finds`, but quickly: without the search for a cause."""
        return self._audited(case, search=False)[1] is not None

    def finds(self, case: Case) -> bool:
        return self.audited(case)[1] is not None

    def finds_the_cause(self, case: Case) -> bool:
        return self.audited(case)[1] == self.finding.kind

    def _audited(self, case: Case, search: bool = True) -> tuple[Trace, str | None]:
        """The build's results, and the kind of the finding in them."""
        graph, build, kind = case.graph(), self.build, self.finding.kind
        build.threads, build.patience = self.trial.build.threads, self.trial.build.patience
        fills = [GARBAGE, 0] if kind == AuditKind.UNEXPLAINED_NAN else [0, GARBAGE]
        is_flaky = self.trial.runs > 1 and not self.trial.crash
        for fill in fills * (_RACE_RUNS // len(fills) if is_flaky else 1):
            if build.threads > 1 and not self.trial.crash:
                self._disturb(graph)
            small = replayed(build, unchanged(graph), reuse=False, fill=fill)
            tool = Audit("", search=search, rerun=search and kind == AuditKind.RACE)
            tool.feed(small)
            for first in tool.report().findings[:1]:
                is_alike = (first.kind == CheckKind.CRASH) == (kind == CheckKind.CRASH)
                if is_alike and first.op in self.ops:
                    return small, first.kind
        return small, None

    def _disturb(self, graph: Graph) -> None:
        program = Program(Plan.of(graph, graph.outputs, ()))
        with contextlib.suppress(Crash):
            self.build.run(program, lambda t: other_values(t, graph.store.buffer(t)), reuse=False)


def sparingly(holds: Shows) -> Shows:
    """Does not ask again about a case like one that failed, and gives up after many of those."""
    failed: set[Hashable] = set()

    def remembering(case: Case) -> bool:
        inputs = case.operands().values()
        outline = repr(case.steps()), *((o.layout, o.repacked, repr(o.pattern)) for o in inputs)
        if outline in failed or len(failed) >= _MOST_REFUSALS:
            return False
        if not (is_held := holds(case)):
            failed.add(outline)
        return is_held

    return remembering
