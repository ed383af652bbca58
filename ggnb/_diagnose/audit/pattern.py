"""Where in a result the wrong elements lie: which rows, heads, blocks and lanes."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ggnb._base.words import plural, ranges, runs
from ggnb._core import Array, Layout, counted
from ggnb._diagnose.audit.axes import noun
from ggnb._diagnose.pieces import Piece
from ggnb._diagnose.wording import place

_DENSE = 0.5  # of a region that must be wrong. In the rest, the error may be within the limit.
_NEARLY_ALL = 0.9
_CHANCE = 1e-3  # the most that a pattern may have of being an accident
_LONGEST_PERIOD = 512
_STEPS = (256, 128, 64, 32, 16, 8, 4)  # of kernels' loops and tiles
_LISTED = 6  # runs of indices
_MOST_ROWS = 256
_MOST_PLACES = 2**22  # of wrong elements that are kept


class Extent(Enum):
    ELEMENT = auto()
    PART = auto()
    SCATTERED = auto()
    ALL = auto()


class Pattern(NamedTuple):
    extent: Extent
    wrong: int
    size: int
    region: str = ""  # completes "is wrong in", for a PART
    detail: str = ""  # says the same in a kernel's terms: "the last 16 columns"
    shape: Hashable = None  # is equal for the same part of results of other sizes
    rows: Sequence[int] = ()  # that have a wrong element, counted through all axes, if few do


class _Along(NamedTuple):
    words: str
    shape: Hashable


def pattern_of(op: str, layout: Layout, masks: Iterable[tuple[Piece, Array]]) -> Pattern:
    """`masks` has the wrong elements of each piece of the result."""
    shape = layout.ne[::-1]
    hit, kept, wrong = [np.zeros(n, bool) for n in shape], [], 0
    for piece, mask in masks:
        found = [at + start for at, start in zip(np.nonzero(mask), piece.start[::-1], strict=True)]
        if piece.rows is not None:
            found[2] = piece.rows[found[2]]
        for marks, at in zip(hit, found, strict=True):
            marks[at] = True
        wrong += len(found[0])
        if wrong <= _MOST_PLACES:
            kept.append(np.ravel_multi_index(tuple(found), shape))
    flat = np.sort(np.concatenate(kept)) if wrong <= _MOST_PLACES else None
    rows = [] if flat is None else np.unique(flat // layout.ne[0]).tolist()
    return _pattern(op, layout, hit, wrong, flat)._replace(rows=rows * (len(rows) <= _MOST_ROWS))


def _pattern(op: str, layout: Layout, hit: list[Array], wrong: int, flat: Array | None) -> Pattern:
    shape, size = layout.ne[::-1], layout.size
    if wrong == 1 < size:
        return Pattern(Extent.ELEMENT, wrong, size)
    # In a few places of a long axis, the error is within the limit by chance.
    sets = [np.flatnonzero(marks | _is_whole(marks)) for marks in hit]
    box = math.prod(map(len, sets))
    if not wrong or wrong >= _NEARLY_ALL * size:
        return Pattern(Extent.ALL, wrong, size)
    alongs = {3 - a: _along(at, shape[a], noun(op, 3 - a)) for a, at in enumerate(sets)}
    told = {axis: along for axis, along in sorted(alongs.items()) if along}
    if wrong > _DENSE * box and box < size and told:
        return _part(layout, sets, wrong, told)
    if flat is not None and (along := _in_order(flat, layout)):
        return Pattern(Extent.PART, wrong, size, along.words, shape=along.shape)
    if told:
        return _part(layout, sets, wrong, told)._replace(region=f"{wrong:,} elements")
    return Pattern(Extent.ALL if wrong > _DENSE * size else Extent.SCATTERED, wrong, size)


def _is_whole(marks: Array) -> bool:
    gaps = np.flatnonzero(~marks)
    is_spread = len(gaps) > 2 and len(set(np.diff(gaps).tolist())) > 2
    return bool(is_spread and marks.mean() >= _NEARLY_ALL)


def _part(layout: Layout, sets: list[Array], wrong: int, told: dict[int, _Along]) -> Pattern:
    words = " in ".join(along.words for along in told.values())
    shape = tuple((axis, along.shape) for axis, along in told.items())
    if any(at[-1] - at[0] >= len(at) for at in sets):
        return Pattern(Extent.PART, wrong, layout.size, words, shape=shape)
    spans = [_span(at[0], at[-1] + 1, n) for at, n in zip(sets, layout.ne[::-1], strict=True)]
    is_row = math.prod(map(len, sets)) == len(sets[3]) == layout.ne[0]
    region = f"one {'row' if is_row else 'region'}, {place(spans, layout.ne)}"
    is_plain = is_row and layout.ne[2:] == (1, 1)
    return Pattern(Extent.PART, wrong, layout.size, region, "" if is_plain else words, shape)


def _span(start: int, stop: int, length: int) -> str:
    if stop - start == 1:
        return str(start)
    return ":" if stop - start == length else f"{start}:{stop}"


def _in_order(flat: Array, layout: Layout) -> _Along | None:
    """Kernels also count rows, or elements, straight through the other axes."""
    rows, length = np.unique(flat // layout.ne[0]), layout.ne[0]
    options = [(flat, layout.size, "element")]
    if len(flat) > _DENSE * len(rows) * length:
        options.insert(0, (rows, layout.size // length, "row"))
    for at, count, name in options:
        if along := _along(at, count, name):
            return _Along(f"{along.words}, counted through all axes", (name, along.shape))
    return None


def _along(at: Array, length: int, name: str) -> _Along | None:
    """What these indices have in common, unless they are all, or seem a random choice."""
    if len(at) == length:
        return None
    return next(_descriptions(at, length, name), None)


def _descriptions(at: Array, length: int, name: str) -> Iterator[_Along]:
    first, stop = int(at[0]), int(at[-1]) + 1
    if len(at) >= _NEARLY_ALL * (stop - first) and stop - first < length:
        yield _run(first, stop, length, name)
    for period in range(2, min(length // 2, _LONGEST_PERIOD) + 1):
        lanes = np.unique(at % period)
        possible = int(((length - 1 - lanes) // period + 1).sum())
        chance = (possible / length) ** (len(at) - len(lanes))
        is_exact = len(at) == possible > 2 * len(lanes) and possible < _NEARLY_ALL * length
        if is_exact or (len(at) >= _NEARLY_ALL * possible and chance < _CHANCE):
            which = f"{plural('lane', len(lanes))} {ranges(lanes.tolist())}"
            yield _Along(f"{which} of every {period} {name}s", (period, *lanes.tolist()))
    for step in _STEPS:
        blocks = np.unique(at // step)
        if len(at) == len(blocks) * step:
            which = f"{plural('block', len(blocks))} {ranges(blocks.tolist())}"
            yield _Along(f"{which} (of {step} {name}s each)", ("blocks", step))
    if np.count_nonzero(np.diff(at) > 1) < _LISTED and len(at) < _NEARLY_ALL * length:
        found = runs(at.tolist())
        yield _Along(f"{name}s {ranges(at.tolist())}", tuple(found))


def _run(first: int, stop: int, length: int, name: str) -> _Along:
    count = stop - first
    if stop == length:
        if count == 1:
            return _Along(f"{name} {first} (the last)", "end")
        words = f"the last {counted(count, name)}"
        if step := next((s for s in reversed(_STEPS) if length % s == count and first), None):
            return _Along(f"{words} (past the last multiple of {step})", "end")
        return _Along(f"{words} (from {first} on)", "end")
    if not first:
        return _Along(f"{name} 0" if count == 1 else f"the first {counted(count, name)}", "start")
    if count == 1:
        return _Along(f"{name} {first}", first)
    words = f"{name}s {ranges(range(first, stop))}"
    if count in _STEPS and first % count == 0:
        words += f" (block {first // count}, in blocks of {count})"
    return _Along(words, (first, stop))
