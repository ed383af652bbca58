"""`gg.check`: the faults that show without a reference."""

import contextlib
from collections.abc import Container
from typing import Any

import numpy as np

from ggnb._core import Error, Report, Tensor, Trace, Value
from ggnb._core.graph import in_order
from ggnb._core.progress import progress
from ggnb._core.rerun import elements_of
from ggnb._diagnose.check.files import enter_flaws
from ggnb._diagnose.check.flow import Flow
from ggnb._diagnose.check.ledger import Cause, CheckLedger
from ggnb._diagnose.check.run import RunChecks
from ggnb._diagnose.kinds import AuditKind, CheckKind
from ggnb._diagnose.overwrites import overwrites
from ggnb._diagnose.quoted import enter_quoted, failures
from ggnb._diagnose.subject import subject_of
from ggnb._diagnose.tool import applied
from ggnb._diagnose.views import illegal_views
from ggnb._formats.ggtrace.store import interruption
from ggnb._formats.in_memory import adopted

_FIRST = (False, -1)  # as `CheckLedger` ranks


def check(obj: Any) -> Report:
    """Find where NaN and Inf are born, bad weights, fully masked rows and indices out of range;
    across a run, faults in what its tokens see through the caches; and why ggml refuses a GGUF.

    obj: a Recording, a Trace, a Value (with all that it was computed from), or the path of a
    recording, a model or a log; or an array of NumPy, torch or JAX, or a dict of them.

    Each root cause is one finding; the nodes that inherit it are not.
    `report.tables["headroom"]` lists what comes nearest to f16's limit.
    """
    subject = subject_of("check", adopted("check", obj))
    return applied(Check(subject.title, subject.focus), subject)


class Check:
    """The `Tool` behind `check`. With `focus`, it looks only at what that was computed from."""

    def __init__(self, title: str, focus: Value | None = None) -> None:
        self.ledger, self.focus = CheckLedger(f"check of {title}", focus), focus
        self.run = RunChecks(self.ledger)
        self.first: Trace | None = None  # which is shown if nothing is found

    def feed(self, trace: Trace) -> None:
        if self.focus is None:
            with np.errstate(all="ignore"):
                self.run.feed(trace)
        if trace.warmup:
            return
        if self.first is None:
            self.first = trace
        flow, graph = Flow(trace, self.ledger), trace.graph
        wanted = set(in_order([self.focus.tensor])) if self.focus else graph.index.of
        quoted = failures(trace)
        if not len(trace):  # a listing of keys, whose gap no skipped tensor will enter
            self.ledger.lose(trace.store.losses())
        with np.errstate(all="ignore"):
            explains_crash = _illegal_views(flow, wanted)
            _overwrites(flow)
            for tensor in progress((*graph.leaves, *graph.nodes), "check"):
                if tensor in wanted and "skipped" not in tensor.flags and tensor not in quoted:
                    self._visit(flow, tensor)
            flow.finish()
            if self.focus is None:
                _undisturbed(flow)
                enter_flaws(self.ledger, trace)  # last, since reading can bring more to light
        enter_quoted(self.ledger, trace, self.focus)
        if not explains_crash:
            _crash(flow)
        self.ledger.escaped = self.ledger.escaping

    def _visit(self, flow: Flow, tensor: Tensor) -> None:
        try:
            if not tensor.is_leaf:
                flow.node(tensor)
            elif _is_checked_in_full(tensor, flow, self.focus):
                flow.leaf(tensor)
        except Error as error:  # a damaged part of a file need not hide the rest
            self.ledger.skip(flow.trace, tensor, str(error))

    def fault_count(self) -> int:
        return len(self.ledger.faults)

    def report(self) -> Report:
        self.ledger.tables["headroom"] = self.ledger.headroom.table()
        first = min(self.ledger.faults.values(), key=lambda fault: fault.rank or (), default=None)
        return self.ledger.report(first.trace if first else self.first)


def _is_checked_in_full(leaf: Tensor, flow: Flow, focus: Value | None) -> bool:
    """Other leaves matter only where a node reads them: the rest of a cache may hold anything."""
    asked_for = focus is not None and focus.tensor.owner is leaf
    return "weight" in leaf.flags or asked_for or not flow.trace.graph.nodes


def _illegal_views(flow: Flow, wanted: Container[Tensor]) -> bool:
    """Says whether the program crashed in a node that uses one."""
    found = [it for it in illegal_views(flow.trace) if it.view in wanted]
    for it in found:
        cause = Cause(flow.trace, CheckKind.ILLEGAL_VIEW, [it.view], it.text, it.fix)
        cause.root, cause.rank = it.likeness, _FIRST
        flow.spoilt |= dict.fromkeys(it.users, flow.ledger.enter(cause))
    return any(it.is_fatal for it in found)


def _overwrites(flow: Flow) -> None:
    """They are audit's findings, and check's only once they bring a NaN or a bad index."""
    with contextlib.suppress(Error):  # reading the operands will say so
        for it in overwrites(flow.trace):
            cause = Cause(flow.trace, AuditKind.OVERWRITTEN, [it.culprit], it.text, it.fix)
            cause.root = it.likeness
            flow.spoilt = dict.fromkeys(it.readers if it.is_certain else (), cause) | flow.spoilt


def _undisturbed(flow: Flow) -> None:
    """NaN or Inf that the program went on with, of which the stepped run has none."""
    trace, ledger = flow.trace, flow.ledger
    try:
        rerun = trace.store.rerun()
        left = rerun.left if rerun and not flow.faults else {}
        stats = {node: elements_of(node, excerpt).stats() for node, excerpt in left.items()}
    except Error as error:
        ledger.incomplete("the undisturbed run could not be checked", str(error))
        return
    bad = [n for n, s in stats.items() if (s.nan or s.pos_inf) and trace.store.has(n)]
    if bad:
        last = max(bad, key=trace.graph.index.of.__getitem__)  # so that audit's finding is earlier
        text = f"{trace.graph.index.label(last)} holds NaN or Inf, but only when the graph runs "
        text += "undisturbed, and not node by node."
        fix = "See audit's finding, which names the fused kernel."
        cause = Cause(trace, CheckKind.NOT_FINITE, [last], text, fix, root="undisturbed")
        ledger.escaping = ledger.enter(cause)


def _crash(flow: Flow) -> None:
    """The node that the program died in, unless a fault that reached it explains that."""
    trace = flow.trace
    end = interruption(trace)
    nodes = [trace.graph.nodes[index] for index in end.nodes] if end and end.crashed else []
    if end and nodes and not any(node in flow.faults for node in nodes):
        text = f"The recording ends because {end.describe(trace.graph)}."
        flow.ledger.enter(Cause(trace, CheckKind.CRASH, nodes[:1], text))
