"""What a Trace knows of its tensors. Each source of traces subclasses `Store`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ggnb._core.memory import Change, Place
from ggnb._core.rerun import Rerun, lay_over
from ggnb._core.stats import Stats
from ggnb._core.strided import Strided
from ggnb._core.tensor import Tensor
from ggnb._core.types import Array, Bytes


@dataclass(frozen=True)
class Corners:
    """The part of a tensor that a log printed."""

    indices: tuple[Array, Array, Array, Array]  # of the printed values, in NumPy's axis order
    values: Array
    sum: float | None  # as printed
    sum_is_whole: bool | None  # False if it covers only the printed values; None if not known


class Gap(NamedTuple):
    """Something that keeps a report from being "ok"."""

    missing: str  # a clause without its full stop: "the file is cut off"
    remedy: str  # whole sentences on how to get it checked

    def __str__(self) -> str:
        return f"Incomplete: {self.missing}. {self.remedy}".rstrip()


@dataclass(frozen=True, slots=True, eq=False)
class Mapped:
    """Bytes in a mapped file. Calling it gives them, so it serves as a leaf's `data`."""

    check: Callable[[], object]  # raises if the file has changed; the same for all of one file
    # Touching them, even to print them, can kill the process unless `check` has just passed.
    unchecked: Bytes = field(repr=False)

    def __call__(self) -> Bytes:
        self.check()
        return self.unchecked.view()


class Store:
    """Knows the data of leaves, the buffers given to it, and nothing else.

    A subclass overrides `has` and `buffer`, and any other method that it can answer more cheaply
    or from less than a whole buffer.
    """

    unrun = False  # whether all that it knows is the data of leaves

    def __init__(
        self,
        buffers: Mapping[Tensor, Bytes] | None = None,
        seconds: Mapping[Tensor, float | None] | None = None,
    ) -> None:
        self.buffers = {} if buffers is None else buffers
        self._timed = {} if seconds is None else seconds
        self._stats: dict[Tensor, Stats | None] = {}

    def has(self, owner: Tensor) -> bool:
        """Whether `buffer(owner)` would answer. Reads no data."""
        return owner in self.buffers or owner.data is not None

    def buffer(self, owner: Tensor) -> Bytes:
        """The `owner.capacity` bytes that `owner` owns. Callers must not write to them."""
        if owner in self.buffers or owner.data is None:
            return self.buffers[owner]
        return owner.data()

    def mapped(self, owners: Sequence[Tensor]) -> list[Mapped | None]:
        """`buffer` of each, where that is known to be just a part of a file. Reads no data."""
        if type(self).buffer is not Store.buffer or self.buffers:
            return [None] * len(owners)  # the bytes need not be the leaves' own
        return [owner.data if isinstance(owner.data, Mapped) else None for owner in owners]

    def all_buffers(self, owners: Sequence[Tensor]) -> list[Bytes]:
        """`buffer` of each. A file is checked once, after all else that may take time."""
        parts = self.mapped(owners)
        pairs = zip(owners, parts, strict=True)
        buffers = [part.unchecked if part else self.buffer(owner) for owner, part in pairs]
        for check in {part.check: None for part in parts if part}:
            check()
        return buffers

    def take(self, tensor: Tensor, indices: Sequence[Array]) -> Array:
        """See `Strided.take`. Only for a tensor whose owner this store has."""
        return self.strided(tensor).take(indices)

    def stats(self, tensor: Tensor) -> Stats | None:
        return self.strided(tensor).stats() if self.has(tensor.owner) else None

    def cached_stats(self, tensor: Tensor) -> Stats | None:
        if tensor not in self._stats:
            self._stats[tensor] = self.stats(tensor)
        return self._stats[tensor]

    def corners(self, tensor: Tensor) -> Corners | None:
        return None

    def seconds(self, node: Tensor) -> float | None:
        """How long a node took, or a scheduler to make a copy, where that was measured."""
        return self._timed.get(node)

    def patched(self, write: Tensor) -> Array | None:
        """Rows of (start, length): outside these bytes its buffer is that of `write.over`.

        None if that is not known.
        """
        return None

    def place(self, tensor: Tensor) -> Place | None:
        """Where a recorded program had the tensor's first element."""
        return None

    def stray_writes(self) -> Sequence[Change]:
        """Writes to live tensors that the graph does not show, in order. `operand` has them."""
        return ()

    def illegal_views(self) -> Mapping[Tensor, str]:
        """Tensors whose recorded layout no memory can hold, and why. They have no values."""
        return {}

    def result(self, node: Tensor) -> Strided:
        """As `strided`, but before the program's eval callback edited it."""
        return self.strided(node)

    def is_edited(self, node: Tensor) -> bool:
        return False

    def rerun(self) -> Rerun | None:
        """What came of running the evaluation again undisturbed; None if that was not asked for."""
        return None

    def left_in_memory(self, write: Tensor) -> Bytes | None:
        """The buffer that the program really went on with, or None if that is `buffer(write)`.

        `buffer` has the values of the stepped run. With `fused=True` the program, and so the next
        evaluation's caches, has those of the undisturbed run. Ask about the evaluation's last write
        to a buffer, or about an output. `write in rerun().left` tells without copying the buffer.
        """
        rerun = self.rerun()
        if rerun is None or write not in rerun.left or not self.has(write):
            return None
        return lay_over(self.buffer(write).copy(), rerun.left[write])

    def why_missing(self, tensor: Tensor) -> str:
        """Completes "… has no values: "."""
        return "the graph has not been run"

    def is_left_out(self, tensor: Tensor) -> bool:
        """Whether a tensor that has no values lacks them by the user's choice, as with `keep=`."""
        return False

    def losses(self) -> Sequence[Gap]:
        """What should be here, and is missing by accident."""
        return ()

    def strided(self, tensor: Tensor) -> Strided:
        return Strided(self.buffer(tensor.owner), tensor.layout)

    def operand(self, node: Tensor, slot: int) -> Strided | None:
        """Source `slot` as `node` saw it; None if the slot is empty or its values are unknown."""
        source, owner = (node.src[slot], node.reads[slot]) if slot < len(node.src) else (None, None)
        if source is None or owner is None or not self.has(owner):
            return None
        return Strided(self.buffer(owner), source.layout)


class Unrun(Store):
    """The store of a graph that was not taken from a Trace."""

    unrun = True
