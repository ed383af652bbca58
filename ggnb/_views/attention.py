"""`Trace.attention`: how much each query takes from each key, in each head of a layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggnb._analysis import caches, topology
from ggnb._analysis.masks import hidden, mask_slot
from ggnb._analysis.token_rows import token_rows
from ggnb._analysis.tokens import token_leaf
from ggnb._core import Array, Error, Graph, Tensor, Trace, counted, per_graph
from ggnb._core.value import strided_of
from ggnb._diagnose.audit import terms
from ggnb._diagnose.isolate import Isolated, isolate, part
from ggnb._views import pytorch
from ggnb._views.history import Run
from ggnb._views.sites import Site, numbered, site_of
from ggnb._views.text import share, shown_rows, table
from ggnb._views.tokens import TextToken, at_rows, labelling, labels, texts, with_texts
from ggnb.ops import _traits as traits
from ggnb.ops._op import slot_of

RECOMPUTED = "Recomputed from the queries, keys and mask: flash attention keeps no probabilities."
SINKS = "A sink takes what each row lacks of 100%."

_SCORES = 2**22  # that are recomputed at once, in f64
_KEYS_SHOWN = 4  # for each query, in the text


@dataclass(frozen=True, eq=False, repr=False)
class Attention:
    """`probabilities` is (head, query, key). Both lists of tokens go by sequence and position."""

    layer: int
    probabilities: Array
    queries: list[TextToken]
    keys: list[TextToken]
    recomputed: bool
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        return text_of(self)


def text_of(attention: Attention, head: int | None = None) -> str:
    """Each query's heaviest keys: in one head, or on average."""
    heads, queries, keys = attention.probabilities.shape
    names = labels([*attention.queries, *attention.keys])
    rows = []
    for query in shown_rows(queries):
        if query is None:
            rows.append(["…"])
            continue
        every = attention.probabilities[:, query]
        shares = every.mean(axis=0) if head is None else every[head]
        order = np.argsort(-np.nan_to_num(shares, nan=np.inf), kind="stable")[:_KEYS_SHOWN]
        cells = (f"{share(shares[n]):>6} {names[queries + n]}" for n in order if shares[n] != 0)
        rows.append([names[query], "←", *cells])
    which = f"mean of {counted(heads, 'head')}" if head is None else f"head {head} of {heads}"
    size = f"{queries:,} {'query' if queries == 1 else 'queries'} on {counted(keys, 'key')}"
    title = f"Attention in layer {attention.layer}, {which}: {size}"
    return "\n".join([table(title, rows), *attention.notes])


def attention_sites(trace: Trace) -> Sequence[Site]:
    if pytorch.is_pytorch(trace):
        return [Site(n, value.tensor) for n, value in pytorch.Modules(trace).attention().items()]
    return _sites(trace.graph)


def heads_of(site: Site) -> int:
    return site.node.ne[1 if site.node.op in traits.FLASH_ATTENTION else 2]


@per_graph
def _sites(graph: Graph) -> Sequence[Site]:
    """A router's softmax has no values to weigh."""
    nodes = (node for node in topology.working(graph) if _attends(graph, node))
    groups = [(node, caches.operands(graph, node)) for node in nodes if any(node.reads)]
    return numbered(graph, [[node, *(n for n, _ in own)] for node, own in groups if len(own) > 1])


def _attends(graph: Graph, node: Tensor) -> bool:
    """A softmax without a mask may weigh something else than tokens, such as earlier layers."""
    if node.op not in traits.SOFTMAX or (ids := token_leaf(graph)) is None or any(node.src[1:]):
        return node.op in traits.ATTENTION
    return node.ne[1] * node.ne[3] == ids.ne[0]


def attention(trace: Trace, layer: Any, source: Trace | None = None) -> Attention:
    """source: the recorded evaluation that `trace` was computed from, which knows the tokens."""
    site = site_of("attention", trace, attention_sites(trace), layer, "attention")
    node, run = site.node, Run.through(labelling(trace, source))
    batch = with_texts(trace, run.batch)
    if pytorch.is_pytorch(trace):
        return Attention(site.layer, strided_of(trace[node]).numpy()[0].copy(), batch, batch, False)
    recomputed = node.op in traits.FLASH_ATTENTION
    shares, columns = _recomputed(trace, node) if recomputed else _recorded(trace, node)
    streams, heads, each, _ = shares.shape
    queries = at_rows(batch if len(batch) == streams * each else [], range(streams * each))
    seen, blocks, keys = _seen(trace, node), [], []
    for stream, own in enumerate(shares):
        used = (own > 0).any(axis=(0, 1)) | (True if seen is None else seen[stream, columns])
        tokens = _keys(trace, run, node, batch, stream * each, columns[used].tolist())
        order = _in_order(tokens)
        blocks.append(own[:, :, np.flatnonzero(used)[order]])
        keys += [tokens[n] for n in order]
    whole, start = np.zeros((heads, len(queries), len(keys)), np.float32), 0
    places = np.argsort(order := _in_order(queries))
    for stream, block in enumerate(blocks):
        whole[:, places[stream * each :][:each], start : start + block.shape[2]] = block
        start += block.shape[2]
    sinks = slot_of(node.op, "sinks")
    notes = [RECOMPUTED] * recomputed + [SINKS] * (sinks is not None and any(node.src[sinks:][:1]))
    return Attention(site.layer, whole, [queries[n] for n in order], keys, recomputed, notes)


