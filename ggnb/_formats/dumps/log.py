"""llama.cpp's eval-callback logs of every generation, and its conversion scripts' PyTorch log."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggnb._core import LEAF, Array, Corners, Four, Tensor, Trace
from ggnb._core.text.grid import ends
from ggnb._formats.dumps.lines import Lines
from ggnb._formats.dumps.log_header import MARKER, TORCH_OP, TYPE_AND_OP, Reference
from ggnb._formats.dumps.log_parser import EDGE, Entry, Parser
from ggnb._formats.dumps.outline import Outline, Printed, own_name
from ggnb.ops import _traits as traits

_SAMPLE = 2000  # the entries that tell which generation printed a log
_BACKEND_COPY = re.compile(r"[^#]+#(.*)#\d+")  # the scheduler's copy of a tensor to a backend
_WRONG_VALUES = "before 10 May 2024, llama.cpp printed wrong values, as it did in this log"


def starts(line: str) -> bool:
    return ":" in line and bool(MARKER.search(line) or ("})" in line and TYPE_AND_OP.search(line)))


def read(lines: Lines) -> Sequence[Trace]:
    first = lines.number
    entries = Parser(lines).parse()
    if not entries:
        raise lines.error("this header cannot be read, nor can any other", first)
    bodies = any(entry.rows for entry in entries)  # people cut a log down to headers and sums
    for entry in entries:
        _check_body(entry, lines, last=entry is entries[-1], bodies=bodies)
    return Log(entries, lines)


class Log(Printed):
    """A log's evaluations."""

    def __init__(self, entries: list[Entry], lines: Lines) -> None:
        self._entries = entries
        self._starts = [*_evaluation_starts(entries), len(entries)]
        old = [e for e in entries[:_SAMPLE] if e.header.old and e.values and not e.damage]
        self._wrong = _shows_offsets(old)
        self._old_sums_are_whole = _sums_are_whole(old)
        self._ending: Callable[[Outline], None] | None = None
        notes = [*lines.notes, f"No values: {_WRONG_VALUES}."] if self._wrong else lines.notes
        super().__init__(lines.title, len(self._starts) - 1, notes)

    def end_with(self, add_nodes: Callable[[Outline], None], note: str) -> None:
        """The last evaluation goes on with nodes that the callback did not get to print."""
        self._ending = add_nodes
        self._notes.append(note)

    def warmup(self, number: int) -> bool:
        """Only a log with stderr in it tells. A warm-up has at most two tokens."""
        if self._ending and number == len(self) - 1:
            return False  # whatever it was for, it is the one to judge
        entry = self._entries[self._starts[number]]
        return entry.after_warm_up_message and entry.header.layout.ne[1] <= 2

    def _build(self, number: int) -> tuple[Outline, list[str]]:
        outline = Outline("a log", "prints only corners and sums")
        known: dict[tuple[str, Four], list[Tensor]] = {}

        def source(reference: Reference, back: int) -> Tensor:
            name, layout = reference
            copy = _BACKEND_COPY.fullmatch(name)
            key = own_name(copy[1]) if copy else name, layout.ne
            if key not in known:
                known[key] = [outline.leaf(key[0], layout)]
                outline.reasons[known[key][0]] = "the log only names it"
            return known[key][-min(back, len(known[key]))]

        used: set[Tensor | None] = set()
        for entry in self._entries[self._starts[number] : self._starts[number + 1]]:
            name, op, layout, references, _ = entry.header
            key = name, layout.ne
            if op in traits.COPY and [r.name for r in references[1:] if r] == [name]:
                references = references[:1]  # a cast, which is its own destination
            src = [reference and source(reference, 1) for reference in references]
            # Two nameless operands of one shape are the last two such nodes.
            if len(src) == 2 and (first := references[0]) and src[0] is src[1]:
                src[0] = src[0] if (earlier := source(first, 2)) in used else earlier
            used.update(src)
            is_leaf = op == LEAF and not src
            tensor = outline.leaf(name, layout) if is_leaf else outline.node(name, op, layout, src)
            known.setdefault(key, []).append(tensor)
            self._add_values(outline, tensor, entry)
        if self._ending and number == len(self) - 1:
            self._ending(outline)
        return outline, self._later_nan(number)

    def _add_values(self, outline: Outline, tensor: Tensor, entry: Entry) -> None:
        if self._wrong:
            outline.reasons[tensor] = _WRONG_VALUES
            return
        indices = None if entry.damage else _printed_indices(entry)
        whole = self._old_sums_are_whole if entry.header.old else True
        if indices is None:
            outline.reasons[tensor] = entry.damage or "the log has no rows for it"
            if entry.sum is not None:
                none = np.arange(0)
                empty = np.empty((0, 0, 0, 0))
                outline.printed[tensor] = Corners((none, none, none, none), empty, entry.sum, whole)
            return
        values = np.array(entry.values).reshape(*map(len, indices[:3]), entry.width)
        if entry.header.op == TORCH_OP and entry.width > len(indices[3]):
            half = entry.width // 2  # the two ends of a short row overlap
            values = np.delete(values, np.s_[half : half + entry.width - len(indices[3])], 3)
        whole = True if values.size == tensor.layout.size else whole
        outline.printed[tensor] = Corners(indices, values, entry.sum, whole)

    def _later_nan(self, number: int) -> list[str]:
        """Whoever looks at one evaluation should know that the first NaN is in another."""
        if self._first_nan is None or self._first_nan < self._starts[number + 1]:
            return []
        entry = self._entries[self._first_nan]
        evaluation = int(np.searchsorted(self._starts, self._first_nan, "right")) - 1
        return [f"Evaluation {evaluation} has a NaN, in {entry.header.name} at line {entry.line}."]

    @functools.cached_property
    def _first_nan(self) -> int | None:
        return next((i for i, e in enumerate(self._entries) if math.isnan(e.sum or 0)), None)


