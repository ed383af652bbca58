"""The lines of an eval-callback log, as one entry for each tensor."""

import functools
import re
from array import array
from dataclasses import dataclass, field

from ggnb._core import Error
from ggnb._core.progress import progress
from ggnb._formats.dumps.lines import Lines, undecorated
from ggnb._formats.dumps.log_header import MARKER, MAX_HEADER, Header, parse_header
from ggnb._formats.dumps.outline import NOT_FINITE, number

EDGE = 3  # unless someone has changed it in llama.cpp's source
WARM_UP = "warming up the model"  # llama.cpp's message, on stderr

_NUMBER = rf"-?(?:\d++\.\d++|{NOT_FINITE})"
_ROW = re.compile(rf"\[\s*+((?:(?:\.\.\.,\s*+)?+{_NUMBER}(?:,\s*+|\s*+(?=\])))*+)\],?")
# After a quote mark or a stamp. The padding sets a row apart from "[12:00:01]" and the like.
_ROW_OPENING = re.compile(r"(?<!=\s)\[(?=[IWED]?\s|-?\d{1,40}\.\d{4}[,\]]|\],$|-?nan|-?inf)")
_ROW_PART = re.compile(r"(?:[-\d.,\s]++|nan|inf)*+")
_FOUR_DECIMALS = re.compile(r"\[(?:[\s,]++|-?\d++\.\d{4}(?!\d)|-?nan|-?inf|\.\.\.)++\],?")
# Short of six decimals, a sum is whole only if its line is.
_SUM = re.compile(rf"sum\s++=\s++(-?(?:\d++\.\d{{6}}|{NOT_FINITE}|\d++\.?\d*+(?=\n)))")
_LEVEL = re.compile(r"[IWED](?: |$)")  # --log-prefix puts one before every value
_PUNCTUATION = {"", "[", "]", "],", "...", "...,"}


@dataclass(slots=True)
class Entry:
    header: Header
    line: int
    after_warm_up_message: bool
    values: "array[float]" = field(default_factory=lambda: array("d"))
    rows: int = 0
    width: int = 0  # of the first row
    edge: int = EDGE  # how many indices are printed at either end of an axis
    sums: int = 0  # the line repeats for each index of axis 3
    sum: float | None = None
    unread: int | None = None  # the first line that started as a row and was none
    damage: str | None = None


class Parser:
    """Lines that belong to no tensor, such as the program's other messages, are passed over."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._entries: list[Entry] = []
        self._open: Entry | None = None
        # The start of a row or header that another message, or a window's width, has broken.
        self._broken = ""
        self._broken_at = 0
        self._edge = EDGE
        self._warming_up = False
        self._parse_header = functools.lru_cache(2**15)(parse_header)  # evaluations repeat them

    def parse(self) -> list[Entry]:
        for line in progress(self._lines, "Reading the log"):
            if self._broken and self._continues(line):
                continue
            if (text := line.strip()) in _PUNCTUATION:
                continue
            if self._open and (row := _ROW.fullmatch(text)):
                self._add_row(self._open, row[1])
            else:
                self._read(line)
        if self._broken and not self._open:
            self._lines.note("the log is cut off in a header", self._broken_at)
        return self._entries

    def _read(self, line: str) -> None:
        text = undecorated(line)
        if self._opens(text):
            return
        self._warming_up |= WARM_UP in text
        if MARKER.search(text):
            self._open, self._broken, self._broken_at = None, text, self._lines.number
        if not (entry := self._open):
            return
        if total := _SUM.search(f"{text}\n" if line.endswith("\n") else text):
            entry.sum, entry.sums = number(total[1]), entry.sums + 1
            if entry.sums == entry.header.layout.ne[3]:
                self._open = None
        elif (opening := _ROW_OPENING.search(text)) or text.startswith("["):
            text = _LEVEL.sub("", text[opening.start() if opening else 0 :]).strip()
            if row := _ROW.match(text):
                self._add_row(entry, row[1])
            elif text != "[" and (part := _ROW_PART.match(text, 1)):
                self._broken, self._broken_at = text[: part.end()], self._lines.number

    def _opens(self, text: str) -> bool:
        try:
            header = self._parse_header(text[-MAX_HEADER:]) if "{" in text else None
        except Error as error:
            raise self._lines.error(str(error)) from None
        if header:
            self._lines.found_tensor()
            self._open = Entry(header, self._lines.number, self._warming_up)
            self._broken, self._warming_up = "", False
            self._entries.append(self._open)
        return header is not None

    def _continues(self, line: str) -> bool:
        """Take the line as more of what is broken, or give that up if something else starts."""
        text = undecorated(line)
        fits = len(self._broken) + len(line) < MAX_HEADER
        if entry := self._open:
            joined = self._broken + text
            if _FOUR_DECIMALS.fullmatch(joined) and (row := _ROW.fullmatch(joined)):
                self._broken = ""
                self._add_row(entry, row[1])
                return True
            if fits and _ROW_PART.fullmatch(text):
                self._broken = joined
                return True
            if not any(start.search(text) for start in (_ROW_OPENING, _SUM, MARKER)):
                return True
            entry.unread = entry.unread or self._broken_at
        elif fits and not MARKER.search(text) and not text.startswith("["):
            # The space that a line was wrapped at is lost, and matters only in "name (view)".
            self._broken += f" {text}" if text.startswith("(") else text
            self._opens(self._broken)
            return True
        else:
            self._lines.note("a header cannot be read, so its tensor is left out", self._broken_at)
        self._broken = ""
        return False

    def _add_row(self, entry: Entry, text: str) -> None:
        cells = text.replace("...,", "").replace(",", " ").split()
        entry.values.extend(map(number if "(" in text else float, cells))
        if not entry.rows:
            self._edge = len(cells) // 2 if "..." in text else self._edge
            entry.width, entry.edge = len(cells), self._edge
        elif len(cells) != entry.width and not entry.damage:
            entry.damage = f"line {self._lines.number} has {len(cells)} values, not {entry.width}"
        entry.rows += 1
