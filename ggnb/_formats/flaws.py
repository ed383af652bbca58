"""What is wrong with a file that opens all the same. `check` reports each as a finding."""

from collections.abc import Iterable
from typing import NamedTuple

CUT_OFF, DAMAGED = "The file is cut off", "Damaged entry"
FETCH_AGAIN = "Download, copy or write the file again."


class Flaw(NamedTuple):
    title: str  # flaws with the same title are one finding
    text: str  # whole sentences
    fix: str
    tensor: str | None = None  # the name of the leaf that has it
    key: str = ""  # or else what it is about: a key, or the file
    is_tolerated: bool = False  # by the programs that matter, so that it is only a note


def overlaps(spans: Iterable[tuple[int, int, str]]) -> dict[str, str]:
    """Of named ranges of bytes, each that shares some, with one that it shares them with."""
    found: dict[str, str] = {}
    reach, furthest = 0, ""
    for start, end, name in sorted(span for span in spans if span[0] < span[1]):
        if start < reach:
            found[name] = furthest
            found.setdefault(furthest, name)
        if end > reach:
            reach, furthest = end, name
    return found
