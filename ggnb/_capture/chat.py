"""Judges the chat template in a run's tokens against the tokenizer's own.

A template is blamed only if it gives another text than the tokenizer's for the same messages.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ggnb._analysis.chats import Cause, Chat, Difference, is_abridged, squeezed
from ggnb._capture.chat_options import ChatOptions
from ggnb._capture.prompt import Prompt, leading, without_special
from ggnb._capture.templates import (
    Message,
    Template,
    decoded,
    encoded,
    special_tokens,
    without_bos,
)

_THINKING = "enable_thinking"  # llama.cpp sets it by itself, and so may each request


class Judged(NamedTuple):
    chats: list[Chat]  # the first turn, and then all turns if there are more
    ids: list[int]  # the run's, with any fault put right that is not the template's
    length: int | None  # how many of them are the prompt; None if it is not known to be a chat


class _Turn(NamedTuple):
    chat: Chat
    right: list[int]


def judge_chat(
    tokenizer: Any, batches: Sequence[Sequence[int]], prompt: Prompt | None, options: ChatOptions
) -> Judged:
    """batches: one sequence from its start, as it was evaluated."""
    ids = [id for batch in batches for id in batch]
    source = _source(tokenizer)
    if source is None or not ids:
        return Judged([], ids, None)
    judges = [_Judge(template, options) for template in _variants(tokenizer, source, options)]
    first_ends, last_end = _prompt_ends(batches, options), _last_input(batches)
    known = _messages_of(prompt) if prompt and options.conversation else None
    if prompt and any(_is_only(tokenizer, ids[:end], prompt) for end in first_ends):
        # That is a plain completion, unless a wrong template is known to add nothing.
        bare = known and judges[0].gives(known, decoded(tokenizer, ids[: first_ends[0]]))
        if options.plain or not bare:
            return Judged([], ids, None)
    cut = len(ids) in first_ends and options.fills_batch(len(batches[-1]))
    ways = itertools.product(first_ends, judges)
    first = _mildest(judge.turn(ids[:end], known, cut and end == len(ids)) for end, judge in ways)
    if first is None:
        # A built-in template cannot be run here, so its chats look like plain prompts.
        built_in = options.flag is not None and judges[0].own is None and not options.plain
        cause = Cause.FLAG if built_in else Cause.UNKNOWN
        unchecked = [Chat(ids[: first_ends[0]], cause=cause, flag=options.flag)]
        if known and cut and not options.plain:
            return Judged(unchecked, ids, len(ids))
        if prompt and prompt.certain and prompt.text.strip() not in decoded(tokenizer, ids):
            return Judged([], ids, None)  # it is the tokens that are wrong
        return Judged(unchecked if options.llama or prompt else [], ids, None)
    chats, end = [first.chat], len(first.chat.ids)
    if last_end > end and not first.chat.fault:
        whole = _mildest(judge.turn(ids[:last_end], None, False) for judge in judges)
        chats.append(whole.chat if whole else Chat(ids[:last_end]))
    return Judged(chats, first.right + ids[end:], len(first.right))


class _Judge:
    def __init__(self, template: Template, options: ChatOptions) -> None:
        self.template, self.options, self.tokenizer = template, options, template.tokenizer
        self.own = self._like(options.template if options.flag else options.gguf_template)

    def turn(self, ids: list[int], known: list[Message] | None, cut: bool) -> _Turn | None:
        """None unless the tokens are known to be a chat of certain messages.

        cut: the tokens may stop within the prompt.
        """
        text = decoded(self.tokenizer, ids)
        messages, certain = self._messages(text, known)
        if messages is None and known and cut:
            messages, certain = known, False
        right = self.template.ids(messages, text) if messages else None
        if not messages or right is None:
            return None
        wanted = decoded(self.tokenizer, right)
        chat = Chat(ids, text, wanted, Difference.NONE, flag=self.options.flag)
        if cut and right[: len(ids)] == ids and len(right) > len(ids):
            return _Turn(chat, right)
        if messages is known and not certain:
            return None
        chat = chat._replace(difference=self._difference(text, wanted, messages))
        chat = chat._replace(gguf_fits=self._fits(self.options.gguf_template, messages, wanted))
        chat = chat._replace(cause=self._cause(chat, messages))
        if (
            chat.difference is not Difference.NONE
            and certain
            and not self._is_usual(chat, messages)
        ):
            return _Turn(chat._replace(fault=True), ids)
        return self._tokens(chat, right, messages, exact=messages is known)

    def gives(self, messages: list[Message], text: str) -> bool:
        """Whether the run's own template makes this text of these messages."""
        made = self.own.text(messages, text) if self.own else None
        return made is not None and self._body(made) == self._body(text)

    def _messages(
        self, text: str, known: list[Message] | None
    ) -> tuple[list[Message] | None, bool]:
        """The messages, and whether they are certain enough for a difference to be a fault."""
        if known and (known[-1].content.strip() in text or self.gives(known, text)):
            return known, True
        if self._body(text) == self.options.template:  # Jinja took a name for a template
            return known or [Message("user", "…")], True
        if self.own and (messages := self.own.messages(text)):
            return messages, True
        return self.template.messages(text) or self.template.messages(text, loose=True), False

    def _difference(self, text: str, wanted: str, messages: list[Message]) -> Difference:
        mine, theirs = self._body(text), self._body(wanted)
        if mine == theirs:
            return Difference.NONE
        if squeezed(mine) == squeezed(theirs):
            return Difference.WHITESPACE
        unprompted = self._body(self.template.text(messages, text, prompt=False) or wanted)
        if squeezed(mine) == squeezed(unprompted):
            return Difference.GENERATION_PROMPT
        if messages[0].role != "system":
            read = self.template.messages(text, loose=True)
            if read and _stripped(read[1:]) == _stripped(messages):
                return Difference.ADDED_SYSTEM
            if read and _stripped(read) == _stripped(messages):
                return Difference.DEFAULT_SYSTEM
        if is_abridged(mine, theirs):
            return Difference.LEFT_OUT
        return Difference.OTHER

    def _cause(self, chat: Chat, messages: list[Message]) -> Cause:
        options = self.options
        if options.flag:
            fits = self._fits(options.template, messages, chat.wanted)
        else:
            fits = chat.gguf_fits
        if fits:
            return Cause.BUILT_IN if options.llama and not options.jinja else Cause.UNKNOWN
        if not options.llama and not self.gives(messages, chat.text):
            return Cause.UNKNOWN
        return Cause.FLAG if options.flag else Cause.GGUF

    def _is_usual(self, chat: Chat, messages: list[Message]) -> bool:
        """Whether llama.cpp differs so with a healthy model: its own templates are plainer."""
        minor = (Difference.WHITESPACE, Difference.DEFAULT_SYSTEM, Difference.LEFT_OUT)
        if chat.cause is Cause.BUILT_IN:
            whole = all(content in chat.text for content in _stripped(messages))
            return whole and chat.difference in minor
        if not self.own and chat.difference is Difference.DEFAULT_SYSTEM:
            return True
        if chat.difference is not Difference.WHITESPACE:
            return False
        # For a SentencePiece vocabulary, it puts a space after every special token.
        tokens = "|".join(map(re.escape, special_tokens(self.tokenizer).values()))
        mine, theirs = (re.sub(f"(^|{tokens}) +", r"\1", text) for text in (chat.text, chat.wanted))
        return chat.cause is Cause.UNKNOWN and self._body(mine) == self._body(theirs)

    def _tokens(self, chat: Chat, right: list[int], messages: list[Message], exact: bool) -> _Turn:
        """Judges how a text that will do was tokenised.

        exact: it was tokenised in one piece, and none of it was generated.
        """
        tokenizer, ids, bos = self.tokenizer, chat.ids, self.tokenizer.bos_token_id
        again = right if chat.text == chat.wanted else encoded(tokenizer, chat.text)
        for id, token in special_tokens(tokenizer).items():
            if id in right and ids.count(id) < again.count(id):
                chat = chat._replace(difference=Difference.SPELLED_OUT, token=(id, token))
                return _Turn(chat._replace(fault=True), ids)
        given, wanted = leading(ids, bos), leading(right, bos)
        # llama.cpp adds the tokenizer's BOS to a template that has none.
        if not wanted and given:
            wanted = leading(tokenizer("a")["input_ids"], bos)
        blamed = self.own if chat.cause in (Cause.FLAG, Cause.GGUF) else None
        if blamed and wanted != given == leading(blamed.ids(messages) or [], bos):
            return _Turn(chat._replace(fault=True, difference=Difference.BOS), ids)
        body = ids[given:]
        if exact and chat.difference is Difference.NONE:
            body = right[leading(right, bos) :]
        elif not _has_words(tokenizer, body, messages):
            body = again[leading(again, bos) :]
        return _Turn(chat, [bos] * wanted + body)

    def _like(self, source: str | None) -> Template | None:
        """None for the name of a built-in template."""
        if source is None or "{" not in source:
            return None
        return Template(self.tokenizer, source, self.template.variables)

    def _fits(self, source: str | None, messages: list[Message], wanted: str) -> bool:
        template = self._like(source)
        return template is not None and template.text(messages, wanted) == wanted

    def _body(self, text: str) -> str:
        return without_bos(self.tokenizer, text)


