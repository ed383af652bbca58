"""How near values come to f16's limit, in results and in the f16 that ops use inside."""

import math
from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ggnb._core import Strided, Table, Tensor, Trace
from ggnb._core.types import F16_MAX as F16_MAX
from ggnb._diagnose.check.evidence import Element, Evidence
from ggnb._diagnose.isolate import on_gpu
from ggnb._diagnose.pieces import chunks
from ggnb.ops import _traits as traits

BLOCK = 32  # values in a block of q8_0 or q8_1
_ROWS = 10  # of each kind


class Inner(Enum):
    CAST = "input cast to f16"
    SUMS = "q8_1 block sums"
    SCALES = "q8 block scales"


class Half(NamedTuple):
    """An f16 that an op makes from operand `slot`, on some backend, and its largest magnitude."""

    what: Inner
    slot: int
    peak: float
    block: Element | None = None  # the start of the block with that sum


def inner_halves(evidence: Evidence, node: Tensor) -> Iterator[Half]:
    flash = node.op in traits.FLASH_ATTENTION
    if len(node.src) < 2 or not (flash or node.op in traits.PRODUCT | traits.CONVOLUTION):
        return
    slot = 0 if flash else 1
    rounded, stored = node.src[slot], node.src[1 - slot]
    seen = evidence.operand(node, slot)
    if not (rounded and stored and seen) or rounded.type != "f32":
        return
    type = stored.layout.type
    if type.name == "f16" or (on_gpu(node) and type.name != "bf16"):
        yield Half(Inner.CAST, slot, seen.peak)
    if type.dot == "q8_1" or (on_gpu(node) and type.quantised):
        values = evidence.trace.store.operand(node, slot)
        if values and values.layout.size and not rounded.ne[0] % BLOCK:
            block = _largest_sum(values)
            yield Half(Inner.SUMS, slot, abs(block.value), block)
    if type.dot in ("q8_0", "q8_1"):
        yield Half(Inner.SCALES, slot, seen.peak / 127)


def safe_scale(peak: float) -> float:
    """The largest power of two, up to 1, that leaves a factor of two below f16's limit."""
    return 1.0 if peak <= F16_MAX / 2 else 2.0 ** math.floor(math.log2(F16_MAX / 2 / peak))


class Headroom:
    """Collects the largest values over all evaluations."""

    def __init__(self) -> None:
        self._kinds: dict[str, dict[tuple[int, str, str], tuple[float, int | None]]] = {}

    def add(self, trace: Trace, tensor: Tensor, what: str, peak: float) -> None:
        index = trace.graph.index.of[tensor]
        peaks = self._kinds.setdefault(what, {})
        key = (index, trace.graph.index.names[index], tensor.op)
        if peak > peaks.get(key, (0.0,))[0]:
            peaks[key] = (peak, trace.evaluation)
        if len(peaks) > _ROWS:
            del peaks[min(reversed(peaks), key=lambda other: peaks[other][0])]

    def table(self) -> Table:
        rows: list[dict[str, Any]] = [
            {
                "index": index,
                "evaluation": evaluation,
                "node": name,
                "op": op,
                "what": what,
                "largest": float(f"{peak:.3g}"),
                "headroom": float(f"{F16_MAX / peak:.3g}"),
                "safe scale": safe_scale(peak),
            }
            for what, peaks in self._kinds.items()
            for (index, name, op), (peak, evaluation) in peaks.items()
        ]
        rows.sort(key=lambda row: (-row["largest"], row["index"]))
        return Table("Nearest to f16's limit of 65504", rows)


def _largest_sum(values: Strided) -> Element:
    best = Element((0, 0, 0, 0), 0.0)
    for start, chunk in chunks(values):
        blocks = chunk[..., : chunk.shape[-1] // BLOCK * BLOCK].reshape(*chunk.shape[:3], -1, BLOCK)
        sums = np.nan_to_num(blocks.sum(axis=-1, dtype=np.float64), posinf=0, neginf=0)
        at = np.unravel_index(np.abs(sums).argmax(), sums.shape)
        if abs(sums[at]) > abs(best.value):
            index = np.multiply(at, (1, 1, 1, BLOCK)) + start[::-1]
            best = Element(tuple(index.tolist()), float(sums[at]))
    return best
