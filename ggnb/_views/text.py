"""What the views' texts and errors have in common."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from ggnb._base.words import plural, ranges
from ggnb._core import Error, printable

_ROWS = 24  # a longer table shows half as many from each end


def shown_rows(count: int) -> list[int | None]:
    """The rows that a table of `count` shows. None stands for those between."""
    if count <= _ROWS:
        return list(range(count))
    return [*range(_ROWS // 2), None, *range(count - _ROWS // 2, count)]


def table(title: str, rows: Sequence[Sequence[str]]) -> str:
    """Rows may be short, and their last cell does not widen its column."""
    columns = range(max(map(len, rows), default=0))
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max((len(r[n]) for r in cells if n < len(r) - 1), default=0) for n in columns]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join([printable(title), *lines])


def share(probability: float) -> str:
    return f"{probability:.1%}".replace("nan%", "NaN")


def layer_among(caller: str, layer: Any, known: Collection[int], what: str) -> int:
    """The layer that a user gave. -1 is the last of those that have `what`."""
    try:
        number = operator.index(layer)
    except TypeError:
        raise Error(f"{caller}: a layer is chosen by number, but got {layer!r}.") from None
    if -len(known) <= number < 0:
        return sorted(known)[number]
    if number not in known:
        those = f"{plural('layer', len(known))} {ranges(known)}"
        raise Error(f"{caller}: layer {number} has no {what}. Choose among {those}.")
    return number
