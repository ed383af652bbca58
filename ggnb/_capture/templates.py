"""A chat template, run by a tokenizer: from messages to text, and from text back to messages."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ggnb._analysis.chats import contents, squeezed, with_dates_of

_MARK = "qzxmessagexzq"  # stands for a message: every tokenizer can spell it, and no filter cuts it
_CLOCK = re.compile("strftime_now|date_string|datetime")


class Message(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    source: str
    variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def dated(self) -> bool:
        return _CLOCK.search(self.source) is not None

    def ids(
        self, messages: Sequence[Message], like: str = "", *, prompt: bool = True
    ) -> list[int] | None:
        """The chat's tokens, unless the template refuses it.

        like: a text from which to take today's date.
        prompt: whether to end with the generation prompt.
        """
        try:
            text = self.tokenizer.apply_chat_template(
                [message._asdict() for message in messages],
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=prompt,
                **self.variables,
            )
        except Exception:  # a template is a program, and may refuse a role or a plain string
            return None
        if self.dated:
            asked = next(message.content for message in messages if message.role == "user")
            text = with_dates_of(like, text, text.rfind(asked.strip()))
        return encoded(self.tokenizer, text)

    def text(
        self, messages: Sequence[Message], like: str = "", *, prompt: bool = True
    ) -> str | None:
        """As the tokens spell it: some tokenizers add a space or swallow one."""
        ids = self.ids(messages, like, prompt=prompt)
        return None if ids is None else decoded(self.tokenizer, ids)

    def frames(self, roles: Sequence[str], *, prompt: bool = True) -> list[str] | None:
        """What stands before, between and after the messages."""
        text = self.text([Message(role, _MARK) for role in roles], prompt=prompt)
        if text is None or text.count(_MARK) != len(roles):
            return None
        return text.split(_MARK)

    def bare_opening(self) -> str | None:
        """What would precede a user's first message, were there no default system prompt."""
        answered = self.frames(["user", "assistant"], prompt=False)
        again = self.frames(["user", "assistant", "user"])
        if not answered or not again:
            return None
        opening, header = again[0], again[2].removeprefix(answered[2])
        if not header.strip() or not opening.endswith(header):
            return None
        system = opening.removesuffix(header)
        if not without_bos(self.tokenizer, system).strip():
            return None
        return str(header)

    def messages(self, text: str, *, loose: bool = False) -> list[Message] | None:
        """Those from which the template makes `text`, whatever BOS tokens it begins with.

        loose: whitespace may differ, and the default system prompt may be left out.
        """
        text, special = without_bos(self.tokenizer, text), special_tokens(self.tokenizer).values()
        for system in ([], ["system"]):
            found = None
            for roles, frames in self._layouts(system, text, loose):
                parts = contents(text, frames, dated=self.dated, loose=loose)
                # A special token within a message is a turn that the template did not make.
                if parts and not any(token in part for part in parts for token in special):
                    found = [Message(*message) for message in zip(roles, parts, strict=True)]
            if found:
                return found
        return None

    def _layouts(
        self, system: list[str], text: str, loose: bool
    ) -> Iterator[tuple[list[str], list[str]]]:
        """The roles and frames of ever longer chats, while `text` has room for them."""
        bare = self.bare_opening() if loose and not system else None
        for turns in itertools.count():
            roles = [*system, *["user", "assistant"] * turns, "user"]
            frames = self.frames(roles)
            # Without marks between them, any text would pass for messages.
            if frames is None or not all(frame.strip() for frame in frames[1:-1]):
                return
            if turns and squeezed(frames[-2]) not in squeezed(text):
                return
            if turns > 1 and squeezed(text).count(squeezed(frames[-4])) < turns - 1:
                return
            for opening in (frames[0], bare):
                if opening is not None:
                    own = [without_bos(self.tokenizer, opening), *frames[1:]]
                    if "".join(own).strip():
                        yield roles, own


def encoded(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])


def decoded(tokenizer: Any, ids: Sequence[int]) -> str:
    size = len(tokenizer)
    known = [id for id in ids if 0 <= id < size]
    return str(tokenizer.decode(known, clean_up_tokenization_spaces=False))


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder
    return {id: token.content for id, token in added.items() if token.special}


def without_bos(tokenizer: Any, text: str) -> str:
    while tokenizer.bos_token and text.startswith(tokenizer.bos_token):
        text = text.removeprefix(tokenizer.bos_token)
    return text
