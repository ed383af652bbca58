"""Hands out a running program's evaluations as they finish, and keeps the program in step."""

import contextlib
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ggnb._capture.launch import GRACE, handling
from ggnb._capture.live import LiveRecording
from ggnb._capture.pace import Pace, State
from ggnb._capture.record import record
from ggnb._capture.record_options import PREFIX
from ggnb._capture.take import append_note
from ggnb._formats.ggtrace import space
from ggnb._formats.ggtrace.records import START, Header
from ggnb._formats.guard import PathLike

# How far the program may run ahead. Judging is the slower, so any lead keeps it busy, and a short
# one leaves little to do after Ctrl-C.
_LEAD_BYTES, _LEAD_EVALUATIONS = 2**24, 8
_POLL = 0.01  # seconds
# An evaluation whose process has died never ends. It is taken as it is once later ones have begun
# and the file has stood still for this many seconds.
_PATIENCE = 10.0


class Follower:
    """Iterating gives the numbers of a recording's evaluations, until its program has ended."""

    def __init__(self, recording: LiveRecording) -> None:
        self.recording = recording
        # Other work for while no evaluation is ready. It says whether there was any.
        self.meanwhile: Callable[[], bool] = lambda: False
        self._walked, self._grown_at = START.size, time.monotonic()
        self._ends: dict[int, int] = {}  # of the finished evaluations, by their offsets

    def __iter__(self) -> Iterator[int]:
        file, number = self.recording.about, 0
        while True:
            ended = not self.recording.running
            self._take_in()
            if number < file.count:
                start = file.reader.evaluation(number, file.count)
                stuck = number + 1 < file.count and time.monotonic() > self._grown_at + _PATIENCE
                if start.offset in self._ends or ended or stuck:
                    file.forget_before(number)
                    self._reach(number, start, self._ends.pop(start.offset, start.end))
                    yield number
                    number += 1
                    continue
            elif ended:
                return
            self._reach(number, None, file.reader.end)
            if not self.meanwhile():
                self.recording.wait(_POLL)

    def _take_in(self) -> None:
        reader = self.recording.wait(0).about.reader
        for header in filter(None, reader.walk(self._walked)):
            self._see(header)
        if reader.end > self._walked:
            self._walked, self._grown_at = reader.end, time.monotonic()

    def _see(self, header: Header) -> None:
        if header.kind == b"DONE":
            self._ends[header.evaluation] = header.end

    def _reach(self, number: int, start: Header | None, end: int) -> None:
        """All before evaluation `number` is done with. `start` is None while that is awaited."""


class Leader(Follower):
    """Runs a command, and makes it wait for whoever iterates. To be used in a `with` block.

    Without `out`, the recording is a temporary file, whose space is given back along the way.
    The first Ctrl-C stops the program and lets the iteration finish. The second is raised.
    """

    def __init__(self, argv: list[str], out: PathLike | None, **options: Any) -> None:
        self.interrupted = False
        self._was_busy = self._kept = False
        with contextlib.ExitStack() as stack:
            self._folder = Path(tempfile.mkdtemp(prefix="ggnb-"))
            stack.callback(self._tidy)
            self._pace = Pace(self._folder / "pace", State(_LEAD_BYTES, _LEAD_EVALUATIONS))
            stack.callback(self._pace.close)
            env = {f"{PREFIX}PACE": str(self._pace.path)}
            if out is None:
                env[f"{PREFIX}REACH"] = str(space.REACH)
            path = self._folder / "run.ggtrace" if out is None else out
            super().__init__(record(argv, out=path, wait=False, env=env, **options))
            self._program = self.recording.about.program
            self.space = space.Space(self.recording) if out is None else None
            stack.callback(self.end)
            numbers = [signal.SIGINT]
            if options.get("output", "capture") != "capture":
                numbers += [signal.SIGTERM, signal.SIGHUP]
            stack.enter_context(handling(numbers, self._interrupt))
            self._stack = stack.pop_all()

    def __enter__(self) -> "Leader":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def keep(self) -> None:
        """Give no more space back, and leave the file where it is."""
        self._kept = True

    def end(self) -> None:
        """Kill the program if it still runs."""
        self._pace.set(closed=True)
        if self.recording.running:
            self._program.kill()
        self.recording.refresh()

    def was_idle(self) -> bool:
        """Whether the program wanted no evaluation, from the interruption until its end."""
        return not self._was_busy and not self._pace.is_busy()

    def notes(self) -> list[str]:
        """What a reader of the report must know."""
        notes, released = [], self.recording.about.ending.released
        if self._kept and self.recording:
            gone = f", from evaluation {released} on" if released else ""
            notes.append(f"The recording is kept in {self.recording.path}{gone}.")
        if self.space and not self.space.has_holes:
            notes.append(
                "The temporary file grew with the run, because its file system cannot punch holes. "
                "TMPDIR chooses another."
            )
        return notes

    def _see(self, header: Header) -> None:
        super()._see(header)
        if self.space:
            self.space.note(header)

    def _reach(self, number: int, start: Header | None, end: int) -> None:
        self._pace.set(most_bytes=end + _LEAD_BYTES, most_evaluations=number + _LEAD_EVALUATIONS)
        if not self.recording.running:
            self._pace.set(closed=True)  # to any child that outlives it
        if start and self.space and not self._kept and self.space.is_due(start):
            self._pace.set(
                resume=start.offset, resume_number=number, resume_last_note=start.last_note
            )
            self.space.release_before(start, number)

    def _interrupt(self, *_: Any) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        self.interrupted = True
        self._program.asked = True
        self._was_busy = self._pace.is_busy()
        threading.Thread(target=self._stop, name="ggnb stop", daemon=True).start()

    def _stop(self) -> None:
        self._pace.set(closed=True)
        with contextlib.suppress(OSError):  # the terminal may have gone
            message = "ggnb: judging what is left. Interrupt again for the report at once."
            print(f"\n{message}", file=sys.stderr)
        self._program.stop(grace=GRACE)

    def _tidy(self) -> None:
        if not self._kept or not self.space or not self.recording:
            shutil.rmtree(self._folder, ignore_errors=True)
        elif released := self.recording.about.released:
            with self.recording.path.open("r+b") as file:
                append_note(file, self.recording.path.name, released)
