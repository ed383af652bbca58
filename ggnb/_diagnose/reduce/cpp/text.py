"""Names, comments and lists as C++ has them. Whatever a name holds, it stays text."""

import re
import textwrap
from collections.abc import Iterable

from ggnb._core import printable

WIDTH = 100

_LONGEST_NAME = 24
_ENDINGS = ("", "_sections", "_ne")  # of a tensor's variable, and of its constructor's arrays


def string(text: str) -> str:
    """An octal escape ends after three digits. A question mark could start a trigraph."""
    raw = text.encode(errors="replace")
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in raw)
    return f'"{"".join(plain)}"'


def comment(text: str, indent: str = "", *, wrap: bool = True) -> list[str]:
    """No line ends in a backslash, or in its trigraph, which would take in the next."""
    text, start = printable(text), f"{indent}// "
    width = WIDTH - len(start) if wrap else len(text) + 1
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]
    return [re.sub(r"(\\|\?\?/)$", r"\1.", (start + line).rstrip()) for line in lines]


def listing(start: str, items: Iterable[str], end: str, indent: str = "") -> list[str]:
    """`start{items}end`, on as many lines as it takes."""
    body = ", ".join(items)
    if len(line := f"{indent}{start}{{{body}}}{end}") <= WIDTH:
        return [line]
    inner = indent + "    "
    lines = textwrap.wrap(
        body, WIDTH, initial_indent=inner, subsequent_indent=inner, break_on_hyphens=False
    )
    return [f"{indent}{start}{{", *lines, f"{indent}}}{end}"]


def statement(code: str, indent: str) -> list[str]:
    """A statement without text in it, broken between its arguments."""
    code = code.replace(", ", ",\0").replace(" ", "\1").replace("\0", " ")
    options = {"initial_indent": indent, "subsequent_indent": indent + " " * 8}
    lines = textwrap.wrap(code, WIDTH, break_long_words=False, break_on_hyphens=False, **options)  # type: ignore[arg-type]
    return [line.replace("\1", " ") for line in lines]


class Variables:
    """Gives each tensor its own variable. The prefix keeps it apart from every other word."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def new(self, name: str) -> str:
        words = re.findall(r"[a-z0-9]+", name.lower())
        stem = variable = "t_" + "_".join(words or ["x"])[:_LONGEST_NAME].strip("_")
        number = 1
        while not self._taken.isdisjoint(own := [variable + end for end in _ENDINGS]):
            variable = f"{stem}_{(number := number + 1)}"
        self._taken.update(own)
        return variable
