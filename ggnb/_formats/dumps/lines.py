"""The lines of a text file, however it was saved, within limits."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ggnb._core import Error, printable

MAX_CHARACTERS = 2**31
MAX_TENSORS = 2**20
MAX_LINE = 2**16  # a longer line is read in pieces
MAX_WORDS = 1024  # characters of a line that are searched for a heading or a key
# From the start to the first tensor, and from one tensor to the next:
MAX_IDLE_LINES = 2**19
MAX_IDLE_CHARACTERS = 2**25

_MAX_NOTES = 5
_MAX_COMPLAINTS = 2**6
_MAX_WRAPS = 64  # of one line
_DIGITS = re.compile(r"[-+.e]*+\d[-+.e\d]*+")
_COLOUR = r"(?:\x1b\[|\^\[\[|[␛�]\[|\[(?=\d))[\d;]{0,16}m"
_TIME = r"\d{1,6}\.\d\d\.\d{3}\.\d{3}"
# llama.cpp stamps every call of its logger, so a time can follow a value's four decimals at once.
_DECORATION = re.compile(
    rf"{_COLOUR}{_TIME}{_COLOUR} (?:{_COLOUR})?(?:[IWED] )?|{_COLOUR}|\x1b\[K"
    rf"|(\.\d{{4}})?{_TIME} (?:[IWED] )?"
)
# The space at which a line was wrapped is lost. It matters in "name (view)" and in a timestamp.
_LOST_SPACE = re.compile(r"\n\(|\.\d{3} [IWED]\n|\.\d{3}\n[IWED]\s")


def undecorated(line: str) -> str:
    """Without colour codes, llama.cpp's timestamps and the space at either end."""
    return _DECORATION.sub(r"\1", line).strip()


def plain(line: str) -> str:
    """Undecorated, with ordinary spaces, and without a Markdown fence that touches it."""
    return undecorated(line.replace("\xa0", " ")).removeprefix("```").removesuffix("```").strip()


class Statement(NamedTuple):
    """What a program printed as one line."""

    line: int
    text: str  # `plain`
    ended: bool  # if not, the text stops here, perhaps in the middle of a number


def statements(
    lines: "Lines", opens: Callable[[str], object], goes_on: Callable[[str, str], object]
) -> Iterator[Statement]:
    """The lines that `opens` accepts, each with any rest that a window's width has broken off.

    goes_on: whether a statement's text is continued by a line that opens none. Digits always do.
    """
    held, text, number, wraps = "", "", 0, 0
    for line in lines:
        if not (own := plain(line)):
            continue
        is_open = opens(own)
        fits = held and not is_open and wraps < _MAX_WRAPS
        if fits and (_DIGITS.fullmatch(own) or goes_on(text, own)):
            held = held.rstrip("\n")
            held += f" {line}" if _LOST_SPACE.search(f"{held[-8:]}\n{line[:2]}") else line
            text, wraps = plain(held[:MAX_LINE]), wraps + 1
            continue
        if held:
            yield Statement(number, text, True)
        held, text, number, wraps = line if is_open else "", own, lines.number, 0
        if is_open:
            lines.keep_going()
    if held:
        yield Statement(number, text, held.endswith(("\n", "```")))


@contextlib.contextmanager
def lines_of(path: Path) -> Iterator["Lines"]:
    title = printable(path.name)
    with path.open("rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
        try:
            head = stream.peek(4)[:4]
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise Error(f"{title} is a damaged gzip file: {error}.") from None
        with io.TextIOWrapper(stream, _encoding(head), errors="replace") as text:
            yield Lines(text, title)


class Lines:
    """Iterates over a file's lines, and keeps the notes that readers make about them."""

    def __init__(self, file: TextIO, title: str) -> None:
        self._file, self.title = file, title
        self.number = 0  # of the line being read
        self.complaints: list[str] = []  # the last lines of Vulkan's errors, whoever was reading
        self._notes: list[str] = []
        self._unnoted = self._tensors = self._characters = 0
        self._limits = MAX_IDLE_LINES, MAX_IDLE_CHARACTERS
        self._again: list[str] = []

    def __iter__(self) -> Iterator[str]:
        while self._again:
            yield self._again.pop(0)
        try:
            while line := self._file.readline(MAX_LINE):
                self.number += 1
                self._characters += len(line)
                if self.number > self._limits[0] or self._characters > self._limits[1]:
                    raise self._past_limit()
                if "ERROR:" in line or "correct=" in line:
                    self.complaints[:] = [*self.complaints[-_MAX_COMPLAINTS:], line[:MAX_WORDS]]
                yield line
        except EOFError:
            self.note("the gzip stream is cut off")
        except (zlib.error, gzip.BadGzipFile) as error:
            raise self.error(f"the gzip stream is damaged ({error})") from None

    def again(self, *lines: str) -> None:
        """Start the next iteration with lines that have been read."""
        self._again = list(lines)

    def found_tensor(self) -> None:
        self._tensors += 1
        if self._tensors > MAX_TENSORS:
            raise self.error(f"past the limit of {MAX_TENSORS} tensors")
        self.keep_going()

    def keep_going(self) -> None:
        """The line was of use, so the limits on idle text start again."""
        characters = min(self._characters + MAX_IDLE_CHARACTERS, MAX_CHARACTERS)
        self._limits = self.number + MAX_IDLE_LINES, characters

    def error(self, cause: str, line: int | None = None) -> Error:
        return Error(printable(f"{self.title}, line {line or self.number}: {cause.rstrip('.')}."))

    def note(self, cause: str, line: int | None = None) -> None:
        if len(self._notes) < _MAX_NOTES:
            self._notes.append(f"Line {line or self.number}: {cause}.")
        else:
            self._unnoted += 1

    @property
    def notes(self) -> list[str]:
        if self._unnoted:
            return [*self._notes, f"And {self._unnoted} more such lines."]
        return list(self._notes)

    def _past_limit(self) -> Error:
        if self._characters > MAX_CHARACTERS:
            return self.error("past the limit of 2 GiB of text")
        if not self._tensors:
            return Error(f"{self.title} is in no format that ggnb reads: it starts with no tensor.")
        return self.error(f"past the limit of {MAX_IDLE_LINES} lines or 32 MiB without a tensor")


def _encoding(head: bytes) -> str:
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    return "utf-16" if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
