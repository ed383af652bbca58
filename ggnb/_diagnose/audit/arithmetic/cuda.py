"""CUDA, and HIP and MUSA, which compile the same kernels."""

from collections.abc import Iterator
from dataclasses import replace

from ggnb._diagnose.audit.arithmetic import gpu
from ggnb._diagnose.audit.arithmetic.model import Arithmetic
from ggnb._diagnose.audit.arithmetic.setting import Setting
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits

_VECTOR_BATCH = 8  # the most tokens that the vector kernels take
_VECTOR_LANES = 256  # mmvf has at least 128 threads on a long row, each with two f16 sums
_ONLY_CUBLAS = ("tq1_0", "tq2_0", "q8_1", "q8_K")


def own(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    if node.op in traits.PRODUCT:
        yield from _own_kernels(node)
        yield from _cublas(node)
        return
    yield from gpu.others(node)
    if node.op in traits.FLASH_ATTENTION:
        yield from _attention(node, setting)


def _own_kernels(node: Isolated) -> Iterator[Arithmetic]:
    """mmvq and mmq for quantised weights; mmvf and mmf for the others."""
    weights = node[0].layout.type
    yield from gpu.q8_activations(node, raw_sums=True)  # until shortly before 1.0
    yield gpu.operands(node, "bf16" if weights.name == "bf16" else "f16")
    if weights.name == "f16" and gpu.allows_f16_sums(node) and gpu.batch(node) <= _VECTOR_BATCH:
        yield gpu.f16_sums(node, _VECTOR_LANES)


def _cublas(node: Isolated) -> Iterator[Arithmetic]:
    """It converts both operands to one type, which the weights, the hint and the card decide."""
    weights, prec = node[0].layout.type.name, node.params.get("prec")
    if weights == "f32" or not gpu.allows_f16_sums(node) or weights == "bf16":
        yield from (gpu.operands(node, "tf32"), gpu.operands(node, "tf32", truncate=True))
    if weights == "f32" or prec == "f32" or _has_vector_kernel(node):
        return
    if weights != "f16" or prec == "bf16":  # workstation cards take bf16 for quantised weights
        short = gpu.operands(node, "bf16")
        yield from (short, replace(short, name="bf16 operands and results", stored="bf16"))
    if weights != "bf16" and gpu.allows_f16_sums(node):
        yield gpu.f16_sums(node, stored=True)


def _has_vector_kernel(node: Isolated) -> bool:
    """Whether every card keeps this product from cuBLAS."""
    weights, (length, _, *matrices), _, _ = node[0].layout
    if node[1].layout.type.name != "f32" or weights.name in _ONLY_CUBLAS:
        return False
    if weights.quantised:
        return gpu.batch(node) == 1
    return gpu.batch(node) == 1 and length % 2 == 0 and matrices == [1, 1]


def _attention(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    """The mma kernel rounds its sums after 8 or 16 cells, and the tile kernel after each. Which
    one runs depends on the card. On NVIDIA's, the vector kernel computes in f32."""
    f16_scores = int(setting.old and gpu.allows_f16_sums(node))
    for queries in gpu.QUERIES:
        yield gpu.attention(queries, f16_sums=1, f16_scores=f16_scores)
    if node[0].layout.ne[1] <= _VECTOR_BATCH:
        yield from gpu.q8_queries(node, raw_sums=True, f16_scores=f16_scores)
