"""A `Rerun` as a FUSE record and its FVAL records."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from ggnb._core import Bytes, Graph, Tensor
from ggnb._core.rerun import Excerpt, Group, Outcome, Rerun
from ggnb._formats.ggtrace.plain import natural


class Role(IntEnum):
    LEFT = 0
    OPERAND = 1
    RESULT = 2
    BEFORE = 3
    AFTER = 4


class Entry(NamedTuple):
    """One FVAL record."""

    role: int
    group: int
    tensor: Tensor
    excerpt: Excerpt


def assemble(content: Mapping[str, Any], entries: Iterable[Entry], graph: Graph) -> Rerun:
    """For use within `Reader.parsing`."""
    found: dict[tuple[int, int], list[tuple[Tensor, Excerpt]]] = defaultdict(list)
    for role, group, tensor, excerpt in entries:
        found[role, group].append((tensor, excerpt))

    def node(index: Any) -> Tensor:
        return graph.nodes[natural(index, len(graph.nodes))]

    groups = []
    for number, indices in enumerate(content["groups"]):
        nodes, results = [node(index) for index in indices], dict(found[Role.RESULT, number])
        if len(nodes) < 2 or indices != sorted(set(indices)) or not results.keys() <= set(nodes):
            raise ValueError("a group is too short, out of order, or has another's result")
        before = dict(found[Role.BEFORE, number])
        overwritten = {t: (before[t], after) for t, after in found[Role.AFTER, number]}
        groups.append(Group(nodes, found[Role.OPERAND, number], results, overwritten))
    parted = node(content["parted"]) if "parted" in content else None
    left: dict[Tensor, list[Excerpt]] = defaultdict(list)
    for writer, excerpt in found[Role.LEFT, 0]:
        left[writer].append(excerpt)
    joined = {writer: functools.partial(_joined, excerpts) for writer, excerpts in left.items()}
    seconds = natural(content["nanoseconds"]) / 1e9 if "nanoseconds" in content else None
    unsteady = tuple(map(node, content.get("unsteady", ())))
    return Rerun(Outcome(content["outcome"]), groups, joined, parted, seconds, unsteady)


def _joined(excerpts: Iterable[Excerpt]) -> list[tuple[int, Bytes]]:
    return sorted((part for excerpt in excerpts for part in excerpt()), key=lambda part: part[0])


def describe(rerun: Rerun, graph: Graph) -> dict[str, Any]:
    index = graph.index.of
    groups = [[index[node] for node in group.nodes] for group in rerun.groups]
    content: dict[str, Any] = {"outcome": rerun.outcome.value, "groups": groups}
    if rerun.parted:
        content["parted"] = index[rerun.parted]
    if rerun.seconds is not None:
        content["nanoseconds"] = round(rerun.seconds * 1e9)
    if rerun.unsteady:
        content["unsteady"] = [index[node] for node in rerun.unsteady]
    return content


def entries_of(rerun: Rerun) -> Iterator[Entry]:
    yield from (Entry(Role.LEFT, 0, *pair) for pair in rerun.left.items())
    for number, group in enumerate(rerun.groups):
        yield from (Entry(Role.OPERAND, number, *pair) for pair in group.operands)
        yield from (Entry(Role.RESULT, number, *pair) for pair in group.results.items())
        for tensor, (before, after) in group.overwritten.items():
            yield Entry(Role.BEFORE, number, tensor, before)
            yield Entry(Role.AFTER, number, tensor, after)
