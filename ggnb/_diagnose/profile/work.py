"""How much a node computes and moves, at the least."""

import math
from typing import NamedTuple

import numpy as np

from ggnb._analysis.topology import read_slots
from ggnb._core import Layout, Tensor, Trace
from ggnb.ops import _traits as traits
from ggnb.ops._conv import CONV_2D, CONV_2D_DW
from ggnb.ops._matmul import OUT_PROD


class Work(NamedTuple):
    flops: float  # a multiplication and an addition are two; 0 if they are not counted
    bytes: float  # read and written, each once


def size_of(layout: Layout) -> int:
    return math.prod(layout.blocks) * layout.type.size


class Workload:
    """Of one evaluation's nodes."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._visible: dict[Tensor, tuple[float, float]] = {}  # by mask

    def of(self, node: Tensor) -> Work:
        sources = {slot: x for slot in read_slots(node) if (x := node.src[slot])}
        sizes: dict[int, float] = {slot: size_of(x.layout) for slot, x in sources.items()}
        written, flops = float(size_of(node.layout)), float(node.layout.size)
        if node.opaque or node.op in traits.RECURRENCE:
            flops = 0
        elif node.op in traits.PRODUCT:
            flops *= 2 * sources[0].ne[0]
            if node.op in traits.ROUTING:
                sizes[0] *= self._experts(node) / sources[0].ne[2]
        elif node.op == OUT_PROD.name:
            flops *= 2 * sources[0].ne[1]
        elif node.op in (CONV_2D.name, CONV_2D_DW.name):
            flops *= 2 * sources[0].layout.size / node.ne[2]
        elif node.op in traits.FLASH_ATTENTION:
            queries, keys, values = (sources[slot].ne for slot in range(3))
            pairs, cells = self._seen(node)
            flops = 2 * (keys[0] + values[0]) * math.prod(queries[1:]) * keys[1] * pairs
            sizes[1], sizes[2] = sizes[1] * cells, sizes[2] * cells
        elif node.op in traits.LOOKUP:
            flops, sizes[0] = 0, node.layout.size * sources[0].layout.type.bits / 8
        elif node.op in traits.SCATTER:
            flops, written = 0, sources[0].layout.size * node.layout.type.bits / 8
            sizes = {slot: sizes[slot] for slot in (0, 1)}
        elif node.op in traits.MOVE | traits.CONVOLUTION:
            flops = 0
        return Work(flops, sum(sizes.values()) + written)

    def _experts(self, node: Tensor) -> int:
        """How many are read. If the ids were not kept, as many as may be."""
        if ids := self.trace.store.operand(node, 2):
            return len(np.unique(ids.numpy()))
        return min(node.ne[1] * node.ne[2], node.src[0].ne[2] if node.src[0] else 1)

    def _seen(self, node: Tensor) -> tuple[float, float]:
        """The shares of the scores, and of the cells, that the mask does not hide."""
        mask = node.reads[3] if len(node.reads) > 3 else None
        if mask is None or (operand := self.trace.store.operand(node, 3)) is None:
            return 1, 1
        if mask not in self._visible:
            visible = np.isfinite(operand.numpy()[:, :, : node.ne[2]])
            self._visible[mask] = float(visible.mean()), float(visible.any(axis=(0, 1, 2)).mean())
        return self._visible[mask]
