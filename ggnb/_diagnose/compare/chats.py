"""Reports what `gg.from_transformers` found of a run's chat template."""

from collections.abc import Iterable, Mapping
from typing import Any

from ggnb._analysis.chats import Cause, Chat, Difference
from ggnb._analysis.tokens import Passage, common_prefix, token_leaf
from ggnb._diagnose.compare.inputs import FIRST
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind

_SHOWN, _CONTEXT = 200, 30  # characters of a text, and of those before and after its difference
_KEY = "tokenizer.chat_template"
_CONTROL, _USER_DEFINED = 3, 4  # the GGUF token types that llama.cpp looks for in a text

_HOW = {
    Difference.WHITESPACE: "differs from the tokenizer's template in whitespace",
    Difference.DEFAULT_SYSTEM: "lacks the default system prompt of the tokenizer's template",
    Difference.LEFT_OUT: "lacks a part of the tokenizer's template",
    Difference.GENERATION_PROMPT: "lacks the generation prompt of the tokenizer's template",
    Difference.ADDED_SYSTEM: "has a system prompt that the tokenizer's template does not give",
    Difference.BOS: "has another number of BOS tokens than the tokenizer's template",
    Difference.OTHER: "is not in the tokenizer's template",
}


def enter_chats(ledger: Ledger, run: Passage, chats: Iterable[Chat]) -> None:
    """Of the chats that the reference has judged, those with which this sequence begins."""
    chats = [chat for chat in chats if run.ids[: len(chat.ids)] == chat.ids]
    told, metadata = {Difference.NONE}, run.steps[0].trace.metadata
    for place, chat in enumerate(chats):
        if chat.fault:
            ledger.add((Kind.CHAT_TEMPLATE, chat.difference, chat.cause), _fault(run, chat))
        elif chat.difference is Difference.UNCHECKED:
            _enter_unchecked(ledger, chat, later=place > 0)
        elif chat.difference not in told:
            words = f"The chat {_HOW[chat.difference]}. {_both(chat)}.", _fix(chat, metadata)
            ledger.notes.append(" ".join(filter(None, words)))
        told.add(chat.difference)


def _fault(run: Passage, chat: Chat) -> Mismatch:
    trace = run.steps[0].trace
    leaf = token_leaf(trace.graph)
    assert leaf is not None
    if chat.token:
        id, token = chat.token
        text = f"the chat has the special token {id} {token!r} spelled out as plain text"
        fix, title = _fix_spelling(id, trace.metadata), "Special token as text"
        return Mismatch(trace, Kind.INPUT, [leaf], text, fix, title=title, rank=FIRST)
    text = f"the chat {_HOW[chat.difference]}. {_both(chat)}"
    return Mismatch(trace, Kind.CHAT_TEMPLATE, [leaf], text, _fix(chat, trace.metadata), rank=FIRST)


def _enter_unchecked(ledger: Ledger, chat: Chat, later: bool) -> None:
    why = "no messages are known that give the run's text"
    remedy = "To check it, give llama-cli or llama-completion a message with -p."
    if later:
        ledger.notes.append(f"The chat's later turns could not be checked: {why}.")
    elif chat.cause is Cause.FLAG:
        ledger.incomplete(f"the template of {chat.flag} could not be checked: {why}", remedy)
    else:
        ledger.notes.append(f"If the run is a chat, its template is unchecked: {why}. {remedy}")


def _fix(chat: Chat, metadata: Mapping[str, Any]) -> str | None:
    given = "--jinja --chat-template-file with the tokenizer's template"
    if chat.cause is Cause.FLAG and chat.gguf_fits:
        return f"Use --jinja without {chat.flag}: the GGUF's own template is right."
    if chat.cause is Cause.FLAG:
        return f"In place of this {chat.flag}, use {given}."
    if chat.cause is Cause.GGUF:
        state = "differs from the tokenizer's" if _KEY in metadata else "is missing"
        return f"The GGUF's {_KEY} {state}. Put the tokenizer's in it, or use {given}."
    if chat.cause is Cause.BUILT_IN:
        return "Without --jinja, llama.cpp may use a built-in template in place of the model's."
    return "Check how the program applies the template." if chat.fault else None


def _fix_spelling(id: int, metadata: Mapping[str, Any]) -> str:
    key = "tokenizer.ggml.token_type"
    types = metadata.get(key, ())
    listed = isinstance(types, list) and 0 <= id < len(types)
    if listed and types[id] not in (_CONTROL, _USER_DEFINED):
        return f"Mark it as a control token in the GGUF's {key}."
    return "Check that the program tokenises the chat with parse_special."


def _both(chat: Chat) -> str:
    """The two texts. Long ones are cut to where they differ."""
    texts = chat.text, chat.wanted
    start = end = 0
    if max(map(len, texts)) > _SHOWN:
        same = common_prefix(*texts)
        tail = common_prefix(*(text[same:][::-1] for text in texts))
        start, end = max(same - _CONTEXT, 0), max(tail - _CONTEXT, 0)
    mine, theirs = (_excerpt(text, start, len(text) - end) for text in texts)
    return f"The run has {mine}. The template gives {theirs}"


def _excerpt(text: str, start: int, end: int) -> str:
    end = min(end, start + _SHOWN)
    before = "…" if start else ""
    after = "…" if end < len(text) else ""
    return f"{before}{text[start:end]!r}{after}"
