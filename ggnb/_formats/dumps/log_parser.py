"""The lines of an eval-callback log, as one entry for each tensor."""

import functools
import math
import re
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from ggnb._core.layout import Layout
from ggnb._formats.dumps.lines import Lines, undecorated
from ggnb._formats.dumps.outline import NUMBER, UNSTATED, layout_of, number, own_name

TORCH_OP = "MODULE"

_MAX_HEADER = 1024
_NE = r"\{(\d{1,19}(?:,\s*+\d{1,19}){3})\}"
MARKER = re.compile(r"(ggml_debug|cb_eval)\w{0,32}+:")
TYPE_AND_OP = re.compile(r"\s=\s++\((\w{1,32})\)\s++(?:(\w{1,64})\(|\.\.\.\s++=)")
_SOURCES = re.compile(rf"(?:([^{{]*+(?:\{{(?!\d)[^{{]*+)*+){_NE})?,\s?(?:(.*){_NE})?\s*\}}\)")
_RESULT = re.compile(rf"\s*=\s*{_NE}")
_TORCH_SHAPE = re.compile(r"\s*\{torch\.Size\(\[(\d{1,19}(?:,\s*\d{1,19}){2,3})\]\)\}")
_ROW = re.compile(rf"\[\s*+((?:(?:\.\.\.,\s*+)?+{NUMBER},?+\s*+)*+)\],?")
_ROW_START = re.compile(r"\[(?:[-\d.,\s]++|nan|inf)*+")
_FOUR_DECIMALS = re.compile(r"\[(?:[\s,]++|-?\d++\.\d{4}(?!\d)|-?nan|-?inf|\.\.\.)*+\],?")
_SUM = re.compile(rf"sum\s=\s++({NUMBER})(?![\d,.])")
_LEVEL = re.compile(r"[IWED](?: |$)")  # --log-prefix puts one before every value
_PUNCTUATION = {"", "[", "]", "],", "...", "...,"}


class Reference(NamedTuple):
    name: str
    layout: Layout


class Header(NamedTuple):
    name: str
    op: str
    layout: Layout
    sources: tuple[Reference | None, ...]
    old: bool  # printed by `ggml_debug`, whose sum may cover only the printed values


@dataclass(slots=True)
class Entry:
    header: Header
    line: int
    values: "array[float]" = field(default_factory=lambda: array("d"))
    rows: int = 0
    width: int = 0  # of the first row
    elided: bool = False  # whether that row has an ellipsis
    sums: int = 0  # the line repeats for each index of axis 3
    sum: float | None = None
    damage: str | None = None


