"""ggml's graph, which writes in place, as a pure one.

Every tensor lies in the memory of a root. A write makes the root's next version, and a node
reads whichever version is the latest when it runs, however early its view was made.
"""

import functools
from collections.abc import Mapping
from typing import Any

from ggnb._core import LEAF, Error, Layout, Tensor, printable, trimmed
from ggnb._core.types import unknown_type
from ggnb._formats.ggtrace.origins import Lines, recorded_origins
from ggnb._formats.ggtrace.plain import natural, text
from ggnb._formats.ggtrace.table import Table, checked
from ggnb.ops import _traits as traits
from ggnb.ops._recorded import Reading, interpret

_NEGATIVE = 2**63


class RecordedTable(Table):
    def __init__(self, content: Mapping[str, Any], lines: Lines) -> None:
        self._origins = recorded_origins(content, lines)
        self.version = text(content["ggml"].get("version", "")) or None
        self._roots: dict[Tensor, Tensor] = {}
        self._latest: dict[Tensor, Tensor] = {}  # by root
        self._spoilt: set[Tensor] = set()  # roots that were written in ways that are not known
        self._readings: dict[tuple[Any, ...], Reading] = {}
        super().__init__(content)

    def find_outputs(self) -> list[int]:
        flagged = [i for i in range(self.nodes - 1) if "output" in self.tensors[i].flags]
        return [*flagged, self.nodes - 1] if self.nodes else []

    def make(self, index: int) -> Tensor:
        entry = self.entries[index]
        op = text(entry["op"]) if index < self.nodes else LEAF
        if "copy_of" in entry:
            return self._copy(entry)
        root = self._roots[self.get(entry["view_src"])] if "view_src" in entry else None
        layout, backwards = self._signed_layout(entry, root.layout.offset if root else 0)
        # A cast names itself as its destination.
        slots = entry.get("src", []) if op != LEAF else []
        src = [None if slot in (None, index) else self.get(slot) for slot in slots]
        while src and src[-1] is None:
            src.pop()
        try:
            if fault := _illegality(entry, layout, root):
                self.illegal[index] = fault
                raise Error(f"{printable(text(entry['name'])) or 'a tensor'} {fault}")
            if backwards:
                raise Error("it has a negative stride")
            if root and op in traits.SCATTER and len(src) == 2:
                src.append(self._destination(root, layout))
            tensor = checked(self._tensor(entry, op, layout, src, root))
        except Error as error:
            # A view that reaches past its buffer is a fault worth seeing, not a damaged file.
            reason = self.reasons[index] = str(error).removesuffix(".")
            if root and op != LEAF and op not in traits.VIEW:
                self._spoilt.add(root)
            tensor, root = checked(self._tensor(entry, op, _stand_in(layout), src, None)), None
            tensor.opaque = reason
        reads_spoilt = self._spoilt and any(self._roots[x] in self._spoilt for x in src if x)
        if reads_spoilt and not tensor.opaque and not tensor.alias:
            tensor.opaque = "one of its inputs was written through an illegal view"
        self._roots[tensor] = root or tensor
        if root is None or (tensor.over and "skipped" not in tensor.flags):
            self._latest[root or tensor] = tensor
        return tensor

    def _signed_layout(self, entry: Mapping[str, Any], base: int) -> tuple[Layout, bool]:
        """ggml's sizes are unsigned, so a negative offset or stride has wrapped around."""
        offset, nb = entry.get("offset", 0), entry["nb"]
        if max(offset, *nb) < _NEGATIVE:
            return self.layout(entry, base), False
        first, b0, b1, b2, b3 = (natural(x, 2 * _NEGATIVE) for x in (offset, *nb))
        first, b0, b1, b2, b3 = (
            x - x // _NEGATIVE * 2 * _NEGATIVE for x in (first, b0, b1, b2, b3)
        )
        layout = self.layout({**entry, "offset": 0, "nb": [0] * 4})
        return layout._replace(nb=(b0, b1, b2, b3), offset=base + first), True

    def _tensor(
        self,
        entry: Mapping[str, Any],
        op: str,
        layout: Layout,
        src: list[Tensor | None],
        root: Tensor | None,
    ) -> Tensor:
        params, opaque = self._interpret(op, entry.get("op_params", ""), src, layout)
        version = self._latest[root] if root else None
        is_view = op == LEAF or op in traits.VIEW
        return Tensor(
            op,
            layout,
            tuple(src),
            params=params,
            reads=tuple([source and self._latest[self._roots[source]] for source in src]),
            alias=version if is_view else None,
            over=None if is_view else version,
            opaque=opaque,
            origin=self._origins[natural(entry["stack"])] if "stack" in entry else None,
            **self.common(entry),
        )

    def _interpret(
        self, op: str, op_params: str, src: list[Tensor | None], layout: Layout
    ) -> Reading:
        """Each layer repeats the last. Only the reason for being opaque may name the sources."""
        key = (op, op_params, layout, *[source and source.layout for source in src])
        if (reading := self._readings.get(key)) is None or reading[1]:
            raw = bytes.fromhex(op_params)[:64]
            reading = self._readings[key] = interpret(op, raw, src, layout, self.version)
        return reading

    def _copy(self, entry: Mapping[str, Any]) -> Tensor:
        """A scheduler's copy holds its original as it was when the copy was first used."""
        original = self.get(entry["copy_of"])
        version = self._latest[self._roots[original]]
        copy = Tensor(LEAF, original.layout, alias=version, **self.common(entry))
        self._roots[copy], self._latest[copy] = copy, version
        return copy

    def _destination(self, root: Tensor, layout: Layout) -> Tensor:
        """The third source of SET_ROWS, which ggml left implicit until September 2025."""
        if root.layout == layout:
            return root
        view = checked(Tensor(LEAF, layout, alias=self._latest[root], name=f"{root.name} (rows)"))
        self._roots[view] = root
        self.tensors[self.size] = view
        self.size += 1
        return view


