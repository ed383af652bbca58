"""`gg.audit`: recompute each node from its own inputs, so that no error is inherited."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from ggnb._backends import BACKENDS
from ggnb._core import Array, Error, Provenance, Report, Strided, Table, Tensor, Trace, Value
from ggnb._core.progress import progress
from ggnb._diagnose.audit.arithmetic import Arithmetic, Setting, legitimate
from ggnb._diagnose.audit.crash import crash_of
from ggnb._diagnose.audit.failures import Failures
from ggnb._diagnose.audit.fusion import Fusion
from ggnb._diagnose.audit.judge import Fit, fit
from ggnb._diagnose.audit.memory import Memory
from ggnb._diagnose.audit.miss import Miss
from ggnb._diagnose.audit.quantisers import SEARCHED
from ggnb._diagnose.audit.screen import BACKEND as SCREENING, Screen
from ggnb._diagnose.audit.unmodelled import unmodelled
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.isolate import Isolated, isolate, isolate_searched
from ggnb._diagnose.overwrites import with_own_strays
from ggnb._diagnose.pieces import attended, pieces
from ggnb._diagnose.subject import subject_of
from ggnb._diagnose.tool import applied
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

_NO_MATCH = "none"
_REMEDY = (
    "audit needs each node's inputs and result: record whole layers, without keep= or mode=. "
    "Ops that ggnb does not know can be compared with another run."
)


def audit(obj: Any, *, backend: str | None = None) -> Report:
    """Find the nodes whose result is not what their own recorded inputs give.

    obj: a Recording, a Trace, one Value, or the path of a recording.
    backend: who recomputes every node: "reference" (NumPy in f64), "native" or "jax". By default
        the native kernels clear what they can of ggml's results, and the reference judges the rest.

    A node is flagged only if no arithmetic that is legitimate for it comes within its rounding
    error. `report.tables["nodes"]` names the one that matched. Fused kernels are judged in a
    recording that was made with `fused=True`.
    """
    if backend is not None and backend not in BACKENDS:
        raise Error(f"audit: backend is 'reference', 'native' or 'jax', but got {backend!r}.")
    subject = subject_of("audit", obj)
    return applied(Audit(subject.title, subject.focus, backend), subject, warmups=False)


class _Match(NamedTuple):
    arithmetic: Arithmetic  # the one that matched, or else the nearest
    label: str
    nmse: float


class _Evaluation(NamedTuple):
    trace: Trace
    provenance: Provenance
    matches: dict[int, _Match]  # by node index


class Audit:
    """The `Tool` behind `audit`. With `focus`, it looks at that node alone.

    `search` and `rerun` are for `Failures`.
    """

    def __init__(
        self,
        title: str,
        focus: Value | None = None,
        backend: str | None = None,
        *,
        search: bool = True,
        rerun: bool = True,
    ) -> None:
        self.focus, self.backend = focus, backend or "reference"
        self.screen = None if backend else Screen()
        self.ledger = Ledger(f"audit of {title}")
        self.ledger.remedy = _REMEDY
        self.counts: Counter[tuple[str, str]] = Counter()  # of nodes, by op and label
        self.largest: dict[tuple[str, str], float] = {}  # their NMSE
        self.simulated = False  # whether any such arithmetic matched
        self.likely: dict[tuple[Any, ...], int] = {}  # which arithmetic such a node last had
        self.shown: _Evaluation | None = None  # the first with a finding, or else the first
        self.memory = Memory(self.ledger, focus.tensor.owner if focus else None)
        self.failures = Failures(self.ledger, search=search, rerun=rerun)
        self.fusion = Fusion(self.ledger, self.backend, focus.tensor.owner if focus else None)

    def feed(self, trace: Trace, only: Collection[Tensor] | None = None) -> None:
        """With `only`, it judges just these nodes, and no fused kernels."""
        if trace.warmup:
            return
        evaluation = _Evaluation(trace, Provenance.of(trace.metadata), {})
        self.shown = self.shown or evaluation
        nodes = [self.focus.tensor.owner] if self.focus else trace.graph.nodes
        if only is not None:
            nodes = [node for node in nodes if node in only]
        with np.errstate(all="ignore"):
            for node in progress(nodes, "audit"):
                if not node.is_leaf and "skipped" not in node.flags:
                    self._visit(evaluation, node)
            if only is None:
                self._visit_fusion(evaluation)
        if (crash := crash_of(trace)) and (not self.focus or nodes[0] in crash.culprits):
            self.ledger.add(("crash", crash.culprits[0].op), crash)

    def _visit_fusion(self, evaluation: _Evaluation) -> None:
        trace, _, matches = evaluation
        judged = {trace.graph[index]: match for index, match in matches.items()}
        matched = {node: m.arithmetic for node, m in judged.items() if m.label != _NO_MATCH}
        had_faults = bool(self.ledger.faults)
        self.memory.visit(trace, wrong=judged.keys() - matched.keys())
        self.fusion.visit(trace, matched, wrong=judged.keys() - matched.keys())
        if self.ledger.faults and not had_faults:
            self.shown = evaluation

    def _visit(self, evaluation: _Evaluation, node: Tensor) -> None:
        trace = evaluation.trace
        if node.alias or not node.layout.size:
            if not node.layout.size or trace.store.has(node.owner):
                self.ledger.trivial += 1
            return
        try:
            if not trace.store.has(node):
                raise Error(node.opaque or f"it has no values: {trace.store.why_missing(node)}")
            alone, result = _isolated(trace, node), trace.store.strided(node)
            setting = Setting.of(evaluation.provenance, node)
            best = self._judged(evaluation, node, alone, result, setting)
            if not best.ok and node.over and (whole := with_own_strays(trace, node, result)):
                result = whole
                best = fit(
                    pieces(attended(alone), result), best.arithmetic, self.backend, whole=True
                )
        except Error as error:
            self.ledger.skip(trace, node, str(error), by_choice=_is_left_out(trace, node))
            return
        label = best.arithmetic.label if best.ok else _NO_MATCH
        self.ledger.checked += 1
        self.largest[node.op, label] = max(self.largest.get((node.op, label), best.nmse), best.nmse)
        self.counts[node.op, label] += 1
        evaluation.matches[trace.graph.index.of[node]] = _Match(best.arithmetic, label, best.nmse)
        if best.ok:
            self.simulated |= best.arithmetic.simulated
            self.failures.passed(node)
            return
        if not self.ledger.faults:
            self.shown = evaluation
        miss = Miss(trace, node, alone, result, best, legitimate(alone, setting), self.backend)
        expected = functools.partial(_expected, trace, node, best.arithmetic, self.backend)
        self.failures.add(miss, expected)

    def _judged(
        self, evaluation: _Evaluation, node: Tensor, alone: Isolated, result: Strided, at: Setting
    ) -> Fit:
        trace, provenance, _ = evaluation
        # The native kernels would agree with themselves, and a saved run does not say who made it.
        if not self.screen or provenance.ggml_version is None or trace.about.backend == SCREENING:
            return self._best(alone, result, at)
        writes = node.op in traits.SCATTER and node.reads[OPS[node.op].writes or 0] is node.over
        patched = trace.store.patched(node) if writes else None
        if cleared := self.screen.clear(alone, result, at, patched):
            return cleared
        if (best := self._best(alone, result, at)).ok:
            self.screen.learn(alone, at, best.arithmetic)
        return best

    def _best(self, node: Isolated, result: Strided, setting: Setting) -> Fit:
        """The first arithmetic that matches, or else the nearest."""
        candidates = legitimate(node, setting)
        parts = functools.partial(pieces, attended(node), result)
        types = tuple(operand.layout.type.name if operand else None for operand in node.operands)
        key = (node.op, setting, types, len(candidates))
        likely = self.likely.get(key, 0)
        misses = []
        for number in dict.fromkeys([likely, *range(len(candidates))]):
            attempt = fit(parts(), candidates[number], self.backend, whole=False)
            if attempt.ok:
                self.likely[key] = number if attempt.arithmetic.tight else likely
                return attempt
            misses.append(attempt)
        _refuse_non_finite(node, misses)
        if reason := unmodelled(attended(node), result, setting, self.backend):
            raise Error(reason)
        if len(list(itertools.islice(parts(), 2))) > 1:  # the misses stopped at a wrong piece
            misses = [fit(parts(), miss.arithmetic, self.backend, whole=True) for miss in misses]
        return min(misses, key=_distance)

    def fault_count(self) -> int:
        return len(self.ledger.faults)

    def report(self) -> Report:
        if self.shown is None:
            return self.ledger.report()
        with np.errstate(all="ignore"):
            self.failures.conclude()
        trace, _, matches = self.shown
        names, tensors, backend = trace.graph.index.names, trace.graph.index.tensors, self.backend
        summary = [
            {"op": op, "arithmetic": label, "nodes": count, "largest nmse": self.largest[op, label]}
            for (op, label), count in sorted(self.counts.items())
        ]
        nodes = [
            {"index": i, "evaluation": trace.evaluation, "node": names[i], "op": tensors[i].op}
            | {"arithmetic": label, "nmse": nmse}
            for i, (_, label, nmse) in matches.items()
        ]
        self.ledger.tables["arithmetic"] = Table("The arithmetic that matched", summary)
        self.ledger.tables["nodes"] = Table("Each node against its recomputation", nodes)

        def reference(index: int) -> Array | None:
            match = matches.get(index)
            return _expected(trace, tensors[index], match.arithmetic, backend) if match else None

        report = self.ledger.report(trace, {i: m.nmse for i, m in matches.items()}, reference)
        notes = [*report.notes, *self._notes(trace), *self.fusion.notes()]
        about = report.about._replace(recompute=functools.partial(_recomputed, backend=backend))
        return dataclasses.replace(report, notes=notes, about=about)

    def _notes(self, trace: Trace) -> Iterator[str]:
        matched: Counter[str] = Counter()
        for (_, label), count in sorted(self.counts.items()):
            matched[label] += count
        del matched[_NO_MATCH]
        if counts := [f"{label} ({n:,})" for label, n in matched.most_common()]:
            yield f"Matched: {'; '.join(counts)}."
        if self.simulated:
            yield "Simulated arithmetics follow ggml's source, and have met no such hardware yet."
        if not trace.graph.nodes:
            yield "Nothing here was computed. To look for bad weights, use check."


def _isolated(trace: Trace, node: Tensor) -> Isolated:
    return (isolate_searched if node.type in SEARCHED else isolate)(trace, node)


def _is_left_out(trace: Trace, node: Tensor) -> bool:
    """Whether the user chose not to keep its result, or one of its inputs."""
    needed = filter(None, (node, *node.reads))
    return any(
        not trace.store.has(t) and trace.store.is_left_out(t) for t in needed if not t.is_leaf
    )


def _distance(attempt: Fit) -> tuple[int, float, float]:
    """The nearest arithmetic leaves the least error once a constant factor is taken out."""
    return attempt.not_finite, float(f"{attempt.residual:.0e}"), attempt.wrong


def _refuse_non_finite(node: Isolated, misses: list[Fit]) -> None:
    """ggml does not say what becomes of a NaN or an infinity, but for the -Inf of a mask."""
    stats = [operand.stats() for operand in node.operands if operand]
    undefined = any(miss.worst and np.isnan(miss.worst.expected) for miss in misses)
    if any(s.nan or s.pos_inf or (s.neg_inf and undefined) for s in stats):
        raise Error("an input holds NaN or Inf, which backends treat differently; see check")


def _recomputed(value: Value, backend: str) -> Array | None:
    """What one node of any evaluation should hold; None if it cannot be audited."""
    audit = Audit("", backend=backend, search=False, rerun=False)
    audit.feed(value.trace, only={value.tensor})
    match = audit.shown.matches.get(value.index) if audit.shown else None
    return _expected(value.trace, value.tensor, match.arithmetic, backend) if match else None


def _expected(trace: Trace, node: Tensor, arithmetic: Arithmetic, backend: str) -> Array:
    with np.errstate(all="ignore"):
        result = arithmetic.prepare(_isolated(trace, node)).compute(backend, arithmetic.rounding)
    return result.numpy().reshape(node.shape)
