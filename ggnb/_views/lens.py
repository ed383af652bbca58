"""Logits of an evaluation's tokens: its own, or those of any layer's residual through the head."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from ggnb._analysis import topology
from ggnb._analysis.residuals import Head, head_of, output_of, residuals
from ggnb._analysis.token_rows import token_rows
from ggnb._analysis.tokens import token_ids
from ggnb._backends.plan import Options, Plan
from ggnb._backends.run import execute
from ggnb._core import Array, Bytes, Error, Graph, Strided, Tensor, Trace, as_bytes, printable
from ggnb._core.encode import fitted
from ggnb._core.value import missing, strided_of
from ggnb._diagnose.isolate import dense, leaf_of
from ggnb._formats.saved_logits import LOGITS, Saved
from ggnb._views import pytorch
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

Wanted = tuple[int | None, int]  # a layer, or None for the output; and a token's row in the batch

_AT_ONCE = 64  # rows; with the largest vocabularies that is 64 MB of logits


class Lens(ABC):
    """The residuals of `layers` can go through the head. If none can, `why_not` says why."""

    layers: Sequence[int]
    why_not: str

    @abstractmethod
    def rows(self, layer: int | None) -> list[int]:
        """The batch's rows that a layer has. The last often keeps only those that are output."""

    @abstractmethod
    def _take(self, layer: int | None, places: Array) -> Array: ...

    @abstractmethod
    def _through_head(self, rows: Array) -> Array: ...

    def logits(self, wanted: Sequence[Wanted]) -> Iterator[Array]:
        places = {
            layer: {row: place for place, row in enumerate(self.rows(layer))}
            for layer in {layer for layer, _ in wanted}
        }
        for start in range(0, len(wanted), _AT_ONCE):
            some = wanted[start : start + _AT_ONCE]
            rows = [self._take(layer, np.array([places[layer][row]]))[0] for layer, row in some]
            inner = [n for n, (layer, _) in enumerate(some) if layer is not None]
            made = self._through_head(np.stack([rows[n] for n in inner])) if inner else ()
            for n, logits in zip(inner, made, strict=True):
                rows[n] = logits
            yield from rows


def lens_of(trace: Trace) -> Lens:
    if _is_saved(trace):
        return _OfSaved(trace)
    return _OfModules(trace) if pytorch.is_pytorch(trace) else _OfGraph(trace)


def has_logits(trace: Trace) -> bool:
    """Whether it has values for them, or for want of output rows needs none."""
    if _is_saved(trace):
        return True
    if pytorch.is_pytorch(trace):
        return pytorch.Modules(trace).logits is not None
    logits = output_of(trace.graph)
    return logits is not None and (trace.store.has(logits) or not logits.layout.size)


def _is_saved(trace: Trace) -> bool:
    return isinstance(trace.store, Saved) and LOGITS in trace


def _no_logits(trace: Trace) -> Error:
    return Error(
        f"predictions: {printable(trace.about.title)} has no logits: none of its results has a "
        "value for each token of the vocabulary that its input is looked up in."
    )


class _OfSaved(Lens):
    why_not = "it has only the logits after its last token"

    def __init__(self, trace: Trace) -> None:
        self._logits, self.layers = trace[LOGITS], []
        self._row = len(token_ids(trace) or [0]) - 1

    def rows(self, layer: int | None) -> list[int]:
        return [self._row]

    def _take(self, layer: int | None, places: Array) -> Array:
        return self._logits.numpy()[None][places]

    def _through_head(self, rows: Array) -> Array:
        raise Error(f"predictions: there is no head, since {self.why_not}.")


class _OfModules(Lens):
    def __init__(self, trace: Trace) -> None:
        self._modules = modules = pytorch.Modules(trace)
        if (logits := modules.logits) is None:
            raise _no_logits(trace)
        self._logits, self.why_not = logits, modules.why_no_head() or ""
        self.layers = [] if self.why_not else sorted(modules.layers)

    def rows(self, layer: int | None) -> list[int]:
        return list(range(self._modules.count))

    def _take(self, layer: int | None, places: Array) -> Array:
        value = self._logits if layer is None else self._modules.residual(layer)
        return pytorch.rows_of(value)[places]

    def _through_head(self, rows: Array) -> Array:
        return self._modules.through_head(rows)


