"""The lines that ggml's Vulkan backend prints when it is built with GGML_VULKAN_CHECK_RESULTS."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ggnb._core import Error, Four, Layout
from ggnb._core.layout import four
from ggnb._formats.dumps.lines import MAX_WORDS, Lines, Statement, statements
from ggnb._formats.dumps.outline import NOT_FINITE, dense_layout, number, own_name

COLUMNS = 10  # of a table of values, which also has as many rows

_PASSES_KEPT = 2**12  # a few evaluations; a run that passes prints millions
_FLOAT = rf"-?(?:\d++(?:\.\d*+)?+(?:e[-+]\d++)?+|{NOT_FINITE})"
_OP = r"(?P<op>[A-Z][A-Z\d_]{0,63})"
_INDEX = r"\s*+".join(rf"i{axis}=(?P<i{axis}>-?\d{{1,19}})" for axis in (3, 2, 1, 0))
_BOTH = rf"result=(?P<result>{_FLOAT})\s*+correct=(?P<correct>{_FLOAT})"
_BACKEND = r"(?:(?:tensor->)?backend[=:]\s*+\d++\s*+)?"  # until mid-2024
_LAYOUT = "".join(
    rf"ne{n}=(?P<ne{n}>\d{{1,19}})\s*+nb{n}=(?P<nb{n}>\d{{1,20}})\s*+" for n in range(4)
)
_TYPED = rf"{_BACKEND}(?:tensor->type:\s*+|type=)(?P<type>\w{{1,32}}?)\s*+{_BACKEND}{_LAYOUT}"
_OFFSET = r"offset=(?P<offset>\d{1,20})"
_POINTER = r"(?:0x)?[\dA-Fa-f]{1,16}\s*+"

_FAILURE = re.compile(r"ERROR:\s*+(?:avg_err=|Invalid\s++value\s++in\s++[A-Z][A-Z\d_]*+\s++i3=)")
# The start of each kind of line, and the whole of it.
_FORMS = {
    "average": (
        r"(?:ERROR|TENSOR\sCHECK):\s*+avg_err=",
        rf"(?P<word>[A-Z\s]++):\s*+avg_err=(?P<average>{_FLOAT})\s*+in\s*+{_OP}"
        r"\s*+\(check\s*+(?P<check>\d{1,19})\)",
    ),
    "invalid": (
        r"ERROR:\s*+Invalid\s++value\s++in\s++[A-Z]",
        rf"ERROR:\s*+Invalid\s*+value\s*+in\s*+{_OP}\s*+{_INDEX}\s*+{_BOTH}\s*+avg_err={_FLOAT}",
    ),
    "operand": (
        r"TENSOR\sCHECK\s(?:src\d|tensor_clone)\s\(",
        rf"TENSOR\sCHECK\s\w++\s\(.{{0,128}}\):\s*+{_OP}",
    ),
    "node": (
        rf"tensor={_POINTER}tensor->name=",
        rf"tensor={_POINTER}tensor->name=(?P<name>.{{0,128}}?)\s*+{_TYPED}{_OFFSET}",
    ),
    "source": (
        rf"(?<!\w)src\d={_POINTER}",
        rf"src(?P<slot>\d)={_POINTER}(?:src\d->name=(?P<name>.{{0,128}}?)\s*+)?"
        rf"op={_OP}\s*+{_TYPED}{_OFFSET}",
    ),
    "first": (r"First\s++error:\s*+result=", rf"First\s++error:\s*+{_BOTH}\s*+{_INDEX}"),
    "missing": (r"Missing\svk_check_results\sOP:", rf"Missing\svk_check_results\sOP:\s*+{_OP}"),
    "table": (r"(?<!\w)(?:Result|Correct):$", r"(?P<side>\w++):"),
    "columns": (rf"(?<!\S)(?:\d{{1,19}}\s++){{{COLUMNS - 1}}}\d{{1,19}}$", r"(?P<first>\d++)"),
    "row": (
        rf"(?<!\S)\d{{1,19}}:(?:\s++-?(?:\d++\.\d\d|{NOT_FINITE}))++$",
        r"(?P<row>\d++):(?P<cells>.*)",
    ),
    "origin": (r"(?<!\w)[A-Z][A-Z\d_]{0,63}\sgpu=[01]", _OP),
}
_START = re.compile("|".join(f"(?P<{kind}>{start})" for kind, (start, _) in _FORMS.items()))
_WHOLE = {kind: re.compile(whole) for kind, (_, whole) in _FORMS.items()}
_PASSED = re.compile(rf"\sop={_OP}\s++{_BACKEND}avg_err=(?P<average>{_FLOAT})")
_COUNTED = re.compile(r".*(?<!\S)\d{1,19}(?:\s(?P<name>.{0,128}))?$")  # after any prefix
_AVERAGE_START = re.compile(rf"ERROR:\s*+avg_err=(?P<average>{_FLOAT})\s++in\s++{_OP}\s")
_INVALID_START = re.compile(rf"ERROR:\s*+Invalid\s++value\s++in\s++{_OP}\s")


class Operand(NamedTuple):
    name: str | None  # a source's is printed only with an invalid value
    op: str
    layout: Layout


class Element(NamedTuple):
    at: Four  # in ggml's order
    result: str  # as printed
    correct: str


class Passed(NamedTuple):
    name: str
    op: str
    average: str


@dataclass
class Window:
    """A table of values: by the index on axis 0, those along axis 1."""

    first: int | None = None  # the index of its first column
    rows: dict[int, list[float]] = field(default_factory=dict)


@dataclass
class Block:
    """All that was printed of one node."""

    line: int
    failed: bool | None  # None if its first line is missing
    op: str = ""
    check: str = ""
    average: str = ""
    invalid: Element | None = None
    is_invalid: bool = False
    node: Operand | None = None
    sources: dict[int, Operand] = field(default_factory=dict)
    first_error: Element | None = None  # at -1 if no single value is far off
    windows: dict[str, Window] = field(default_factory=dict)  # "Result" and "Correct"


def is_known(text: str) -> bool:
    """Whether only this check prints such a line."""
    found = _START.search(text[:MAX_WORDS])
    is_own = found and found.lastgroup in (
        "average",
        "operand",
        "node",
        "first",
        "missing",
        "origin",
    )
    return bool(is_own or fails(text) or _PASSED.search(text) or _WHOLE["source"].search(text))


def fails(text: str) -> bool:
    return _FAILURE.search(text) is not None


def may_fail(text: str) -> bool:
    """Also for the line of a value that is far off, in case the report's first one is missing."""
    first = _WHOLE["first"].search(text)
    return fails(text) or (first is not None and first["i0"] != "-1")


