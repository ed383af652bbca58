"""Answers for the attention panel."""

import math
from collections.abc import Sequence

import numpy as np

from ggnb._core import Array
from ggnb._widgets.panels import opening
from ggnb._widgets.panels.tables import token
from ggnb._widgets.scene import Json
from ggnb._widgets.session import Session

_SIDE = 160  # cells of the large map
_SMALL_SIDE, _SMALL_CELLS = 32, 20_000  # of one small map; in all of them


def attention(session: Session, window: Sequence[Sequence[int]] | None = None) -> Json:
    """`data` is one head's map, within the window's queries and keys, and then every head's.

    A cell that stands for several shows the largest.
    """
    found, head = opening.attention_of(session), opening.head_of(session)
    heads, *lengths = found.probabilities.shape
    spans = [range(n) for n in lengths]
    if window:
        spans = [whole[slice(*part)] or whole for whole, part in zip(spans, window, strict=True)]
    rows, columns = (span[:: _step(len(span), _SIDE)] for span in spans)
    side = max(1, min(_SMALL_SIDE, math.isqrt(_SMALL_CELLS // heads)))
    small = _pooled(found.probabilities, *(range(0, n, _step(n, side)) for n in lengths))
    large = _pooled(found.probabilities[head], rows, columns)
    return {
        "data": np.concatenate([large.ravel(), small.ravel()], dtype=np.float32),
        "lengths": lengths,
        "spans": [
            [own.start, span.stop, own.step]
            for own, span in zip((rows, columns), spans, strict=True)
        ],
        "queries": [token(found.queries[n]) for n in rows],
        "keys": [token(found.keys[n]) for n in columns],
        "head": head,
        "small": list(small.shape),
        "notes": list(found.notes),
    }


def _step(length: int, most: int) -> int:
    return max(-(-length // most), 1)


def _pooled(values: Array, rows: range, columns: range) -> Array:
    values = values[..., : rows.stop, : columns.stop]
    if not values.size:
        return values[..., :: rows.step, :: columns.step]
    return np.maximum.reduceat(np.maximum.reduceat(values, columns, axis=-1), rows, axis=-2)
