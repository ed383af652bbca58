"""`gg.reduce`: the smallest graph in which a build of ggml still has a fault."""

import bisect
import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ggnb._analysis.topology import working
from ggnb._capture.ggml import Build, Unsupported
from ggnb._capture.ggml.build import THREADS
from ggnb._capture.ggml.libraries import find_libraries
from ggnb._core import Error, Finding, Provenance, Report, Tensor, Trace, printable
from ggnb._diagnose.audit import audit
from ggnb._diagnose.check import check
from ggnb._diagnose.kinds import AuditKind, CheckKind
from ggnb._diagnose.reduce.case import Case
from ggnb._diagnose.reduce.culprits import culprits_of
from ggnb._diagnose.reduce.shapes import Shows
from ggnb._diagnose.reduce.simplify import simplified
from ggnb._diagnose.reduce.trial import Trial
from ggnb._diagnose.reduce.witness import Witness, sparingly
from ggnb._diagnose.replay import replay

_NEIGHBOURS = (2, 8, 24)  # on each side, that are taken in if the node alone shows nothing
_NO_CAUSE = (AuditKind.WRONG_RESULT, AuditKind.WRONG_ELEMENTS)  # they say where, but not why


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
    _, nodes = culprits_of(finding, "reduce")
    device = nodes[0].backend if device is None else device
    with (
        Build(library, device) as build,
        Build(library, device, recorded=True) as recorded,
        np.errstate(all="ignore"),
    ):
        try:
            return _Reduction(finding, build, recorded).smallest()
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
    """Quick trials on `build` lead the way. audit has the last word, on what `recorded` gives."""

    def __init__(self, finding: Finding, build: Build, recorded: Build) -> None:
        self.finding, self.build = finding, build
        self.trace, self.culprits = culprits_of(finding, "reduce")
        self.threads = Provenance.of(self.trace.metadata).threads or THREADS
        self.trial = Trial(build, finding.kind == CheckKind.CRASH)
        self.witness = Witness(recorded, self.trial, finding, {node.op for node in self.culprits})
        self.case = functools.cache(lambda *nodes: Case.of(self.trace, nodes))

    def smallest(self) -> Trace:
        nodes, shows = self._confirmed()
        case = self._fewest(nodes, shows) if len(nodes) > 1 else self.case(*nodes)
        case = self._simplified(case, shows)
        small, _ = self.witness.audited(case)
        small.about.title = f"{printable(self.finding.node)}, reduced on {self.build.title}"
        return small

    def _confirmed(self) -> tuple[Sequence[Tensor], Shows]:
        """Nodes in which the fault shows, and the quickest way to see it.

        A trial sees single elements. Only audit sees an error that is within each one's limit.
        """
        if self.trial.calibrate(self.case(*self.culprits), self.threads):
            return self.culprits, self.trial.shows
        for nodes in [self.culprits, *self._neighbourhoods()]:
            self.build.threads, self.trial.runs = self.threads, 1
            if not self.witness.finds(case := self.case(*nodes)):
                continue
            if nodes is not self.culprits and self.trial.calibrate(case, self.threads):
                return nodes, self.trial.shows
            self.build.threads, self.trial.runs = self.threads, 1
            return nodes, self.witness.suspects
        raise self._absent()

    def _standard(self, case: Case) -> Shows:
        """What audit must go on saying of smaller cases: the same cause, if it gives that here."""
        if self.finding.kind not in _NO_CAUSE and self.witness.finds_the_cause(case):
            return self.witness.finds_the_cause
        if self.witness.finds(case):
            return self.witness.finds
        raise self._absent()

    def _simplified(self, case: Case, shows: Shows) -> Case:
        history = [case]

        def noting(smaller: Case) -> bool:
            if is_shown := shows(smaller):
                history.append(smaller)
            return is_shown

        smallest = simplified(case, noting)
        is_caused = self.finding.kind not in _NO_CAUSE
        if (self.witness.finds_the_cause if is_caused else self.witness.finds)(smallest):
            return smallest
        if (holds := self._standard(case))(smallest):
            return smallest
        # Too little is left to tell. Go back, and on from there with audit's consent.
        lost = bisect.bisect(history, False, 1, key=lambda old: not holds(old))
        consents = sparingly(holds)
        return simplified(history[lost - 1], lambda new: shows(new) and consents(new))

    def _neighbourhoods(self) -> Iterator[Sequence[Tensor]]:
        store = self.trace.store
        known = [
            node
            for node in working(self.trace.graph)
            if node in self.culprits
            or (not node.opaque and all(store.has(owner) for owner in node.reads if owner))
        ]
        places, size = list(map(known.index, self.culprits)), len(self.culprits)
        for reach in _NEIGHBOURS:
            nodes = known[max(min(places) - reach, 0) : max(places) + reach + 1]
            if size < (size := len(nodes)):
                yield nodes

    def _fewest(self, nodes: Sequence[Tensor], shows: Shows) -> Case:
        """Leaves out runs of nodes, ever shorter ones. Their results become inputs."""
        holds = self._standard(self.case(*nodes))
        kept = () if self.finding.kind == CheckKind.CRASH else self.culprits[:1]
        for length in (16, 4, 1):
            for start in reversed(range(0, len(nodes), length)):
                gone = set(nodes[start : start + length]).difference(kept)
                if not gone or not (rest := [node for node in nodes if node not in gone]):
                    continue
                self.build.close()  # a stray write may depend on what ran before
                self.witness.build.close()
                with contextlib.suppress(Error):  # after a crash, values may be missing
                    if shows(self.case(*rest)) and holds(self.case(*rest)):
                        nodes = rest
        return self.case(*nodes)

    def _absent(self) -> Error:
        label = self.trace.graph.index.label(self.culprits[0])
        instead = f", where {self.trial.instead} instead" if self.trial.instead else ""
        advice = "Give the build, the device and the environment that it was found with."
        if self.finding.kind in (AuditKind.OVERLAP, AuditKind.OVERWRITTEN):
            advice += " Or the fault is in where the program put its tensors, and not in a kernel."
        absence = f"does not show on {self.build.title}{instead}"
        return Error(f"reduce: the fault in {label} {absence}. {advice}")
