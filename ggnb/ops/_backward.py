"""`gg.backward`: reverse-mode differentiation, by the rules that the ops declare."""

from collections.abc import Iterator

from ggnb._core import Error, Graph, Tensor, in_order
from ggnb.ops._arithmetic import add
from ggnb.ops._copies import dup, zeros
from ggnb.ops._leaves import tensor
from ggnb.ops._op import OPS, building
from ggnb.ops._rules import floats, need
from ggnb.ops._views import viewed


def backward(loss: Tensor) -> Graph:
    """The graph of `loss`, one number, and of its gradients with respect to the parameters.

    Parameters are made by `ops.tensor(…, param=True)`. After a run, `trace["w"].grad` is the
    gradient of w; the tensors between the parameters and the loss have theirs too. All are f32.
    """
    with building("backward", loss):
        floats(loss)
        need(loss.layout.size == 1, "the loss must be one number", loss, hint=" Use ops.sum.")
        order = in_order([loss])
        varying = _varying(order)
        need(loss in varying, "the loss depends on no parameter; use ops.tensor(…, param=True)")
        grads = _gradients(order, varying)
    loss.flags |= {"loss"}
    graph = Graph(loss, *grads.values())
    graph.outputs = (loss, *(grads[t] for t in order if "param" in t.flags))
    graph.index.gradients = {graph.index.of[t]: graph.index.of[grad] for t, grad in grads.items()}
    return graph


def _varying(order: list[Tensor]) -> set[Tensor]:
    """The real-valued tensors that depend on a parameter."""
    varying: set[Tensor] = set()
    for t in order:
        if "param" in t.flags or not (t.layout.type.integer or varying.isdisjoint(t.src)):
            varying.add(t)
    return varying


def _gradients(order: list[Tensor], varying: set[Tensor]) -> dict[Tensor, Tensor]:
    partial = {order[-1]: tensor(1.0)}
    grads: dict[Tensor, Tensor] = {}
    taken: set[Tensor] = set()  # A sum hands one gradient to both of its sources.
    for node in reversed(order):
        grad = partial.pop(node, None)
        if "param" in node.flags:
            grad = zeros(node.ne) if grad is None else dup(grad) if grad in taken else grad
        if grad is None:
            continue
        if grad not in taken:
            taken.add(grad.named(f"grad for {node.name}" if node.name else ""))
        grads[node] = grad
        try:
            for source, share in _shares(node, grad, varying):
                partial[source] = add(partial[source], share) if source in partial else share
        except Error as error:
            raise Error(f"{Graph(order[-1]).index.label(node)}: {error}") from None
    return grads


def _shares(node: Tensor, grad: Tensor, varying: set[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """What `node` adds to the gradient of each of its varying sources."""
    if node.is_leaf or not node.layout.size:
        return
    op = None if node.opaque else OPS[node.op]
    if op is None or op.gradient is None:
        raise Error(f"ggml has no gradient for {node.op}, and so ggnb has none.")
    shares = op.gradient(node, grad)
    sources = [viewed(node)] if node.op == "VIEW" else node.src
    for slot, source in enumerate(sources):
        if source is None or source not in varying:
            continue
        if slot >= len(shares):
            raise Error(f"{node.op} has no gradient for its operand {list(op.slots)[slot]}.")
        if (share := shares[slot]) is not None:
            yield source, share
