"""A graph and what is known of its values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ggnb._base.calls import explained
from ggnb._base.errors import Error, printable
from ggnb._base.mistakes import lacks, refusing, warn
from ggnb._core import absent, near
from ggnb._core.graph import Graph, with_values
from ggnb._core.request import Request
from ggnb._core.store import Store
from ggnb._core.tensor import Tensor
from ggnb._core.value import Value

if TYPE_CHECKING:
    from ggnb._views.attention import Attention
    from ggnb._views.experts import Experts
    from ggnb._views.predictions import Predictions


@dataclass
class About:
    """What the other packages know of a Trace, besides its graph and values."""

    title: str  # the same on every run and machine: no folder, time or address
    notes: tuple[str, ...]  # what a reader must know, such as that the file is cut off
    recording: Sequence["Trace"] | None
    backend: str | None  # ggnb's own, if one of them computed the values
    request: Request | None  # what the program asked of llama.cpp, if the recorder saw that


class Trace:
    """What `gg.run`, `gg.load`, a Recording and `gg.from_torch` give: a Value for each tensor.

    `metadata` holds what the source said of itself, such as a GGUF's keys. `evaluation` is the
    trace's place in its Recording, if it has one.
    """

    @explained
    def __init__(
        self,
        graph: Graph,
        store: Store,
        *,
        title: str,
        metadata: Mapping[str, Any] | None = None,
        notes: Sequence[str] = (),
        evaluation: int | None = None,
        warmup: bool = False,
        recording: Sequence["Trace"] | None = None,
        backend: str | None = None,
        request: Request | None = None,
    ) -> None:
        self.metadata = graph.metadata if metadata is None else metadata
        self.graph = with_values(graph, store, self.metadata)
        self.evaluation = evaluation
        self.warmup = warmup
        self.store = store
        self.about = About(title, tuple(notes), recording, backend, request)

    def __getitem__(self, key: int | str | Tensor) -> Value:
        """A Value by index or unique name. Negative indices count back from the last node."""
        return Value(self, self.graph.index.find(key))

    @explained
    def find(self, pattern: str = "*", *, op: str | None = None) -> list[Value]:
        """The Values whose name matches a glob, and whose op is `op` if that is given."""
        index = self.graph.index
        named = [Value(self, number) for number in index.matching(pattern)]
        found = [value for value in named if op is None or value.op == str(op).upper()]
        if not named and (hint := index.why_none(pattern)):
            warn(f"find: no tensor matches {pattern!r}.{hint}")
        if not found and op is not None and (why := near.of_op(op, {t.op for t in self.graph})):
            warn(f"find: {why}")
        return found

    @explained
    def predictions(self, k: int = 5, *, layer: int | None = None) -> "Predictions":
        """For each output row, the `k` likeliest next tokens, best first.

        Each has `id`, `text`, `logit` and `probability`. With `layer`, that layer's residual goes
        through the model's own final norm and head, for every token that the layer has.
        """
        from ggnb._views.predictions import predictions

        return predictions(self._as_run("predictions"), k, layer)

    @explained
    def attention(self, layer: int | str | Value) -> "Attention":
        """A layer's `probabilities` by head, query and key, with its `queries` and `keys` tokens.

        Only the cells in use are there. For flash attention they are `recomputed`. Where a layer
        attends twice, name one of the attention's nodes in place of the layer.
        """
        from ggnb._views.attention import attention

        return attention(self._as_run("attention"), layer)

    @explained
    def experts(self, layer: int | str | Value) -> "Experts":
        """For each of a layer's `tokens`, its `experts` and their final `weights`."""
        from ggnb._views.experts import experts

        return experts(self._as_run("experts"), layer)

    def _as_run(self, caller: str) -> "Trace":
        if not self.graph.nodes and all("weight" in leaf.flags for leaf in self.graph.leaves):
            raise Error(
                f"{caller}: {self.about.title} holds only weights, and this needs a run. "
                "gg.record records a program that runs the model."
            )
        return self

    def __contains__(self, key: object) -> bool:
        return self.graph.index.has(key)

    __setitem__ = refusing("A Trace cannot be written to. gg.run's patch= gives new values.")

    def __iter__(self) -> Iterator[Value]:
        return (Value(self, index) for index in range(len(self)))

    def __len__(self) -> int:
        return len(self.graph)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.graph.index.by_name)

    def __repr__(self) -> str:
        nodes, leaves = len(self.graph.nodes), len(self.graph.leaves)
        size = f"{nodes} nodes and {leaves} leaves" if nodes else f"{leaves} tensors"
        if not leaves and "tokenizer.ggml.tokens" in self.metadata:
            size = (
                f"a vocabulary of {len(self.metadata['tokenizer.ggml.tokens'])} tokens, no tensors"
            )
        place = ""
        if self.about.recording is not None:
            place = f", evaluation {self.evaluation} of {len(self.about.recording)}"
            if self.warmup:
                place += " (a warm-up)"
        lines = (f"<Trace {self.about.title}{place}: {size}>", *self.about.notes)
        return "\n".join(map(printable, lines))


lacks(Trace, absent.OF_TRACE)
