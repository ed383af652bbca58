"""Which of a graph's attentions or routers a user means."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ggnb._analysis.layers import layers
from ggnb._core import Error, Graph, Tensor, Trace, Value, printable
from ggnb._views.text import layer_among


class Site(NamedTuple):
    layer: int
    node: Tensor
    members: Sequence[Tensor] = ()  # the other nodes that belong to it


def numbered(graph: Graph, groups: Sequence[Sequence[Tensor]]) -> list[Site]:
    """Each group's first node gives its layer. Where there are no layers, they count from 0."""
    found = [layers(graph)[graph.index.of[group[0]]] for group in groups]
    if all(layer is None for layer in found):
        found = list(range(len(groups)))
    both = zip(found, groups, strict=True)
    return [Site(layer, node, rest) for layer, (node, *rest) in both if layer is not None]


def site_of(caller: str, trace: Trace, sites: Sequence[Site], key: Any, what: str) -> Site:
    """The first of a layer, or the one that a node belongs to."""
    if not sites:
        raise Error(f"{caller}: {printable(trace.about.title)} has no {what} that ggnb knows.")
    if not isinstance(key, str | Value | Tensor):
        layer = layer_among(caller, key, {site.layer for site in sites}, what)
        return next(site for site in sites if site.layer == layer)
    node = trace[trace.graph.index.find(key)].tensor
    for site in sites:
        if node.owner is site.node or node.owner in site.members:
            return site
    raise Error(f"{caller}: {trace.graph.index.label(node)} is no part of any {what}.")
