"""A chat's text beside the text that a template gives: how they differ, and the messages."""

import calendar
import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from ggnb._core import Error

_NAMES = [*calendar.month_name[1:], *calendar.month_abbr[1:], *calendar.day_name]
_DATE = rf"\d+|\b(?:{'|'.join([*_NAMES, *calendar.day_abbr])})\b"


class Difference(StrEnum):
    NONE = "none"
    UNCHECKED = "unchecked"  # the messages are not known
    WHITESPACE = "whitespace"
    DEFAULT_SYSTEM = "default system"  # the template's own system prompt is left out
    LEFT_OUT = "left out"  # some other part of the template is
    GENERATION_PROMPT = "generation prompt"  # it is missing
    ADDED_SYSTEM = "added system"
    BOS = "bos"
    SPELLED_OUT = "spelled out"  # the text is right, but a special token is in pieces
    OTHER = "other"


class Cause(StrEnum):
    UNKNOWN = "unknown"
    FLAG = "flag"  # the template on the command line
    GGUF = "gguf"  # its tokenizer.chat_template, or the lack of one
    BUILT_IN = "built in"  # the template is right, but llama.cpp runs it only with --jinja


class Chat(NamedTuple):
    """How the start of a token sequence lies against the tokenizer's template."""

    ids: list[int]
    text: str = ""
    wanted: str = ""
    difference: Difference = Difference.UNCHECKED
    fault: bool = False  # if not, a difference is worth a note
    cause: Cause = Cause.UNKNOWN
    flag: str | None = None  # by which the command line chose a template
    gguf_fits: bool = True  # whether the GGUF's own template gives the wanted text
    token: tuple[int, str] | None = None  # the special token that is spelled out

    def saved(self) -> dict[str, Any]:
        words = {"difference": self.difference.value, "cause": self.cause.value}
        return self._asdict() | words | {"token": list(self.token or ())}

    @staticmethod
    def restored(saved: Mapping[str, Any]) -> "Chat":
        try:
            chat = Chat(**saved)
            return chat._replace(
                ids=[int(id) for id in chat.ids],
                text=str(chat.text),
                wanted=str(chat.wanted),
                difference=Difference(chat.difference),
                cause=Cause(chat.cause),
                token=(int(chat.token[0]), str(chat.token[1])) if chat.token else None,
            )
        except (TypeError, ValueError, LookupError):
            raise Error("compare: the reference's record of the chat is damaged.") from None


def contents(text: str, frames: Sequence[str], *, dated: bool, loose: bool) -> list[str] | None:
    """What `text` has between the frames, if it begins with the first and ends with the last.

    dated: any date may stand where a frame has one.
    loose: whitespace does not count.
    """
    found, place = [], 0
    for number, frame in enumerate(frames):
        pattern = _pattern(frame, dated, loose)
        if number == len(frames) - 1:
            pattern += r"\Z"
        expression = re.compile(pattern)
        match = expression.search(text, place) if number else expression.match(text)
        if match is None:
            return None
        if number:
            found.append(text[place : match.start()])
        place = match.end()
    return found


def with_dates_of(text: str, wanted: str, end: int) -> str:
    """`wanted` with the dates that `text` has in the same places, among its first `end` letters."""
    mine, theirs = re.split(f"({_DATE})", text), re.split(f"({_DATE})", wanted[:end])
    for place in range(1, min(len(mine), len(theirs)), 2):
        if mine[place - 1] != theirs[place - 1]:
            break
        theirs[place] = mine[place]
    return "".join(theirs) + wanted[end:]


def squeezed(text: str) -> str:
    return "".join(text.split())


def is_abridged(text: str, wanted: str) -> bool:
    """Whether `text` has only words and signs of `wanted`, in their order."""
    mine, theirs = (re.findall(r"\w+|\S", side) for side in (text, wanted))
    rest = iter(theirs)
    return all(word in rest for word in mine)


def _pattern(frame: str, dated: bool, loose: bool) -> str:
    parts = []
    for piece in re.split(rf"({_DATE}|\s+)", frame):
        if dated and re.fullmatch(_DATE, piece):
            parts.append(f"(?:{_DATE})")
        elif not loose or piece.strip():
            parts.append(re.escape(piece))
    if loose:
        return r"\s*" + "".join(part + r"\s*" for part in parts)
    return "".join(parts)
