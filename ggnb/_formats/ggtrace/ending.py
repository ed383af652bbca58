"""Why a recording, or one of its evaluations, ends where it does."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ggnb._core import Gap, Graph
from ggnb._formats.ggtrace.plain import expect, natural, text

_ASKED_TO_STOP = ("SIGINT", "SIGTERM", "SIGHUP", "SIGPIPE")
_SIZE_LIMIT = "the size limit was reached"  # the format's value of "stopped" for `max_size`


class Interruption(NamedTuple):
    """An evaluation did not finish. One of `nodes` was running; there may be none."""

    nodes: tuple[int, ...]
    cause: str
    crashed: bool  # False if the program was asked to stop, or only its recording ended
    intended: bool = False  # by its user, with Ctrl-C or `max_size`, or by the program itself

    def describe(self, graph: Graph) -> str:
        labels = [
            graph.index.label(graph.nodes[index]) for index in self.nodes[:1] + self.nodes[-1:]
        ]
        if not labels:
            return f"{self.cause} after the last node that is kept"
        if len(self.nodes) == 1:
            return f"{self.cause} while {labels[0]} was running"
        return f"{self.cause} while one of the nodes from {labels[0]} to {labels[1]} was running"


def cut_short(cause: str) -> Gap:
    remedy = "Record a run that comes to its end, or ask about one whole evaluation (--evaluation)."
    return Gap(f"the recording is cut short, because {cause}", remedy)


class Ending(NamedTuple):
    """What the NOTE records say."""

    returncode: int | None = None
    signal: str | None = None
    asked: bool = False  # whether its user told it to stop
    stopped: str | None = None  # why the recorder gave up before the program ended
    caught: int | None = None  # the evaluation whose values the flight recorder kept
    released: int = 0  # the evaluations before this one are gone from the file
    spared: tuple[int, ...] = ()  # but for these

    @staticmethod
    def of(notes: Iterable[Mapping[str, Any]]) -> "Ending":
        readers: dict[str, Any] = {
            "returncode": lambda value: expect(value, int),
            "signal": text,
            "asked": bool,
            "stopped": text,
            "caught": natural,
            "released": natural,
            "spared": lambda numbers: tuple(map(natural, numbers)),
        }
        said = {key: value for note in notes for key, value in note.items() if value is not None}
        return Ending(**{key: read(said[key]) for key, read in readers.items() if key in said})

    def is_released(self, number: int) -> bool:
        return number < self.released and number not in self.spared

    @property
    def at_size_limit(self) -> bool:
        return self.stopped == _SIZE_LIMIT

    @property
    def on_request(self) -> bool:
        """Whether the program ended because it was told to."""
        return self.asked or self.signal in _ASKED_TO_STOP

    @property
    def outcome(self) -> str:
        """Completes "The program …"."""
        if self.signal:
            verb = "stopped" if self.signal in _ASKED_TO_STOP else "killed"
            return f"was {verb} by {self.signal}"
        return f"exited with status {self.returncode}"

    def interruption(self, nodes: tuple[int, ...], status: int | None) -> Interruption:
        """For an evaluation that ggml ended with `status`, or that never ended."""
        if status is not None:
            cause = f"ggml failed with status {status}" if status < 0 else "the program aborted it"
            return Interruption(nodes, cause, crashed=status < 0, intended=status > 0)
        if self.stopped:
            return Interruption(nodes, self.stopped, crashed=False, intended=self.at_size_limit)
        if self.returncode is None:
            return Interruption(nodes, "the file ends", crashed=False)
        crashed = self.returncode != 0 and not self.on_request
        return Interruption(nodes, f"the program {self.outcome}", crashed, self.on_request)
