"""A graph rebuilt from text, and the little that the text says of its values."""

import functools
from collections.abc import Sequence
from typing import Any

from ggnb._analysis.weights import named_like_weight
from ggnb._core import Corners, Error, Layout, Store, Trace, graph_of
from ggnb._core.tensor import LEAF, Flag, Tensor
from ggnb._core.types import TYPES, unknown_type
from ggnb._formats.dumps.lines import Lines

NOT_FINITE = r"inf|nan(?:\([a-z]{1,5}\))?+"  # MSVC prints "-nan(ind)"
UNSTATED = "?"  # the type of a tensor that is only named


def number(text: str) -> float:
    return float(text.partition("(")[0])


@functools.lru_cache(4096)
def dense_layout(type: str, ne: tuple[int, ...]) -> Layout:
    layout = Layout.dense(TYPES.get(type) or unknown_type(type), ne)
    layout.check("the tensor")
    return layout


def layout_of(lines: Lines, type: str, ne: str) -> Layout:
    """The layout that the current line states, with `ne` as it is printed there."""
    try:
        return dense_layout(type, tuple(map(int, ne.replace(",", " ").split())))
    except Error as error:
        raise lines.error(str(error)) from None


def own_name(printed: str) -> str:
    """ggml calls a view of a nameless tensor " (view)", with a space that padding swallows."""
    name = printed.strip()
    return f" {name}" if name.startswith("(") else name


class Outline(Store):
    """Collects nodes and leaves, and is their Trace's store. It has no tensor's whole values."""

    def __init__(self, source: str, lack: str) -> None:
        super().__init__()
        self.nodes: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self.printed: dict[Tensor, Corners] = {}
        self.reasons: dict[Tensor, str] = {}  # for those that lack more than the rest do
        self.gradients: dict[Tensor, Tensor] = {}
        self._opaque = f"{source} gives no parameters or strides"
        self._lack = f"{source} {lack}"

    def node(
        self,
        name: str,
        op: str,
        layout: Layout,
        src: Sequence[Tensor | None] = (),
        *,
        param: bool = False,
    ) -> Tensor:
        opaque = None if op == LEAF else self._opaque
        flags: frozenset[Flag] = frozenset(["param"] if param else [])
        node = Tensor(op, layout, tuple(src), name=name, flags=flags, opaque=opaque)
        self.nodes.append(node)
        return node

    def leaf(self, name: str, layout: Layout) -> Tensor:
        flags: list[Flag] = ["weight"] if named_like_weight(name) else []
        self.leaves.append(Tensor(LEAF, layout, name=name, flags=frozenset(flags)))
        return self.leaves[-1]

    def trace(self, title: str, notes: Sequence[str], **place: Any) -> Trace:
        graph = graph_of(self.nodes, self.leaves)
        graph.index.gradients = {
            graph.index.find(t): graph.index.find(g) for t, g in self.gradients.items()
        }
        return Trace(graph, self, title=title, notes=notes, **place)

    def corners(self, tensor: Tensor) -> Corners | None:
        return self.printed.get(tensor)

    def why_missing(self, tensor: Tensor) -> str:
        return self.reasons.get(tensor, self._lack)

    def is_left_out(self, tensor: Tensor) -> bool:
        return tensor.is_leaf and bool(self.nodes)  # whoever prints a run leaves out its weights
