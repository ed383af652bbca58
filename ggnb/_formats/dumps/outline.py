"""A graph rebuilt from text, and the little that the text says of its values."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ggnb._analysis.weights import named_like_weight
from ggnb._core import Corners, Error, Gap, Layout, Provenance, Store, Trace, graph_of
from ggnb._core.evaluations import Evaluations
from ggnb._core.tensor import LEAF, Flag, Tensor
from ggnb._core.types import TYPES, unknown_type
from ggnb._formats.dumps.lines import Lines
from ggnb.ops import _traits as traits

NOT_FINITE = r"inf|nan(?:\([a-z]{1,5}\))?+"  # MSVC prints "-nan(ind)"
UNSTATED = "?"  # the type of a tensor that is only named


def number(text: str) -> float:
    return float(text.partition("(")[0])


@functools.lru_cache(4096)
def dense_layout(type: str, ne: tuple[int, ...]) -> Layout:
    layout = Layout.dense(TYPES.get(type) or unknown_type(type), ne)
    layout.check("the tensor")
    return layout


def layout_of(lines: Lines, type: str, ne: str, line: int | None = None) -> Layout:
    """The layout that a line states, with `ne` as it is printed there."""
    try:
        return dense_layout(type, tuple(map(int, ne.replace(",", " ").split())))
    except Error as error:
        raise lines.error(str(error), line) from None


SHAPELESS = dense_layout(UNSTATED, (1,))  # stands in where not even a shape is printed


def own_name(printed: str) -> str:
    """ggml calls a view of a nameless tensor " (view)", with a space that padding swallows."""
    name = printed.strip()
    return f" {name}" if name.startswith("(") else name


def padded(op: str, src: Sequence[Tensor | None]) -> list[Tensor | None]:
    """With an empty slot for each source that the op must have, and the text lacks."""
    least = 2 if op in traits.PRODUCT | traits.LOOKUP | traits.SCATTER | traits.BINARY else 1
    return [*src, *[None] * (least - len(src))]


class Outline(Store):
    """Collects nodes and leaves, and is their Trace's store. It has no tensor's whole values.

    gap: why no report on it can be "ok", if it is less than a log of a run.
    """

    def __init__(self, source: str, lack: str, gap: Gap | None = None) -> None:
        super().__init__()
        self.gap = gap
        self.listing: Callable[[], Trace] | None = None  # reads the loader's, from the same text
        self.failures: dict[Tensor, str] = {}  # what a backend's own check said of a node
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
        backend: str | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> Tensor:
        opaque = None if op == LEAF else self._opaque
        flags: frozenset[Flag] = frozenset(["param"] if param else [])
        src = padded(op, src) if src else ()
        node = Tensor(op, layout, tuple(src), name=name, flags=flags, opaque=opaque)
        node.backend, node.params = backend, params or {}
        self.nodes.append(node)
        return node

    def leaf(self, name: str, layout: Layout, *, weight: bool = False) -> Tensor:
        flags: list[Flag] = ["weight"] if weight or named_like_weight(name) else []
        self.leaves.append(Tensor(LEAF, layout, name=name, flags=frozenset(flags)))
        return self.leaves[-1]

    def trace(self, title: str, notes: Sequence[str], **place: Any) -> Trace:
        graph = graph_of(self.nodes, self.leaves)
        graph.index.gradients = {
            graph.index.find(t): graph.index.find(g) for t, g in self.gradients.items()
        }
        if failures := [[graph.index.of[node], words] for node, words in self.failures.items()]:
            place["metadata"] = Provenance(failures=failures).metadata()
        return Trace(graph, self, title=title, notes=notes, **place)

    def corners(self, tensor: Tensor) -> Corners | None:
        return self.printed.get(tensor)

    def why_missing(self, tensor: Tensor) -> str:
        return self.reasons.get(tensor, self._lack)

    def is_left_out(self, tensor: Tensor) -> bool:
        return tensor.is_leaf and bool(self.nodes)  # whoever prints a run leaves out its weights

    def losses(self) -> Sequence[Gap]:
        return [self.gap] if self.gap else []


class Printed(Evaluations):
    """The graphs in one text. Each is built when it is asked for."""

    def __init__(self, title: str, count: int, notes: list[str]) -> None:
        self.about = self
        self.title, self._count, self._notes = title, count, notes
        self.listing: Callable[[], Trace] | None = None
        self._traces: dict[int, Trace] = {}

    @abstractmethod
    def _build(self, number: int) -> tuple[Outline, list[str]]:
        """With the notes that are about this one alone."""

    def __len__(self) -> int:
        return self._count

    def _trace(self, number: int) -> Trace:
        if number not in self._traces:
            outline, notes = self._build(number)
            outline.listing = self.listing
            place = {"evaluation": number, "recording": self} if len(self) > 1 else {}
            self._traces[number] = outline.trace(
                self.title, self._notes + notes, warmup=self.warmup(number), **place
            )
        return self._traces[number]

    def notes(self) -> list[str]:
        return self._notes

    def holds(self, number: int) -> bool:
        return True

    def warmup(self, number: int) -> bool:
        return False
