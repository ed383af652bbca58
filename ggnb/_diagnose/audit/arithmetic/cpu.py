"""ggml's CPU and BLAS backends."""

from collections.abc import Iterator
from dataclasses import replace

from ggnb._core import TYPES, ElementType
from ggnb._diagnose.audit.arithmetic.model import Arithmetic, Noise
from ggnb._diagnose.audit.arithmetic.operands import Retied, Shortened, backwards
from ggnb._diagnose.audit.arithmetic.setting import Setting
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits

_NEON_LANES = 8  # of f16, in one register


def common(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    """What the CPU does on every machine."""
    if node.op in traits.PRODUCT:
        return _products(node, setting)
    if node.op in traits.FLASH_ATTENTION:
        return _attention(node, setting)
    return _others(node, setting)


def own(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    if setting.arm and setting.old:
        yield from in_f16_lanes(node, _NEON_LANES)


def in_f16_lanes(node: Isolated, lanes: int) -> Iterator[Arithmetic]:
    """Before 1.0, a CPU that has f16 arithmetic uses it for dot products of f16 values."""
    if node.op in traits.PRODUCT and node[0].layout.type.name == "f16":
        noise = Noise(f16_sums=lanes)
        yield Arithmetic("f16 sums", "none", _halved(1), noise=noise, simulated=True)
    elif node.op in traits.FLASH_ATTENTION and node[1].layout.type.name == "f16":
        noise = Noise(f16_sums=1, f16_scores=lanes)
        yield Arithmetic("f16 scores and sums", "none", _halved(0), noise=noise, simulated=True)


def _products(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    plain = Arithmetic("f32", "none")
    if setting.backend.upper().startswith("BLAS"):
        yield plain
    yield from _dot_products(node, node[0].layout.type, 1, "activations")
    yield plain


def _attention(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    rounded = list(_dot_products(node, node[1].layout.type, 0, "queries"))
    yield from (*rounded, Arithmetic("f32", "none"))
    if setting.old and node[2].layout.type.name == "f16":
        for queries in rounded if node[1].layout.type.quantised else rounded[-1:]:
            yield replace(queries, name=f"{queries.name}, f16 sums", noise=Noise(f16_sums=1))


def _others(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    if node.op in traits.EXACT:
        yield Arithmetic("exact")
        if node.op in traits.SCATTER:  # threads race where an index is repeated
            yield Arithmetic("exact", prepare=backwards)
    elif node.op in traits.F16_TABLE:
        yield from (Arithmetic("f32", "none"), Arithmetic("f16 table", table=True))
    else:
        yield from (Arithmetic("f32"), Arithmetic("f32", "none"))
    if node.op in traits.OLD_F16_TABLE and setting.old:
        yield Arithmetic("f16 table", "none", _halved(0), table=True)
    if node.op in traits.CONVOLUTION and node[0].layout.type.name == "f16":
        yield Arithmetic("f16 activations", "none", _halved(1))


def _dot_products(
    node: Isolated, stored: ElementType, slot: int, what: str
) -> Iterator[Arithmetic]:
    """How the CPU rounds operand `slot` before multiplying it by `stored` values."""
    name = "f32" if stored.dot == "f32" else f"{stored.dot} {what}"
    yield Arithmetic(name)
    if stored.name == "f16":  # what releases before 1.0 do
        yield Arithmetic(f"f16 {what}", "none", _halved(slot))
    elif stored.quantised and node[slot].layout.type.name == "f32":
        for rule in ["fused"] if stored.dot == "q8_K" else ["scalar", "arm"]:
            yield Arithmetic(name, prepare=Retied(slot, TYPES[stored.dot].block, rule))


def _halved(slot: int) -> Shortened:
    return Shortened("f16", (slot,), overflow=True)
