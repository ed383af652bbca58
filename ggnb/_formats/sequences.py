"""A run's sequences of tokens, with their text."""

from collections.abc import Iterable
from typing import NamedTuple

from ggnb._analysis.contexts import Contexts
from ggnb._core import Trace
from ggnb._formats.vocabulary import text_of


class TokenSequence(NamedTuple):
    """Tokens in the order in which they were computed. After a shift, the positions fall back."""

    ids: list[int | None]  # None for an embedding, or a restored token that could not be told
    positions: list[int]
    text: str | None  # None if the model has no vocabulary


def sequences_of(traces: Iterable[Trace]) -> list[TokenSequence]:
    """In the order in which they began. Warm-ups are left out."""
    contexts, ends = Contexts(), {}
    for trace in traces:
        for token in sorted(contexts.follow(trace).tokens, key=lambda token: token.position):
            ends[token.sequence] = token, trace.metadata
    found = []
    for _, (end, metadata) in sorted(ends.items()):
        tokens = end.lineage()
        ids = [token.id for token in tokens]
        found.append(TokenSequence(ids, [t.position for t in tokens], text_of(metadata, ids)))
    return found
