"""The tokens that are fed after restored ones go on where those end."""

from collections.abc import Iterator, Sequence

from ggnb._analysis.contexts import Batch
from ggnb._analysis.memory import Token
from ggnb._analysis.tokens import token_leaf
from ggnb._capture.prompt import prompt_of
from ggnb._core import Provenance, Trace
from ggnb._diagnose.check.ledger import Cause
from ggnb._diagnose.check.run.wording import called
from ggnb._diagnose.kinds import CheckKind as Kind
from ggnb._formats.vocabulary import pieces_of

_OVERLAP = 8  # the most tokens that are taken to be fed again
_SHOWN = 40  # bytes on either side


def misjoined(batch: Batch) -> Iterator[Cause]:
    """Judged by the prompt on the command line, since a text may well repeat a word."""
    trace, leaf = batch.trace, token_leaf(batch.trace.graph)
    first = next((t for t in batch.tokens if t.parent and t.parent.row is None), None)
    if first is None or first.parent is None or leaf is None:
        return
    prompt = prompt_of(Provenance.of(trace.metadata).command)
    old = _texts(trace, first.parent.lineage())
    new = _texts(trace, [token for token in batch.tokens if token.sequence == first.sequence])
    if prompt is None or not old or not new:
        return
    text, before, after = (
        prompt.text.encode(errors="replace").strip(),
        b"".join(old).lstrip(),
        b"".join(new).rstrip(),
    )
    # With all of the prompt restored, no evaluation has yet given logits to draw a token from.
    whole_again = before.rstrip() == text and new == old[-len(new) :]
    if _spells(before + after, text) and not whole_again:
        return
    saw = f"The model sees {_quoted(before[-_SHOWN:] + after[:_SHOWN])}, which is not the prompt."
    again = (n for n in range(1, _OVERLAP) if old[-n:] == new[:n])
    if count := next((n for n in again if _spells(before + b"".join(new[n:]).rstrip(), text)), 0):
        what = f"{called(trace, first.parent)} was restored, and is fed again at {first.position}"
        if count > 1:
            what = f"The last {count} restored tokens are fed again from position {first.position}"
        fix = "Feed only the tokens after the restored ones, or remove the last one's cell first."
        yield Cause(trace, Kind.REPEATED_TOKEN, [leaf], f"{what}. {saw}", fix, root="again")
    elif text.startswith(before) and (lost := text[len(before) :].find(after)) > 0:
        what = f"{_quoted(text[len(before) :][:lost])} is neither restored nor fed"
        fix = "Feed every token after the restored ones."
        yield Cause(trace, Kind.MISSING_CONTEXT, [leaf], f"{what}. {saw}", fix, root="skipped")


def _texts(trace: Trace, tokens: Sequence[Token]) -> list[bytes] | None:
    bos = trace.metadata.get("tokenizer.ggml.bos_token_id")
    ids = [token.id for token in tokens if token.id is not None]
    if len(ids) < len(tokens):
        return None
    return pieces_of(trace.metadata, ids[1:] if ids[:1] == [bos] else ids)


def _quoted(text: bytes) -> str:
    return repr(text.decode(errors="replace"))


def _spells(seen: bytes, prompt: bytes) -> bool:
    """Whether `seen` is the start of the prompt, or holds it, as under a chat template."""
    return prompt.startswith(seen) or prompt in seen
