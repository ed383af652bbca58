"""The times of a run, summed by op, layer, source, backend and node."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ggnb._analysis.layers import layers, unnumbered
from ggnb._analysis.topology import working
from ggnb._core import Tensor, Trace
from ggnb._diagnose.profile.work import Work, Workload, size_of

GROUPS = ("op", "layer", "source", "backend", "node")
_PROGRAM = "the program"  # where an input is copied from


class Timed(NamedTuple):
    tensor: Tensor
    seconds: float | None
    work: Work
    keys: dict[str, Any]  # by group
    route: tuple[str, str] | None = None  # of a scheduler's copy: from which backend to which


@dataclass
class Total:
    count: int = 0
    seconds: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    slowest: float = 0.0

    def add(self, seconds: float, work: Work) -> None:
        self.count += 1
        self.seconds += seconds
        self.slowest = max(self.slowest, seconds)
        self.flops += work.flops
        self.bytes += work.bytes


def timed(trace: Trace) -> Iterator[Timed]:
    """The nodes that compute, in order, each after the copies that it is the first to read."""
    graph, workload = trace.graph, Workload(trace)
    nodes, index = set(working(graph)), graph.index
    copies = {leaf for leaf in graph.leaves if leaf.alias}
    for node in graph.nodes:
        backend = node.backend or trace.about.backend or ""
        keys = {"op": node.op, "layer": layers(graph)[index.of[node]], "backend": backend}
        keys["source"] = node.origin and (node.origin.function or str(node.origin))
        keys["node"] = f"{unnumbered(node.name, '*')} ({node.op})".lstrip()
        for copy in (x for x in node.src if x and x in copies):
            copies.remove(copy)
            if (seconds := trace.store.seconds(copy)) is not None:
                route = copy.owner.backend or _PROGRAM, backend
                words = dict.fromkeys(("op", "source", "node"), "copy between backends")
                yield Timed(copy, seconds, Work(0, size_of(copy.layout)), keys | words, route)
        if node in nodes:
            yield Timed(node, trace.store.seconds(node), workload.of(node), keys)


class Timing:
    def __init__(self) -> None:
        self.by: dict[str, dict[Any, Total]] = {group: defaultdict(Total) for group in GROUPS}
        self.copies: dict[tuple[str, str], Total] = defaultdict(Total)
        self.evaluations = 0
        self.seconds = 0.0
        self.both_ways: list[tuple[float, float]] = []  # an evaluation, stepped and undisturbed

    def add(self, trace: Trace) -> Iterator[Tensor]:
        """Yields the nodes that have no time."""
        seconds, is_whole = 0.0, True
        for item in timed(trace):
            if item.seconds is None:
                is_whole = False
                yield item.tensor
                continue
            seconds += item.seconds
            for group, key in item.keys.items():
                self.by[group][key].add(item.seconds, item.work)
            if item.route:
                self.copies[item.route].add(item.seconds, item.work)
        self.evaluations += 1
        self.seconds += seconds
        if is_whole and (rerun := trace.store.rerun()) and rerun.seconds:
            self.both_ways.append((seconds, rerun.seconds))
