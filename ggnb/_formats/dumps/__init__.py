"""Readers of what ggml's own debugging aids print."""

from collections.abc import Sequence
from pathlib import Path

from ggnb._core import Trace
from ggnb._formats.dumps import dot, log, ollama, table
from ggnb._formats.dumps.lines import lines_of
from ggnb._formats.dumps.log_parser import WARM_UP


def read_dump(path: Path) -> Sequence[Trace] | None:
    """The evaluations in a text file, by the first line that a reader knows; None if none does."""
    with lines_of(path) as lines:
        earlier = ""  # the one message before a log's first tensor that its reader needs
        for line in lines:
            earlier = WARM_UP if WARM_UP in line else earlier
            for reader in (log, dot, ollama, table):
                if reader.starts(line):
                    lines.again(earlier, line)
                    traces: Sequence[Trace] = reader.read(lines)
                    return traces
    return None