def _source(tokenizer: Any) -> str | None:
    source = tokenizer.chat_template
    if isinstance(source, dict):
        source = source.get("default")
    return source if isinstance(source, str) else None


def _variants(tokenizer: Any, source: str, options: ChatOptions) -> Iterator[Template]:
    yield Template(tokenizer, source, options.variables)
    if _THINKING in source and _THINKING not in options.variables:
        for thinking in (True, False):
            yield Template(tokenizer, source, {**options.variables, _THINKING: thinking})


def _prompt_ends(batches: Sequence[Sequence[int]], options: ChatOptions) -> list[int]:
    """Where the first prompt may end. Tokens that come singly are mostly generated ones."""
    sizes = [len(batch) for batch in batches]
    ends = list(itertools.accumulate(sizes))
    single = next((place for place in range(1, len(sizes)) if sizes[place] == 1), len(sizes))
    if single == 1 and sizes[0] == 1:
        return ends[::-1]
    if single < len(sizes) and options.fills_batch(sizes[single - 1]):
        return ends[single - 1 : single + 1]
    return [ends[single - 1]]


def _last_input(batches: Sequence[Sequence[int]]) -> int:
    ends = itertools.accumulate(len(batch) for batch in batches)
    return max((end for end, batch in zip(ends, batches, strict=True) if len(batch) > 1), default=0)


