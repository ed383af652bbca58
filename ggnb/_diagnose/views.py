"""Views that reach outside their source or split a block. check and audit both report them."""

from collections.abc import Iterator
from typing import NamedTuple

from ggnb._core import Tensor, Trace
from ggnb._formats.ggtrace.store import interruption
from ggnb.ops import _traits as traits

_FIX = (
    "Correct the view's ne, nb and offset, of which the last two count bytes. "
    "A quantised tensor can be cut only between blocks."
)


class IllegalView(NamedTuple):
    view: Tensor
    text: str
    fix: str
    users: list[Tensor]  # the nodes that read or write through it
    is_fatal: bool  # the program crashed in one of those

    @property
    def likeness(self) -> tuple[object, ...]:
        return "illegal view", self.view.op, self.view.type, self.view.ne[0], self.view.origin


def illegal_views(trace: Trace) -> Iterator[IllegalView]:
    """Not those that merely follow from another, nor those that only legal views are taken of."""
    faults, graph = trace.store.illegal_views(), trace.graph
    if not faults:
        return
    first: dict[Tensor, Tensor] = {}
    users: dict[Tensor, list[Tensor]] = {}
    for tensor in (*graph.leaves, *graph.nodes):
        causes = [first[source] for source in tensor.src if source in first and source]
        if tensor in faults:
            first[tensor] = causes[0] if causes else tensor
            causes = causes or [tensor]
        computes = not tensor.is_leaf and tensor.op not in traits.VIEW
        if (computes and "skipped" not in tensor.flags) or tensor in graph.outputs:
            for cause in dict.fromkeys(causes):
                users.setdefault(cause, []).append(tensor)
    end, label = interruption(trace), graph.index.label
    running = {graph.nodes[index] for index in end.nodes} if end and end.crashed else set()
    for view in sorted(users, key=graph.index.of.__getitem__):
        source = view.src[0] if view.op in traits.VIEW and view.src else None
        whose = f", a view of {label(source)}," if source else ""
        text = f"{label(view)}{whose} {faults[view]}."
        fatal = next((user for user in users[view] if user in running), None)
        if fatal and end:
            text += f" {label(fatal)} uses it, and {end.cause} there."
        elif users[view][0] is not view:
            text += f" {label(users[view][0])} is the first to use it."
        yield IllegalView(view, text, _FIX, users[view], fatal is not None)
