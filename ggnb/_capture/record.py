"""`gg.record`: run any ggml program, unmodified, and keep its graphs and tensors."""

import contextlib
import gc
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ggnb._capture import record_options
from ggnb._capture.launch import GRACE, OUTPUTS, Program, library
from ggnb._capture.symbolizer import Symbolizer
from ggnb._core import Error, printable
from ggnb._formats import guard
from ggnb._formats.ggtrace import Recording
from ggnb._formats.ggtrace.ending import signal_name
from ggnb._formats.ggtrace.origins import Lines, saved_lines
from ggnb._formats.ggtrace.reader import Reader
from ggnb._formats.ggtrace.recording import TraceFile
from ggnb._formats.ggtrace.records import Appender, as_json
from ggnb._formats.guard import PathLike

_LARGE = 2**28
_ROOM = 512  # bytes below `max_size` that are kept for the last note
_REBUILD = (
    "Rebuild it with shared libraries: `cmake -B build -DBUILD_SHARED_LIBS=ON && "
    "cmake --build build`."
)


def record(
    command: str | Sequence[Any],
    *,
    out: PathLike = "run.ggtrace",
    keep: str | Iterable[str] | None = None,
    layers: int | Iterable[int] | None = None,
    evaluations: int | Iterable[int] | None = None,
    max_size: int | str | None = None,
    mode: str = "full",
    embed_weights: bool = False,
    fused: bool = False,
    output: str = "capture",
    wait: bool = True,
    env: Mapping[str, str] | None = None,
    cwd: PathLike | None = None,
) -> "LiveRecording":
    """Run `command`, and record every graph that ggml evaluates in it or in its children.

    out: the file to write. An older recording is replaced once there is an evaluation to put in it.
    keep: globs for the nodes whose values are kept besides the outputs; None keeps all.
    layers: keep values only for these layers.
    evaluations: record only the first so many, not counting warm-ups; or those with these numbers.
    max_size: recording stops at this size, in bytes or like "500MB". The program runs on.
    mode: "full"; "structure" for the graphs alone; or "flight" for statistics of every
        evaluation, and values of the first in which an unexpected NaN or Inf appears.
    embed_weights: copy the weights into the file, so that it needs no GGUF.
    fused: run each evaluation again undisturbed, so that `audit` can judge fused kernels. The
        program goes on with those results, as it does unrecorded.
    output: "capture" keeps the program's text in the result's `stdout` and `stderr`; "inherit"
        gives it this process's streams and signals; "stderr" also, but sends its stdout to stderr.
    wait: if False, return at once. The result's `refresh`, `wait` and `stop` follow the program.
    env: variables to add to the program's environment.
    cwd: the folder to run it in.

    A program that fails is no error if something was recorded: see the result's `returncode`.
    """
    argv, globs = record_options.arguments(command), record_options.patterns(keep)
    record_options.choice("output", output, OUTPUTS)
    settings = record_options.variables(
        globs, layers, evaluations, max_size, mode, embed_weights, fused
    )
    if not isinstance(env, Mapping | None):
        raise Error(f"record: env is a dict of variables, but got {type(env).__name__}.")
    if not isinstance(out, str | os.PathLike) or not isinstance(cwd, str | os.PathLike | None):
        raise Error(f"record: out and cwd are paths, but got {out!r} and {cwd!r}.")
    library()
    info = {
        "command": argv,
        "machine": platform.machine(),
        "mode": mode,
        "keep": globs,
        "layers": layers is not None,
        "sampled": isinstance(evaluations, Iterable),
        "first": int(settings.get(record_options.PREFIX + "FIRST", 0)) or None,
    }
    with contextlib.ExitStack() as claim:
        # A script may watch the recording grow. Under another name, it would mean its own file.
        is_new = str(out).endswith(".ggtrace") and not os.path.exists(os.path.expanduser(out))
        inputs = [] if is_new else record_options.named_files(argv, cwd)
        draft = claim.enter_context(guard.recording(out, inputs))
        Appender(draft.file).append(b"INFO", as_json(info))
        draft.file.flush()
        if draft.target.exists() and draft.target.stat().st_size > _LARGE:
            gc.collect()  # a Recording that nobody uses may still hold a replaced file's space
        prefix = record_options.PREFIX
        places = {"PATH": draft.target, "DRAFT": draft.path, "INODE": draft.path.stat().st_ino}
        settings |= {prefix + name: str(value) for name, value in places.items()}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(prefix)}
        reader = Reader(draft.path, draft.target.name)  # before the recorder can rename it
        program = Program(argv, {**inherited, **(env or {}), **settings}, cwd, output)
        limit = float(settings.get(prefix + "MAX_SIZE", "inf"))
        recording = LiveRecording(reader, program, draft, claim.pop_all(), limit)
    if not wait:
        return recording
    if output != "capture":
        with program.receiving_signals():
            return recording.wait()
    try:
        return recording.wait()
    except KeyboardInterrupt:
        program.stop(grace=GRACE)
        raise


class NothingRecorded(Error):
    """`returncode` is the program's own."""

    returncode: int | None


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
        self,
        reader: Reader,
        program: Program,
        draft: guard.Draft,
        claim: contextlib.ExitStack,
        max_size: float,
    ) -> None:
        self.path = draft.target
        self.about = LiveFile(self, reader, program)
        self._draft, self._claim, self._max_size = draft, claim, max_size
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