def _mildest(turns: Iterator[_Turn | None]) -> _Turn | None:
    """Where there are several ways to read a run, it gets the benefit of the doubt."""
    order = list(Difference)

    def gravity(turn: _Turn) -> tuple[bool, int]:
        return turn.chat.fault, order.index(turn.chat.difference)

    return min(filter(None, turns), key=gravity, default=None)


def _stripped(messages: Sequence[Message]) -> list[str]:
    return [message.content.strip() for message in messages]


def _is_only(tokenizer: Any, ids: Sequence[int], prompt: Prompt) -> bool:
    """Whether the tokens spell the prompt with nothing around it but BOS and EOS."""
    before, found, after = decoded(tokenizer, ids).partition(prompt.text.strip())
    return bool(found) and not without_special(tokenizer, before + after).strip()


def _messages_of(prompt: Prompt) -> list[Message]:
    if prompt.system:
        return [Message("system", prompt.system), Message("user", prompt.text)]
    return [Message("user", prompt.text)]


def _has_words(tokenizer: Any, ids: list[int], messages: Sequence[Message]) -> bool:
    """Whether the user's first message is tokenised rightly, but for where it meets the frame."""
    asked = next(message.content for message in messages if message.role == "user")
    words = encoded(tokenizer, asked.strip())[1:-1]
    return any(ids[start : start + len(words)] == words for start in range(len(ids)))
