"""The logits or embeddings that a ggml run, or a PyTorch model, gave for a sequence of tokens."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._analysis.lines import Lines, passages
from ggnb._analysis.residuals import output_of
from ggnb._analysis.token_rows import token_rows
from ggnb._analysis.tokens import Passage, Step, nearest
from ggnb._core import Array, Tensor, Trace, Value
from ggnb._diagnose.compare.modules import Reference

_POOLED, _BY_TOKEN = "result_embd_pooled", ("result_embd", "result_norm")  # llama.cpp's names


class Output(NamedTuple):
    passage: Passage | None  # the tokens that it was given, if they are known
    value: Value | None = None  # where `rows` are from
    rows: Array | None = None  # one for the last token or for all of them pooled; or one for each


def of_run(traces: Iterable[Trace], ids: Sequence[int], *, logits: bool) -> Output:
    """From the sequence that starts with `ids`. Without one, the passage is the nearest."""
    lines, followed, found = Lines(), [], dict[int, Array]()
    for trace in (trace for trace in traces if not trace.warmup):
        followed.append(lines.follow(trace))
        node = output_of(trace.graph) if logits else _embeddings(trace)
        for line in followed[-1][1]:
            own = line.ids[: len(ids)]
            if line.unfollowed or line.start >= len(ids) or own != ids[: len(own)]:
                continue
            passage = Passage([Step(trace, 0, own)], own)
            if node is None or not trace.store.has(node.owner) or not node.layout.size:
                continue
            if node.name == _POOLED and line.ids == ids and node.ne[1] == 1:
                return Output(passage, trace[node], trace[node].numpy().reshape(1, -1))
            wanted = dict(zip(line.rows, range(line.start, len(ids)), strict=False))
            found |= _rows(
                trace, node, {r: n for r, n in wanted.items() if not logits or n == len(ids) - 1}
            )
            if len(found) == (1 if logits else len(ids)):
                return Output(passage, trace[node], np.stack([found[n] for n in sorted(found)]))
    every = passages(followed)
    return Output(nearest(every, ids) if every else None)


def _embeddings(trace: Trace) -> Tensor | None:
    indices = (trace.graph.index.by_name.get(name) for name in (_POOLED, *_BY_TOKEN))
    return next((trace.graph[found[-1]] for found in indices if found), None)


def _rows(trace: Trace, node: Tensor, positions: dict[int, int]) -> dict[int, Array]:
    """positions: of the batch's rows that are wanted."""
    if (rows := token_rows(trace.graph).get(node)) is None:
        return {}
    places = {
        positions[row]: n for n, row in enumerate(rows.tokens(trace.store)) if row in positions
    }
    taken = rows.take(trace[node].numpy(), np.array([*places.values()])) if places else ()
    return dict(zip(places, taken, strict=True))


def of_modules(trace: Trace, count: int, *, logits: bool) -> Output:
    """For its first `count` tokens. Embeddings are what the model gives without its head."""
    reference = Reference(trace)
    if not (ids := reference.tokens):
        return Output(None)
    passage = Passage([Step(trace, 0, ids[:count])], ids[:count])
    calls = [call for call in reference.calls if call.kind.endswith("Model") and call.outputs]
    bare = next((call for call in calls[::-1] if "Head" not in call.kind), None)
    call = reference.whole if logits else bare
    # Only a model with a head is sure to be causal, so that later tokens make no difference.
    if call is None or (logits and call is bare) or (not logits and len(ids) != count):
        return Output(passage)
    values = (trace[name] for name in reference.floats(call.outputs))
    value = next((v for v in values if v.ne[1:] == (len(ids), 1, 1)), None)
    if value is None or len(ids) < count:
        return Output(passage)
    rows = value.numpy().reshape(len(ids), -1)
    return Output(passage, value, rows[count - 1 : count] if logits else rows)
