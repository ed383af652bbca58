"""Files and lines for the addresses that the recorder asks about, from debug information."""

import os
import re
import shutil
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ggnb._formats.ggtrace.origins import Frame, Lines
from ggnb._formats.ggtrace.plain import natural, text

# Both print each address, and then two lines for each function there, innermost first.
_PROGRAMS = {
    "llvm-symbolizer": ["--output-style=GNU", "--addresses", "--inlines", "--demangle", "-e"],
    "addr2line": ["--addresses", "--inlines", "--functions", "--demangle", "-e"],
}
_PATIENCE = 60  # seconds, for one library
_ADDRESS = re.compile(r"^0x([0-9a-f]+)\n", re.MULTILINE)
_PLACE = re.compile(r"(.*):([1-9]\d*)(?: \(discriminator \d+\))?")


class Symbolizer:
    """Reads the files that a recording names, so it is only for a program that we have started."""

    def __init__(self) -> None:
        self._lines: Lines = {}
        self._lock = threading.Lock()

    def lines(self, notes: Iterable[Mapping[str, Any]]) -> Lines:
        with self._lock:
            wanted: dict[tuple[str, int, int], set[int]] = {}
            for code in (note["code"] for note in notes if "code" in note):
                path, addresses = text(code["path"]), map(natural, code["addresses"])
                if new := {at for at in addresses if (path, at) not in self._lines}:
                    wanted.setdefault((path, code["size"], code["time"]), set()).update(new)
            for (path, size, time), new in wanted.items():
                found = _look_up(path, sorted(new)) if _is_unchanged(path, size, time) else {}
                self._lines.update({(path, at): found.get(at, []) for at in new})
            return dict(self._lines)


def _is_unchanged(path: str, size: int, time: int) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == (size, time)


def _look_up(path: str, addresses: Sequence[int]) -> dict[int, list[Frame]]:
    for name, flags in _PROGRAMS.items():
        if not (program := shutil.which(name)):
            continue
        try:
            printed = subprocess.run(
                [program, *flags, path],
                input="".join(f"{address:#x}\n" for address in addresses).encode(),
                capture_output=True,
                env={**os.environ, "DEBUGINFOD_URLS": "", "LD_PRELOAD": ""},  # nothing is fetched
                timeout=_PATIENCE,
                check=True,
                start_new_session=True,  # a Ctrl-C is meant for the program
            ).stdout.decode(errors="replace")
        except (OSError, subprocess.SubprocessError):
            continue
        parts = _ADDRESS.split(printed)[1:]
        return {
            int(at, 16): _frames(part) for at, part in zip(parts[::2], parts[1::2], strict=True)
        }
    return {}


def _frames(printed: str) -> list[Frame]:
    """Empty without a line, where the function is merely the nearest symbol."""
    rows = printed.splitlines()
    frames = []
    for function, place in zip(rows[::2], rows[1::2], strict=False):
        if not (match := _PLACE.fullmatch(place)):
            return []
        frames.append(Frame(function.strip("?"), os.path.normpath(match[1]), int(match[2])))
    return frames
