"""`gg.audit`: recompute each node from its own inputs, so that no error is inherited."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ggnb._backends.run import BACKENDS
from ggnb._core.errors import Error
from ggnb._core.progress import progress
from ggnb._core.report import Finding, Overview, Report, Site, Table, Unchecked
from ggnb._core.strided import Strided
from ggnb._core.tensor import Tensor
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.words import counted
from ggnb._diagnose.audit.arithmetic import Arithmetic, Setting, legitimate
from ggnb._diagnose.audit.explain import explain
from ggnb._diagnose.audit.judge import Fit, fit
from ggnb._diagnose.isolate import Isolated, isolate
from ggnb._diagnose.pieces import attended, pieces
from ggnb._diagnose.subject import Subject, subject_of


def audit(obj: Any, *, backend: str = "reference") -> Report:
    """Find the nodes whose result is not what their own recorded inputs give.

    obj: a Recording, a Trace, one Value, or the path of a recording.
    backend: who recomputes: "reference" (NumPy in f64), "native" or "jax".

    A node is flagged only if no arithmetic that is legitimate for it comes within its rounding
    error. `report.tables["nodes"]` names the one that matched.
    """
    if backend not in BACKENDS:
        raise Error(f"audit: backend is 'reference', 'native' or 'jax', but got {backend!r}.")
    subject = subject_of("audit", obj)
    state = _Audit(backend)
    total = None if subject.focus else len(subject) * len(subject.first.graph.nodes)
    for trace, node in progress(_nodes(subject), "audit", total):
        with np.errstate(all="ignore"):
            state.visit(trace, node)
    return state.report(subject)


def _nodes(subject: Subject) -> Iterator[tuple[Trace, Tensor]]:
    for trace in subject:
        for node in [subject.focus.tensor.owner] if subject.focus else trace.graph.nodes:
            if not node.is_leaf and "skipped" not in node.flags:
                yield trace, node


class _Audit:
    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.trivial = 0  # views and empty nodes, which compute nothing
        self.unchecked: list[Unchecked] = []
        self.findings: dict[tuple[Any, ...], Finding] = {}
        self.repeats: Counter[tuple[Any, ...]] = Counter()
        self.counts: Counter[tuple[str, str]] = Counter()  # by op and arithmetic
        self.largest: dict[tuple[str, str], float] = {}
        self.likely: dict[tuple[Any, ...], int] = {}  # which arithmetic such a node last had
        # The evaluation that the report shows: the first with a finding, or else the first.
        self.trace: Trace | None = None
        self.fits: dict[int, tuple[Arithmetic, float, bool]] = {}
        self.shown: tuple[Trace, dict[int, tuple[Arithmetic, float, bool]]] | None = None

    def visit(self, trace: Trace, node: Tensor) -> None:
        if trace is not self.trace:
            self.trace, self.fits = trace, {}
            self.shown = self.shown or (trace, self.fits)
        if node.alias or not node.layout.size:
            self.trivial += not node.layout.size or trace.store.has(node.owner)
            return
        index = trace.graph.index.of[node]
        try:
            if not node.opaque and not trace.store.has(node):
                raise Error(f"it has no values: {trace.store.why_missing(node)}")
            isolated, result = isolate(trace, node), trace.store.strided(node)
            best = self._best(isolated, result, Setting.of(trace, node))
        except Error as error:
            self.unchecked.append(Unchecked(trace.graph.index.names[index], node.op, str(error)))
            return
        key = (node.op, best.arithmetic.label if best.ok else "none")
        self.counts[key] += 1
        self.largest[key] = max(self.largest.get(key, 0.0), best.nmse)
        self.fits[index] = (best.arithmetic, best.nmse, best.ok)
        if not best.ok:
            self._flag(trace, node, isolated, result, best)

    def _best(self, node: Isolated, result: Strided, setting: Setting) -> Fit:
        """The first arithmetic that matches, or else the nearest."""
        candidates = legitimate(node, setting)
        parts = functools.partial(pieces, attended(node), result)
        types = tuple(operand and operand.layout.type.name for operand in node.operands)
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
        fits = [fit(parts(), miss.arithmetic, self.backend, whole=True) for miss in misses]
        return min(fits, key=_distance)

    def _flag(
        self, trace: Trace, node: Tensor, alone: Isolated, result: Strided, best: Fit
    ) -> None:
        graph = trace.graph
        index = graph.index.of[node]
        key = (index, graph.index.names[index], node.op)
        if key in self.findings:
            self.repeats[key] += 1
            return
        if not self.findings:
            self.shown = (trace, self.fits)
        inputs = [graph.index.label(source) if source else "" for source in node.src]
        kind, text, fix = explain(alone, result, best, self.backend, inputs)
        where = f" on {node.backend}" if node.backend else ""
        self.findings[key] = Finding(
            graph.index.names[index],
            index,
            trace.evaluation,
            node.op,
            kind,
            f"{graph.index.label(node)}{where} {text}",
            fix,
            about=Site(
                trace, functools.partial(_expected, trace, index, best.arithmetic, self.backend)
            ),
        )

    def report(self, subject: Subject) -> Report:
        trace, fits = self.shown or (subject.first, {})
        findings = [
            replace(
                finding, message=f"{finding.message} So too in {counted(n, 'later evaluation')}."
            )
            if (n := self.repeats[key])
            else finding
            for key, finding in self.findings.items()
        ]
        nodes = [
            {
                "index": index,
                "node": trace.graph.index.names[index],
                "op": trace.graph.index.tensors[index].op,
                "arithmetic": arithmetic.label if ok else "none",
                "nmse": nmse,
            }
            for index, (arithmetic, nmse, ok) in fits.items()
        ]
        summary = [
            {"op": op, "arithmetic": name, "nodes": count, "largest nmse": self.largest[op, name]}
            for (op, name), count in sorted(self.counts.items())
        ]

        def reference(index: int) -> Array | None:
            return _expected(trace, index, fits[index][0], self.backend) if index in fits else None

        return Report(
            checked=self.counts.total() and self.counts.total() + self.trivial,
            findings=findings,
            unchecked=self.unchecked,
            notes=[*self._notes(trace), *subject.notes],
            tables={
                "arithmetic": Table("The arithmetic that matched", summary),
                "nodes": Table("Each node against its recomputation", nodes),
            },
            about=Overview(
                f"audit of {subject.title}",
                trace,
                {index: nmse for index, (_, nmse, _) in fits.items()},
                reference,
            ),
        )

    def _notes(self, trace: Trace) -> Iterator[str]:
        matched: Counter[str] = Counter()
        for (_, name), count in sorted(self.counts.items()):
            matched[name] += count
        del matched["none"]
        if matched:
            yield f"Matched: {'; '.join(f'{name} ({n:,})' for name, n in matched.most_common())}."
        if any("(simulated)" in name for name in matched):
            yield "Simulated arithmetics follow ggml's source, and have met no such hardware yet."
        if not trace.graph.nodes:
            yield "Nothing here was computed. To look for bad weights, use check."


def _distance(attempt: Fit) -> tuple[int, float, float]:
    """The nearest arithmetic leaves the least error once a constant factor is taken out."""
    return attempt.not_finite, float(f"{attempt.residual:.0e}"), attempt.wrong


def _refuse_non_finite(node: Isolated, misses: list[Fit]) -> None:
    """ggml does not say what becomes of a NaN or an infinity, but for the -Inf of a mask."""
    stats = [operand.stats() for operand in node.operands if operand]
    undefined = any(miss.worst and np.isnan(miss.worst.expected) for miss in misses)
    if any(s.nan or s.pos_inf or (s.neg_inf and undefined) for s in stats):
        raise Error("an input holds NaN or Inf, which backends treat differently; see check")


def _expected(trace: Trace, index: int, arithmetic: Arithmetic, backend: str) -> Array:
    node = trace.graph.index.tensors[index]
    with np.errstate(all="ignore"):
        result = arithmetic.prepare(isolate(trace, node)).compute(backend, arithmetic.rounding)
    return result.numpy().reshape(node.shape)