class _OfGraph(Lens):
    why_not = "the logits do not follow from one result of its last layer"

    def __init__(self, trace: Trace) -> None:
        if (logits := output_of(trace.graph)) is None:
            raise _no_logits(trace)
        self._trace, self._logits, self._rows = trace, logits, token_rows(trace.graph)
        self.layers = list(residuals(trace.graph))

    def _node(self, layer: int | None) -> Tensor:
        return self._logits if layer is None else residuals(self._trace.graph)[layer]

    def rows(self, layer: int | None) -> list[int]:
        if (node := self._node(layer)) not in self._rows:
            return []
        for needed in filter(None, (node, self._rows[node].picker)):
            if not self._trace.store.has(needed):
                raise missing(self._trace[needed])
        return self._rows[node].tokens(self._trace.store)

    def _take(self, layer: int | None, places: Array) -> Array:
        node = self._node(layer)
        return self._rows[node].take(strided_of(self._trace[node]).numpy(), places)

    def _through_head(self, rows: Array) -> Array:
        head = head_of(self._trace.graph)
        assert head is not None
        for node in (node for node in head.nodes if node.opaque):
            raise Error(f"{self._trace.graph.index.label(node)} cannot be computed: {node.opaque}.")
        if (logits := self._rebuilt(head, rows)) is None:
            return self._in_turns(head, rows)
        plan = Plan.of(Graph(logits), {logits}, ())
        given = [leaf.data() for leaf in plan.given if leaf.data]
        return (
            execute("native", plan, given, Options()).strided(logits).numpy().reshape(len(rows), -1)
        )

    def _rebuilt(self, head: Head, rows: Array) -> Tensor | None:
        """The head for this many tokens, if no node has their number built in."""
        made = {head.entry: leaf_of(dense(rows.astype(np.float32)))}
        if rows.shape[1] != head.entry.ne[0]:
            return None
        for node in head.nodes:
            sources: list[Tensor | None] = []
            for source, owner in zip(node.src, node.reads, strict=True):
                if source is None or owner is None:
                    sources.append(None)
                elif owner in made and source.layout == owner.layout:
                    sources.append(made[owner])
                elif owner in made:
                    return None
                elif node.op not in traits.LOOKUP:
                    sources.append(leaf_of(Strided(self._buffer(owner), source.layout)))
            by_row = node.op in traits.ELEMENTWISE or node.op in traits.ROW_NORM
            if by_row or topology.is_projection(node):
                made[node] = OPS[node.op](*sources, **node.params)
            elif node.op in traits.LOOKUP and node.reads[0] in made:  # picks the output rows
                made[node] = made[node.reads[0]]
            else:
                return None
        return made[self._logits]

    def _in_turns(self, head: Head, rows: Array) -> Array:
        """The head as it stands, with these rows in place of those that were output."""
        trace, entry, outputs = self._trace, head.entry, self.rows(None)
        if not outputs or entry not in self._rows:
            raise Error("This evaluation outputs no row, so its head takes none.")
        own = self._rows[entry].tokens(trace.store)
        places = np.array([own.index(row) for row in outputs])
        plan, found = Plan.of(trace.graph, {self._logits}, {entry}), []
        for start in range(0, len(rows), len(places)):
            some = rows[start : start + len(places)]
            values = self._rows[entry].replaced(trace[entry].numpy(), places[: len(some)], some)
            fed = as_bytes(fitted("predictions", values, entry.layout))
            given = [fed if owner is entry else self._buffer(owner) for owner in plan.given]
            logits = execute("native", plan, given, Options()).strided(self._logits).numpy()
            found.append(self._rows[self._logits].take(logits, np.arange(len(some))))
        return np.concatenate(found)

    def _buffer(self, owner: Tensor) -> Bytes:
        return strided_of(self._trace[owner]).buffer
