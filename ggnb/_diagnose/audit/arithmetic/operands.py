"""What kernels do to their operands before they multiply. Each class is an `Arithmetic.prepare`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ggnb._core import Array, Strided, blocks
from ggnb._core.blocks.bits import half, round_away
from ggnb._diagnose.isolate import Isolated

# How each 8-bit quantiser gets a code from a value and its block's largest magnitude. They differ
# only next to a tie, but one such code changes a whole row of the product by about 1e-3.
_TIES: dict[str, Callable[[Array, Array], Array]] = {
    "x86": lambda x, top: np.rint(x * (127 / top)),
    "scalar": lambda x, top: round_away(np, x * (1 / (top / 127))),
    "arm": lambda x, top: np.rint(x * (1 / (top / 127))),
    "fused": lambda x, top: np.rint(x.astype(np.float64) * (127 / top)),
}
_DROPPED_BITS = {"f16": 13, "tf32": 13, "bf16": 16}  # of an f32
_F16_NORMAL, _F16_SPACING = 2.0**-14, 2.0**-24  # below the first, values lie the second apart
_CENTRES = {"q4_0": 8, "q5_0": 16}  # kernels multiply unsigned codes, and subtract this afterwards
WITH_OFFSETS = frozenset((*_CENTRES, "q4_1", "q5_1", "q2_K", "q4_K", "q5_K"))


def shortened(values: Array, type: str, *, truncate: bool = False) -> Array:
    """In f32, the nearest values of f16, bf16 or tf32; or with `truncate`, the next towards 0."""
    values = values.astype(np.float32, copy=False)
    if type == "f16" and not truncate:
        return values.astype(np.float16).astype(np.float32)
    bits, drop = values.view(np.uint32), _DROPPED_BITS[type]
    if not truncate:
        bits = bits + ((1 << drop - 1) - 1) + (bits >> drop & 1)
    short = np.where(np.isfinite(values), (bits >> drop << drop).view(np.float32), values)
    if type == "f16":
        subnormal = np.trunc(values / _F16_SPACING) * _F16_SPACING
        return np.where(np.abs(values) < _F16_NORMAL, subnormal, short)
    return short


@dataclass(frozen=True)
class Shortened:
    """Some operands in a short float. Unless `overflow`, a value beyond its range is kept."""

    type: str
    slots: tuple[int, ...]
    truncate: bool = False
    overflow: bool = False

    def __call__(self, node: Isolated) -> Isolated:
        changed = [slot for slot in self.slots if node[slot].layout.type.name != self.type]
        return node.with_operands({slot: self._of(node[slot]) for slot in changed})

    def _of(self, operand: Strided) -> Array:
        values = operand.numpy()
        short = shortened(values, self.type, truncate=self.truncate)
        if not self.overflow:
            short = np.where(np.isinf(short), values, short)
        return short.astype(values.dtype)


@dataclass(frozen=True)
class ScaledQueries:
    """Attention's queries, rounded after they are scaled; with `twice`, also both factors."""

    type: str
    twice: bool = False
    truncate: bool = False

    def __call__(self, node: Isolated) -> Isolated:
        queries = node[0].numpy().astype(np.float32)
        scale = np.array(node.params["scale"] / (node.params["logit_softcap"] or 1), np.float32)
        if not scale:
            return node
        factors = [shortened(x, self.type) if self.twice else x for x in (queries, scale)]
        short = shortened(factors[0] * factors[1], self.type, truncate=self.truncate) / scale
        return node.with_operands({0: np.where(np.isinf(short), queries, short)})


@dataclass(frozen=True)
class Retied:
    """Values moved off their ties, so that a backend's own quantiser gives the codes of `rule`."""

    slot: int
    block: int
    rule: str

    def __call__(self, node: Isolated) -> Isolated:
        values, top = _blocks(node[self.slot].numpy(), self.block)
        codes = _TIES[self.rule](values, top)
        moved = np.where(codes != _TIES["x86"](values, top), codes * (top / 127), values)
        shape = node[self.slot].layout.ne[::-1]
        return node.with_operands({self.slot: moved.astype(np.float32).reshape(shape)})


@dataclass(frozen=True)
class Quantised:
    """One operand in blocks of 8-bit codes, as GPUs have it for every type of weights.

    With `raw_sums`, the weights' offsets meet the sums of the unrounded values. That is a longer
    product: each row of weights is followed by its offsets, and each of the other operand by
    what its rounding lost.
    """

    slot: int
    block: int = 32
    f16_scales: bool = False
    raw_sums: bool = False

    def __call__(self, node: Isolated) -> Isolated:
        given = node[self.slot].numpy()
        values, top = _blocks(given, self.block)
        codes, step = round_away(np, values * (127 / top)), top / 127
        rounded = codes * (self._stored(node, step) if self.f16_scales else step)
        node = replace(node, unrounded=given)
        if not self.raw_sums:
            return node.with_operands({self.slot: rounded.reshape(given.shape)})
        weights = node[1 - self.slot]
        lost = (values - rounded).reshape(given.shape)
        return node.with_operands(
            {
                self.slot: np.concatenate([rounded.reshape(given.shape), lost], axis=-1),
                1 - self.slot: np.concatenate([weights.numpy(), _offsets(weights)], axis=-1),
            }
        )

    def _stored(self, node: Isolated, step: Array) -> Array:
        """Attention scales its queries first."""
        scale = np.float32(node.params.get("scale") or 1)
        short = shortened(step * scale, "f16") / scale
        return np.where(np.isinf(short), step, short)


def metal_operands(node: Isolated) -> Isolated:
    """f16 operands. For codes in the upper half of a byte, Metal divides the block's f16 scale by
    16 in f16, which loses digits where the quotient is subnormal, as it is in most q4_K blocks."""
    type, data = node[0].layout.type, node[0].elements()
    scale = half(data.reshape(-1, type.size), 0)
    ratio = shortened(scale / 16, "f16") * 16 / np.where(scale == 0, 1, scale)
    run = 16 if type.block == 32 else 32
    upper = np.arange(type.block) // run % 2 == 1
    weights, offsets = (x.reshape(-1, type.block) for x in (node[0].numpy(), _offsets(node[0])))
    weights = np.where(upper, (weights - offsets) * ratio + offsets, weights)
    decoded = node.with_operands({0: weights.reshape(node[0].layout.ne[::-1])})
    return Shortened("f16", (0, 1))(decoded)


def backwards(node: Isolated) -> Isolated:
    """A scatter that writes its rows from the last to the first."""
    rows, indices = node[0].elements(), node[1].elements()
    return node.with_operands({0: rows[:, :, ::-1], 1: indices[..., ::-1]})


def _blocks(values: Array, block: int) -> tuple[Array, Array]:
    rows = values.astype(np.float32, copy=False).reshape(-1, block)
    top = np.abs(rows).max(axis=-1, keepdims=True)
    return rows, np.where(top > 2.0**-120, top, np.float32(127))


def _offsets(weights: Strided) -> Array:
    """For each weight, the offset that a kernel multiplies by a stored sum of activations."""
    type, shape = weights.layout.type, weights.layout.ne[::-1]
    scales, _, offsets = blocks.unpack(np, type, weights.elements())
    if offsets is None:
        offsets = -_CENTRES[type.name] * scales
    each: Array = offsets.repeat(type.block // offsets.shape[-1], axis=-1).reshape(shape)
    if type.name == "q2_K":  # there is room for only six sums of 16 in each 128 values
        each[..., np.arange(shape[-1]) % 128 >= 96] = 0
    return each