def _in_order(tokens: Sequence[TextToken]) -> list[int]:
    places = [(t.sequence is None, t.sequence or 0, t.position) for t in tokens]
    return sorted(range(len(tokens)), key=places.__getitem__)


def _seen(trace: Trace, node: Tensor) -> Array | None:
    """By stream and column, whether the mask shows it to any query. None without a mask."""
    queries, slot = node.src[0] or node, mask_slot(node) or 0
    if slot >= len(node.src) or node.src[slot] is None:
        return None
    if (mask := trace.store.operand(node, slot)) is None:
        return np.zeros((queries.ne[3], (node.src[slot] or node).ne[0]), bool)
    seen = np.asarray(~hidden(mask.numpy()[:, :, : queries.ne[1]]).all(axis=(1, 2)))
    return np.tile(seen, (queries.ne[3] // len(seen), 1))


def _recorded(trace: Trace, node: Tensor) -> tuple[Array, Array]:
    """The probabilities by stream, head, query and column; and the numbers of those columns."""
    return strided_of(trace[node]).numpy(), np.arange(node.ne[0])


def _recomputed(trace: Trace, node: Tensor) -> tuple[Array, Array]:
    try:
        whole = isolate(trace, node)
    except Error as error:
        label = trace.graph.index.label(node)
        raise Error(f"attention: {label} cannot be recomputed: {error}.") from None
    mask, seen = whole.get(3), _seen(trace, node)
    columns = np.arange(mask.layout.ne[0] if mask else whole[1].layout.ne[1])
    if mask and seen is not None and seen.any() and not whole.get(5):
        first, last = np.flatnonzero(seen.any(axis=0))[[0, -1]].tolist()
        columns, mask = columns[first : last + 1], part(mask, 0, first, last + 1)
        keys, no_values = part(whole[1], 1, first, last + 1), part(whole[2], 1, 0, 1)
        whole = whole.with_operands({1: keys, 2: no_values, 3: mask})
    _, tokens, heads, streams = whole[0].layout.ne
    step, found = max(_SCORES // (streams * heads * max(len(columns), 1)), 1), []
    for start in range(0, tokens, step):
        rows = {
            slot: part(whole[slot], 1, start, start + step) for slot in ((0, 3) if mask else (0,))
        }
        found.append(_shares(whole.with_operands(rows)))
    return np.concatenate(found, axis=2), columns


def _shares(node: Isolated) -> Array:
    """audit's, with NaN in each row whose query, or any key that it sees, is not finite."""
    sums = terms.Attention.of(node)
    spoilt = np.asarray(~np.isfinite(node[0].numpy()).all(axis=-1))
    spoilt |= np.isnan(sums.scores).any(axis=-1)
    if not node.get(5):
        keys = np.asarray(~np.isfinite(node[1].numpy()).all(axis=-1))
        for axis in (0, 1):
            keys = keys.repeat(spoilt.shape[axis] // keys.shape[axis], axis)
        spoilt |= (keys[:, :, None] & (sums.scores > -np.inf)).any(axis=-1)
    lost = spoilt[..., None] & (sums.scores != -np.inf)
    return np.where(lost, np.nan, sums.shares()).astype(np.float32)


def _keys(
    trace: Trace, run: Run, node: Tensor, batch: list[TextToken], row: int, columns: list[int]
) -> list[TextToken]:
    """The tokens of these columns, as the query in `row` has them."""
    if pool := caches.pool_of(trace.graph, node):
        held = [run.history.held(run.number, pool, pool.attended(row)[n]) for n in columns]
        words = texts(trace, [entry[0].id if entry else None for entry in held])
        return [
            TextToken(entry[0].id, entry[1], text, entry[0].sequence) if entry else unknown
            for entry, text, unknown in zip(held, words, at_rows([], columns), strict=True)
        ]
    reader, slot = caches.operands(trace.graph, node)[0]
    keys, rows = reader.reads[slot], token_rows(trace.graph)
    while keys and keys not in rows and keys.op in traits.MOVE and not keys.over:
        keys = keys.reads[0]  # an encoder pads them
    is_own = keys in rows and columns == list(range(len(batch)))
    return at_rows(batch if is_own else [], columns)
