"""Answers for the model's panel. The vocabulary stays here, and is searched here."""

from collections.abc import Sequence

from ggnb._core import Error, printable, trimmed
from ggnb._formats.vocabulary import Vocabulary, vocabulary_of
from ggnb._views import model as facts
from ggnb._views.tokens import texts
from ggnb._widgets.panels import opening
from ggnb._widgets.scene import Json
from ggnb._widgets.session import Session

_PAGE = 100  # tokens
_KEYS = 2000
_VALUE = 2000  # characters of a key's value
_TEMPLATE = 2**16  # characters; the longest in use have a quarter of that
_WEIGHTS = 200  # that a layer lists by name; a checkpoint has three for each expert


def model(session: Session) -> Json:
    trace, known = session.source, _vocabulary(session)
    parts, entries = facts.parts(trace), list(facts.entries(trace).items())
    roles = facts.roles(trace.metadata) if known else {}
    return {
        "summary": facts.summary(trace, parts, known),
        "parts": [_part(session, part) for part in parts[:_KEYS]],
        "keys": [[printable(key), _cut(text, _VALUE)] for key, text in entries[:_KEYS]],
        "keyCount": len(entries),
        "templates": [
            [printable(name), _cut(text, _TEMPLATE)]
            for name, text in facts.templates(trace.metadata).items()
        ],
        "vocabulary": len(known.pieces) if known else 0,
        "roles": [
            _token(known, id) | {"role": printable(role)}
            for role, id in roles.items()
            if known and 0 <= id < len(known.pieces)
        ],
    }


def vocabulary(session: Session, query: str = "", special: bool = False, start: int = 0) -> Json:
    if (known := _vocabulary(session)) is None:
        raise Error("This model has no vocabulary.")
    found: Sequence[int] = (
        known.search(query.replace("␣", " ")) if query else range(len(known.pieces))
    )
    if special:
        found = [id for id in found if known.kinds.get(id) not in (None, "byte", "unused")]
    tokens = [_token(known, id) for id in found[start : start + _PAGE]]
    before, after = max(start - _PAGE, 0) if start else None, start + _PAGE
    paging = {"start": start, "stop": start + len(tokens), "count": len(found), "before": before}
    return {"tokens": tokens, "paging": paging | {"after": after if after < len(found) else None}}


def words(session: Session, ids: Sequence[int]) -> Json:
    """The labels of some places on a vocabulary axis."""
    return {"texts": [text and printable(text) for text in texts(session.source, ids)]}


def _vocabulary(session: Session) -> Vocabulary | None:
    source = session.source
    return opening.kept(session, "model", source, lambda: vocabulary_of(source.metadata))


def _token(known: Vocabulary, id: int) -> Json:
    spelled = {"text": printable(known.text(id)), "piece": printable(known.pieces[id])}
    return {"id": id, **spelled, "kind": known.kinds.get(id, "")}


def _part(session: Session, part: facts.Part) -> Json:
    weights = [
        {
            "index": session.source.graph.index.of[weight],
            "name": printable(weight.name),
            "type": printable(weight.type),
            "ne": list(trimmed(weight.ne)),
            "bytes": facts.bytes_of(weight),
        }
        for weight in part.weights[:_WEIGHTS]
    ]
    return {
        "layer": part.layer,
        "parameters": part.parameters,
        "types": [[printable(type), size] for type, size in part.bytes_by_type.items()],
        "weights": weights,
        "count": len(part.weights),
    }


def _cut(text: str, most: int) -> str:
    """Line breaks stay as they are."""
    return "\n".join(map(printable, text[:most].split("\n"))) + "…" * (len(text) > most)
