"""Whether tokens that are no longer seen were removed by the program, or hidden by a fault.

llama.cpp writes to the lowest cell that a removal has freed. So the cells of evicted tokens get
overwritten, while writes pass by one that the cache still holds.
"""

import enum
from collections.abc import Sequence

import numpy as np

from ggnb._analysis.contexts import Sight
from ggnb._analysis.memory import Token
from ggnb.ops import _traits as traits


class Fate(enum.Enum):
    EVICTED = enum.auto()
    HELD = enum.auto()
    UNKNOWN = enum.auto()


def fate_of(sight: Sight, row: int, hidden: Sequence[Token]) -> Fate:
    memory, stream = sight.memory, int(sight.cells[row]) // sight.memory.size
    wanted = set(hidden)
    held = [c for c, t in memory.tokens.items() if t in wanted and c // memory.size == stream]
    written = sight.cells[sight.cells // memory.size == stream]
    # A write with CPY needs one run of free cells for its whole batch.
    fits = sight.pool.caches[0].write.op in traits.SCATTER or len(written) == 1
    if fits and (np.array(held, int) < written.max()).any():
        return Fate.HELD
    gone = wanted - {memory.tokens[cell] for cell in held}
    return Fate.EVICTED if any((t, stream) in memory.evicted for t in gone) else Fate.UNKNOWN


def before(token: Token, count: int) -> list[Token]:
    """So many of the tokens that it follows, or all of them; the latest first."""
    found: list[Token] = []
    while token.parent and len(found) < count:
        token = token.parent
        found.append(token)
    return found
