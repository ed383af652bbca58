"""A token goes on from cells that were computed with the weights and adapters that it has."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from ggnb._analysis import caches, lora, topology
from ggnb._analysis.contexts import Batch
from ggnb._core import Error, Graph, Provenance, listed, per_graph
from ggnb._diagnose.check.ledger import Cause
from ggnb._diagnose.check.run.wording import called, origin
from ggnb._diagnose.kinds import CheckKind as Kind
from ggnb._formats.load import load

_REMEMBERED = 2**12  # changes of the weights
_INVOCATION = "adapter.alora.invocation_tokens"
_FIX = "Remove the sequence's cached tokens when the weights, an adapter or its scale change."
_UNTOLD = (
    " An aLoRA may start there rightly, and whether this is one cannot be told without its file."
)

Scales = Mapping[str, tuple[float, ...]]  # by weight, one for each adapter


class Weights(NamedTuple):
    """What an evaluation's caches were computed with."""

    files: tuple[str, ...]  # the model's first
    scales: Scales


@dataclass
class _Span:
    first: int
    last: int  # evaluation
    weights: Weights


class Adapters:
    """Each token is held to the one before it, and so to all that it sees."""

    def __init__(self) -> None:
        self._spans: deque[_Span] = deque(maxlen=_REMEMBERED)

    def judge(self, batch: Batch) -> Cause | None:
        trace, number = batch.trace, batch.trace.evaluation
        some = [sight.pool.caches[0] for sight in batch.sights] or caches.states(trace.graph)
        # Only the cells' values tell one model's cache from another's of the same shape.
        if number is None or not batch.tokens or not some or not trace.store.has(some[0].read):
            return None
        if batch.tokens[0].id is None:
            return None  # a batch of embeddings rightly lacks the adapter of their table
        files = Provenance.of(trace.metadata).model_paths or ()
        now, spans = Weights(tuple(files), _scales(trace.graph)), self._spans
        if spans and (spans[-1].last, spans[-1].weights) == (number - 1, now):
            spans[-1].last = number
        else:
            spans.append(_Span(number, number, now))
        for token in batch.tokens:
            then = self._weights_in(token.parent.evaluation) if token.parent else None
            if token.parent and then and then != now and (change := _change(then, now)):
                text = f"{called(trace, token)} goes on from {called(trace, token.parent)}, "
                text += f"{origin(token.parent)} {change}"
                return Cause(trace, Kind.STALE_CACHE, [some[0].leaf], text, _FIX, root="stale")
        return None

    def _weights_in(self, evaluation: int | None) -> Weights | None:
        if evaluation is None:
            return None
        spans = (span for span in reversed(self._spans) if span.first <= evaluation <= span.last)
        return next((span.weights for span in spans), None)


@per_graph
def _scales(graph: Graph) -> Scales:
    """Of the weights that come before the last write to a cache. Later ones change no cell."""
    index = graph.index
    end = max((index.of[write] for write in topology.caches(graph).values()), default=0)
    return {
        index.name(use.weight): tuple(sorted(a.scale for a in use.adapters if a.scale))
        for use in lora.adapted(graph).values()
        if index.of[use.result] < end and any(a.scale for a in use.adapters)
    }


def _change(then: Weights, now: Weights) -> str | None:
    """Completes "… written in evaluation 3 …". None if the cells are still good."""
    if then.files[:1] != now.files[:1] and then.files and now.files:
        return f"by {_names(then.files[:1])}, but is computed by {_names(now.files[:1])}."
    gone = [path for path in then.files if path not in now.files]
    new = [path for path in now.files if path not in then.files]
    if then.scales == now.scales and not (now.scales and gone and new):
        return None
    doubt = ""
    if not gone and _only_adds(then.scales, now.scales):
        activated = [_is_activated(path) for path in new] or [None]
        if all(activated):
            return None
        doubt = "" if False in activated else _UNTOLD
    names = (*now.scales, *then.scales)
    weight = next((n for n in names if then.scales.get(n) != now.scales.get(n)), names[0])
    before, after = _lora(then.scales.get(weight), gone), _lora(now.scales.get(weight), new)
    return f"with {before} on {weight}, but is computed with {after}.{doubt}"


def _only_adds(then: Scales, now: Scales) -> bool:
    return all(set(scales) <= set(now.get(weight, ())) for weight, scales in then.items())


def _is_activated(path: str) -> bool | None:
    """Whether it is an aLoRA, which is made to go on from the base model's cells."""
    try:
        return _INVOCATION in load(path).metadata
    except Error:
        return None


def _lora(scales: tuple[float, ...] | None, paths: list[str]) -> str:
    if not scales:
        return "no LoRA"
    which = f" ({_names(paths)})" if paths else ""
    return f"a LoRA{which} at scale {listed(f'{scale:g}' for scale in scales)}"


def _names(paths: Sequence[str]) -> str:
    return listed(PurePath(path).name for path in paths)
