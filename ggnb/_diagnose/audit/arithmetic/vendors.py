"""Backends that leave much to a vendor's closed library. This is what their own source shows."""

from collections.abc import Iterator
from dataclasses import replace

from ggnb._diagnose.audit.arithmetic import cuda, gpu
from ggnb._diagnose.audit.arithmetic.model import Arithmetic
from ggnb._diagnose.audit.arithmetic.setting import Setting
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits


def sycl(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    """Its kernels began as a translation of CUDA's."""
    return cuda.own(node, setting)


def opencl(node: Isolated, _: Setting) -> Iterator[Arithmetic]:
    """Adreno's matrix kernels sum in f16 whatever the hint says. Attention sums in f32."""
    if node.op not in traits.PRODUCT:
        yield from gpu.others(node)
        if node.op in traits.FLASH_ATTENTION:
            yield from map(gpu.attention, gpu.QUERIES)
        return
    yield from gpu.q8_activations(node)
    yield gpu.operands(node, "f16")
    if node[0].layout.type.quantised and gpu.batch(node) > 1:
        yield gpu.f16_sums(node, stored=True)


def cann(node: Isolated, _: Setting) -> Iterator[Arithmetic]:
    """Quantised products and attention take f16 operands, and give f16 results."""
    if node.op in traits.PRODUCT:
        short = gpu.operands(node, "f16")
        yield from (short, replace(short, name="f16 operands and results", stored="f16"))
        return
    yield from gpu.others(node)
    if node.op in traits.FLASH_ATTENTION:
        yield replace(gpu.attention(gpu.QUERIES[0]), name="f16 operands and results", stored="f16")
