"""The kinds of reference. Each prepares the two sides, and enters what comes of it in a Ledger."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ggnb._core import Array, Trace, Value
from ggnb._formats.ggtrace.recording import Recording
from ggnb._formats.ggtrace.store import interruption

Chosen = Mapping[Any, Any]  # the user's `pairs=`


class Shown(NamedTuple):
    """The evaluation that a display shows first, with its errors and their other side by index."""

    trace: Trace
    errors: Mapping[int, float] | None = None
    reference: Callable[[int], Array | None] | None = None
    against: Sequence[Trace] | Trace | None = None  # what the other evaluations are compared with


def is_unrecorded(mine: Sequence[Trace], theirs: Sequence[Trace], number: int) -> bool:
    """Whether the user chose not to record all of this evaluation, in either run."""
    if number >= len(theirs):
        recording = theirs[-1].about.recording
        if not isinstance(recording, Recording):
            return False
        return recording.about.is_limited and theirs[-1].evaluation == len(recording) - 1
    ends = interruption(mine[number]), interruption(theirs[number])
    return any(end is not None and end.intended for end in ends)


def row(value: Value, partner: str, error: float) -> dict[str, Any]:
    """The start of a row in a table of nodes."""
    own = {"index": value.index, "evaluation": value.trace.evaluation, "node": value.name}
    return own | {"op": value.op, "reference": partner, "nmse": error}
