"""Starts a program with the recorder preloaded, and sees it to its end."""

import atexit
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ggnb._base.assets import built
from ggnb._base.errors import Error, printable
from ggnb._capture.mistakes import why_no_program
from ggnb._capture.record_options import PREFIX

OUTPUTS = ("capture", "inherit", "stderr")
# A Ctrl-C has usually reached the whole process group, and programs take a second one to mean "at
# once". So it is passed on only to a program that is still there after this many seconds.
GRACE = 1.0

_LIBRARY = "libggnb_recorder.so"
_SEPARATORS = re.compile(r"[\s:$]")  # the loader splits LD_PRELOAD at these, or expands them
_PATIENCE = 5.0  # seconds that a program gets to end on a signal, before a harder one


def library() -> Path:
    if sys.platform != "linux":
        raise Error("record: recording works on Linux only.")
    return built(_LIBRARY, "Reinstall it with a C++17 compiler at hand.")


class NothingRecorded(Error):
    """`returncode` is the program's own."""

    returncode: int | None


class Program:
    """A running command. With `output="capture"` its text goes to files, which never fill up."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: Any, output: str) -> None:
        self.name = printable(os.path.basename(argv[0]))
        self.asked = False  # whether it has been told to stop
        # What it was started with, but for the recorder.
        self.env = {name: value for name, value in env.items() if not str(name).startswith(PREFIX)}
        self.cwd = os.path.abspath(cwd or os.curdir)
        self.ended = threading.Event()
        self._cleanup = contextlib.ExitStack()
        self._streams: dict[str, IO[bytes]] = {}
        self._texts: dict[str, str] = {}
        self._reading = threading.Lock()
        streams: dict[str, Any] = {"close_fds": False, "stdout": 2 if output == "stderr" else None}
        try:
            if output == "capture":
                self._streams = {"stdout": self._scratch_file(), "stderr": self._scratch_file()}
                streams = {"stdin": subprocess.DEVNULL, **self._streams}
            # Last in the list, so that a library which wraps the same functions still sees them.
            preload = " ".join(filter(None, (env.get("LD_PRELOAD"), self._plain_path(library()))))
            sys.stdout.flush()
            self.process = subprocess.Popen(
                argv, env={**env, "LD_PRELOAD": preload}, cwd=cwd, **streams
            )
        except (OSError, TypeError, ValueError) as error:
            self._cleanup.close()
            cause = _cause(error, argv[0])
            hint = why_no_program(argv[0], cwd) if getattr(error, "filename", "") == argv[0] else ""
            raise Error(printable(f"record: cannot start {argv[0]}: {cause}.{hint}")) from None
        command = os.path.join(cwd or "", argv[0]) if os.sep in argv[0] else argv[0]
        self._executable = shutil.which(command, path=env.get("PATH"))

    def _scratch_file(self) -> IO[bytes]:
        return self._cleanup.enter_context(tempfile.TemporaryFile())

    def _plain_path(self, path: Path) -> str:
        """`path`, or a link to it that LD_PRELOAD can name."""
        if not _SEPARATORS.search(str(path)):
            return str(path)
        parent = "/tmp" if _SEPARATORS.search(tempfile.gettempdir()) else None
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=parent))
        (link := Path(folder, path.name)).symlink_to(path)
        return str(link)

    def text(self, stream: str) -> str | None:
        with self._reading:
            if stream not in self._streams:
                return self._texts.get(stream)
            descriptor = self._streams[stream].fileno()
            return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def follow(self, finish: Callable[[int], None]) -> None:
        """When it exits, call `finish` with its return code, and only then count it as ended."""
        atexit.register(self.stop)
        threading.Thread(target=self._end, args=[finish], name="ggnb record", daemon=True).start()

    def _end(self, finish: Callable[[int], None]) -> None:
        try:
            finish(self.process.wait())
        finally:
            texts = {stream: self.text(stream) or "" for stream in self._streams}
            with self._reading:
                self._texts, self._streams = texts, {}
                self._cleanup.close()
            atexit.unregister(self.stop)
            self.ended.set()

    def stop(self, *, grace: float = 0) -> None:
        """Interrupt it as Ctrl-C would, and insist if it stays."""
        self.asked = True
        self.ended.wait(grace)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            self.process.send_signal(number)
            if self.ended.wait(_PATIENCE):
                return

    def kill(self) -> None:
        self.asked = True
        self.process.kill()
        self.ended.wait(_PATIENCE)

    @contextlib.contextmanager
    def receiving_signals(self) -> Iterator[None]:
        """Within this, the program decides what Ctrl-C and a request to end mean."""

        def forward(number: int, _: Any) -> None:
            if number != signal.SIGINT:
                self.process.send_signal(number)
            elif not _in_foreground():  # a terminal has told the program itself
                later = threading.Timer(GRACE, self.process.send_signal, [number])
                later.daemon = True
                later.start()

        with handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), forward):
            yield

    def has_ggml_inside(self) -> bool:
        """Whether the executable holds ggml's own code, and names no shared ggml."""
        with contextlib.suppress(OSError), open(self._executable or "", "rb") as file:
            content = file.read(2**28)
            return b"GGML_ASSERT" in content and b"libggml" not in content
        return False


@contextlib.contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Within this, these signals go to `handler`. Only the main thread can arrange that."""
    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def signal_name(returncode: int) -> str | None:
    """The signal behind a return code, which a shell in between reports as 128 plus its number."""
    try:
        return signal.Signals(-returncode if returncode < 0 else returncode - 128).name
    except ValueError:
        return None


def _cause(error: Exception, program: str) -> str:
    if isinstance(error, FileNotFoundError) and error.filename == program:
        return "there is no such program" + ("" if os.sep in program else " on PATH")
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error)


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
