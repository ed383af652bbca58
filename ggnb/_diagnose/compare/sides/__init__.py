"""The kinds of reference. Each prepares the two sides, and enters what comes of it in a Ledger."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ggnb._core import Array, Trace, Value

Chosen = Mapping[Any, Any]  # the user's `pairs=`


class Shown(NamedTuple):
    """The evaluation that a display shows first, with its errors and their other side by index."""

    trace: Trace
    errors: Mapping[int, float] | None = None
    reference: Callable[[int], Array | None] | None = None


def row(value: Value, partner: str, error: float) -> dict[str, Any]:
    """The start of a row in a table of nodes."""
    own = {"index": value.index, "node": value.name, "op": value.op}
    return own | {"reference": partner, "nmse": error}
