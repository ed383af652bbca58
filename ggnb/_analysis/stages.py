"""A run whose decoder is not all of the model: an encoder or a vision tower comes before it.

That *front* may be several graphs. What one graph hands the next is told by its values, since
neither names nor addresses last from one evaluation to the next.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggnb._analysis import caches, topology
from ggnb._analysis.contexts import Batch
from ggnb._analysis.lines import Line, Lines
from ggnb._analysis.masks import mask_leaves
from ggnb._analysis.tokens import token_ids, token_leaf
from ggnb._core import Array, Graph, Layout, Store, Tensor, Trace

DECODER = -1  # its `part`; those of the front's graphs count from 0

_ROWS = 2**20  # more than any image has embeddings


@dataclass(eq=False)
class FrontInput:
    """What the front was fed in one pass: token ids, or features such as a mel or pixels."""

    values: Array
    number: int  # 0 is the one that the reference was run on
    sequences: int = 1
    graphs: int = 0
    rows: int = 0  # of the last result
    outputs: list["Output"] = field(default_factory=list)

    @property
    def ids(self) -> list[int]:
        """Stand for the rows of its result, where the decoder takes those in place of tokens."""
        return [embedding_id(self.number, row) for row in range(self.rows)]


@dataclass(eq=False)
class Output:
    """A result of one of the front's graphs, or the last version of a cache that it fills."""

    source: FrontInput
    tensor: Tensor
    values: Array | None = None  # of a result, by row
    digests: Mapping[Layout, int] = field(default_factory=dict)  # of each write to a cache


class Handed(NamedTuple):
    output: Output
    start: int = 0  # the first of its rows that the leaf holds
    intact: bool = True


@dataclass(eq=False)
class Stage:
    """One evaluation."""

    batch: Batch
    lines: list[Line]
    part: int
    source: FrontInput | None  # the latest, if that is known
    handed: dict[Tensor, Handed]
    fed: Tensor | None = None  # the leaf that takes the source
    outputs: Sequence[Output] = ()


def embedding_id(number: int, row: int) -> int:
    return -1 - number * _ROWS - row


def embedding_of(id: int) -> tuple[int, int]:
    """The number of its source, and its row."""
    return divmod(-1 - id, _ROWS)


class Stages:
    """Follows a run's evaluations, in order.

    is_own: whether the reference was run on these values. By default it is run on the first.
    """

    def __init__(self, is_own: Callable[[Array], bool] | None = None) -> None:
        self._is_own, self._lines = is_own, Lines()
        self._source: FrontInput | None = None
        self._count = 0

    def follow(self, trace: Trace) -> Stage:
        if trace.warmup:
            return Stage(*self._lines.follow(trace), DECODER, None, {})
        handed = dict(self._handed(trace))
        if _is_decoder(trace.graph):
            followed = self._lines.follow(trace, _embedding_ids(trace.graph, handed))
            return Stage(*followed, DECODER, self._source, handed)
        batch, lines = self._lines.follow(trace)
        fed = None
        if not any(some.intact for some in handed.values()):
            fed = _fed_leaf(trace)
        if fed:
            handed, self._source = {}, self._begin(trace, fed, max(len(lines), 1))
        elif not handed:
            self._source = None
        if (source := self._source) is None:
            return Stage(batch, lines, 0, None, {})
        outputs = list(_outputs(trace, source))
        source.outputs += outputs
        source.graphs += 1
        source.rows = next((len(o.values) for o in outputs[::-1] if o.values is not None), 0)
        return Stage(batch, lines, source.graphs - 1, source, handed, fed, outputs)

    def _begin(self, trace: Trace, fed: Tensor, sequences: int) -> FrontInput:
        values = np.array(trace[fed].numpy())
        own = self._is_own(values) if self._is_own else not self._count
        self._count += 1
        return FrontInput(values, 0 if own else self._count, sequences)

    def _handed(self, trace: Trace) -> Iterator[tuple[Tensor, Handed]]:
        outputs = self._source.outputs[::-1] if self._source else []
        leaves, found = _open_leaves(trace) if outputs else [], {}
        for leaf in leaves:
            if match := next(filter(None, (_match(trace, leaf, o) for o in outputs)), None):
                found[leaf] = match
        yield from found.items()
        taken = {match.output for match in found.values()}
        for leaf in (leaf for leaf in leaves if leaf not in found):
            # If it is what the last graph made for it, it has changed on the way.
            alike = (o for o in outputs if o not in taken and _is_shaped_like(leaf, o))
            if (output := next(alike, None)) and (output.digests or not found):
                yield leaf, Handed(output, intact=False)


