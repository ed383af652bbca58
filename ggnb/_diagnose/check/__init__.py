"""`gg.check`: the faults that show without a reference."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggnb._core import Error, Report, Tensor, Value
from ggnb._core.graph import in_order
from ggnb._core.progress import progress
from ggnb._diagnose.check.flow import Flow
from ggnb._diagnose.check.ledger import Cause, CheckLedger
from ggnb._diagnose.kinds import CheckKind
from ggnb._diagnose.subject import Subject, subject_of
from ggnb._formats.ggtrace import interruption


def check(obj: Any) -> Report:
    """Find where NaN and Inf are born, bad weights, fully masked rows and indices out of range.

    obj: a Recording, a Trace, a Value (with all that it was computed from), or the path of a
    recording, a model or a log.

    Each root cause is one finding; the nodes that inherit it are not.
    `report.tables["headroom"]` lists what comes nearest to f16's limit.
    """
    subject = subject_of("check", obj)
    ledger = CheckLedger(f"check of {subject.title}")
    total = None if subject.focus else len(subject) * len(subject.first)
    for flow, tensor in progress(_steps(subject, ledger), "check", total):
        try:
            with np.errstate(all="ignore"):
                if not tensor.is_leaf:
                    flow.node(tensor)
                elif _is_checked_in_full(tensor, flow, subject.focus):
                    flow.leaf(tensor)
        except Error as error:  # a damaged part of a file need not hide the rest
            ledger.skip(flow.trace, tensor, str(error))
    ledger.notes += subject.notes
    ledger.tables["headroom"] = ledger.headroom.table()
    first = min(ledger.faults.values(), key=lambda fault: fault.rank or (), default=None)
    return ledger.report(first.trace if first else subject.first)


def _steps(subject: Subject, ledger: CheckLedger) -> Iterator[tuple[Flow, Tensor]]:
    """Each evaluation's leaves, and then its nodes."""
    for trace in subject:
        flow, graph = Flow(trace, ledger), trace.graph
        wanted = set(in_order([subject.focus.tensor])) if subject.focus else graph.index.of
        for tensor in (*graph.leaves, *graph.nodes):
            if tensor in wanted and "skipped" not in tensor.flags:
                yield flow, tensor
        with np.errstate(all="ignore"):
            flow.finish()
        _crash(flow)
        ledger.escaped = ledger.escaping


def _is_checked_in_full(leaf: Tensor, flow: Flow, focus: Value | None) -> bool:
    """Other leaves matter only where a node reads them: the rest of a cache may hold anything."""
    asked_for = focus is not None and focus.tensor.owner is leaf
    return "weight" in leaf.flags or asked_for or not flow.trace.graph.nodes


def _crash(flow: Flow) -> None:
    """The node that the program died in, unless a fault that reached it explains that."""
    trace = flow.trace
    end = interruption(trace)
    nodes = [trace.graph.nodes[index] for index in end.nodes] if end and end.crashed else []
    if end and nodes and not any(node in flow.faults for node in nodes):
        text = f"The recording ends because {end.describe(trace.graph)}."
        flow.ledger.enter(Cause(trace, CheckKind.CRASH, nodes[:1], text))
