"""The same context gives the same values, in any batch, slot or request."""

from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

from ggnb._analysis import topology
from ggnb._analysis.contexts import Batch
from ggnb._analysis.measures import nmse
from ggnb._analysis.memory import Token
from ggnb._core import Array, Provenance, Trace
from ggnb._diagnose.check.ledger import Cause
from ggnb._diagnose.check.run.wording import called, names, origin
from ggnb._diagnose.kinds import CheckKind as Kind
from ggnb.ops import _traits as traits
from ggnb.ops._arithmetic import SCALE

_REMEMBERED = 2**12  # tokens
_SAMPLE = 64  # values of each cache
# How far apart two batch sizes may put a layer, in NMSE. With f16 or bf16 anywhere they stay under
# 1e-3. Rounding activations to 8 bits, or another choice of experts, makes that up to 0.24.
_FLOATS, _QUANTISED = 0.03, 0.6


class Repeats:
    def __init__(self) -> None:
        self._seen: OrderedDict[Hashable, tuple[Token, Array]] = OrderedDict()

    def judge(self, batch: Batch) -> Cause | None:
        trace = batch.trace
        places = [(cache, sight.cells) for sight in batch.sights for cache in sight.pool.caches]
        if not places or not all(trace.store.has(cache.write) for cache, _ in places):
            return None
        samples = np.stack([_sample(c.values(trace.store, c.write, at)) for c, at in places], 1)
        model, pairs = _model(trace), []
        for token, sample in zip(batch.tokens, samples, strict=True):
            # What a shift or a restored cell leaves behind is no part of a token's context.
            if _is_plain(batch, token):
                first, earlier = self._seen.setdefault(
                    (model, token.context), (token, sample.copy())
                )
                if first is not token:
                    pairs.append((token, first, sample, earlier))
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        limit = _QUANTISED if _is_coarse(trace) else _FLOATS
        for column, (cache, _) in enumerate(places):
            for token, first, now, then in pairs:
                if (error := nmse(now[column], then[column])) > limit:
                    text = f"{called(trace, token)} has the context of the one {origin(first)}, "
                    text += f"but other values, from {names(trace, [cache])} on (NMSE {error:.0e})."
                    fix = (
                        "Something before this write depends on the batch or the cells. Run audit."
                    )
                    return Cause(
                        trace, Kind.INCONSISTENT_VALUES, [cache.write], text, fix, root="same"
                    )
        return None


def _is_plain(batch: Batch, token: Token) -> bool:
    return not any(sight.memory.moved[sight.seen[token.row or 0]].any() for sight in batch.sights)


def _sample(rows: Array) -> Array:
    return rows[:, np.linspace(0, rows.shape[1] - 1, _SAMPLE).astype(int)]


def _model(trace: Trace) -> int:
    """Differs between models, and between requests with other adapters or scales for them."""
    weights = sorted(leaf.name for leaf in trace.graph.leaves if "weight" in leaf.flags)
    scales = {node.params["s"] for node in topology.by_op(trace.graph).get(SCALE.name, ())} - {0}
    return hash((*(Provenance.of(trace.metadata).model_paths or ()), *weights, *sorted(scales)))


def _is_coarse(trace: Trace) -> bool:
    graph = trace.graph
    routed = not traits.ROUTING.isdisjoint(topology.by_op(graph))
    return routed or any(leaf.layout.type.quantised for leaf in graph.leaves)
