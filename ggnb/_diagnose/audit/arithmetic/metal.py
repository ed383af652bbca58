"""Metal. Its products always sum in f32, and it never quantises activations."""

from collections.abc import Iterator
from dataclasses import replace

from ggnb._diagnose.audit.arithmetic import gpu
from ggnb._diagnose.audit.arithmetic.model import Arithmetic
from ggnb._diagnose.audit.arithmetic.operands import Shortened, metal_operands
from ggnb._diagnose.audit.arithmetic.setting import Setting
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits

_SHIFTED_SCALES = ("q4_0", "q4_1", "q4_K", "q5_K")  # the last only before 1.0
_SIMDGROUP = 8  # the cells that one matrix instruction adds


def own(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    if node.op in traits.PRODUCT:
        yield from _products(node)
        return
    yield from gpu.others(node)
    if node.op in traits.FLASH_ATTENTION:
        yield from _attention(node, setting)


def _products(node: Isolated) -> Iterator[Arithmetic]:
    """One token is multiplied in f32. A few are too, but by weights that are decoded as for the
    matrix kernel, which rounds both operands. The noise of that decoding covers both."""
    if gpu.batch(node) == 1:
        return
    weights = node[0].layout.type
    matrix = gpu.operands(node, "bf16" if weights.name == "bf16" else "f16")
    yield matrix
    if weights.name in _SHIFTED_SCALES:
        yield replace(matrix, prepare=metal_operands)
    if node.params.get("src_prec") == "bf16":
        yield gpu.operands(node, "bf16")


def _attention(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    """Sums are in f32, but over a bf16 cache and in releases until the middle of 2025."""
    queries = Shortened("f16", (0,))
    yield gpu.attention(queries)
    if setting.old:
        yield gpu.attention(queries, f16_sums=_SIMDGROUP)
    if node[1].layout.type.name == "bf16":
        yield gpu.attention(Shortened("bf16", (0,)), f16_sums=_SIMDGROUP)
