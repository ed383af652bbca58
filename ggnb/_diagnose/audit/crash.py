"""A crash of ggml while it ran a graph for ggnb."""

import math

from ggnb._core import Provenance, Trace
from ggnb._diagnose.findings import Fault
from ggnb._diagnose.kinds import CheckKind
from ggnb._formats.ggtrace.store import interruption


def crash_of(trace: Trace) -> Fault | None:
    """A recorded program may have died of anything, but there nothing runs except the graph."""
    end = interruption(trace)
    if end is None or not end.crashed or not end.nodes:
        return None
    if (device := Provenance.of(trace.metadata).device) is None:
        return None
    nodes = [trace.graph.nodes[index] for index in end.nodes[:2]]
    text = f"On {device}, {end.describe(trace.graph)}."
    return Fault(trace, CheckKind.CRASH, nodes, text, rank=(math.inf,))  # nothing comes after it
