"""A tree of foldable groups, in which opening any one group shows only a few boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ggnb._analysis.layers import layers
from ggnb._analysis.topology import consumer_indices
from ggnb._core import Graph, per_graph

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

    @property
    def label(self) -> str:
        if self.first == self.last:
            return f"{self.noun} {self.first}"
        return f"{self.noun}s {self.first}–{self.last}"


class Tree(NamedTuple):
    groups: list[Group]
    parents: list[int]  # each tensor's innermost group, or ROOT


@per_graph
def tree(graph: Graph) -> Tree:
    """The graph's groups: its layers, ranges of very many layers, and parts of very large ones."""
    result = Tree([], [ROOT] * len(graph))
    groups, parents = result
    count = len(graph.nodes)
    if count <= _UNFOLDED and len(graph) <= 3 * _UNFOLDED and (count or len(graph) <= _UNFOLDED):
        return result
    consumers = consumer_indices(graph)
    placed = [index for index in range(len(graph)) if index < count or not consumers[index]]

    # Gradients visit the layers again in reverse; in the same groups, every edge would be a cycle.
    losses = (index for index, node in enumerate(graph.nodes) if "loss" in node.flags)
    forward = next(losses, count) if graph.index.gradients else count
    layer_of = layers(graph)
    members: dict[tuple[bool, int], list[int]] = {}
    loose = []
    for index in placed:
        if (layer := layer_of[index]) is None:
            loose.append(index)
        else:
            members.setdefault((forward < index < count, layer), []).append(index)

    for (backward, layer), own in sorted(members.items()):
        noun = "backward layer" if backward else "layer"
        groups.append(Group(noun, layer, layer, ROOT, int(backward)))
        _fill(result, len(groups) - 1, own, count)
    _fill(result, ROOT, loose, count)
    _nest(groups)

    shared = 0
    for index in range(count, len(graph)):
        if homes := [parents[user] for user in consumers[index]]:
            parents[index] = homes[0]
            if len(set(homes)) > 1 and layer_of[index] is None and shared < _SHARED:
                parents[index] = ROOT
                shared += 1
    return result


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
