"""What a result's memory held before its node ran."""

from typing import NamedTuple

import numpy as np

from ggnb._analysis.topology import working
from ggnb._core import Bytes, Tensor, Trace

UNKNOWN = 0xFF  # as a byte. Every float of such bytes is NaN.


class Leftovers(NamedTuple):
    buffer: Bytes
    whose: str  # the tensor that last held the element that was asked about
    is_whole: bool  # if not, some bytes are UNKNOWN


def leftovers(trace: Trace, node: Tensor, at: tuple[int, ...]) -> Leftovers | None:
    """A node in place has the buffer's last version; any other, what earlier nodes left there."""
    store, label = trace.store, trace.graph.index.label
    if node.over:
        return (
            Leftovers(store.buffer(node.over), label(node.over), True)
            if store.has(node.over)
            else None
        )
    if (own := store.place(node)) is None or node.layout.type.quantised:
        return None
    byte = sum(i * step for i, step in zip(at, node.nb[::-1], strict=True))
    buffer, whose = np.full(node.capacity, UNKNOWN, np.uint8), None
    inputs = (leaf for leaf in trace.graph.leaves if "input" in leaf.flags and not leaf.alias)
    for earlier in (*inputs, *working(trace.graph)):
        if earlier is node:
            break
        if (place := store.place(earlier)) is None or place.buffer != own.buffer:
            continue
        shift = place.address - earlier.layout.offset - own.address
        start, stop = max(shift, 0), min(shift + earlier.capacity, len(buffer))
        if start < stop:
            is_known = store.has(earlier)
            old = store.buffer(earlier)[start - shift : stop - shift] if is_known else UNKNOWN
            buffer[start:stop] = old
            if start <= byte < stop:
                whose = label(earlier) if is_known else None
    return Leftovers(buffer, whose, False) if whose else None
