"""A LoRA's nodes, known by their structure: W·x + s·B·(A·x), with one term for each adapter.

W·x may be a plain product, a product with each token's experts, or a lookup of embeddings.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ggnb._analysis.topology import consumers, leaf_behind
from ggnb._core import Graph, Tensor
from ggnb._core.index import per_graph
from ggnb.ops import _traits as traits
from ggnb.ops._arithmetic import ADD, SCALE


class Adapter(NamedTuple):
    """One adapter's term for one weight."""

    a: Tensor
    b: Tensor
    scale: float
    node: Tensor  # the term: a SCALE, or the product with B if there is none
    times: int = 1  # how many equal terms `scale` is the sum of


class Adapted(NamedTuple):
    """One use of a weight, and what is added to it."""

    weight: Tensor
    base: Tensor  # W·x
    result: Tensor  # with all the terms added
    adapters: tuple[Adapter, ...]


@per_graph
def adapted(graph: Graph) -> Mapping[Tensor, Adapted]:
    """By the node that computes W·x."""
    by_result: dict[Tensor, Adapted] = {}
    for node in graph.nodes:
        if node.op != ADD.name or len(node.reads) < 2:
            continue
        first, second = node.reads[:2]
        for before, term in ((first, second), (second, first)):
            if before and term and (found := _added(node, before, term, by_result.get(before))):
                by_result.pop(before, None)
                by_result[node] = found
    return {found.base: found for found in by_result.values()}


@per_graph
def factors(graph: Graph) -> frozenset[Tensor]:
    """Every A and B."""
    adapters = [adapter for use in adapted(graph).values() for adapter in use.adapters]
    return frozenset(leaf for adapter in adapters for leaf in (adapter.a, adapter.b))


@per_graph
def counts(graph: Graph) -> Mapping[Tensor, int]:
    """How many adapters each weight has, if any."""
    return {use.weight: len(use.adapters) for use in adapted(graph).values()}


def merged_nodes(
    graph: Graph, other: Graph, weights: Mapping[Tensor, Tensor | None]
) -> dict[Tensor, Tensor | None]:
    """The partners of adapters' nodes in a graph that has them merged: only the sum has one.

    weights: the partners of the weights whose adapters are merged.
    """
    found: dict[Tensor, Tensor | None] = {}
    for use in adapted(graph).values():
        partner = weights.get(use.weight)
        users = consumers(other).get(partner, ()) if partner else ()
        like = use.base.op, use.base.ne[0]  # the batches may differ in size
        if same := [node for node in users if (node.op, node.ne[0]) == like]:
            found |= dict.fromkeys(_between(use))
            found[use.result] = same[0]
    return found


def _between(use: Adapted) -> list[Tensor]:
    """The nodes that lead from a weight's input to the sum."""
    nodes, inputs = [use.result], use.base.reads[1:]
    for node in nodes:
        if node.op in traits.PRODUCT or node.op in traits.LOOKUP:
            owners = node.reads[1:]
        else:
            owners = node.reads
        nodes += [owner for owner in owners if owner and owner not in inputs]
    return nodes


def _added(node: Tensor, before: Tensor, term: Tensor, earlier: Adapted | None) -> Adapted | None:
    base = earlier.base if earlier else before
    if any(source and not source.layout.contiguous for source in node.src) or term.ne != base.ne:
        return None
    weight = _weight_of(base)
    if weight is None or (adapter := _adapter(weight, base, term)) is None:
        return None
    others = earlier.adapters if earlier else ()
    return Adapted(weight, base, node, (*others, adapter))


def _adapter(weight: Tensor, base: Tensor, term: Tensor) -> Adapter | None:
    scale, outer = 1.0, term
    if term.op == SCALE.name and not term.opaque and not term.params["bias"] and term.src[0]:
        scale, outer = float(term.params["s"]), term.src[0]
    if outer.op not in traits.PRODUCT or (inner := outer.src[1]) is None:
        return None
    a, b = _weight_of(inner), _weight_of(outer)
    if a is None or b is None or inner.op != base.op:
        return None
    same_input = inner.src[1:] == base.src[1:] and inner.reads[1:] == base.reads[1:]
    same_experts = outer.src[2:] == base.src[2:] and a.ne[2:] == b.ne[2:] == weight.ne[2:]
    if not same_input or not same_experts or b.ne[0] >= min(weight.ne[:2]):
        return None
    return Adapter(a, b, scale, term)


def _weight_of(node: Tensor) -> Tensor | None:
    """The whole leaf that a node multiplies by, or looks rows up in."""
    if node.op not in traits.PRODUCT and node.op not in traits.LOOKUP:
        return None
    leaf, operand = leaf_behind(node, 0), node.src[0]
    if leaf and operand and operand.ne == leaf.ne and operand.layout.contiguous:
        return leaf
    return None
