"""The .ggtrace file, which docs/ggtrace.md describes."""

from ggnb._formats.ggtrace.recording import Recording
from ggnb._formats.ggtrace.store import interruption
from ggnb._formats.ggtrace.writer import write_trace

__all__ = ["Recording", "interruption", "write_trace"]
