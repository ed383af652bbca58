"""The evaluations of a recording or a log. Each becomes a Trace only when it is asked for."""

import numbers
import operator
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, overload

from ggnb._base.errors import Error
from ggnb._base.mistakes import lacks
from ggnb._core import absent
from ggnb._core.trace import Trace
from ggnb._core.value import Value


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

    def _samples(self) -> Iterable[int]:
        """The numbers of evaluations that have every graph among them."""
        return filter(self.about.holds, range(len(self)))

    def __contains__(self, key: object) -> bool:
        """Whether it has that Trace, or any evaluation has a tensor of that name."""
        if isinstance(key, str):
            return any(key in self._trace(number) for number in self._samples())
        if isinstance(key, numbers.Integral):
            return 0 <= int(key) < len(self)
        trace = key.trace if isinstance(key, Value) else key
        return isinstance(trace, Trace) and trace.about.recording is self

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


lacks(Evaluations, absent.OF_RECORDING)


def is_warmup(traces: Sequence[Trace], number: int) -> bool:
    return traces.about.warmup(number) if isinstance(traces, Evaluations) else traces[number].warmup
