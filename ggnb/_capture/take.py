"""One run of a program under the recorder, from its start until its file is closed.

Nothing here imports NumPy, so a program starts at once, and the command line can do without it.
"""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ggnb._base.errors import Error
from ggnb._capture import record_options
from ggnb._capture.launch import OUTPUTS, Program, library, signal_name
from ggnb._capture.record_options import PREFIX
from ggnb._formats import guard
from ggnb._formats.ggtrace.reader import Reader
from ggnb._formats.ggtrace.records import Appender, as_json

if TYPE_CHECKING:
    from ggnb._capture.symbolizer import Symbolizer

_LARGE = 2**28
_ROOM = 512  # bytes below `max_size` that are kept for the last note


class Take:
    """Making one starts the program. The arguments are `gg.record`'s, and not yet checked."""

    def __init__(
        self,
        command: Any,
        out: Any,
        output: str,
        env: Mapping[str, str] | None = None,
        cwd: Any = None,
        **options: Any,
    ) -> None:
        argv, globs = record_options.arguments(command), record_options.patterns(options["keep"])
        record_options.choice("output", output, OUTPUTS)
        options["keep"] = globs
        settings = record_options.variables(**options)
        if not isinstance(env, Mapping | None):
            raise Error(f"record: env is a dict of variables, but got {type(env).__name__}.")
        if not isinstance(out, str | os.PathLike) or not isinstance(cwd, str | os.PathLike | None):
            raise Error(f"record: out and cwd are paths, but got {out!r} and {cwd!r}.")
        library()
        self._info = {
            "command": argv,
            "machine": os.uname().machine,
            "mode": options["mode"],
            "keep": globs,
            "layers": options["layers"] is not None,
            "sampled": isinstance(options["evaluations"], Iterable),
            "first": int(settings.get(PREFIX + "FIRST", 0)) or None,
        }
        self._max_size = float(settings.get(PREFIX + "MAX_SIZE", "inf"))
        self.last_note: dict[str, Any] = {}  # kept here too, in case the disk has no room for it
        self._last_status: int | None = None  # ggml's, if an evaluation's end is the last record
        with contextlib.ExitStack() as claim:
            self._draft = draft = claim.enter_context(_claimed(out, argv, cwd))
            self.path = draft.target
            Appender(draft.file).append(b"INFO", as_json(self._info))
            draft.file.flush()
            places = {"PATH": draft.target, "DRAFT": draft.path, "INODE": draft.path.stat().st_ino}
            settings |= {PREFIX + name: str(value) for name, value in places.items()}
            inherited = {k: v for k, v in os.environ.items() if not k.startswith(PREFIX)}
            self.reader = _reader_of(draft.file, self.path.name)
            self.program = Program(argv, {**inherited, **(env or {}), **settings}, cwd, output)
            self._claim = claim.pop_all()
        if self.path.is_file():
            threading.Thread(target=self._free_replaced, daemon=True).start()
        self.program.follow(self._finish)

    @functools.cached_property
    def symbolizer(self) -> "Symbolizer":
        from ggnb._capture.symbolizer import Symbolizer

        return Symbolizer()

    def is_plain(self) -> bool:
        """Whether it has ended so well that `repr` of its Recording would have no note."""
        self.reader.refresh()
        keys = {key for note in (self.last_note, *self.reader.notes()) for key in note}
        is_partial = any(self._info[key] for key in ("keep", "layers", "sampled"))
        is_whole = self._last_status == self.last_note.get("returncode") == 0
        return is_whole and not is_partial and keys.isdisjoint(("stopped", "caught"))

    def _free_replaced(self) -> None:
        """Whoever lets go of a replaced file last waits for the disk. Let it not be the program."""
        with contextlib.suppress(OSError):
            held = os.open(self.path, os.O_PATH)  # closing such a one gives up no lock
            while self._draft.path.exists() and not self.program.ended.wait(0.01):
                pass
            os.close(held)

    def _finish(self, code: int) -> None:
        note = {"returncode": code, "signal": signal_name(code), "asked": self.program.asked}
        self.last_note = note
        try:
            with self._claim:
                draft = self._draft
                self._read_end(_reader_of(draft.file, self.path.name))
                if append_note(draft.file, self.path.name, note) and draft.path.exists():
                    draft.path.replace(draft.target)  # it was killed just before the renaming
        except Error as error:
            cause = error.__cause__.strerror if isinstance(error.__cause__, OSError) else error
            note["stopped"] = f"writing failed ({cause})"

    def _read_end(self, reader: Reader) -> None:
        with contextlib.suppress(Error), reader.parsing("a note"):
            if reader.last and reader.last.kind == b"DONE":
                self._last_status = reader.json(reader.last).get("status")
            if asked := [note for note in reader.notes() if "code" in note]:
                self._save_lines(asked, reader.end)

    def _save_lines(self, notes: list[dict[str, Any]], size: int) -> None:
        """So that the file needs neither the program nor a symbolizer."""
        from ggnb._formats.ggtrace.origins import saved_lines

        note = {"lines": saved_lines(self.symbolizer.lines(notes))}
        if note["lines"] and size + len(as_json(note)) + _ROOM <= self._max_size:
            append_note(self._draft.file, self.path.name, note)


def _claimed(out: Any, argv: list[str], cwd: Any) -> contextlib.AbstractContextManager[guard.Draft]:
    path = os.path.expanduser(out)
    if os.path.isfile(path) and os.path.getsize(path) > _LARGE:
        gc.collect()  # a Recording that nobody uses may still hold a replaced file's space
    # A script may watch the recording grow. Under another name, it would mean its own file.
    is_new = str(out).endswith(".ggtrace") and not os.path.exists(path)
    return guard.recording(out, [] if is_new else record_options.named_files(argv, cwd))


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
