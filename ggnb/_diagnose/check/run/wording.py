"""Tokens, cells and caches as messages name them."""

from collections.abc import Iterable

from ggnb._analysis.caches import Cache
from ggnb._analysis.memory import Token
from ggnb._core import Trace, listed
from ggnb._formats.vocabulary import texts_of


def called(trace: Trace, token: Token, position: int | None = None) -> str:
    """Such as "' France' at position 3". By default that is where it was computed."""
    position = token.position if position is None else position
    if token.id is None:
        return f"the token at position {position}"
    texts = texts_of(trace.metadata, [token.id])
    return f"{repr(texts[0]) if texts else f'token {token.id}'} at position {position}"


def origin(token: Token) -> str:
    """Such as "written in evaluation 3"."""
    if token.row is None:
        return "restored"
    return (
        "written before"
        if token.evaluation is None
        else f"written in evaluation {token.evaluation}"
    )


def names(trace: Trace, caches: Iterable[Cache]) -> str:
    return listed(trace.graph.index.name(cache.leaf) for cache in caches)
