"""Where stepping stands, and where it stops."""

import fnmatch
import functools
import time
from collections.abc import Iterator, Sequence

from ggnb._core import Error, Graph, Trace, Value, printable, suggestion
from ggnb._widgets.live import Stepper
from ggnb._widgets.metrics import unexpected

_NON_FINITE = "nonfinite"
_STRIDE = 32  # the fewest nodes that are computed between two looks at the clock


class Cursor:
    """`position` is the last node stepped to, or None, and `trace` is `whole` as it then stood."""

    def __init__(self, whole: Trace, backend: str) -> None:
        self.whole = self.trace = whole
        self.backend = backend
        self.position: int | None = None

    @functools.cached_property
    def stepper(self) -> Stepper:
        return Stepper(self.whole, self.backend)

    def _start(self) -> int:
        """Where stepping goes on from. A finished trace is replayed from its start."""
        if self.stepper.last < 0:
            raise Error("There are no nodes to step through.")
        if self.position is not None:
            return self.position
        return -1 if self.stepper.reached == self.stepper.last else self.stepper.reached

    def move(self, position: int) -> None:
        position = max(-1, min(position, self.stepper.last))
        self.trace, self.position = self.stepper.at(position), position

    def step(self, count: int) -> None:
        start = self._start()
        self.move((self.stepper.reached if count < 0 and self.position is None else start) + count)

    def resume(self, breakpoints: Sequence[str], seconds: float) -> bool:
        """Run to the next breakpoint or the end; False if the time ran out first."""
        deadline = time.monotonic() + seconds
        position, stepper, hit = self._start(), self.stepper, None
        try:
            while hit is None and position < stepper.last:
                stop = min(position + max(_STRIDE, stepper.last // 100), stepper.last)
                hit = self._next_break(position + 1, stop, breakpoints)
                position = stop if hit is None else hit
                if time.monotonic() > deadline:
                    break
        except Error:
            self.move(stepper.reached)
            raise
        self.move(position)
        return hit is not None or position == stepper.last

    def _next_break(self, start: int, stop: int, breakpoints: Sequence[str]) -> int | None:
        """The first node from `start` to `stop` that a breakpoint matches."""
        try:
            self.stepper.reach(stop)
        except Error:
            if start == stop:
                raise
            for index in range(start, stop + 1):  # a breakpoint may come before the failure
                if self._next_break(index, index, breakpoints) is not None:
                    return index
        trace = self.stepper.at(stop)
        hits = (i for i in range(start, stop + 1) if any(_stops(p, trace[i]) for p in breakpoints))
        return next(hits, None)


def _stops(point: str, value: Value) -> bool:
    if point == _NON_FINITE:
        return bool(unexpected(value))
    return _matches(point, value.name, value.op)


def _matches(point: str, name: str, op: str) -> bool:
    return point in (op, name) or fnmatch.fnmatchcase(name, point)


def idle(breakpoints: Sequence[str], graph: Graph) -> Iterator[str]:
    """A sentence for each breakpoint at which this graph can never stop."""
    nodes = list(zip(graph.index.names, (node.op for node in graph.nodes), strict=False))
    for point in breakpoints:
        if point == _NON_FINITE or any(_matches(point, *node) for node in nodes):
            continue
        words = {word for node in nodes for word in node}
        hint = suggestion(point.upper() if point.upper() in words else point, words)
        if graph.index.matching(point):
            hint = " It names leaves, which are not computed."
        yield f"The breakpoint '{printable(point)}' matches no node.{hint}"
