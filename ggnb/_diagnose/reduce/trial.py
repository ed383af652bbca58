"""Whether a fault shows in a case, on a build."""

from collections.abc import Iterator, Sequence

import numpy as np

from ggnb._analysis.topology import root
from ggnb._capture.ggml import Build, Crash
from ggnb._capture.ggml.program import is_repacked
from ggnb._core import Bytes, Error, Graph, Tensor
from ggnb._diagnose.reduce.case import Case
from ggnb._diagnose.reduce.expected import Expected, numbers_in, results_of
from ggnb.ops import _traits as traits

GARBAGE = 0xFF  # a result's memory starts as NaN, as in the C++ program

_MARGIN = 16  # times its tolerance, by which an element should stay wrong if it is so at first
# A race must show within so many runs at first, and then so often in so many.
_FIRST_RUNS, _HITS, _RUNS = 200, 3, 30
_STEADY = 8  # runs in a row, after which one will do
_RUN_BYTES = 2**27  # of inputs, in all the runs of one case
_HUNG = 2.0  # seconds, where the same kernel has hung before


class Trial:
    """`calibrate` finds out how the fault shows. `shows` then asks the same of other cases."""

    def __init__(self, build: Build, is_crash: bool) -> None:
        self.build, self.setting, self.is_crash = build, build.provenance, is_crash
        self.crash: Crash | None = None
        self.instead: Crash | None = None  # what happened where a wrong result was expected
        self.is_gross = True  # whether no healthy build of any kind could give its results
        self.margin = 1.0
        self.hits, self.runs = 1, 1
        self.undefined = 0  # how many of the right results are NaN or infinite

    def calibrate(self, case: Case, threads: int) -> bool:
        graph, expected = case.graph(), None
        if not self.is_crash:
            expected = Expected(graph, self.setting, self.build.device)
            self.undefined = _undefined(expected)
        # Threads divide the work differently when there are three.
        counts = [1, threads, 3] if self.build.device == "CPU" else [threads]
        for self.build.threads in dict.fromkeys(counts):
            is_alone = self.build.threads == 1 and self.build.device == "CPU"
            self.runs = _affordable(graph, 2 if is_alone else _FIRST_RUNS)
            try:
                if self._find(graph, expected):
                    return True
            except Crash as crash:
                if not self.is_crash:
                    self.instead = crash
                    return False
                self.crash, self.runs = crash, 1 if is_alone else _RUNS
                if crash.hung:
                    self.build.patience = min(self.build.patience, _HUNG)
                return True
        return False

    def _find(self, graph: Graph, expected: Expected | None) -> bool:
        for buffers in self._runs(graph, self.runs):
            if expected is None:
                continue
            for self.is_gross, self.margin in ((True, _MARGIN), (False, _MARGIN), (False, 1)):
                if self._is_wrong(graph, expected, buffers):
                    runs = self._runs(graph, _affordable(graph, _STEADY))
                    is_steady = all(self._is_wrong(graph, expected, again) for again in runs)
                    self.hits, self.runs = (1, 1) if is_steady else (_HITS, _RUNS)
                    return True
        return False

    def shows(self, case: Case) -> bool:
        graph = case.graph()
        try:
            if self.crash:
                for _ in self._runs(graph, self.runs):
                    pass
                return False
            expected, hits = Expected(graph, self.setting, self.build.device), 0
            if _undefined(expected) > self.undefined:
                return False
            for buffers in self._runs(graph, self.runs):
                if (hits := hits + self._is_wrong(graph, expected, buffers)) == self.hits:
                    return True
        except Crash as crash:
            return self.crash is not None and str(crash) == str(self.crash)
        except Error:  # the device does not take it, or an index is out of range
            pass
        return False

    def _runs(self, graph: Graph, times: int) -> Iterator[dict[Tensor, Bytes]]:
        wanted = [*results_of(graph), *unwritten_leaves(graph)]
        for buffers in self.build.runs(graph, wanted, times, fill=GARBAGE):
            yield dict(zip(wanted, buffers, strict=True))

    def _is_wrong(self, graph: Graph, expected: Expected, buffers: dict[Tensor, Bytes]) -> bool:
        leaves = unwritten_leaves(graph)
        if not all(np.array_equal(buffers[leaf], graph.store.buffer(leaf)) for leaf in leaves):
            return True
        actual = {node: numbers_in(node, buffers[node]) for node in expected.results}
        if expected.first.excess(actual) <= self.margin:
            return False
        readings = expected.anywhere() if self.is_gross else expected.here()
        return all(reading.excess(actual) > self.margin for reading in readings)


def unwritten_leaves(graph: Graph) -> Sequence[Tensor]:
    written = {root(node) for node in graph.nodes if node.over}
    read = {owner for node in graph.nodes if node.op not in traits.UPDATE for owner in node.reads}
    readable = (leaf for leaf in graph.leaves if not is_repacked(graph.store.place(leaf)))
    return [leaf for leaf in readable if leaf in read and leaf not in written]


def _undefined(expected: Expected) -> int:
    return sum(int((~np.isfinite(band.values)).sum()) for band in expected.first.bands.values())


def _affordable(graph: Graph, runs: int) -> int:
    return min(runs, max(_RUN_BYTES // max(sum(leaf.capacity for leaf in graph.leaves), 1), 2))
