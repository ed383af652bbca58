"""Tokens as the views give them: with their text."""

from collections.abc import Sequence
from typing import NamedTuple

from ggnb._analysis.memory import Token
from ggnb._analysis.tokens import token_ids, token_positions
from ggnb._core import Trace
from ggnb._formats.vocabulary import texts_of
from ggnb._views import pytorch
from ggnb._views.history import Run


class TextToken(NamedTuple):
    id: int | None  # None for an embedding, or a cell whose token is not known
    position: int  # for such a cell, its number
    text: str | None  # None without a vocabulary
    sequence: int | None = None  # the same for the tokens of one sequence; None if not known


def texts(trace: Trace, ids: Sequence[int | None]) -> list[str | None]:
    known = [id for id in ids if id is not None]
    found = pytorch.texts(trace, known) if pytorch.is_pytorch(trace) else None
    by_id = dict(zip(known, found or texts_of(trace.metadata, known) or (), strict=False))
    return [None if id is None else by_id.get(id) for id in ids]


def with_texts(trace: Trace, tokens: Sequence[Token]) -> list[TextToken]:
    both = zip(tokens, texts(trace, [token.id for token in tokens]), strict=True)
    return [TextToken(token.id, token.position, text, token.sequence) for token, text in both]


def batch_of(trace: Trace, source: Trace | None = None) -> list[TextToken]:
    """By row. Earlier evaluations are read only if the positions do not show one sequence.

    source: the recorded evaluation that `trace` was computed from.
    """
    ids = token_ids(trace)
    positions = token_positions(trace, len(ids)) if ids else None
    if ids and positions and positions == list(range(positions[0], positions[0] + len(ids))):
        return list(map(TextToken, ids, positions, texts(trace, ids)))
    return with_texts(trace, Run.through(labelling(trace, source)).batch)


def labelling(trace: Trace, source: Trace | None) -> Trace:
    """The recorded evaluation knows the earlier tokens, unless an edit has changed its own."""
    return source if source is not None and have_same_tokens(trace, source) else trace


def have_same_tokens(a: Trace, b: Trace) -> bool:
    if not (ids := token_ids(a)) or ids != token_ids(b):
        return False
    return token_positions(a, len(ids)) == token_positions(b, len(ids))


def at_rows(batch: Sequence[TextToken], rows: Sequence[int]) -> list[TextToken]:
    """A row that the batch does not have is known by its number alone."""
    return [batch[row] if 0 <= row < len(batch) else TextToken(None, row, None) for row in rows]


def spelled(id: int | None, text: str | None) -> str:
    return repr(text) if text is not None else "?" if id is None else f"<{id}>"


def labels(tokens: Sequence[TextToken]) -> list[str]:
    """Each one's position and text, after its sequence if there are several."""
    several = len({token.sequence for token in tokens} - {None}) > 1
    places = [f"{t.sequence}:{t.position}" if several else str(t.position) for t in tokens]
    width = max(map(len, places), default=0)
    return [f"{at:>{width}} {spelled(t.id, t.text)}" for at, t in zip(places, tokens, strict=True)]
