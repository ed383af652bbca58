"""`gg.reduce`: the smallest graph in which a build of ggml still has a fault."""

import bisect
import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ggnb._analysis.topology import working
from ggnb._backends.changes import unchanged
from ggnb._backends.plan import Plan
from ggnb._capture.ggml import Build, Crash, Unsupported
from ggnb._capture.ggml.build import other_values
from ggnb._capture.ggml.libraries import find_libraries
from ggnb._capture.ggml.program import Program
from ggnb._capture.ggml.replay import replayed
from ggnb._core import Error, Finding, Provenance, Report, Tensor, Trace, printable
from ggnb._diagnose.audit import Audit, audit
from ggnb._diagnose.check import check
from ggnb._diagnose.kinds import AuditKind, CheckKind
from ggnb._diagnose.reduce.case import Case
from ggnb._diagnose.reduce.culprits import culprits_of
from ggnb._diagnose.reduce.simplify import simplified
from ggnb._diagnose.reduce.trial import GARBAGE, Trial
from ggnb._diagnose.replay import replay

_NEIGHBOURS = (2, 8, 24)  # on each side, that are taken in if the node alone shows nothing
_MOST_AUDITS = 80  # which take far longer than a trial does
_RACE_RUNS = 100
# These say where the result is wrong, or that it is not always, but not why.
_NO_CAUSE = (AuditKind.WRONG_RESULT, AuditKind.WRONG_ELEMENTS, AuditKind.RACE, AuditKind.OVERLAP)


def reduce(
    finding: Finding, *, library: str | os.PathLike[str], device: str | None = None
) -> Trace:
    """Shrink a kernel's fault: fewer nodes, shorter axes, plainer strides and numbers.

    finding: one of `gg.audit`, or a crash that `gg.check` found.
    library: the bin or lib folder of a build of ggml that has the fault.
    device: a name such as "Vulkan0"; by default the one that the node ran on.

    Gives that build's results, in which `gg.audit` finds the fault. `gg.save(result, "bug.cpp")`
    writes a program that needs only ggml. Raises an Error if the fault does not show there.
    """
    if not isinstance(finding, Finding):
        hint = " Pass one of its .findings." if isinstance(finding, Report) else ""
        raise Error(f"reduce takes a Finding, but got {type(finding).__name__}.{hint}")
    trace, nodes = culprits_of(finding, "reduce")
    device = nodes[0].backend if device is None else device
    with (
        Build(library, device) as build,
        Build(library, device, recorded=True) as witness,
        np.errstate(all="ignore"),
    ):
        try:
            return _Reduction(finding, trace, build, witness).smallest(nodes)
        except Unsupported as error:
            raise Error(f"reduce: {error}") from None


def reduce_run(obj: Any, library: Any, device: str | None) -> Trace:
    """`ggnb reduce`: of audit's first finding; else of a crash; else of what a replay finds."""
    if isinstance(obj, Finding):
        return reduce(obj, library=library, device=device)
    find_libraries(library)  # a mistyped one should not cost an audit
    searches = (
        lambda: audit(obj).findings,
        lambda: [finding for finding in check(obj).findings if finding.kind == CheckKind.CRASH],
        lambda: replay(obj, library, device).findings,
    )
    for search in searches:
        if findings := search():
            return reduce(findings[0], library=library, device=device)
    raise Error("reduce: audit finds no fault in this run, nor in its replay on that build.")