class Parser:
    """Lines that belong to no tensor, such as the program's other messages, are passed over."""

    def __init__(self, lines: Lines) -> None:
        self.entries: list[Entry] = []
        self._lines = lines
        self._open: Entry | None = None
        # The start of a row or header that another message, or the width of a window, broke.
        self._broken = ""
        self._broken_at = 0
        self._header_of = functools.lru_cache(2**15)(self._header_of)  # type: ignore[method-assign]

    def parse(self) -> list[Entry]:
        for line in self._lines:
            text = line.strip()
            if self._broken:
                self._continue(line)
            elif text in _PUNCTUATION:
                continue
            elif row := _ROW.fullmatch(text):
                self._row(row[1])
            else:
                self._other(line)
        self._give_up(at_end=True)
        return self.entries

    def _other(self, line: str) -> None:
        text = undecorated(line)
        if header := self._header_of(text[-_MAX_HEADER:]):
            self._lines.found_tensor()
            self._open = Entry(header, self._lines.number)
            self.entries.append(self._open)
        elif MARKER.search(text):
            self._open = None
            self._broken, self._broken_at = text, self._lines.number
        elif entry := self._open:
            if total := _SUM.search(text):
                # Without its line end or all six decimals, the number itself may be cut short.
                if (
                    line.endswith("\n")
                    or not re.search(r"\d$", text)
                    or re.search(r"\.\d{6}$", text)
                ):
                    entry.sum, entry.sums = number(total[1]), entry.sums + 1
                if entry.sums == entry.header.layout.ne[3]:
                    self._open = None
            elif (start := _row_start(text)) is not None:
                text = _LEVEL.sub("", text[start:])
                if row := _ROW.match(text):
                    self._row(row[1])
                elif part := _ROW_START.match(text):
                    self._broken, self._broken_at = part[0], self._lines.number

    def _continue(self, line: str) -> None:
        text = undecorated(line)
        if self._open:
            if _FOUR_DECIMALS.fullmatch(joined := self._broken + text) or _FOUR_DECIMALS.fullmatch(
                joined := f"{self._broken} {text}"
            ):
                if row := _ROW.fullmatch(joined):
                    self._broken = ""
                    self._row(row[1])
                    return
            elif _ROW_START.fullmatch(f"[{text}") and len(joined) < _MAX_HEADER:
                self._broken += text
                return
            ends = _row_start(text) is not None or _SUM.search(text) or MARKER.search(text)
        else:
            ends = (
                MARKER.search(text) or text in _PUNCTUATION - {""} or _row_start(text) is not None
            )
            joined = self._broken + line.rstrip("\n")
            if not ends and len(joined) < _MAX_HEADER:
                self._broken = ""
                self._other(joined)
                self._broken_at -= bool(self._broken)
                return
        if ends:
            self._give_up()
            self._other(line)

    def _give_up(self, *, at_end: bool = False) -> None:
        if not self._broken:
            return
        self._broken = ""
        if not self._open:
            cause = "is cut off" if at_end else "cannot be read"
            self._lines.note(f"a header {cause}, so its tensor is left out", self._broken_at)
        elif not at_end:
            self._open.damage = self._open.damage or f"line {self._broken_at} is no row of numbers"

    def _row(self, text: str) -> None:
        if not (entry := self._open):
            return
        cells = text.replace("...,", "").replace(",", " ").split()
        try:
            entry.values.extend(list(map(number if "(" in text else float, cells)))
        except ValueError:  # two numbers with nothing between them
            cells = []
        if not entry.rows:
            entry.width, entry.elided = len(cells), "..." in text
        if len(cells) != entry.width and not entry.damage:
            entry.damage = f"line {self._lines.number} has {len(cells)} values, not {entry.width}"
        entry.rows += 1

    def _header_of(self, text: str) -> Header | None:
        if not (middle := TYPE_AND_OP.search(text)):
            return None
        before, (type, op) = text[: middle.start()], middle.groups()
        marker = MARKER.search(before)
        name = own_name(before[marker.end() :] if marker else before.rpartition(": ")[2])
        if op is None:
            if not (shape := _TORCH_SHAPE.match(text, middle.end())):
                return None
            batch, rows, *rest = map(int, shape[1].split(","))
            layout = layout_of(self._lines, type, (math.prod(rest), rows, batch))
            return Header(name, TORCH_OP, layout, (), old=False)
        given = _SOURCES.match(text, middle.end())
        if not given or not (result := _RESULT.match(text, given.end())):
            return None
        sources = [
            ne and Reference(own_name(source), self._layout(UNSTATED, ne))
            for source, ne in (given.group(1, 2), given.group(3, 4))
        ]
        while sources and sources[-1] is None:
            sources.pop()
        old = not marker or marker[1] == "ggml_debug"
        return Header(
            name, op, self._layout(type, result[1]), tuple(s or None for s in sources), old
        )

    def _layout(self, type: str, ne: str) -> Layout:
        return layout_of(self._lines, type, [int(length) for length in ne.split(",")])


def _row_start(text: str) -> int | None:
    """Where a row of values starts, after whatever quotes or stamps the line."""
    # A row is padded to 12 columns, unlike "[12:00:01]" and the arrays that llama.cpp lists.
    found = re.search(
        r"(?<!=\s)\[(?:[IWED] )?(?=\s|-?\d{1,40}\.\d{4}\s*[,\]IWED]|\],$|-?nan|-?inf\b)", text
    )
    return found.start() if found and text[found.end() :].strip() else None
