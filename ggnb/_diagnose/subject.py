"""What a diagnosis is asked about, as the traces to go through."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ggnb._core import Error, Gap, Graph, Tensor, Trace, Value, label_of
from ggnb._core.evaluations import Evaluations, is_warmup
from ggnb._formats.ggtrace import Recording
from ggnb._formats.load import load


@dataclass(frozen=True)
class Subject:
    """The traces at `numbers` of `source`, in order. Each is built when it is reached."""

    source: Sequence[Trace]
    numbers: Sequence[int]
    focus: Value | None = None  # the one tensor that was asked about

    def __iter__(self) -> Iterator[Trace]:
        return (self.source[number] for number in self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def with_warmups(self) -> Iterator[Trace]:
        """All of `source`. A warm-up that was not asked about is passed over if it is damaged."""
        asked = set(self.numbers)
        for number in range(len(self.source)):
            if number in asked:
                yield self.source[number]
                continue
            with contextlib.suppress(Error):
                yield self.source[number]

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
        if left_out := len(self.source) - len(self):
            notes.append(f"Warm-up evaluations left out: {left_out}.")
        if isinstance(self.source, Recording) and (selection := self.source.about.selection()):
            notes.append(selection)
        return list(dict.fromkeys(notes))

    @property
    def losses(self) -> list[Gap]:
        """What the source lacks by accident. `Ledger.skip` finds the same of each other trace."""
        if self.focus:
            return []
        overall = self.source.about.losses() if isinstance(self.source, Recording) else []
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
    everything = range(len(obj))
    return Subject(obj, [n for n in everything if not is_warmup(obj, n)] or everything)


def _are_traces(items: Sequence[Any]) -> bool:
    return len(items) > 0 and all(isinstance(item, Trace) for item in items)
