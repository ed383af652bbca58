"""How far each element of a healthy result may lie from its recomputation.

A result made of n terms may be off by (8·unit + 4·sums·√n) · (|result| + spread), where the spread
is the root of the sum of the terms' squares. So the limit grows where terms cancel, and only there.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ggnb._core import TYPES, Array, ElementType, Strided
from ggnb._diagnose.audit.arithmetic import BF16, F16, F32, Arithmetic
from ggnb._diagnose.audit.noise import Estimate, estimate
from ggnb._diagnose.audit.quantisers import nearness
from ggnb._diagnose.audit.terms import finite
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

_FLUSHED = 2.0**-110  # kernels give 0 once an intermediate value leaves f32's range
_SMALL = 2.0**-16  # of a row's scale: below this, no costlier limit is worked out
_PROBE = 2.0**-12  # far above f32's noise, and small enough for every op to be linear
_POOL = 32  # neighbours whose spreads are pooled
_SEED = 0
DEVIATIONS = 6.0  # in a limit; they are overestimated, so that chance never reaches this
# The unit roundoff and the smallest value of each short float.
_SHORT = {"f16": (F16, 2.0**-24), "bf16": (BF16, 2.0**-133), "f8_e4m3": (2.0**-4, 2.0**-9)}


class Bound(NamedTuple):
    """A limit that needs only the right result, which native/core/agreement.cpp can apply too."""

    floor: float = 0.0
    own: float = 0.0  # a share of the element's size
    # Shares of its row's sizes.
    mean: float = 0.0
    typical: float = 0.0
    largest: float = 0.0

    def of(self, size: Array) -> Array:
        limit = self.floor + self.own * size
        if self.mean or self.typical:
            mean = size.mean(axis=-1, keepdims=True)
            limit += self.mean * mean + self.typical * np.minimum(mean, _typical(size))
        if self.largest:
            limit += self.largest * size.max(axis=-1, keepdims=True)
        return limit


class Case(NamedTuple):
    """A node as one arithmetic has it. Arrays have four axes, and are 0 where not finite."""

    node: Isolated
    arithmetic: Arithmetic
    backend: str
    type: ElementType
    expected: Array
    actual: Array
    stored: Strided | None = None  # the result's own bytes

    def exact(self, node: Isolated) -> Array:
        return finite(node.compute(self.backend, "none").numpy())

    def relative(self, terms: float) -> float:
        return _relative(self.arithmetic, terms)

    def first(self, size: Array) -> Array:
        return _bound(self.node, self.arithmetic).of(size)


def limits(case: Case, noise: Estimate | None = None) -> Iterator[Array]:
    """Limits for each element: cheap ones that most results meet, and then the full one.

    `noise` is the estimate for an arithmetic that has one, where the caller has made it already.
    """
    if case.arithmetic.searched:
        yield _FLUSHED + nearness(case.type, case.expected, case.actual, case.stored)
        return
    if case.arithmetic.noise:
        noise = noise or estimate(case.node, case.arithmetic)
        yield _FLUSHED + DEVIATIONS * noise.deviation
        return
    op = case.node.op
    size = np.abs(case.expected)
    if case.type.integer or op in traits.SELECTION:
        yield np.full_like(size, _FLUSHED)
        return
    copied = op in traits.EXACT
    base = _FLUSHED if copied and case.arithmetic.tight else _FLUSHED + last_place(case.type, size)
    if case.arithmetic.stored:
        base = base + last_place(TYPES[case.arithmetic.stored], size)
    if copied:
        found = _copy(case, size)
    elif op in traits.PRODUCT:
        found = _product(case, size)
    elif op in traits.FLASH_ATTENTION:
        found = _attention(case, size)
    elif op in traits.SOFTMAX:
        found = _soft_max(case, size)
    elif op in traits.ROTATION:
        found = _rope(case, size)
    else:
        found = _general(case, size)
    yield from (base + limit for limit in found)


def first_bound(node: Isolated, arithmetic: Arithmetic, type: ElementType) -> Bound | None:
    """No more than the first of `limits`; None unless that is a `Bound` on plain numbers."""
    if not arithmetic.tight or type.name not in ("f32", "f16", "bf16") or OPS[node.op].unwritten:
        return None
    bound = _bound(node, arithmetic)
    floor, own = bound.floor + _FLUSHED, bound.own
    if type.name in _SHORT and node.op not in traits.EXACT:
        floor, own = floor + _SHORT[type.name][1], own + 2 * _roundoff(type)
    return bound._replace(floor=floor, own=own)


def _relative(arithmetic: Arithmetic, terms: float) -> float:
    return 8 * arithmetic.unit + 4 * arithmetic.sums * math.sqrt(terms)


def _bound(node: Isolated, arithmetic: Arithmetic) -> Bound:
    op = node.op
    if op in traits.EXACT:  # scale·code + offset may be fused
        return Bound(largest=4 * F32 if node.operands and node[0].layout.type.quantised else 0)
    if op in traits.PRODUCT:
        # A typical result of the same row stands in for the spread, which needs decoded weights.
        half = _relative(arithmetic, node[0].layout.ne[0]) / 2
        return Bound(own=half, typical=half)
    if op in traits.FLASH_ATTENTION:
        return Bound(own=_SMALL, mean=_SMALL)
    if op in traits.SOFTMAX:
        return Bound(own=_relative(arithmetic, node[0].layout.ne[0]))
    if op in traits.ROTATION:
        furthest = float(np.abs(node[1].numpy()).max(initial=0.0))
        return Bound(largest=min(8 * arithmetic.unit * (1 + furthest), _SMALL))
    if not arithmetic.table:
        return Bound(own=8 * F32)
    last = [operand for operand in node.operands if operand][-1]
    gates = np.abs(finite(last.numpy())).max() if op in traits.GATED else 1
    return Bound(floor=2.0**-24 * gates, own=8 * F32 + 2 * F16)


def _copy(case: Case, size: Array) -> Iterator[Array]:
    node = case.node
    if case.type.quantised and node.op in traits.TRANSFER:
        yield _either_side_of_a_tie(case, size)
    else:
        yield case.first(size)


def _either_side_of_a_tie(case: Case, size: Array) -> Array:
    """Quantisers may break a tie differently: allow a code as near the source as the expected."""
    source = case.node[0].numpy().astype(np.float32)
    if case.node.op in traits.SCATTER:
        slot = OPS[case.node.op].writes or 0
        unrounded = case.node.with_operands({0: source, slot: case.node[slot].numpy()})
        source = case.exact(unrounded)
    source = finite(source).reshape(size.shape)
    ours, theirs = case.expected - source, case.actual - source
    slack = 4 * F16 * _block_maxima(size, case.type.block)  # the stored scale is rounded too
    tie = (ours * theirs < 0) & (np.abs(ours + theirs) <= slack)
    return np.where(tie & (np.abs(ours) > slack / 2), 2 * np.abs(ours) + slack, 0)


def _product(case: Case, size: Array) -> Iterator[Array]:
    node = case.node
    terms = node[0].layout.ne[0]
    relative = case.relative(terms)
    yield case.first(size)
    weights, weight_scale = _squares(node[0].numpy())
    # Kernels sum scale·code and the offsets apart. Those sums cancel, most of all where the
    # activations share a sign, and they are large even where a weight is near 0.
    quantised = node[0].layout.type.quantised
    if quantised:
        weights += weights.mean(axis=-1, keepdims=True)

    def spread(activations: Array) -> Array:
        squares, scale = _squares(activations)
        squared = case.exact(node.with_operands({0: weights, 1: squares}))
        return np.sqrt(np.abs(squared)) * (weight_scale * scale)

    activations = node[1].numpy()
    shared = finite(activations).sum(axis=-1, keepdims=True) / (4 * math.sqrt(terms or 1))
    yield relative * (size + spread(np.hypot(activations, shared) if quantised else activations))


def _attention(case: Case, size: Array) -> Iterator[Array]:
    """Scores that are off by d move the result by up to 2d · Σ p·|v|."""
    node, arithmetic = case.node, case.arithmetic
    cells = _cells(node)
    yield case.first(size)
    queries, keys, values = (finite(node[slot].numpy()) for slot in range(3))
    unsigned = np.abs(values).astype(np.float32)
    weighted = case.exact(node.with_operands({1: keys.astype(np.float32), 2: unsigned}))
    # The spread of the largest dot product that each query can meet, by head and token.
    largest = np.square(keys).max(axis=-2, keepdims=True)
    for axis in (0, 1):
        largest = largest.repeat(queries.shape[axis] // largest.shape[axis], axis)
    scores = np.sqrt((np.square(queries) * largest).sum(axis=-1, keepdims=True))
    scores = abs(node.params["scale"]) * scores.swapaxes(1, 2) + _mask_level(node, 3)
    score_error = (4 * arithmetic.unit + 4 * F32 * math.sqrt(keys.shape[-1])) * scores
    sum_error = 2 * arithmetic.sums * (np.sqrt(cells) + cells / 32)
    yield (8 * arithmetic.unit + score_error + sum_error) * weighted


def _soft_max(case: Case, size: Array) -> Iterator[Array]:
    """The absolute error of an exponent is the relative error of its probability."""
    node = case.node
    scores = np.where(size > 0, np.abs(finite(node[0].numpy())), 0).max(axis=-1, keepdims=True)
    exponent = abs(node.params["scale"]) * scores + _mask_level(node, 1) - np.log(size + _FLUSHED)
    yield size * (case.relative(size.shape[-1]) + 4 * case.arithmetic.unit * exponent)


def _rope(case: Case, size: Array) -> Iterator[Array]:
    """ggml reaches pair i's angle by i multiplications, so the angle's error grows with both."""
    node, unit = case.node, case.arithmetic.unit
    scale = size.max(axis=-1, keepdims=True) + np.zeros_like(size)
    yield case.first(size)
    given = node.get(2)
    factors = given.numpy() if given else np.ones((1, 1, 1, size.shape[-1] // 2), np.float32)
    slip = (16 + 3 * np.arange(factors.shape[-1])) * unit
    turned = (
        case.exact(node.with_operands({2: (factors * (1 + way * slip)).astype(np.float32)}))
        for way in (1, -1)
    )
    yield 8 * unit * scale + np.maximum(*(np.abs(result - case.expected) for result in turned))


def _general(case: Case, size: Array) -> Iterator[Array]:
    node = case.node
    operands = [operand.layout for operand in node.operands if operand]
    elementwise = node.op in traits.ELEMENTWISE
    terms = max((max(layout.size / size.size, *layout.ne) for layout in operands), default=1)
    relative = case.relative(1 if elementwise else min(terms, 4096))
    yield (limit := case.first(size))
    yield limit + relative * (
        size + _probed(case, pooled=not elementwise) + _cancelling(case, size)
    )


def _probed(case: Case, pooled: bool) -> Array:
    """The spread, measured: how far results move when each input moves by a random fraction."""
    node, random = case.node, np.random.default_rng(_SEED)
    inputs = {
        slot: operand.numpy()
        for slot, operand in enumerate(node.operands)
        if operand and operand.layout.type.name in ("f32", "f16", "bf16")
    }
    centre = case.exact(node)
    step = max(_PROBE, 4 * _roundoff(case.type))
    probes = 4 if pooled and centre.size >= _POOL else 12
    squares = np.zeros_like(centre)
    for _ in range(probes):
        moved = {
            slot: (x * (1 + step * random.standard_normal(x.shape))).astype(x.dtype)
            for slot, x in inputs.items()
        }
        squares += np.square(case.exact(node.with_operands(moved) if moved else node) - centre)
    if pooled:
        flat = squares.reshape(-1)
        starts = np.arange(0, max(flat.size - _POOL, 0) + 1, _POOL)
        counts = np.diff(starts, append=flat.size)
        flat += (np.add.reduceat(flat, starts) / counts).repeat(counts)
        squares = flat.reshape(centre.shape)
    return np.sqrt(squares / probes) / step


def _cancelling(case: Case, size: Array) -> Array | float:
    """The size of terms that cancel inside a formula, as in 1 + tanh(x) and exp(x) - 1."""
    node = case.node
    if node.op in traits.CANCELS_OPERANDS:
        factors = [np.abs(finite(operand.numpy())) for operand in node.operands if operand]
        if node.op in traits.GATED and len(factors) == 1:
            factors = np.split(factors[0][..., : 2 * size.shape[-1]], 2, axis=-1)
        return math.prod(factors)
    if node.op in traits.CANCELS_RESULTS:
        return float(size.max())
    if node.op in traits.CANCELS_PIXELS:  # a cubic weight near 0 is a difference of terms near 4
        return 4 * np.abs(case.exact(node.with_operands({0: _largest_nearby(node[0].numpy())})))
    approximate = case.arithmetic.simulated and node.op in traits.FAST_MATH
    return 1.0 if approximate or node.op in traits.CANCELS_ONE else 0.0


def _largest_nearby(image: Array) -> Array:
    """The largest size within two pixels of each, which is as far as a cubic reaches."""
    size = np.abs(finite(image)).astype(image.dtype)
    for axis in (-1, -2):
        at = np.arange(size.shape[axis])
        size = np.max([size.take(at + step, axis, mode="clip") for step in range(-2, 3)], axis=0)
    return size


def _cells(attention: Isolated) -> Array:
    """The most cache cells that each query sees, shaped to broadcast over the result."""
    if (mask := attention.get(3)) is None:
        return np.array(max(attention[1].layout.ne[1], 1))
    seen = np.isfinite(mask.numpy()[:, :, : attention[0].layout.ne[1]]).sum(axis=-1)
    return np.array(seen.max(axis=(0, 1), initial=1)).reshape(-1, 1, 1)


def _mask_level(node: Isolated, slot: int) -> float:
    """The magnitude of what the mask adds to the scores that win."""
    mask = node.get(slot)
    if mask is None or not mask.layout.size:
        return 0.0
    rows = mask.numpy()[:, :, : node[0].layout.ne[1]].astype(np.float32)
    return float(np.abs(finite(rows.max(axis=-1))).max())


def last_place(type: ElementType, size: Array) -> Array | float:
    """One unit in the last place of a result that is stored in fewer bits than f32 has."""
    if type.quantised:
        return _block_maxima(size, type.block) * 2.0 ** (2 - 8 * type.size // type.block)
    if type.size >= 4:
        return 0.0
    return 2 * _roundoff(type) * size + _SHORT[type.name][1]


def _roundoff(type: ElementType) -> float:
    return _SHORT[type.name][0] if type.name in _SHORT else F32


def _typical(size: Array) -> Array:
    """Twice the median of a sample of each row, which a few huge results do not move."""
    sample = np.sort(2 * size[..., :: max(size.shape[-1] // 32, 1)], axis=-1)
    middle: Array = sample[..., sample.shape[-1] // 2, None]
    return middle


def _block_maxima(size: Array, block: int) -> Array:
    maxima: Array = size.reshape(-1, block).max(axis=-1)
    return maxima.repeat(block).reshape(size.shape)


def _squares(values: Array) -> tuple[Array, float]:
    """The squares of `values / scale` in f32, and a scale that keeps them in its range."""
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    scale = float(np.abs(values).max(initial=0)) or 1.0
    return np.square(values / np.float32(scale)), scale
