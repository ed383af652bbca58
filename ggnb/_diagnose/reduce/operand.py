"""An input whose shape can change while its strides keep their character."""

from dataclasses import dataclass, replace

import numpy as np

from ggnb._core import (
    LEAF,
    Array,
    Bytes,
    ElementType,
    Four,
    Layout,
    Strided,
    Tensor,
    as_bytes,
    four,
)
from ggnb._core.encode import stored
from ggnb.ops._views import PERMUTE, VIEW

_IN_ORDER, _NO_GAPS = (0, 1, 2, 3), (0, 0, 0, 0)


@dataclass(frozen=True, eq=False)
class Operand:
    """Strides and the offset count blocks. Each stride is what the axes inside take, plus a gap."""

    name: str
    type: ElementType
    ne: Four
    buffer: Bytes
    order: Four = _IN_ORDER  # the axes, from the shortest stride to the longest
    gaps: Four = _NO_GAPS  # in that order
    offset: int = 0
    pattern: Array | None = None  # the numbers that repeat throughout the buffer, if any do
    repacked: str | None = None  # the special kind of buffer that it is in, if any

    @staticmethod
    def of(name: str, values: Strided) -> "Operand":
        buffer, layout = values
        type, ne, nb, offset = layout
        blocks = layout.blocks
        if not layout.size:
            return Operand(name, type, ne, buffer[:0])
        # Where the stride of an axis of one says nothing, it follows the axis before it.
        places = [-1.0 if nb[0] == type.size else nb[0]]
        for axis in (1, 2, 3):
            places.append(nb[axis] if ne[axis] > 1 else max(places[-1], nb[axis]) - 0.5)
        order = four(sorted(range(4), key=places.__getitem__))
        gaps, inside = [], 1
        for axis in order:
            stride = nb[axis] // type.size if blocks[axis] > 1 else inside
            gaps.append(stride - inside)
            inside = stride * blocks[axis]
        return Operand(name, type, ne, buffer[: layout.end], order, four(gaps), offset // type.size)

    @property
    def layout(self) -> Layout:
        dense = Layout.dense(self.type, self.ne)
        nb, inside = [0] * 4, 1
        for axis, gap in zip(self.order, self.gaps, strict=True):
            stride = max(inside + gap, 0)
            nb[axis], inside = stride * self.type.size, stride * dense.blocks[axis]
        return dense._replace(nb=four(nb), offset=self.offset * self.type.size)

    @property
    def values(self) -> Strided:
        return Strided(self.buffer, self.layout)

    def tensor(self) -> Tensor:
        """A leaf, under the view and the permutation that give the layout."""
        layout, order = self.layout, self.order
        ne, nb = (four([steps[axis] for axis in order]) for steps in (self.ne, layout.nb))
        is_window = any(self.gaps) or self.offset
        whole = [len(self.buffer) // self.type.size * self.type.block] if is_window else ne
        tensor = Tensor(LEAF, Layout.dense(self.type, whole), data=self.buffer.view)
        tensor.name = self.name
        if is_window:
            tensor = VIEW(tensor, ne=ne, nb=nb, offset=layout.offset).named(self.name)
        if order != _IN_ORDER:
            tensor = PERMUTE(tensor, axes=order).named(self.name)
        if tensor.alias:
            tensor.alias.name = f"{self.name} (buffer)"
        return tensor

    def laid_out(self, elements: Array | None = None, **fields: object) -> "Operand":
        """With another layout, and by default the same elements. Gaps hold what the buffer did."""
        new = replace(self, **fields)  # type: ignore[arg-type]
        if self.pattern is not None and elements is None:
            return new.repeating(self.pattern)
        buffer = np.resize(self.buffer, new.layout.end)
        target = Strided(buffer, new.layout).elements()
        target[...] = self.values.elements() if elements is None else elements
        return replace(new, buffer=buffer, pattern=None)

    def cut(self, ne: Four, from_end: bool) -> "Operand":
        """Its first elements along each axis, or its last."""
        if self.pattern is not None or ne == self.ne:
            return self if ne == self.ne else self.laid_out(ne=ne)
        lengths = Layout.dense(self.type, ne).blocks[::-1]
        part = tuple(slice(-n, None) if from_end else slice(n) for n in lengths)
        return self.laid_out(self.values.elements()[part], ne=ne)

    def repeating(self, pattern: Array) -> "Operand":
        """Filled with numbers, or with blocks, over and over."""
        size = self.layout.end
        if pattern.dtype == np.uint8:
            return replace(self, buffer=np.resize(pattern, size), pattern=pattern)
        numbers = np.resize(pattern, size // self.type.size * self.type.block)
        return replace(self, buffer=stored(self.name, numbers, self.type).buffer, pattern=pattern)

    def holding(self, numbers: Array, type: ElementType | None = None) -> "Operand":
        """With other values, and dense if they have another type."""
        new = stored(self.name, numbers, type or self.type)
        if type is None:
            return self.laid_out(new.elements())
        return Operand(self.name, type, self.ne, as_bytes(new.buffer))
