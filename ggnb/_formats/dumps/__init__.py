"""Readers of what ggml's own debugging aids print."""

from collections.abc import Sequence
from pathlib import Path

from ggnb._core.trace import Trace
from ggnb._formats.dumps import dot, log, ollama, table
from ggnb._formats.dumps.lines import Lines


def read_dump(path: Path) -> Sequence[Trace] | None:
    """The evaluations in a text file, by the first line that a reader knows; None if none does."""
    with Lines(path) as lines:
        for line in lines:
            for reader in (log, dot, ollama, table):
                if reader.starts(line):
                    lines.again(line)
                    traces: Sequence[Trace] = reader.read(lines)
                    return traces
    return None
