"""How a mixture of experts chooses and weighs its experts."""

from collections.abc import Sequence
from typing import NamedTuple

from ggnb._analysis import topology
from ggnb._core import Graph, Tensor, per_graph
from ggnb.ops import _traits as traits
from ggnb.ops._arithmetic import ADD, MUL, SCALE


class Router(NamedTuple):
    logits: Tensor  # a value for each expert and token
    gating: Tensor | None  # the node that turns them into shares, if one does before the selection
    bias: Tensor | None  # the weight that is added for the selection alone
    selection: Tensor  # ranks the experts
    first_product: Tensor  # takes the chosen ones in slot 2
    weights: Tensor  # of the chosen experts, in their final form
    scale: float  # that they have been given
    weighing: Tensor  # multiplies by those,
    slot: int  # which it takes here

    @property
    def parameters(self) -> list[Tensor | None]:
        """The matrix that makes the logits, and its bias."""
        if self.logits.op != ADD.name:
            return [topology.leaf_behind(self.logits, 0)]
        product = self.logits.reads[0] or self.logits
        return [topology.leaf_behind(product, 0), topology.leaf_behind(self.logits, 1)]


class Routing(NamedTuple):
    """Experts at work, however they were chosen: by a Router, by a table or by the program."""

    product: Tensor  # the first that takes the chosen ones, in slot 2
    weighing: tuple[Tensor, int] | None  # the node that takes their final weights, and its slot
    nodes: Sequence[Tensor]  # from the router's logits to the weighing


@per_graph
def routings(graph: Graph) -> Sequence[Routing]:
    products: dict[Tensor, list[Tensor]] = {}
    for node in topology.working(graph):
        if node.op in traits.PRODUCT and (ids := _chosen(node)):
            products.setdefault(ids, []).append(node)
    known, found = {router.first_product: router for router in routers(graph)}, []
    for ids, some in products.items():
        router = known.get(some[0])
        weighing = (router.weighing, router.slot) if router else _weighing(graph, some[-1])
        ends = [*some, *([router.logits] if router else [ids] * (not ids.is_leaf))]
        places = [graph.index.of[node] for node in (*ends, *(weighing or ())[:1])]
        found.append(Routing(some[0], weighing, graph.nodes[min(places) : max(places) + 1]))
    return found


def _chosen(node: Tensor) -> Tensor | None:
    """The experts that a node is given. A log shows only two sources, and so not those."""
    return node.reads[2] if node.op in traits.ROUTING and len(node.reads) > 2 else None


def _weighing(graph: Graph, node: Tensor) -> tuple[Tensor, int] | None:
    """What multiplies the experts' results by one number for each expert and token."""
    while users := topology.consumers(graph).get(node):
        if (user := users[0]).ne != node.ne:
            break
        if user.op == MUL.name and (factor := user.src[1]) and factor.ne == (1, *node.ne[1:]):
            return user, 1
        node = user
    return None


@per_graph
def routers(graph: Graph) -> Sequence[Router]:
    products: dict[Tensor, Tensor] = {}
    for node in topology.working(graph):
        if (ids := _chosen(node)) and ids.op in traits.SELECTION:
            products.setdefault(ids, node)
    return list(filter(None, (_router(graph, *entry) for entry in products.items())))


def _router(graph: Graph, selection: Tensor, product: Tensor) -> Router | None:
    consumers = topology.consumers(graph)
    lookup = next((n for n in consumers[selection] if n.op in traits.LOOKUP and n.ne[0] == 1), None)
    if lookup is None:
        return None
    logits, gating = lookup.reads[0], None
    while logits and not _is_logits(logits):
        logits, gating = next(iter(logits.reads), None), logits
    own = {lookup}  # all that is made of the chosen weights alone
    for node in topology.working(graph)[topology.working(graph).index(lookup) :]:
        given = [slot for slot, owner in enumerate(node.reads) if owner in own]
        if given and own.issuperset(topology.inputs_of(node)):
            own.add(node)
        elif given and node.op == MUL.name and logits and (weights := node.reads[given[0]]):
            bias = _bias(selection, logits)
            scale = weights.params["s"] if weights.op == SCALE.name else 1.0
            return Router(logits, gating, bias, selection, product, weights, scale, node, given[0])
        elif given:
            break
    return None


def _is_logits(node: Tensor) -> bool:
    biased = node.op == ADD.name and topology.leaf_behind(node, 1) and node.reads[0]
    return topology.is_projection(biased or node)


def _bias(selection: Tensor, logits: Tensor) -> Tensor | None:
    node = selection.reads[0]
    while node and node is not logits and not node.is_leaf:
        if node.op == ADD.name and (bias := topology.leaf_behind(node, 1)):
            return bias
        node = node.reads[0]
    return None
