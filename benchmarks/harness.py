"""How a job is declared, and how it is timed against its peer."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

THREADS = 2
JOBS: dict[str, "Job"] = {}

_SETTLE = 0.03  # seconds in which the other side's threads stop spinning


class Seconds(float):
    """Returned by a side of a `Pair` that times itself."""


class Pair(NamedTuple):
    """Two calls that do the same work."""

    ours: Callable[[], object]
    peer: Callable[[], object]
    note: str = ""


class Timing(NamedTuple):
    """Medians over the rounds, and the range of the rounds' own ratios."""

    ours: float
    peer: float
    ratio: float
    lowest: float
    highest: float
    note: str


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    peer: str
    target: float | None
    rounds: int
    prepare: Callable[[], contextlib.AbstractContextManager[Pair]]

    def measure(self, rounds: int | None = None) -> Timing:
        """Alternate the two sides, so that a change in the machine's load meets both."""
        with self.prepare() as pair:
            pair.ours(), pair.peer()
            times = [(_time(pair.ours), _time(pair.peer)) for _ in range(rounds or self.rounds)]
        ours, peer = (statistics.median(side) for side in zip(*times, strict=True))
        ratios = [first / second for first, second in times]
        return Timing(ours, peer, statistics.median(ratios), min(ratios), max(ratios), pair.note)


_Generator = Callable[[], Iterator[Pair]]


def job(
    name: str, title: str, *, peer: str, target: float | None, rounds: int = 9
) -> Callable[[_Generator], _Generator]:
    """Declare a generator that sets up, yields one `Pair`, and cleans up.

    target: the most that our time may be, as a multiple of the peer's; None only reports it.
    """

    def declare(prepare: _Generator) -> _Generator:
        JOBS[name] = Job(name, title, peer, target, rounds, contextlib.contextmanager(prepare))
        return prepare

    return declare


def _time(call: Callable[[], object]) -> float:
    gc.collect()
    time.sleep(_SETTLE)
    start = time.perf_counter()
    result = call()
    elapsed = time.perf_counter() - start
    return float(result) if isinstance(result, Seconds) else elapsed
