"""What could not be judged, in memory that does not grow with the run."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, overload

_NAMED = 10_000  # entries; several evaluations of a large model, and a megabyte of JSON
_OTHERS = "other tensors"


class Unchecked(NamedTuple):
    """A node that could not be judged."""

    node: str
    op: str
    reason: str


class Tally(Sequence[Unchecked]):
    """A list whose first entries have their names. The rest are only counted, by op and reason."""

    def __init__(self, entries: Iterable[Unchecked] = ()) -> None:
        self.named: list[Unchecked] = []
        self.rest: Counter[Unchecked] = Counter()
        self.extend(entries)

    def append(self, entry: Unchecked, count: int = 1) -> None:
        if count == 1 and len(self.named) < _NAMED:
            self.named.append(entry)
        else:
            self.rest[entry._replace(node=_OTHERS)] += count

    def extend(self, entries: Iterable[Unchecked]) -> None:
        for entry, count in tallied(entries):
            self.append(entry, count)

    def copy(self) -> Sequence[Unchecked]:
        """A plain list, if it is short enough."""
        return Tally(self) if self.rest else list(self.named)

    def __copy__(self) -> "Tally":
        return Tally(self)

    def __len__(self) -> int:
        return len(self.named) + self.rest.total()

    def __iter__(self) -> Iterator[Unchecked]:
        return itertools.chain(self.named, self.rest.elements())

    @overload
    def __getitem__(self, key: int) -> Unchecked: ...
    @overload
    def __getitem__(self, key: slice) -> list[Unchecked]: ...
    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return [self[place] for place in range(len(self))[key]]
        place = range(len(self))[key]
        if place < len(self.named):
            return self.named[place]
        ends = itertools.accumulate(self.rest.values())
        place -= len(self.named)
        return next(entry for entry, end in zip(self.rest, ends, strict=True) if place < end)


def tallied(entries: Iterable[Unchecked]) -> Iterator[tuple[Unchecked, int]]:
    """Each entry, with how many it stands for."""
    if not isinstance(entries, Tally):
        return ((entry, 1) for entry in entries)
    return itertools.chain(tallied(entries.named), entries.rest.items())


def by_reason(entries: Iterable[Unchecked]) -> Counter[Unchecked]:
    """The first entry with each reason, and how many have that reason."""
    first: dict[str, Unchecked] = {}
    counts: Counter[Unchecked] = Counter()
    for entry, count in tallied(entries):
        counts[first.setdefault(entry.reason, entry)] += count
    return counts
