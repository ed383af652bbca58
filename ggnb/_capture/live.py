"""A recording with the program that makes it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ggnb._capture.launch import NothingRecorded, Program
from ggnb._capture.symbolizer import Symbolizer
from ggnb._core import Error, printable
from ggnb._formats import guard
from ggnb._formats.ggtrace.ending import signal_name
from ggnb._formats.ggtrace.origins import Lines, saved_lines
from ggnb._formats.ggtrace.reader import Reader
from ggnb._formats.ggtrace.recording import Recording, TraceFile
from ggnb._formats.ggtrace.records import Appender, as_json

_PAUSE = 0.015  # seconds without a record, after which a program may be done
_ROOM = 512  # bytes below `max_size` that are kept for the last note
_REBUILD = (
    "Rebuild it with shared libraries: `cmake -B build -DBUILD_SHARED_LIBS=ON && "
    "cmake --build build`."
)


class LiveFile(TraceFile):
    """A file whose program this process has started, and whose libraries it may therefore use."""

    def __init__(self, recording: Recording, reader: Reader, program: Program) -> None:
        self.program, self.env, self.cwd = program, program.env, program.cwd
        self.symbolizer = Symbolizer()
        super().__init__(recording, reader)

    def find_lines(self, notes: Sequence[Mapping[str, Any]]) -> Lines:
        return self.symbolizer.lines(notes)


class LiveRecording(Recording):
    """A Recording, with the program that makes it."""

    about: LiveFile

    def __init__(
        self, program: Program, draft: guard.Draft, claim: contextlib.ExitStack, max_size: float
    ) -> None:
        self.path = draft.target
        self.about = LiveFile(self, _reader_of(draft.file, draft.target.name), program)
        self._draft, self._claim, self._max_size = draft, claim.pop_all(), max_size
        self._last_note: dict[str, Any] = {}  # kept here too, in case the disk has no room for it
        program.follow(self._finish)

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
            self.about.read_ending(self._last_note)
            return True
        return grown

    def wait(self, timeout: float | None = None) -> "LiveRecording":
        """Wait until the program ends or `timeout` seconds pass, and then `refresh`."""
        if timeout is None:
            self._read_in_pauses()
        ended = self.about.program.ended.wait(timeout)
        self.refresh()
        if ended and not self:
            error = NothingRecorded(f"record: nothing was recorded. {self._why_nothing()}")
            error.returncode = self.returncode
            raise error
        return self

    def _read_in_pauses(self) -> None:
        """Until the end. A program takes a while to exit, so its last evaluation is read by then."""
        reader, size, read = self.about.reader, 0, 0
        while not self.about.program.ended.wait(_PAUSE):
            size, before = reader.size, size
            if size == before != read:
                read = size
                with contextlib.suppress(Error):
                    is_done = self.refresh() and reader.last and reader.last.kind == b"DONE"
                    if is_done and not self.about.warmup(len(self) - 1):
                        self.about.trace(len(self) - 1)

    def stop(self) -> "LiveRecording":
        """End the program as Ctrl-C would, or by force if that does not do."""
        self.about.program.stop()
        return self.wait()

    def _finish(self, code: int) -> None:
        note = {"returncode": code, "signal": signal_name(code), "asked": self.about.program.asked}
        self._last_note = note
        try:
            with self._claim:
                draft = self._draft
                self._save_lines()
                if append_note(draft.file, draft.target.name, note) and draft.path.exists():
                    draft.path.replace(draft.target)  # it was killed just before the renaming
        except Error as error:
            cause = error.__cause__.strerror if isinstance(error.__cause__, OSError) else error
            note["stopped"] = f"writing failed ({cause})"

    def _save_lines(self) -> None:
        """So that the file needs neither the program nor a symbolizer."""
        file, name = self._draft.file, self._draft.target.name
        reader = _reader_of(file, name)
        with contextlib.suppress(Error), reader.parsing("a note"):
            note = {"lines": saved_lines(self.about.symbolizer.lines(reader.notes()))}
            if note["lines"] and reader.end + len(as_json(note)) + _ROOM <= self._max_size:
                append_note(file, name, note)

    def _why_nothing(self) -> str:
        name = self.about.program.name
        if self.about.ending.stopped:
            return f"The recorder had to stop: {self.about.ending.stopped}."
        if self.about.program.has_ggml_inside():
            return f"{name} has ggml linked in statically, where no preload reaches it. {_REBUILD}"
        if self.returncode:
            last = [line for line in (self.stderr or "").splitlines() if line.strip()][-8:]
            failure = f"{name} {self.about.ending.outcome} before it computed any graph."
            return "\n".join([failure, *(f"  {printable(line[:300])}" for line in last)])
        chosen = " that evaluations= chooses" if self.about.info["sampled"] else ""
        return (
            f"{name} computed no graph{chosen} through a shared ggml. If it does compute graphs, "
            f"its ggml is linked in statically, or is loaded with RTLD_DEEPBIND. {_REBUILD}"
        )


def _reader_of(file: BinaryIO, name: str) -> Reader:
    """By its descriptor, since the recorder renames it."""
    return Reader(Path(f"/proc/self/fd/{file.fileno()}"), name)


def append_note(file: BinaryIO, name: str, note: Mapping[str, Any]) -> int:
    """Gives the number of evaluations."""
    file.seek(0)
    with contextlib.suppress(OSError):  # where a file system has no locks, do without
        os.lockf(file.fileno(), os.F_LOCK, 0)  # the program's children may still be recording
    reader = _reader_of(file, name)
    file.truncate(file.seek(reader.end))
    Appender(file, reader.last).append(b"NOTE", as_json(note))
    file.flush()  # before `reader` goes: closing any descriptor of the file gives up the lock
    return reader.count()
