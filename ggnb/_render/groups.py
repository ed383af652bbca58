"""A tree of foldable groups, in which opening any one group shows only a few boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ggnb._analysis.layers import forward_nodes, layers
from ggnb._analysis.topology import consumer_indices, source_indices
from ggnb._core import Graph, per_graph
from ggnb._render.parts import Part, parts

ROOT = -1
_UNFOLDED = 24  # a graph of up to this many nodes has no groups
_LOOSE = 96  # the most nodes outside all groups
_LAYER = 150  # the most nodes directly in one layer
_SPAN = 48  # how many go into each part of a group that has more
_SIBLINGS = 100  # the most groups in one series
_SHARED = 16  # the most leaves that stand outside the groups that share them


@dataclass
class Group:
    """Layers, or tensors by index, from `first` to `last`.

    Neighbours with the same parent and `series` can be drawn as one stack while they are folded.
    """

    noun: str  # "layer", "backward layer", "node" or "tensor"
    first: int
    last: int
    parent: int
    series: int
    title: str = ""  # of a layer's part, such as "attention", whose nodes need not be consecutive
    function: str = ""  # which built that part

    @property
    def label(self) -> str:
        if self.title:
            return self.title
        if self.first == self.last:
            return f"{self.noun} {self.first}"
        return f"{self.noun}s {self.first}–{self.last}"


class Tree(NamedTuple):
    groups: list[Group]
    parents: list[int]  # each tensor's innermost group, or ROOT


@per_graph
def tree(graph: Graph) -> Tree:
    """The graph's groups: layers and their parts, ranges of very many, and spans of large ones."""
    result = Tree([], [ROOT] * len(graph))
    groups, count = result.groups, len(graph.nodes)
    if count <= _UNFOLDED and len(graph) <= 3 * _UNFOLDED and (count or len(graph) <= _UNFOLDED):
        return result
    consumers = consumer_indices(graph)
    placed = [index for index in range(len(graph)) if index < count or not consumers[index]]

    # Gradients visit the layers again in reverse; in the same groups, every edge would be a cycle.
    forward, layer_of = forward_nodes(graph), layers(graph)
    members: dict[tuple[bool, int], list[int]] = {}
    for index in placed:
        if (layer := layer_of[index]) is not None:
            members.setdefault((forward <= index < count, layer), []).append(index)

    outermost = [ROOT] * len(graph)  # each node's layer, as a group
    for (backward, layer), own in sorted(members.items()):
        noun = "backward layer" if backward else "layer"
        groups.append(Group(noun, layer, layer, ROOT, int(backward)))
        for index in own:
            outermost[index] = len(groups) - 1
        _fill_layer(result, graph, own, [] if backward else parts(graph, own))
    for own in _loose(graph, [index for index in placed if layer_of[index] is None]):
        _fill(result, ROOT, own, count)
    _nest(groups)
    _place_leaves(result, graph, outermost)
    return result


def _fill_layer(result: Tree, graph: Graph, own: Sequence[int], found: Sequence[Part]) -> None:
    """Put tensors into the newest group: into its parts, and the others beside those."""
    groups, count = result.groups, len(graph.nodes)
    layer = len(groups) - 1
    inside = {index for part in found for index in part.nodes}
    if len(own) - len(inside) + len(found) > _LAYER:
        found, inside = [], set()
    _fill(result, layer, [index for index in own if index not in inside], count)
    for title, function, nodes in found:
        groups.append(Group("node", nodes[0], nodes[-1], layer, len(groups) + 2, title, function))
        _fill(result, len(groups) - 1, nodes, count)


def _loose(graph: Graph, own: list[int]) -> list[list[int]]:
    """What comes before the layers, and what after: one group of both would make a cycle."""
    if len(own) <= _LOOSE:
        return [own]
    sources, layer_of, count = source_indices(graph), layers(graph), len(graph.nodes)
    after: set[int] = set()
    for index in own:
        if any(s in after or (s < count and layer_of[s] is not None) for s in sources[index]):
            after.add(index)
    return [[index for index in own if index not in after], sorted(after)]


def _place_leaves(result: Tree, graph: Graph, outermost: Sequence[int]) -> None:
    """A leaf lies with its consumers: in their one group, or outside, or in their first layer."""
    parents, consumers, shared = result.parents, consumer_indices(graph), 0
    for index in range(len(graph.nodes), len(graph)):
        homes = [parents[user] for user in consumers[index]]
        if len(set(homes)) <= 1:
            parents[index] = homes[0] if homes else parents[index]
        elif layers(graph)[index] is None and shared < _SHARED:
            shared += 1
        elif (first := min(outermost[user] for user in consumers[index])) != ROOT:
            parents[index] = first
        else:
            parents[index] = next(parents[u] for u in consumers[index] if outermost[u] == ROOT)


def _fill(result: Tree, parent: int, own: Sequence[int], count: int) -> None:
    """Put tensors into a group: directly, or in parts if they are many."""
    groups, parents = result
    if len(own) <= (_LOOSE if parent == ROOT else _LAYER):
        for index in own:
            parents[index] = parent
        return
    runs = [[i for _, i in run] for _, run in groupby(enumerate(own), lambda p: p[1] - p[0])]
    if parent != ROOT or len(runs) > 8:
        runs = [list(own)]
    for run in runs:
        series = len(groups) + 2
        for start in range(0, len(run), _SPAN):
            part = run[start : start + _SPAN]
            if len(run) > 4:
                noun = "node" if part[-1] < count else "tensor"
                groups.append(Group(noun, part[0], part[-1], parent, series))
            for index in part:
                parents[index] = len(groups) - 1 if len(run) > 4 else parent


def _nest(groups: list[Group]) -> None:
    """Gather each series that is too long into ranges, of ten, a hundred or more."""
    all_series: dict[tuple[int, int], list[Group]] = {}
    for group in groups:
        all_series.setdefault((group.parent, group.series), []).append(group)
    for (parent, series), level in all_series.items():
        while len(level) > _SIBLINGS:
            ranges = []
            for start in range(0, len(level), 10):
                part = level[start : start + 10]
                ranges.append(Group(part[0].noun, part[0].first, part[-1].last, parent, series))
                for group in part:
                    group.parent = len(groups)
                groups.append(ranges[-1])
            level = ranges
