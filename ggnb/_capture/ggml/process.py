"""The child process that has ggml loaded, as its parent sees it."""

import contextlib
import marshal
import os
import re
import select
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ggnb._capture import record_options
from ggnb._capture.ggml.child.device import ABORT
from ggnb._capture.ggml.child.serving import FRAME
from ggnb._capture.launch import Program, signal_name
from ggnb._capture.live import LiveRecording
from ggnb._capture.record import record
from ggnb._core import Bytes, Error, Tensor, printable

_HERE = str(Path(__file__).parent)
_MAIN = "import sys; sys.path.append(sys.argv[1]); import child.serving as s; s.main(*sys.argv[2:])"
_POLL = 0.05  # seconds
_STARTING = 120.0  # seconds for a request that computes nothing; a GPU's driver starts slowly
_LONGEST_MESSAGE = 300
_FOLDERS = re.compile(r"^\S*/(?=[^\s/]+:\d+:)")  # before the file that an assertion names


class Crash(Error):
    """ggml aborted, failed, hung or was killed by a signal."""

    def __init__(self, how: str, message: str = "", *, hung: bool = False) -> None:
        super().__init__(f"ggml {how}" + (f' ("{message}")' if message else ""))
        self.how, self.message, self.hung = how, message, hung
        self.nodes: tuple[Tensor, ...] = ()  # one of which was running, if that is known


class Process:
    """With `recorded`, the child runs under the recorder, which fills `recording`."""

    def __init__(self, name: str, env: Mapping[str, str], cwd: Any, recorded: bool) -> None:
        self.name = name
        self.recording: LiveRecording | None = None
        self._heard = 0  # how much of the child's output came before the current request
        with contextlib.ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ggnb-")))
            pipes = folder / "requests", folder / "replies"
            for pipe in pipes:
                os.mkfifo(pipe)
            # Until the child has the pipe, this end lets it be opened without waiting.
            placeholder = os.open(pipes[0], os.O_RDONLY | os.O_NONBLOCK)
            self._requests = os.open(pipes[0], os.O_WRONLY | os.O_NONBLOCK)
            self._replies = os.open(pipes[1], os.O_RDONLY | os.O_NONBLOCK)
            cleanup.callback(os.close, self._replies)
            cleanup.callback(os.close, self._requests)
            try:
                argv = [sys.executable, "-I", "-S", "-c", _MAIN, _HERE, *map(str, pipes)]
                env = {"GGML_NO_BACKTRACE": "1", **env}
                self._program = self._start(argv, env, cwd, folder if recorded else None)
                cleanup.callback(self._program.kill)
                self._receive(_STARTING)
            finally:
                os.close(placeholder)
            self._cleanup = cleanup.pop_all()

    def _start(self, argv: list[str], env: dict[str, str], cwd: Any, folder: Any) -> Program:
        if folder:
            out = folder / "replay.ggtrace"
            self.recording = record(argv, out=out, fused=True, wait=False, env=env, cwd=cwd)
            return self.recording.about.program
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(record_options.PREFIX)}
        program = Program(argv, inherited | env, cwd, "capture")
        program.follow(lambda _: None)
        return program

    def close(self) -> None:
        self._cleanup.close()

    def ask(self, *request: Any, raw: Bytes | None = None, patience: float = _STARTING) -> Any:
        """Raises a Crash if the child dies, or is silent for `patience` seconds."""
        values = marshal.dumps(request)
        data = memoryview(b"" if raw is None else np.ascontiguousarray(raw).data)
        self._send(memoryview(FRAME.pack(len(values), len(data)) + values), patience)
        self._send(data, patience)
        reply = self._receive(patience)
        if isinstance(reply, dict):
            raise Error(printable(f"The build in {self.name} {reply['refusal']}."))
        return reply

    def forget_output(self) -> None:
        """What the child has said so far is no part of a later crash."""
        self._heard = len(self._program.text("stderr") or "")

    def _send(self, data: memoryview, patience: float) -> None:
        while data:
            self._wait(self._requests, select.POLLOUT, patience)
            try:
                data = data[os.write(self._requests, data) :]
            except BrokenPipeError:
                raise self._death() from None

    def _receive(self, patience: float) -> Any:
        length, size = FRAME.unpack(self._read(FRAME.size, patience))
        values = marshal.loads(self._read(length, patience).data)
        return self._read(size, patience) if size else values

    def _read(self, size: int, patience: float) -> Any:
        data = np.empty(size, np.uint8)
        rest = data.data
        while rest:
            self._wait(self._replies, select.POLLIN, patience)
            if not (count := os.readv(self._replies, [rest])):
                raise self._death()
            rest = rest[count:]
        return data

    def _wait(self, pipe: int, event: int, patience: float) -> None:
        """A recording that grows counts as a sign of life."""
        poll = select.poll()
        poll.register(pipe, event)
        size, since = -1, time.monotonic()
        while not poll.poll(1000 * _POLL):
            if self._program.ended.is_set():
                raise self._death()
            if self.recording is not None and size != (now := self.recording.about.reader.size):
                size, since = now, time.monotonic()
            if time.monotonic() - since > patience:
                self._program.kill()
                raise Crash("hung", hung=True)

    def _death(self) -> Crash:
        if not self._program.ended.wait(_STARTING):
            self._program.kill()
        code = self._program.process.returncode or 0
        name = signal_name(code) if code < 0 else None
        lines = (self._program.text("stderr") or "")[self._heard :].strip().splitlines()
        own = [line.removeprefix(ABORT) for line in lines if line.startswith(ABORT)]
        last = lines[-1:] if name in (None, "SIGABRT") else []
        message = _FOLDERS.sub("", "".join(own[:1] or last).strip())
        how = f"was killed by {name}" if name else f"exited with status {code}"
        return Crash("aborted" if name == "SIGABRT" else how, printable(message[:_LONGEST_MESSAGE]))
