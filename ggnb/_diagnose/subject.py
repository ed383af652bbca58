"""What a diagnosis is asked about, as the traces to go through."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ggnb._base.mistakes import is_whole
from ggnb._core import Error, Gap, Graph, Tensor, Trace, Value, counted, label_of
from ggnb._core.evaluations import Evaluations, is_warmup
from ggnb._formats.ggtrace.recording import Recording
from ggnb._formats.load import load


@dataclass(frozen=True)
class Subject:
    """The traces at `numbers` of `source`, in order. Each is built when it is reached."""

    source: Sequence[Trace]
    numbers: Sequence[int]
    focus: Value | None = None  # the one tensor that was asked about
    warmups: Sequence[int] = ()  # which are fed to a tool, but not asked about
    released: int = 0  # how many evaluations before these are gone from the file
    is_choice: bool = False  # whether the user left some out

    def __iter__(self) -> Iterator[Trace]:
        return (self.source[number] for number in self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def visit(self) -> Iterator[int]:
        """The numbers of the warm-ups too. Each step gives back the memory of the ones before."""
        for step, number in enumerate(sorted([*self.warmups, *self.numbers])):
            if step:
                self.forget_before(number)
            yield number

    def forget_before(self, number: int) -> None:
        """Give back the memory that reading has taken. All can be read again."""
        if isinstance(self.source, Recording):
            self.source.about.forget_before(number)

    def with_warmups(self) -> Iterator[Trace]:
        """A warm-up is passed over if it is damaged, since it was not asked about."""
        for number in self.visit():
            if number not in self.warmups:
                yield self.source[number]
                continue
            with contextlib.suppress(Error):
                yield self.source[number]

    def only(self, evaluations: int | Iterable[int]) -> "Subject":
        """The first so many, or those with these numbers."""
        if not isinstance(evaluations, Iterable) and is_whole(evaluations):
            numbers = list(self.numbers[: max(evaluations, 0)])
        elif isinstance(evaluations, Iterable) and all(map(is_whole, given := list(evaluations))):
            wanted = set(map(int, given))
            numbers = [number for number in self.numbers if number in wanted]
        else:
            raise Error(f"evaluations is a count, or a list of numbers, but got {evaluations!r}.")
        if not numbers:
            held = f"{self.numbers[0]} to {self.numbers[-1]}"
            raise Error(f"{self.title} has none of these evaluations, but {held}.")
        warmups = [number for number in self.warmups if number < numbers[-1]]
        return replace(self, numbers=numbers, warmups=warmups, is_choice=len(numbers) < len(self))

    @property
    def first(self) -> Trace:
        return self.source[self.numbers[0]]

    @property
    def title(self) -> str:
        return label_of(self.focus) if self.focus else self.first.about.title

    @property
    def notes(self) -> list[str]:
        """What a reader of the report must know of the source."""
        overall = self.source.about.notes() if isinstance(self.source, Evaluations) else []
        notes = [*overall, *self.first.about.notes]
        if self.warmups:
            notes.append(f"Warm-up evaluations left out: {len(self.warmups)}.")
        if self.is_choice:
            notes.append(f"Only {counted(len(self), 'evaluation')} judged (--evaluations).")
        if isinstance(self.source, Recording) and (selection := self.source.about.selection()):
            notes.append(selection)
        return list(dict.fromkeys(notes))

    @property
    def losses(self) -> list[Gap]:
        """What the source lacks by accident. `Ledger.skip` finds the same of each other trace."""
        if self.focus:
            return []
        overall = self.source.about.losses() if isinstance(self.source, Recording) else []
        if self.released and not self.is_choice:
            missing = f"the file has lost its first {self.released:,} evaluations"
            overall.append(Gap(missing, "diagnose had judged them. With -o, it keeps them too."))
        return [*overall, *self.first.store.losses()]


def subject_of(tool: str, obj: Any) -> Subject:
    """The traces in a Trace, a Value, a Recording, or anything that `gg.load` opens.

    A Recording's warm-ups are left out, unless the program got no further.
    """
    if isinstance(obj, Value):
        return Subject([obj.trace], [0], obj)
    if isinstance(obj, Trace):
        return Subject([obj], [0])
    if isinstance(obj, str | os.PathLike):
        trace = load(obj)
        obj = trace.about.recording or [trace]
    if not isinstance(obj, Sequence) or not (isinstance(obj, Evaluations) or _are_traces(obj)):
        hint = " Run it first, with gg.run." if isinstance(obj, Graph | Tensor) else ""
        raise Error(
            f"{tool} takes a Trace, a Recording, a Value or a path, "
            f"but got {type(obj).__name__}.{hint}"
        )
    if not len(obj):
        raise Error(f"{tool}: the recording holds no evaluation.")
    released = min(obj.about.ending.released, len(obj) - 1) if isinstance(obj, Recording) else 0
    everything = range(released, len(obj))
    warmups = {number for number in everything if is_warmup(obj, number)}
    if len(warmups) == len(everything):
        return Subject(obj, everything, released=released)
    numbers = [number for number in everything if number not in warmups]
    return Subject(obj, numbers, warmups=sorted(warmups), released=released)


def _are_traces(items: Sequence[Any]) -> bool:
    return len(items) > 0 and all(isinstance(item, Trace) for item in items)
