"""The arithmetics that a healthy ggml may have used for a node."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ggnb._core import TYPES, Array, ElementType, Provenance, Tensor
from ggnb._core.blocks.bits import round_away
from ggnb._diagnose.isolate import Isolated, on_gpu
from ggnb.ops import _traits as traits

# Unit roundoffs: the largest relative error of one rounding.
F32, F16, BF16 = 2.0**-24, 2.0**-11, 2.0**-8

# How each 8-bit quantiser gets a code from a value and its block's largest magnitude. They differ
# only next to a tie, but one such code changes a whole row of the product by about 1e-3.
_TIES: dict[str, Callable[[Array, Array], Array]] = {
    "x86": lambda x, top: np.rint(x * (127 / top)),
    "scalar": lambda x, top: round_away(np, x * (1 / (top / 127))),
    "arm": lambda x, top: np.rint(x * (1 / (top / 127))),
    "fused": lambda x, top: np.rint(x.astype(np.float64) * (127 / top)),
    "gpu vector": lambda x, top: round_away(np, x / (top / 127)),
    "gpu matrix": lambda x, top: round_away(np, x * (127 / top)),
}
_WITH_OFFSETS = frozenset(("q4_0", "q4_1", "q5_0", "q5_1", "q2_K", "q4_K", "q5_K"))


@dataclass(frozen=True)
class Arithmetic:
    """What to recompute, and how coarsely the kernel may have rounded on its way there."""

    name: str
    rounding: str = "ggml"
    prepare: Callable[[Isolated], Isolated] = lambda node: node
    unit: float = F32  # the roundoff of factors and other intermediate values
    sums: float = F32  # that of running sums
    table: bool = False  # results come from a table of f16 values
    raw_sums: bool = False  # weights' offsets meet the sums of unrounded activations
    shrink: float = 0.0  # by how much truncation may make the results smaller on average
    simulated: bool = False  # taken from ggml's source, and never tried on such hardware

    @property
    def tight(self) -> bool:
        return self.unit == self.sums == F32 and not (self.table or self.raw_sums)

    @property
    def label(self) -> str:
        return f"{self.name} (simulated)" if self.simulated else self.name


class Setting(NamedTuple):
    """Where a node ran, as far as that decides which arithmetics are legitimate."""

    backend: str
    gpu: bool
    old: bool  # a recorded ggml that is not known to be 1.0 or later
    arm: bool

    @staticmethod
    def of(known: Provenance, node: Tensor) -> "Setting":
        recorded = node.backend is not None or known.ggml_version is not None
        return Setting(
            node.backend or "CPU",
            gpu=on_gpu(node),
            old=recorded and not re.match(r"[1-9]\d*\.", str(known.ggml_version)),
            arm=str(known.machine).startswith(("arm", "aarch")),
        )


def legitimate(node: Isolated, setting: Setting) -> list[Arithmetic]:
    """The tight arithmetics, most likely first, and then ever looser ones."""
    if node.op in traits.PRODUCT:
        found = list(_products(node, setting))
    elif node.op in traits.FLASH_ATTENTION:
        found = list(_attention(node, setting))
    else:
        found = list(_others(node, setting))
    return sorted(found, key=lambda arithmetic: not arithmetic.tight)


def _products(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    weights = node[0].layout.type
    plain = Arithmetic("f32", "none")
    if setting.backend.upper().startswith("BLAS"):
        yield plain
    rounded = list(_dot_products(node, weights, 1, "activations"))
    yield from (*rounded, plain)
    if setting.old and setting.arm and weights.name == "f16":
        yield replace(rounded[-1], name="f16 sums", sums=F16 / 2, simulated=True)
    if not setting.gpu:
        return
    gpu = partial(Arithmetic, rounding="none", unit=F16, simulated=True)
    if weights.quantised:
        for rule in ("gpu vector", "gpu matrix"):
            yield gpu("q8_1 activations", prepare=partial(_quantised, 1, rule), unit=F16 / 2)
    if weights.name == "bf16":
        yield gpu("bf16 operands", unit=BF16)
    yield gpu("f16 operands")
    if weights.name == "f32":
        yield gpu("TF32 operands", unit=2 * F16, shrink=2 * F16)
    if node.params.get("prec") not in ("f32", "bf16"):
        yield gpu("f16 sums", sums=F16 / 2)  # the hardware adds several terms to each rounding
    if weights.name in _WITH_OFFSETS:
        prepare = partial(_quantised, 1, "gpu matrix")
        yield gpu("q8_1 activations, unrounded block sums", prepare=prepare, raw_sums=True)


def _attention(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    rounded = list(_dot_products(node, node[1].layout.type, 0, "queries"))
    yield from (*rounded, Arithmetic("f32", "none"))
    if setting.old and node[2].layout.type.name == "f16":
        ways = rounded if node[1].layout.type.quantised else rounded[-1:]
        for queries in ways:
            yield replace(queries, name=f"{queries.name}, f16 sums", sums=F16)
    if setting.gpu or (setting.old and setting.arm):
        gpu = Arithmetic("f16 operands and sums", "none", unit=F16, sums=F16, simulated=True)
        yield gpu
        if node[1].layout.type.quantised:
            prepare = partial(_quantised, 0, "gpu vector")
            yield replace(gpu, name="q8_1 queries, f16 sums", prepare=prepare)


def _others(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    if node.op in traits.EXACT:
        yield Arithmetic("exact")
        if node.op in traits.SCATTER:  # threads race where an index is repeated
            yield Arithmetic("exact", prepare=_backwards)
    elif node.op in traits.F16_TABLE:
        yield from (Arithmetic("f32", "none"), Arithmetic("f16 table", table=True))
    else:
        yield from (Arithmetic("f32"), Arithmetic("f32", "none"))
    if node.op in traits.OLD_F16_TABLE and setting.old:
        yield Arithmetic("f16 table", "none", partial(_halved, 0), table=True)
    if node.op in traits.CONVOLUTION and node[0].layout.type.name == "f16":
        yield Arithmetic("f16 activations", "none", partial(_halved, 1))
    if setting.gpu:
        yield Arithmetic("fast math", "none", unit=16 * F32, sums=2 * F32, simulated=True)
        if node.op in traits.TENSOR_CORES:
            yield Arithmetic("f16 or TF32 operands", "none", unit=F16, simulated=True)


def _dot_products(
    node: Isolated, stored: ElementType, slot: int, what: str
) -> Iterator[Arithmetic]:
    """How the CPU rounds operand `slot` before multiplying it by `stored` values."""
    name = "f32" if stored.dot == "f32" else f"{stored.dot} {what}"
    yield Arithmetic(name)
    if stored.name == "f16":  # what releases before 1.0 do
        yield Arithmetic(f"f16 {what}", "none", partial(_halved, slot))
    elif stored.quantised and node[slot].layout.type.name == "f32":
        rules = ["fused"] if stored.dot == "q8_K" else ["scalar", "arm"]
        for rule in rules:
            yield Arithmetic(name, prepare=partial(_retied, slot, TYPES[stored.dot].block, rule))


def _halved(slot: int, node: Isolated) -> Isolated:
    values = node[slot].numpy()
    return node.with_operands({slot: values.astype(np.float16).astype(values.dtype)})


def _retied(slot: int, block: int, rule: str, node: Isolated) -> Isolated:
    """Move values off their ties, so that a backend's own quantiser gives the codes of `rule`."""
    values, top, shape = _blocks(node, slot, block)
    codes = _TIES[rule](values, top)
    moved = np.where(codes != _TIES["x86"](values, top), codes * (top / 127), values)
    return node.with_operands({slot: moved.astype(np.float32).reshape(shape)})


def _quantised(slot: int, rule: str, node: Isolated) -> Isolated:
    """Round to 8 bits in blocks of 32, as GPUs do for every quantised type."""
    values, top, shape = _blocks(node, slot, 32)
    return node.with_operands({slot: (_TIES[rule](values, top) * (top / 127)).reshape(shape)})


def _blocks(node: Isolated, slot: int, block: int) -> tuple[Array, Array, tuple[int, ...]]:
    values = node[slot].numpy().astype(np.float32, copy=False)
    rows = values.reshape(-1, block)
    top = np.abs(rows).max(axis=-1, keepdims=True)
    return rows, np.where(top > 2.0**-120, top, np.float32(127)), values.shape


def _backwards(node: Isolated) -> Isolated:
    rows, indices = node[0].elements(), node[1].elements()
    return node.with_operands({0: rows[:, :, ::-1], 1: indices[..., ::-1]})
