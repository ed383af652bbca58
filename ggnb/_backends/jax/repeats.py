"""Finds the stretches of a program that repeat, from their wiring alone."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ggnb._core import Array

# A loop must spare so many steps. Fewer compile at once, and their weights keep their own names.
_LEAST_SPARED = 16
# The rarest kind of step may come so often in one turn. Layers vary with a period of up to 8.
_MOST_ALIKE = 16
_REACH = 2  # a turn may read the results of so many turns before it

# How an operand of one turn relates to the same operand of the next.
_UNRELATED, _SAME, _SHIFTED, _OTHER = range(4)


class Loop(NamedTuple):
    """`turns` times the `period` steps from step `start` on.

    In all turns, each operand is at one distance from its step, or is there before the loop.
    """

    start: int
    period: int
    turns: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.turns

    @property
    def spared(self) -> int:
        return self.period * (self.turns - 1)


def find(kinds: Array, operands: Array, given: int) -> tuple[Loop, ...]:
    """Loops that do not overlap, in order. Those that spare the most are chosen first.

    kinds: a number for each step, equal where the same code computes them.
    operands: (steps, slots), the buffers read, or -1. The `given` ones come first, then the steps'.
    """
    found = (loop for period in _periods(kinds) for loop in _loops(kinds, operands, given, period))
    queue = sorted((-loop.spared, loop) for loop in found)
    is_free, chosen = np.ones(len(kinds), bool), []
    while queue:
        _, loop = heapq.heappop(queue)
        free = is_free[loop.start : loop.stop]
        if free.all():
            chosen.append(loop)
            free[:] = False
            continue
        for start, stop in _runs(free, loop.period + _LEAST_SPARED):
            part = Loop(loop.start + start, loop.period, (stop - start) // loop.period)
            if part.spared >= _LEAST_SPARED:
                heapq.heappush(queue, (-part.spared, part))
    return tuple(sorted(chosen))


def _periods(kinds: Array) -> list[int]:
    """The distances from a step to the next few of its kind."""
    order, found = np.argsort(kinds, kind="stable"), set()
    for ahead in range(1, _MOST_ALIKE + 1):
        first, second = order[:-ahead], order[ahead:]
        found.update(np.unique((second - first)[kinds[first] == kinds[second]]).tolist())
    return sorted(period for period in found if 2 * period <= len(kinds))


def _runs(holds: Array, least: int) -> list[tuple[int, int]]:
    """The start and stop of each stretch of at least `least` true values."""
    edges = np.flatnonzero(np.diff(holds, prepend=False, append=False)).reshape(-1, 2)
    return [(start, stop) for start, stop in edges[edges[:, 1] - edges[:, 0] >= least].tolist()]


def _loops(kinds: Array, operands: Array, given: int, period: int) -> Iterator[Loop]:
    least = max(period, _LEAST_SPARED)
    for start, stop in _runs(kinds[:-period] == kinds[period:], least):
        # From here on, steps count from `start`, and buffers by the step that makes them.
        mine, next_ = (operands[start + n : stop + n] - given - start for n in (0, period))
        places = np.arange(stop - start)[:, None]
        is_near = (mine >= -start) & (places - mine <= _REACH * period)
        is_old = np.maximum(mine, next_) < np.maximum(places - period, -start)
        cases = [mine == next_, is_near & (next_ == mine + period), is_old]
        relations = np.select(cases, [_SAME, _SHIFTED, _OTHER], _UNRELATED)
        needed = np.where(relations == _SHIFTED, -1, np.maximum(mine, next_))
        for low, high in _steady(relations, period, least):
            first = max(low, int(needed[low:high].max()) + 1)
            if (loop := Loop(start + first, period, (high - first) // period + 1)).spared >= least:
                yield loop


def _steady(relations: Array, period: int, least: int) -> list[tuple[int, int]]:
    """The longest stretches in which every operand has a relation, the same one in each turn."""
    is_related = (relations != _UNRELATED).all(1)
    changes = np.zeros_like(is_related)
    differs = (relations[period:] != relations[:-period]).any(1)
    changes[period:] = differs & is_related[period:] & is_related[:-period]
    stops = np.flatnonzero(~is_related | changes)
    # A stretch may hold a change, if it does not hold what that is a change from.
    restarts = np.maximum.accumulate(stops + 1 - period * changes[stops])
    lows, highs = np.append(0, restarts), np.append(stops, len(relations))
    is_long = highs - lows >= least
    return list(zip(lows[is_long].tolist(), highs[is_long].tolist(), strict=True))
