"""The colouring that the user has chosen, and the one to use until then."""

from typing import Any, NamedTuple

from ggnb._core import Error, Graph, Trace, per_graph
from ggnb._render.backends import backend_colours
from ggnb._widgets import metrics

_SCANNED = 2**28  # leaves are measured unasked only up to this many elements in all


class OwnColour(NamedTuple):
    given: Any
    metric: metrics.Metric


class Colours:
    def __init__(self) -> None:
        self.chosen: str | None = None
        self.own: OwnColour | None = None

    def choose(self, colour: Any, graph: Graph) -> None:
        names = (*metrics.NAMES, "own") if self.own else metrics.NAMES
        if colour is not None and not (isinstance(colour, str) and colour in names):
            self.own, colour = OwnColour(colour, metrics.users(colour, graph)), "own"
        self.chosen = colour

    def move_to(self, graph: Graph) -> None:
        if self.own is None:
            return
        try:
            self.own = OwnColour(self.own.given, metrics.users(self.own.given, graph))
        except Error:  # the numbers were for another graph
            self.own = None
            self.chosen = None if self.chosen == "own" else self.chosen


def usual(trace: Trace, has_run: bool) -> str:
    """For a trace that is compared with nothing."""
    nodes = trace.graph.nodes
    if not nodes:
        return "largest" if measured(trace.graph) else "op"
    if backend_colours(trace.graph):
        return "backend"
    if trace.store.corners(nodes[0]) and not trace[0].complete:
        return "nonfinite"
    return "largest" if has_run else "op"


@per_graph
def measured(graph: Graph) -> int:
    """How many tensors are coloured, from the first: a large model's weights are left out."""
    elements = sum(leaf.layout.size for leaf in graph.leaves)
    return len(graph) if elements <= _SCANNED else len(graph.nodes)