def _illegality(entry: Mapping[str, Any], layout: Layout, root: Tensor | None) -> str | None:
    """Completes "The tensor …"."""
    if "overhang" in entry:
        return f"reaches {natural(entry['overhang'], 2 * _NEGATIVE):,} bytes past its buffer's end"
    if root and root.layout.type.id < 0:
        return None  # it may be a stand-in
    return _misfit(layout, root.capacity if root else None)


@functools.lru_cache(maxsize=1024)
def _misfit(layout: Layout, capacity: int | None) -> str | None:
    type, ne, nb, offset = layout
    if not layout.size:
        return None
    if ne[0] % type.block:
        return (
            f"splits a block: {type.name} stores {type.block} values together, "
            f"but its rows are {ne[0]} long"
        )
    rank = len(trimmed(ne))
    placing = f"ne {ne[:rank]} with nb {nb[:rank]} at offset {offset}"
    reaches = [(n - 1) * step for n, step in zip(layout.blocks, nb, strict=True)]
    start = offset + sum(min(reach, 0) for reach in reaches)
    end = offset + sum(max(reach, 0) for reach in reaches) + type.size
    if capacity is not None and start < 0:
        return f"is out of bounds: {placing} starts {-start} bytes before its source"
    if capacity is not None and end > capacity:
        return f"is out of bounds: {placing} needs {end} bytes, but its buffer has {capacity}"
    steps = [step for n, step in zip(layout.blocks, nb, strict=True) if n > 1]
    if type.block > 1 and any(step % type.size for step in (offset, *steps)):
        return f"splits a block: {placing} cuts through {type.name}'s {type.size} bytes"
    return None


def _stand_in(layout: Layout) -> Layout:
    """The same shape, in memory of its own."""
    is_split = layout.ne[0] % layout.type.block
    type = unknown_type(f"{layout.type.name} (split)") if is_split else layout.type
    return Layout.dense(type, layout.ne)