class Parser:
    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self.blocks: list[Block] = []
        self.passed: deque[Passed] = deque(maxlen=_PASSES_KEPT)
        self.passes = 0
        self.worst: Passed | None = None  # of all that passed
        self.missing_op: str | None = None  # at which the check gave up
        self._block: Block | None = None
        self._window: Window | None = None
        for statement in statements(lines, _opens, _is_broken):
            self._read(statement)
        self.blocks = _distinct(self.blocks)

    def _read(self, statement: Statement) -> None:
        text = statement.text[:MAX_WORDS]
        if passed := _PASSED.search(text):
            self._pass(text[: passed.start()], passed)
            return
        if not (start := _START.search(text)) or not (kind := start.lastgroup):
            return
        found = _WHOLE[kind].match(text, start.start())
        if found is None:
            self._damaged(kind, statement)
        elif kind in ("average", "invalid", "operand", "missing"):
            self._begin(kind, found, statement.line)
        else:
            self._add(kind, found, statement.line)
            if kind in ("node", "source", "first") and not statement.ended:
                self.lines.note("the text ends here, so the last number may be cut", statement.line)

    def _pass(self, before: str, found: re.Match[str]) -> None:
        counted = _COUNTED.match(before)
        name = own_name(counted["name"] or "" if counted else before[-128:])
        self.passed.append(last := Passed(name, found["op"], found["average"]))
        self.passes, self._block, self._window = self.passes + 1, None, None
        if self.worst is None or number(last.average) > number(self.worst.average):
            self.worst = last

    def _open(self, block: Block) -> None:
        self.lines.found_tensor()
        # GGML_VULKAN_OUTPUT_TENSOR prints a node once as asked, and again if it fails.
        if self.blocks and block.check and self.blocks[-1].check == block.check:
            self.blocks[-1:] = [last for last in self.blocks[-1:] if last.failed]
        self.blocks.append(block)
        self._block, self._window = block, None

    def _begin(self, kind: str, found: re.Match[str], line: int) -> None:
        self._block = self._window = None
        if kind == "missing":
            self.missing_op = found["op"]
        elif kind == "invalid":
            self._open(Block(line, True, found["op"], invalid=_element(found), is_invalid=True))
        elif kind == "average":
            failed = found["word"] == "ERROR"
            self._open(Block(line, failed, found["op"], found["check"], found["average"]))

    def _damaged(self, kind: str, statement: Statement) -> None:
        if fails(statement.text):  # that much is known, and perhaps of which op
            start = _AVERAGE_START.search(statement.text) or _INVALID_START.search(statement.text)
            known = start.groupdict() if start else {}
            op, average = known.get("op", ""), known.get("average", "")
            self._open(Block(statement.line, True, op, "", average, is_invalid=kind == "invalid"))
        elif self._block is None:
            return
        self.lines.note("this line of Vulkan's report is cut off or damaged", statement.line)

    def _add(self, kind: str, found: re.Match[str], line: int) -> None:
        if kind == "node" and (self._block is None or self._block.node):
            self._open(Block(line, None))
        if (block := self._block) is None:
            return
        if kind == "node":
            block.node = self._operand(found, line)
        elif kind == "source":
            block.sources.setdefault(int(found["slot"]), self._operand(found, line))
        elif kind == "first":
            block.first_error = block.first_error or _element(found)
        elif kind == "origin":  # the first of these is the node's own op
            block.op, self._block, self._window = block.op or found["op"], None, None
        elif kind == "table":
            is_new = found["side"] not in block.windows
            self._window = block.windows.setdefault(found["side"], Window()) if is_new else None
        elif self._window and kind == "columns":
            self._window.first = int(found["first"])
        elif self._window and len(self._window.rows) < COLUMNS:
            self._window.rows[int(found["row"])] = list(map(number, found["cells"].split()))

    def _operand(self, found: re.Match[str], line: int) -> Operand:
        ne, nb = (four([int(found[f"{what}{n}"]) for n in range(4)]) for what in ("ne", "nb"))
        try:
            layout = dense_layout(found["type"], ne)._replace(nb=nb, offset=int(found["offset"]))
            layout.check("the tensor")
        except Error as error:
            raise self.lines.error(str(error), line) from None
        name = None if found["name"] is None else own_name(found["name"])
        return Operand(name, found.groupdict().get("op", ""), layout)


def _distinct(blocks: Sequence[Block]) -> list[Block]:
    """People paste a report twice, and quote its first line in their own words."""
    whole = {(b.failed, b.op, b.check, b.average, b.invalid, b.node): b for b in blocks[::-1]}
    told = {(b.op, b.is_invalid) for b in blocks if b.node and b.failed}
    kept = (b for b in whole.values() if b.node or (b.op, b.is_invalid) not in told)
    return sorted(kept, key=lambda block: block.line)


def _element(found: re.Match[str]) -> Element:
    at = four([int(found[f"i{axis}"]) for axis in range(4)])
    return Element(at, found["result"], found["correct"])


def _opens(text: str) -> object:
    return _PASSED.search(text) or _START.search(text[:MAX_WORDS])


def _is_broken(text: str, _: str) -> bool:
    start = _START.search(text[:MAX_WORDS])
    return bool(
        start and start.lastgroup and not _WHOLE[start.lastgroup].match(text, start.start())
    )
