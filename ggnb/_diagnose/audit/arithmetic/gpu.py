"""The parts that GPUs' arithmetics are made of."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ggnb._diagnose.audit.arithmetic.model import F16, F32, ROUNDOFFS, Arithmetic, Noise
from ggnb._diagnose.audit.arithmetic.operands import (
    WITH_OFFSETS,
    Quantised,
    ScaledQueries,
    Shortened,
)
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits

# Matrix units truncate their f32 sums, so those errors add up instead of averaging out.
simulated = partial(Arithmetic, rounding="none", sums=8 * F32, simulated=True)
_attention = partial(simulated, unit=16 * F32)  # exp is approximated

QUERIES: tuple[Callable[[Isolated], Isolated], ...] = (
    Shortened("f16", (0,)),
    ScaledQueries("f16"),
    ScaledQueries("f16", twice=True),
)


def batch(product: Isolated) -> int:
    """The number of tokens, by which backends choose their kernel."""
    return product[1].layout.ne[2 if product.op in traits.ROUTING else 1]


def allows_f16_sums(node: Isolated) -> bool:
    return node.params.get("prec") not in ("f32", "bf16")


def operands(product: Isolated, type: str, *, truncate: bool = False) -> Arithmetic:
    """Both operands in a short float, with f32 sums."""
    name = "TF32 operands" if type == "tf32" else f"{'truncated ' * truncate}{type} operands"
    weights = product[0].layout.type
    if weights.quantised and type == "f16":  # each kernel decodes them in other f16 steps
        noise = Noise(terms=2 * F16 if truncate else F16, offsets=weights.name in WITH_OFFSETS)
        return simulated(name, prepare=Shortened(type, (1,), truncate), noise=noise)
    return simulated(name, prepare=Shortened(type, (0, 1), truncate))


def f16_sums(product: Isolated, terms: int = 1, *, stored: bool = False) -> Arithmetic:
    """f16 operands, and sums that are rounded to f16 after every so many `terms`."""
    base = operands(product, "f16")
    noise = (base.noise or Noise())._replace(f16_sums=terms)
    return replace(base, name="f16 sums", noise=noise, stored="f16" if stored else None)


def q8_activations(product: Isolated, *, raw_sums: bool = False) -> Iterator[Arithmetic]:
    """Integer products in blocks, whose scales and sums are kept in f32 or in f16."""
    weights = product[0].layout.type
    if not weights.quantised or product[1].layout.type.name != "f32":
        return
    offsets = weights.name in WITH_OFFSETS or weights.name.startswith("iq1")
    # Other types' scales are exact in f32, but the IQ types apply theirs in truncating integers.
    noise = Noise(
        terms=F16 if offsets or weights.name.startswith(("iq2", "iq3")) else 0.0,
        ties=True,
        offsets=offsets,
        f16_scales=weights.name in ("q4_1", "q5_1"),
    )
    ways = [Quantised(1), Quantised(1, f16_scales=True)]
    if weights.name == "q2_K":
        ways.append(Quantised(1, 64, f16_scales=True))
    for way in ways:
        yield simulated("q8_1 activations", prepare=way, noise=noise)
    if raw_sums and weights.name in WITH_OFFSETS:
        name = "q8_1 activations, unrounded block sums"
        yield simulated(name, prepare=replace(ways[-1], raw_sums=True), noise=noise)


def attention(
    queries: Callable[[Isolated], Isolated],
    type: str = "f16",
    *,
    f16_sums: int = 0,
    f16_scores: int = 0,
) -> Arithmetic:
    """Flash attention whose keys, values and probabilities are in a short float."""
    name = f"{type} operands{', f16 scores' * bool(f16_scores)}{', f16 sums' * bool(f16_sums)}"
    noise = Noise(ROUNDOFFS[type], f16_sums, f16_scores)
    return _attention(name, prepare=queries, noise=noise)


def q8_queries(
    node: Isolated, *, raw_sums: bool, f16_scales: bool = False, f16_scores: int = 0
) -> Iterator[Arithmetic]:
    keys = node[1].layout.type
    if keys.quantised:
        offsets = keys.name in WITH_OFFSETS
        prepare = Quantised(0, f16_scales=f16_scales, raw_sums=raw_sums and offsets)
        noise = Noise(F16, 1, f16_scores, ties=True, offsets=offsets)
        yield _attention("q8_1 queries, f16 sums", prepare=prepare, noise=noise)


def others(node: Isolated) -> Iterator[Arithmetic]:
    """For every op but products, whose kernels approximate no function."""
    yield simulated("fast math", unit=16 * F32, sums=2 * F32)
    if node.op in traits.TENSOR_CORES:
        yield simulated("f16 or TF32 operands", unit=F16, sums=F32, shrink=2 * F16)
