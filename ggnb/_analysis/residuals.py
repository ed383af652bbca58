"""The residual that each layer hands on, and the head that turns the last one into logits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ggnb._analysis import topology
from ggnb._analysis.layers import layers
from ggnb._analysis.token_rows import logits_of, token_rows
from ggnb._analysis.tokens import token_leaf
from ggnb._core import Graph, Tensor, per_graph


class Head(NamedTuple):
    entry: Tensor  # the last layer's residual, and all that `nodes` know of the tokens
    nodes: Sequence[Tensor]  # the final norm, the projection and any cap or scale; no views


@per_graph
def output_of(graph: Graph) -> Tensor | None:
    """The logits. They are empty in a batch of which the program asked for none."""
    if (ids := token_leaf(graph)) is None:
        return None
    sizes = {(node.src[0] or ids).ne[1] for node in topology.consumers(graph)[ids]}
    last = graph.nodes[-1]
    found = last if last.ne[0] in sizes and not last.layout.size else logits_of(graph)
    # A layer may be as wide as a small vocabulary is long.
    return found if found and layers(graph)[graph.index.of[found]] is None else None


@per_graph
def head_of(graph: Graph) -> Head | None:
    """It begins at the last layer's last node on which all depends, and which is like a residual.

    Where the layers hand on several streams, the head may begin by merging them.
    """
    rows, heads = token_rows(graph), list(_heads(graph))
    handed = list(_handed_on(graph).values())[:-1]
    shaped = [(rows[head.entry].shape, head) for head in heads if head.entry in rows]
    alike = [(shape, head) for shape, head in shaped if all(shape in own for own in handed)]
    widest = max(alike, key=lambda entry: math.prod(entry[0]), default=None)
    return widest[1] if widest and handed else next(iter(heads), None)


@per_graph
def residuals(graph: Graph) -> Mapping[int, Tensor]:
    """By layer: the last that it hands on of what is shaped like the head's entry."""
    if (head := head_of(graph)) is None:
        return {}
    rows, last = token_rows(graph).get(head.entry), layers(graph)[graph.index.of[head.entry]]
    shape, handed = rows.shape if rows else head.entry.ne[:1], _handed_on(graph)
    found = {n: own[shape] for n, own in handed.items() if shape in own and n != last}
    return found | {last: head.entry} if rows and last is not None else found


def _heads(graph: Graph) -> Iterator[Head]:
    """Goes back from the logits, and through the last layer."""
    of_tokens = {token_leaf(graph)}
    for node in graph.nodes:
        if not of_tokens.isdisjoint(filter(None, node.reads)):
            of_tokens.add(node)
    needed, nodes, last = {output_of(graph)}, list[Tensor](), None
    for node in (node for node in reversed(graph.nodes) if node in needed):
        if (layer := layers(graph)[graph.index.of[node]]) is not None:
            if last not in (None, layer):
                return
            if needed == {node}:
                yield Head(node, nodes[::-1])
            elif last is None:
                return
            last = layer
        nodes.append(node)
        needed.remove(node)
        needed.update(of_tokens.intersection(topology.inputs_of(node)))


@per_graph
def _handed_on(graph: Graph) -> Mapping[int, Mapping[tuple[int, ...], Tensor]]:
    """By layer and the shape of a token's row: the last node that is read outside the layer."""
    rows, layer_of = token_rows(graph), dict(zip(graph, layers(graph), strict=True))
    found: dict[int, dict[tuple[int, ...], Tensor]] = {}
    for node in topology.working(graph):
        if (layer := layer_of[node]) is not None:
            own, users = found.setdefault(layer, {}), topology.consumers(graph).get(node, ())
            if node in rows and any(layer_of[user] != layer for user in users):
                own[rows[node].shape] = node
    return dict(sorted(found.items()))
