"""The numbers that boxes are coloured by."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ggnb._analysis import masks
from ggnb._analysis.topology import source_indices
from ggnb._core import Error, Graph, Tensor, suggestion
from ggnb._core.types import F16_MAX
from ggnb._core.value import Value, stats_of

Metric = Callable[[Value], float | None]

NAMES = ("op", "largest", "headroom", "nonfinite", "error", "time", "backend")


def _counts(value: Value) -> tuple[int, int] | None:
    """How many elements are known to be NaN or +Inf, and how many -Inf."""
    if stats := stats_of(value):
        return stats.nan + stats.pos_inf, stats.neg_inf
    if corners := value.trace.store.corners(value.tensor):
        low = int((corners.values == -np.inf).sum())
        other = int((~np.isfinite(corners.values)).sum()) - low
        hidden = corners.sum is not None and not low and not math.isfinite(corners.sum)
        return other or int(hidden), low
    return None


def unexpected(value: Value) -> int | None:
    """The number of non-finite elements, without the -Inf of masks and of what they flow into."""
    if (counts := _counts(value)) is None:
        return None
    other, low = counts
    if not low or value.tensor.alias:
        return other
    trace = value.trace
    sources = [_counts(trace[index]) for index in source_indices(trace.graph)[value.index]]
    if any(source and source[1] for source in sources):
        return other

    def holds(tensor: Tensor) -> bool | None:
        known = _counts(trace[tensor])
        return known[1] > 0 if known else None

    role = masks.role(value.tensor, operands_known=None not in (stats_of(value), *sources))
    return other if masks.is_mask(trace.graph, value.tensor, role, holds) else other + low


def largest(value: Value) -> float | None:
    """The largest magnitude; infinite if anything is unexpectedly not finite."""
    if unexpected(value):
        return math.inf
    stats = stats_of(value)
    if stats is None or value.tensor.layout.type.integer:
        return None
    return max(abs(stats.min), abs(stats.max))


def headroom(value: Value) -> float | None:
    """The factor by which the values could grow before they overflow f16."""
    peak = largest(value)
    return F16_MAX / peak if peak else None


def seconds(value: Value) -> float | None:
    return value.trace.store.seconds(value.tensor)


BUILT_IN: dict[str, Metric] = {
    "largest": largest,
    "headroom": headroom,
    "nonfinite": unexpected,
    "time": seconds,
}


def users(colour: Any, graph: Graph) -> Metric:
    """A user's dict, sequence or function as a Metric; a mistake in the first two raises now."""
    if callable(colour):
        return lambda value: _number(colour(value))
    if isinstance(colour, str):
        hint = suggestion(colour, NAMES) or f" They are {', '.join(NAMES)}."
        raise Error(f"show: no colouring is called {colour!r}.{hint}")
    if isinstance(colour, list | tuple | np.ndarray):
        colour = dict(enumerate(colour))
    if not isinstance(colour, Mapping):
        kind = type(colour).__name__
        raise Error(f"show: colour is a name, a dict of numbers or a function, but got {kind}.")
    table: dict[int, float | None] = {}
    for key, number in colour.items():
        matches = graph.index.matching(key) if isinstance(key, str) else []
        table |= dict.fromkeys(matches or [graph.index.find(key)], _number(number))
    return lambda value: table.get(value.index)


def _number(number: Any) -> float | None:
    if number is not None and not isinstance(number, numbers.Real | np.bool_ | np.number):
        raise Error(f"show: colours come from numbers or None, but got {type(number).__name__}.")
    return None if number is None else float(number)
