"""The evaluations of a recording or a log. Each becomes a Trace only when it is asked for."""

import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol, overload

from ggnb._base.errors import Error
from ggnb._core.trace import Trace


class Source(Protocol):
    """What is known without building a Trace."""

    title: str

    def warmup(self, number: int) -> bool: ...

    def holds(self, number: int) -> bool:
        """False if the evaluation's space was given back."""

    def notes(self) -> list[str]:
        """What a reader must know of the evaluations as a whole."""


class _NoSuchEvaluation(Error, IndexError):
    pass


class Evaluations(Sequence[Trace]):
    about: Source

    @abstractmethod
    def _trace(self, number: int) -> Trace: ...

    def first(self) -> Trace:
        """The first evaluation that is not a warm-up, or the last if the program got no further."""
        held = filter(self.about.holds, range(len(self)))
        return self[next((n for n in held if not self.about.warmup(n)), -1)]

    def __iter__(self) -> Iterator[Trace]:
        return map(self._trace, range(len(self)))

    @overload
    def __getitem__(self, key: int) -> Trace: ...
    @overload
    def __getitem__(self, key: slice) -> list[Trace]: ...
    def __getitem__(self, key: int | slice) -> Trace | list[Trace]:
        if isinstance(key, slice):
            return [self._trace(number) for number in range(len(self))[key]]
        try:
            number = range(len(self))[operator.index(key)]
        except TypeError:
            hint = f" For a tensor, use recording.first()[{key!r}]." if isinstance(key, str) else ""
            raise Error(f"An evaluation is chosen by number, but got {key!r}.{hint}") from None
        except IndexError:
            held = f"evaluations 0 to {len(self) - 1}, not {key}" if self else "no evaluation"
            raise _NoSuchEvaluation(f"{self.about.title} holds {held}.") from None
        return self._trace(number)


def is_warmup(traces: Sequence[Trace], number: int) -> bool:
    return traces.about.warmup(number) if isinstance(traces, Evaluations) else traces[number].warmup
