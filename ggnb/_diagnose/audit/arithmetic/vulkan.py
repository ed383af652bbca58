"""Vulkan. Unless a driver is told otherwise, it may truncate when it converts to f16."""

from collections.abc import Iterator
from dataclasses import replace

from ggnb._diagnose.audit.arithmetic import gpu
from ggnb._diagnose.audit.arithmetic.model import F16, Arithmetic
from ggnb._diagnose.audit.arithmetic.operands import ScaledQueries
from ggnb._diagnose.audit.arithmetic.setting import Setting
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits

_SPLIT_LENGTH = 2048  # before 1.0, shorter rows were never summed in parts


def own(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    if node.op in traits.PRODUCT:
        yield from _products(node, setting)
        return
    yield from gpu.others(node)
    if node.op in traits.FLASH_ATTENTION:
        yield from _attention(node)
    elif node.op in traits.CONVOLUTION:  # with cooperative matrices, which add 16 terms at a time
        yield gpu.simulated("f16 sums", unit=F16, sums=F16 / 8, stored="f16")


def _products(node: Isolated, setting: Setting) -> Iterator[Arithmetic]:
    """The vector kernels sum in f32. The matrix kernel adds one term at a time, in f16."""
    weights, (length, *_), _, _ = node[0].layout
    yield from gpu.q8_activations(node)
    short = "bf16" if weights.name == "bf16" else "f16"
    yield from (gpu.operands(node, short), gpu.operands(node, short, truncate=True))
    # f32 weights are no exception: they become f16 where they are strided, and with coopmat2.
    if short == "f16" and gpu.allows_f16_sums(node) and gpu.batch(node) > 1:
        whole = replace(gpu.f16_sums(node, stored=True), shrink=2 * F16)
        yield whole
        if length >= _SPLIT_LENGTH or not setting.old:  # the parts' sums are added in f32
            yield replace(whole, stored=None)


def _attention(node: Isolated) -> Iterator[Arithmetic]:
    f16_scores = int(gpu.allows_f16_sums(node))
    for queries in gpu.QUERIES:
        yield gpu.attention(queries, f16_sums=1, f16_scores=f16_scores)
    yield gpu.attention(ScaledQueries("f16", truncate=True), f16_sums=1, f16_scores=f16_scores)
    if node[1].layout.type.name == "bf16":
        yield gpu.attention(ScaledQueries("bf16"), "bf16", f16_sums=1)
    for f16_scales in (True, False):
        yield from gpu.q8_queries(
            node, raw_sums=False, f16_scales=f16_scales, f16_scores=f16_scores
        )
