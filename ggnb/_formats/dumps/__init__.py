"""Readers of what ggml's own debugging aids print."""

import io
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from ggnb._core import Trace
from ggnb._formats.dumps import dot, listing, listing_json, log, ollama, splits, table, vulkan
from ggnb._formats.dumps.lines import MAX_WORDS, Lines, lines_of, plain
from ggnb._formats.dumps.log_parser import WARM_UP
from ggnb._formats.dumps.outline import Outline, Printed

_DUMPS = (log, dot, ollama, table)
# What programs print on the way to something else. The first that is in a text is what it is about.
_ASIDES = (vulkan, splits, listing_json, listing)
_MAX_LISTED = 2**14  # lines of a listing that are kept beside something else


def read_dump(path: Path) -> Sequence[Trace] | None:
    """The evaluations in a text file; None if no reader knows any of its lines."""
    asides: set[ModuleType] = set()
    listed: list[str] = []
    with lines_of(path) as lines:
        traces = _first_dump(lines, asides, listed)
    if any(vulkan.may_fail(plain(line)) for line in lines.complaints):
        asides.add(vulkan)
    elif traces is not None:
        asides.clear()
    if reader := next((reader for reader in _ASIDES if reader in asides), None):
        with lines_of(path) as lines:
            if isinstance(traces, log.Log):
                vulkan.add_to_log(lines, traces)
            else:
                traces = reader.read(lines)
    if traces and listed and reader not in (listing, listing_json):
        _add_listing(traces, "".join(listed), lines.title)
    return traces


def _first_dump(lines: Lines, asides: set[ModuleType], listed: list[str]) -> Sequence[Trace] | None:
    """Reads from the first line that starts one.

    asides, listed: get the readers of the lines before it, and those that are a listing's.
    """
    earlier = ""  # the one message before a log's first tensor that its reader needs
    for line in lines:
        earlier = WARM_UP if WARM_UP in line else earlier
        for reader in _DUMPS:
            if reader.starts(line):
                lines.again(earlier, line)
                traces: Sequence[Trace] = reader.read(lines)
                return traces
        if aside := next((reader for reader in _ASIDES if reader.starts(line)), None):
            asides.add(aside)
            lines.keep_going()
            if aside is listing and len(listed) < _MAX_LISTED and len(line) < MAX_WORDS:
                listed.append(line)
    return None


def _add_listing(traces: Sequence[Trace], text: str, title: str) -> None:
    def read() -> Trace:
        return listing.read(Lines(io.StringIO(text), title))[0]

    for holder in [traces] if isinstance(traces, Printed) else (trace.store for trace in traces):
        if isinstance(holder, Printed | Outline):
            holder.listing = read
