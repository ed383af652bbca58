"""The most memory and temporary disk space that a command takes."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

_PERIOD = 0.05  # seconds


class Footprint(NamedTuple):
    status: int
    stdout: str
    seconds: float
    memory: int  # the peak resident bytes of the process, plus those of its children
    disk: int  # the most bytes that were allocated in its temporary folder


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def measured(command, scratch):
    """Samples every `_PERIOD`. getrusage's peak would start from that of this process."""
    peaks, disk, start = {}, 0, time.perf_counter()
    with tempfile.TemporaryFile("w+") as out:
        streams = {"stdout": out, "stderr": subprocess.DEVNULL, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, **streams)
        while process.poll() is None:
            with contextlib.suppress(OSError):  # a file or a process has just gone
                disk = max(disk, sum(512 * path.stat().st_blocks for path in scratch.rglob("*")))
                for pid in (process.pid, *children(process.pid)):
                    if peak := re.search("VmHWM:(.*)kB", Path(f"/proc/{pid}/status").read_text()):
                        peaks[pid] = 1024 * int(peak[1])
            time.sleep(_PERIOD)
        out.seek(0)
        seconds = time.perf_counter() - start
        return Footprint(process.returncode, out.read(), seconds, sum(peaks.values()), disk)