def _is_decoder(graph: Graph) -> bool:
    keeps_tokens = token_leaf(graph) and topology.caches(graph)
    return bool(keeps_tokens or caches.pools(graph) or caches.states(graph) or caches.shifts(graph))


def _open_leaves(trace: Trace) -> list[Tensor]:
    """The leaves of floats that the program has filled, but for weights and masks."""
    graph = trace.graph
    known = {*topology.caches(graph), *mask_leaves(graph)}
    leaves = (t for t in topology.consumers(graph) if t.is_leaf and t not in known)
    floats = (t for t in leaves if "weight" not in t.flags and not t.layout.type.integer)
    return [t for t in floats if t.layout.size and t.layout.type.id >= 0 and trace.store.has(t)]


def _fed_leaf(trace: Trace) -> Tensor | None:
    """The first input of floats, or else the tokens."""
    features = next((leaf for leaf in _open_leaves(trace) if "input" in leaf.flags), None)
    tokens = token_leaf(trace.graph) if token_ids(trace) else None
    found = filter(None, (features, tokens))
    return min(found, key=topology.places(trace.graph).__getitem__, default=None)


def _outputs(trace: Trace, source: FrontInput) -> Iterator[Output]:
    graph, store = trace.graph, trace.store
    for last in topology.caches(graph).values():
        writes = [last]
        while (before := writes[-1].over) and not before.is_leaf:
            writes.append(before)
        if store.has(last):
            digests = {write.layout: _digest(store, last, write.layout) for write in writes}
            yield Output(source, last, digests=digests)
    ends = (n for n in topology.computed(graph) if "output" in n.flags or n in graph.outputs)
    for node in ends:
        if topology.root(node.owner) not in topology.caches(graph) and store.has(node.owner):
            yield Output(source, node, np.array(trace[node].numpy()).reshape(-1, node.ne[0]))


def _digest(store: Store, owner: Tensor, layout: Layout) -> int:
    return zlib.crc32(store.buffer(owner)[layout.offset : layout.end].data)


def _is_shaped_like(leaf: Tensor, output: Output) -> bool:
    if output.values is None:
        return leaf.layout == topology.root(output.tensor).layout
    return leaf.ne[0] == output.tensor.ne[0] and leaf.layout.size == output.values.size


def _match(trace: Trace, leaf: Tensor, output: Output) -> Handed | None:
    if output.values is None:
        digests = output.digests.items()
        same = (_digest(trace.store, leaf, layout) == digest for layout, digest in digests)
        return Handed(output) if _is_shaped_like(leaf, output) and all(same) else None
    if leaf.ne[0] != output.values.shape[1]:
        return None
    rows = trace[leaf].numpy().reshape(-1, leaf.ne[0])
    same = (output.values == rows[0]) | np.isnan(output.values) & np.isnan(rows[0])
    for start in np.flatnonzero(same.all(axis=1)).tolist():
        if np.array_equal(output.values[start : start + len(rows)], rows, equal_nan=True):
            return Handed(output, start)
    return None


def _embedding_ids(graph: Graph, handed: Mapping[Tensor, Handed]) -> list[int]:
    """Of a batch that has the front's rows in place of tokens."""
    if token_leaf(graph) or len(handed) != 1:
        return []
    ((leaf, (output, start, _)),) = handed.items()
    return output.source.ids[start : start + leaf.layout.size // leaf.ne[0]]
