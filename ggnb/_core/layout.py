"""Where a tensor's elements lie in a buffer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ggnb._base.errors import Error
from ggnb._core.types import ElementType

Four = tuple[int, int, int, int]

MAX_ELEMENTS = 2**40
MAX_BYTES = 2**44


def four(values: Sequence[int], fill: int = 1) -> Four:
    """Pad to ggml's four axes."""
    a, b, c, d = (*values, *(fill,) * (4 - len(values)))
    return a, b, c, d


def trimmed(ne: Sequence[int]) -> tuple[int, ...]:
    """`ne` without its trailing ones; at least one axis stays."""
    rank = len(ne)
    while rank > 1 and ne[rank - 1] == 1:
        rank -= 1
    return tuple(ne[:rank])


class Layout(NamedTuple):
    """ggml's `type`, `ne` and `nb`, and the byte offset from the start of the buffer."""

    type: ElementType
    ne: Four
    nb: Four
    offset: int = 0

    @staticmethod
    def dense(type: ElementType, ne: Sequence[int], offset: int = 0) -> "Layout":
        n = four(ne)
        row = type.size * (n[0] // type.block)
        return Layout(type, n, (type.size, row, row * n[1], row * n[1] * n[2]), offset)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.ne)

    @property
    def shape(self) -> tuple[int, ...]:
        """NumPy's shape: `ne` reversed, without leading ones."""
        return trimmed(self.ne)[::-1]

    @property
    def blocks(self) -> Four:
        """`ne` with axis 0 counted in blocks."""
        return (self.ne[0] // self.type.block, *self.ne[1:])

    @property
    def end(self) -> int:
        """How many bytes a buffer needs to hold this layout; none if it has no elements."""
        type, (n0, n1, n2, n3), (b0, b1, b2, b3), offset = self
        if not (n0 and n1 and n2 and n3):
            return 0
        last = (n0 // type.block - 1) * b0 + (n1 - 1) * b1 + (n2 - 1) * b2 + (n3 - 1) * b3
        return offset + last + type.size

    @property
    def contiguous(self) -> bool:
        dense = Layout.dense(self.type, self.ne).nb
        steps = zip(self.blocks, self.nb, dense, strict=True)
        return 0 in self.ne or all(n == 1 or have == want for n, have, want in steps)

    def fills(self, capacity: int) -> bool:
        """Whether the layout is all of a buffer, in order."""
        return self.contiguous and not self.offset and self.end == capacity

    def check(self, what: str, capacity: int | None = None) -> None:
        """Refuse a layout that no buffer (or none of `capacity` bytes) can hold."""
        if min(*self.ne, *self.nb, self.offset) < 0:
            raise Error(f"{what}: ne {self.ne}, nb {self.nb} and the offset cannot be negative.")
        if math.prod(max(n, 1) for n in self.ne) > MAX_ELEMENTS:
            raise Error(f"{what}: ne {trimmed(self.ne)} is past the limit of 2^40 elements.")
        if max(self.end, self.offset, *self.nb) > MAX_BYTES:
            raise Error(f"{what}: nb {self.nb} and offset {self.offset} reach past 2^44 bytes.")
        if self.ne[0] % self.type.block:
            raise Error(
                f"{what}: {self.type.name} stores blocks of {self.type.block} values, "
                f"so rows cannot be {self.ne[0]} long."
            )
        steps = [step for n, step in zip(self.blocks, self.nb, strict=True) if n > 1]
        if self.size and any(step % self.type.size for step in (*steps, self.offset)):
            raise Error(
                f"{what}: nb {self.nb} and offset {self.offset} count bytes, and must be "
                f"multiples of {self.type.name}'s {self.type.size}."
            )
        if capacity is not None and self.end > capacity:
            raise Error(
                f"{what}: ne {trimmed(self.ne)} with nb {self.nb} at offset {self.offset} "
                f"needs {self.end} bytes, but its buffer has {capacity}."
            )