def _check_body(entry: Entry, lines: Lines, *, last: bool, bodies: bool) -> None:
    """Note a tensor whose rows are not those that its shape calls for."""
    layout = entry.header.layout
    finished = entry.sums >= layout.ne[3]
    if not entry.rows and not entry.unread:
        unprinted = layout.type.quantised or layout.type.id < 0 or not layout.size
        if unprinted or not (bodies or (last and not finished)):
            return
    if not entry.damage and _printed_indices(entry) is None:
        entry.damage = "its rows do not fit its shape"
        if entry.unread:
            entry.damage = f"line {entry.unread} is no row of numbers"
        elif last and not finished:
            entry.damage = "the log is cut off in it"
    if entry.damage:
        if entry.sum is None and any(map(math.isnan, entry.values)):
            entry.sum = math.nan  # the rows are dropped, but not what they prove
        lines.note(f"{entry.header.name} has no values: {entry.damage}", entry.line)
    elif not finished:
        cause = "the log is cut off before" if last else "the log lacks"
        lines.note(f"{cause} the sum of {entry.header.name}", entry.line)


def _printed_indices(entry: Entry) -> tuple[Array, Array, Array, Array] | None:
    """Where the entry's values lie, if they are as many as its shape calls for."""
    shape = entry.header.layout.ne, entry.header.op == TORCH_OP
    return _indices(*shape, entry.rows, entry.width, entry.edge) if entry.rows else None


@functools.lru_cache(1024)
def _indices(ne: Four, torch: bool, rows: int, width: int, stated: int) -> Any:
    for edge in (EDGE,) if torch else (stated, max(ne)):  # some people print everything
        counts = [ne[3], *(min(n, 2 * edge) for n in ne[2::-1])]
        printed = counts[3]
        if torch:  # only the first of a batch, and always both ends of a row
            counts[1], printed = 1, 2 * min(ne[0], edge)
        if (math.prod(counts[:3]), printed) == (rows, width):
            axes = (ends(n, edge) for n in ne[1::-1])
            return np.arange(ne[3]), np.arange(1) if torch else ends(ne[2], edge), *axes
    return None


def _evaluation_starts(entries: Sequence[Entry]) -> list[int]:
    """An evaluation starts wherever the log's first nodes come again, whatever their shapes."""

    def key(entry: Entry) -> Any:
        header = entry.header
        return header.name, header.op, [source and source.name for source in header.sources]

    opening = [key(entry) for entry in entries[:3]]
    return [
        index
        for index, entry in enumerate(entries)
        if entry.header.name == opening[0][0]
        and all(key(e) == k for e, k in zip(entries[index : index + 3], opening, strict=False))
    ]


def _sums_are_whole(entries: Sequence[Entry]) -> bool | None:
    """Before September 2025 a sum covered only the printed values. Only the numbers tell."""
    verdict = None
    for entry in entries:
        count, size = len(entry.values), sum(map(abs, entry.values))
        if entry.sum is None or count >= entry.header.layout.size or not 0 < size < math.inf:
            continue
        # Each value is rounded to four decimals, and the sum was taken in f32.
        if abs(sum(entry.values) - entry.sum) > count * (5.1e-5 + size * 1.2e-7):
            return True
        verdict = False
    return verdict


def _shows_offsets(entries: Sequence[Entry]) -> bool:
    """The first version printed the first value plus each element's offset in bytes."""
    rows = [e.values for e in entries if e.header.layout.type.name == "f32" and e.width > 2]
    stepping = sum(abs(r[1] - r[0] - 4) + abs(r[2] - r[1] - 4) < 1e-3 for r in rows)
    return stepping > max(1, len(rows) / 2)
