"""The manual's pages, the blocks in them, and whether a shown output is what was printed."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from support import needs

MANUAL = sorted((needs.ROOT / "docs").glob("*.md"))
PAGES = [needs.ROOT / "README.md", needs.ROOT / "CONTRIBUTING.md", *MANUAL]

_PIECE = re.compile(
    r"^#+ (?P<heading>[^\n]*)"
    r"|^ *```(?P<language>[^\n]*)\n(?P<text>.*?)^ *```"
    r"|^In `(?P<source>[^`\n]+)`:$",
    re.DOTALL | re.MULTILINE,
)
_REAL = r"\d+(?:\.\d+)?e[-+]?\d+|\d+\.\d+"


class Block(NamedTuple):
    page: Path
    heading: str
    language: str
    text: str
    source: str | None  # the file that it is quoted from
    shown: str | None = None  # the page's output for it

    @property
    def place(self):
        return self.page.name, self.heading

    def commands(self):
        """Of a shell block, each on one line and without its comment."""
        lines = re.sub(r" *\\\n *", " ", self.text).splitlines()
        return [command for line in lines if (command := re.sub(r"(^| +)# .*", "", line))]


def blocks(page):
    """A `text` or `json` block is the output of the example before it in its section."""
    found, heading, source = [], "", None
    for piece in _PIECE.finditer(page.read_text()):
        if piece["text"] is None:
            heading, source = piece["heading"] or heading, piece["source"]
            continue
        last = found[-1] if found else None
        runs = last and last.heading == heading and last.language in ("python", "sh")
        if piece["language"] in ("text", "json") and runs and last.shown is None:
            found[-1] = last._replace(shown=piece["text"])
        else:
            found.append(Block(page, heading, piece["language"], piece["text"], source))
        source = None
    return found


def headings(page):
    return [piece["heading"] for piece in _PIECE.finditer(page.read_text()) if piece["heading"]]


def is_shown(shown, printed):
    """Whether `shown` is a stretch of `printed`. Lines may wrap anywhere, and … is any text.

    Words and whole numbers must be equal. Other numbers depend on the CPU in their last digits.
    """
    pieces = re.split(rf"(…|{_REAL})", " ".join(shown.split()))
    pattern = "".join(re.escape(p) if i % 2 == 0 else _pattern(p) for i, p in enumerate(pieces))
    pattern = pattern.replace(r"\ .*?\ ", r"\ (?:.*?\ )?")
    match = re.search(rf"(?<!\w){pattern}(?!\w)", " ".join(printed.split()))
    numbers = [piece for piece in pieces[1::2] if piece != "…"]
    return match is not None and all(map(_is_near, numbers, match.groups()))


def _pattern(piece):
    return ".*?" if piece == "…" else rf"({_REAL}|\d+)"


def _is_near(shown, printed):
    """Within a twentieth, or within one in the last digit that is shown."""
    digits, _, exponent = shown.partition("e")
    unit = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    return math.isclose(float(shown), float(printed), rel_tol=0.05, abs_tol=1.01 * unit)