class _Reduction:
    """Quick trials on `build` lead the way. audit has the last word, on what `witness` records."""

    def __init__(self, finding: Finding, trace: Trace, build: Build, witness: Build) -> None:
        self.finding, self.trace, self.build, self.witness = finding, trace, build, witness
        self.trial = Trial(build, build.provenance, finding.kind == CheckKind.CRASH)
        self.threads = Provenance.of(trace.metadata).threads
        self.ops: set[str] = set()  # those that the finding may be at
        self.history: list[Case] = []  # each smaller than the one before
        self.audited = functools.cache(self._audited)

    def smallest(self, culprits: Sequence[Tensor]) -> Trace:
        self.ops = {node.op for node in culprits}
        nodes, is_plain = self._confirmed(culprits)
        shows = self.trial.shows if is_plain else self._is_found
        case = self._fewest(nodes, culprits[0], shows)
        self.history = [Case.of(self.trace, nodes), case]
        case = simplified(case, functools.partial(self._noted, shows))
        is_caused = self.finding.kind not in _NO_CAUSE
        for holds in [self._has_its_cause, self._is_found] if is_caused else [self._is_found]:
            if not holds(case) and not holds(self.history[0]):
                continue
            if not holds(case):
                # Too little is left to tell. Go back, and on from there with audit's consent.
                lost = bisect.bisect(self.history, False, key=lambda old: not holds(old))
                case = self.history[lost - 1]
                case = simplified(case, lambda new: shows(new) and holds(new))  # noqa: B023
            small, _ = self.audited(case)
            small.about.title = f"{printable(self.finding.node)}, reduced on {self.build.title}"
            return small
        raise self._absent()

    def _confirmed(self, culprits: Sequence[Tensor]) -> tuple[Sequence[Tensor], bool]:
        """Nodes in which the fault shows, and whether single elements show it."""
        alone = Case.of(self.trace, culprits)
        if self.trial.calibrate(alone, self.threads):
            return culprits, True
        for nodes in [culprits, *self._neighbourhoods(culprits)]:
            self.build.threads, self.trial.runs = self.threads or self.witness.threads, 1
            case, threads = Case.of(self.trace, nodes), self.build.threads
            if self._is_found(case):
                is_plain = nodes is not culprits and self.trial.calibrate(case, threads)
                if not is_plain:
                    self.build.threads, self.trial.runs = threads, 1
                return nodes, is_plain
        raise self._absent()

    def _neighbourhoods(self, culprits: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        store = self.trace.store
        known = [
            node
            for node in working(self.trace.graph)
            if node in culprits
            or (not node.opaque and all(store.has(owner) for owner in node.reads if owner))
        ]
        first, last = min(map(known.index, culprits)), max(map(known.index, culprits))
        size = len(culprits)
        for reach in _NEIGHBOURS:
            if size < (size := len(nodes := known[max(first - reach, 0) : last + reach + 1])):
                yield nodes

    def _fewest(self, nodes: Sequence[Tensor], culprit: Tensor, shows: Any) -> Case:
        """Leaves out runs of nodes, ever shorter ones. Their results become inputs."""
        for length in (16, 4, 1):
            for start in reversed(range(0, len(nodes), length)):
                gone = set(nodes[start : start + length])
                if self.finding.kind != CheckKind.CRASH:
                    gone.discard(culprit)
                if gone and (rest := [node for node in nodes if node not in gone]):
                    try:
                        case = Case.of(self.trace, rest)
                    except Error:  # after a crash, there are no values to put in their place
                        continue
                    self.build.close()  # a stray write may depend on what ran before
                    self.witness.close()
                    if shows(case) and self._is_found(case):
                        nodes = rest
        return Case.of(self.trace, nodes)

    def _noted(self, shows: Any, case: Case) -> bool:
        if is_shown := bool(shows(case)):
            self.history.append(case)
        return is_shown

    def _kinds(self, case: Case) -> set[str]:
        if self.audited.cache_info().currsize >= _MOST_AUDITS and case not in self.history:
            return set()
        return self.audited(case)[1]

    def _is_found(self, case: Case) -> bool:
        return bool(self._kinds(case))

    def _has_its_cause(self, case: Case) -> bool:
        return self.finding.kind in self._kinds(case)

    def _audited(self, case: Case) -> tuple[Trace, set[str]]:
        """The build's results, and the kinds of finding that audit has at the culprits' ops."""
        graph, witness = case.graph(), self.witness
        witness.threads, witness.patience = self.build.threads, self.build.patience
        is_flaky = self.trial.runs > 1
        best: tuple[Trace, set[str]] | None = None
        for fill in [0, GARBAGE] * (_RACE_RUNS // 2 if is_flaky else 1):
            if is_flaky and not self.trial.crash:
                program = Program(Plan.of(graph, graph.outputs, ()))
                with contextlib.suppress(Crash):
                    witness.run(
                        program, lambda t: other_values(t, graph.store.buffer(t)), reuse=False
                    )
            small = replayed(witness, unchanged(graph), reuse=False, fill=fill)
            (tool := Audit("", rerun=False)).feed(small)
            is_crash = self.finding.kind == CheckKind.CRASH
            kinds = {
                finding.kind
                for finding in tool.report().findings
                if finding.op in self.ops and is_crash == (finding.kind == CheckKind.CRASH)
            }
            if best is None or kinds > best[1] or self.finding.kind in kinds:
                best = small, kinds
            if self.finding.kind in kinds or (
                kinds and (is_flaky or self.finding.kind in _NO_CAUSE)
            ):
                break
        assert best is not None
        return best

    def _absent(self) -> Error:
        label = self.trace.graph.index.label(self.trace.graph[self.finding.index])
        instead = f", where {self.trial.instead} instead" if self.trial.instead else ""
        return Error(
            f"reduce: the fault in {label} does not show on {self.build.title}{instead}. "
            "Give the build, the device and the environment that it was found with."
        )
