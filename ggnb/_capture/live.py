"""A recording with the program that makes it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggnb._base.calls import explained
from ggnb._capture.launch import NothingRecorded
from ggnb._capture.mistakes import misplaced
from ggnb._capture.take import Take
from ggnb._core import printable
from ggnb._formats.ggtrace.origins import Lines
from ggnb._formats.ggtrace.recording import Recording, TraceFile

_REBUILD = (
    "Rebuild it with shared libraries: `cmake -B build -DBUILD_SHARED_LIBS=ON && "
    "cmake --build build`."
)


class LiveFile(TraceFile):
    """A file whose program this process has started, and whose libraries it may therefore use."""

    def __init__(self, recording: Recording, take: Take) -> None:
        self.take, self.program = take, take.program
        self.env, self.cwd = take.program.env, take.program.cwd
        super().__init__(recording, take.reader)

    def find_lines(self, notes: Sequence[Mapping[str, Any]]) -> Lines:
        return self.take.symbolizer.lines(notes)


class LiveRecording(Recording):
    """A Recording, with the program that makes it."""

    about: LiveFile

    def __init__(self, take: Take) -> None:
        self.path = take.path
        self.about = LiveFile(self, take)

    @property
    def running(self) -> bool:
        return not self.about.program.ended.is_set()

    @property
    def stdout(self) -> str | None:
        """What the program has printed so far; None unless its output is captured."""
        return self.about.program.text("stdout")

    @property
    def stderr(self) -> str | None:
        return self.about.program.text("stderr")

    def refresh(self) -> bool:
        ended, grown = not self.running, super().refresh()
        if ended and self.returncode is None:
            self.about.read_ending(self.about.take.last_note)
            return True
        return grown

    @explained
    def wait(self, timeout: float | None = None) -> "LiveRecording":
        """Wait until the program ends or `timeout` seconds pass, and then `refresh`."""
        ended = self.about.program.ended.wait(timeout)
        self.refresh()
        if ended and not self:
            error = NothingRecorded(f"record: nothing was recorded. {self._why_nothing()}")
            error.returncode = self.returncode
            raise error
        return self

    def stop(self) -> "LiveRecording":
        """End the program as Ctrl-C would, or by force if that does not do."""
        self.about.program.stop()
        return self.wait()

    def _why_nothing(self) -> str:
        name = self.about.program.name
        if self.about.ending.stopped:
            return f"The recorder had to stop: {self.about.ending.stopped}."
        if self.about.program.has_ggml_inside():
            return f"{name} has ggml linked in statically, where no preload reaches it. {_REBUILD}"
        if self.returncode:
            last = [line for line in (self.stderr or "").splitlines() if line.strip()][-8:]
            failure = f"{name} {self.about.ending.outcome} before it computed any graph."
            failure += printable(misplaced(self.command or ()))
            return "\n".join([failure, *(f"  {printable(line[:300])}" for line in last)])
        chosen = " that evaluations= chooses" if self.about.info["sampled"] else ""
        return (
            f"{name} computed no graph{chosen} through a shared ggml. If it does compute graphs, "
            f"its ggml is linked in statically, or is loaded with RTLD_DEEPBIND. {_REBUILD}"
        )
