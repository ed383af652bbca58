"""Readers of what ggml's own debugging aids print."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from ggnb._core import Trace
from ggnb._formats.dumps import dot, listing, listing_json, log, ollama, splits, table, vulkan
from ggnb._formats.dumps.lines import Lines, lines_of, plain
from ggnb._formats.dumps.log_parser import WARM_UP

_DUMPS = (log, dot, ollama, table)
# What programs print on the way to something else. The first that is in a text is what it is about.
_ASIDES = (vulkan, splits, listing_json, listing)


def read_dump(path: Path) -> Sequence[Trace] | None:
    """The evaluations in a text file; None if no reader knows any of its lines."""
    asides: set[ModuleType] = set()
    with lines_of(path) as lines:
        traces = _first_dump(lines, asides)
    if traces is not None and not any(vulkan.fails(plain(line)) for line in lines.complaints):
        return traces
    if traces is not None:
        asides = {vulkan}
    reader = next((reader for reader in _ASIDES if reader in asides), None)
    if reader is None:
        return None
    with lines_of(path) as lines:
        if isinstance(traces, log.Log):
            vulkan.add_to_log(lines, traces)
            return traces
        found: Sequence[Trace] = reader.read(lines)
        return found


def _first_dump(lines: Lines, asides: set[ModuleType]) -> Sequence[Trace] | None:
    """Reads from the first line that starts one. `asides` gets the readers of the lines before."""
    earlier = ""  # the one message before a log's first tensor that its reader needs
    for line in lines:
        earlier = WARM_UP if WARM_UP in line else earlier
        for reader in _DUMPS:
            if reader.starts(line):
                lines.again(earlier, line)
                traces: Sequence[Trace] = reader.read(lines)
                return traces
        for reader in _ASIDES:
            if reader.starts(line):
                asides.add(reader)
                lines.keep_going()
                break
    return None
