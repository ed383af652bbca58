"""How large the errors are that an arithmetic's `Noise` leaves in a product or in attention.

A rounding with unit roundoff u errs by at most u·|x|, evenly spread: its variance is under u²x²/3.
These add up to a bound on each result's standard deviation, about twice the true one.
"""

import math
from typing import NamedTuple

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.audit.arithmetic import F16, Arithmetic, Noise
from ggnb._diagnose.audit.arithmetic.model import ROUNDOFFS
from ggnb._diagnose.audit.terms import Attention, Terms, finite
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits

_UNDERFLOW = 2.0**-25  # the largest error of a subnormal f16
_HEADROOM = 8  # GPUs keep attention's sums this much smaller, against overflow
_CHECKPOINTS = 8  # places along a row at which the size of its running sum is taken
_LEVELS = (1, 4)  # times a row's typical one, at which small terms are taken to be lost
_TINY = 1e-300
_BLOCK = 32
_NEAR_TIE = 2.0**-14  # of a step: GPUs divide to within 4 units in the last place of 127
_CODES = 16 * 127  # the largest product of a 5-bit code, less its mean, and an 8-bit one


class Estimate(NamedTuple):
    """Arrays are shaped like the result."""

    deviation: Array  # the root of the mean square of a healthy error, `bias` included
    bias: Array  # the size of the terms that an f16 sum loses whole, which do not average out
    terms: Terms
    is_attention: bool  # if so, the result has the axes 1 and 2 of the sums of `terms` exchanged
    row_factor: Array | float = 0.0  # the variance of a factor that a whole row shares


def estimate(node: Isolated, arithmetic: Arithmetic) -> Estimate:
    """For an arithmetic that has `noise`. It has prepared `node`."""
    noise = arithmetic.noise
    assert noise is not None
    if node.op in traits.PRODUCT:
        terms = Terms.of(node)
        variance, bias = _of_sums(terms, arithmetic, noise, _UNDERFLOW)
        variance += _of_codes(terms, _tied_steps(node, noise), noise)
        return Estimate(np.sqrt(variance + bias**2), bias, terms, is_attention=False)
    attention = Attention.of(node, arithmetic.rounding)
    shares = attention.shares()
    terms = Terms(attention.values.mT, shares)
    # Sums are kept relative to the largest share, and so is what underflows in them.
    floor = _HEADROOM * _UNDERFLOW * shares.max(axis=-1, keepdims=True)
    variance, bias = _of_sums(terms, arithmetic, noise._replace(offsets=False), floor)
    variance += floor**2 / 3 * terms.product(terms.weights**2, (shares > 0).astype(np.float64))
    of_scores, factor = _of_scores(node, attention, terms, arithmetic, noise)
    deviation = np.sqrt(variance + of_scores + bias**2)
    deviation, bias, factor = (x.swapaxes(1, 2) for x in (deviation, bias, factor))
    return Estimate(deviation, bias, terms, is_attention=True, row_factor=factor)


def roundings(terms: Terms, noise: Noise) -> Array:
    """For each row of activations, how often its sums are rounded to f16. Adding 0 is exact."""
    count: Array = np.count_nonzero(terms.activations, axis=-1, keepdims=True)
    return np.ceil(count / noise.f16_sums) + math.log2(noise.f16_sums)  # lanes are added in pairs


def _of_sums(
    terms: Terms, arithmetic: Arithmetic, noise: Noise, floor: Array | float
) -> tuple[Array, Array]:
    """The variance and the bias that come of rounding the terms and adding them."""
    weights, activations, _ = terms
    total, running = _running_sums(terms, _CHECKPOINTS if noise.f16_sums else 1)
    spread = terms.product(weights**2, activations**2)
    size = total**2 + spread
    in_f32 = 2 * arithmetic.unit + arithmetic.sums * math.sqrt(weights.shape[-1])
    variance = (2 * in_f32**2 + ROUNDOFFS.get(arithmetic.stored or "", 0) ** 2 / 3) * size
    variance += _of_terms(terms, total, spread, noise) + (floor**2 if arithmetic.stored else 0)
    if not noise.f16_sums:
        return variance, np.zeros_like(total)
    # Each lane has its own part of the terms, which is larger than its part of their sum.
    count = roundings(terms, noise)
    variance += (F16**2 * (count * (running + spread / 4) + 2 * size) + count * floor**2) / 3
    return variance, _lost(terms, np.sqrt(running) / noise.f16_sums)


def _of_terms(terms: Terms, total: Array | float, spread: Array, noise: Noise) -> Array:
    """Two roundings of each term; and one of a factor that many terms share, such as a scale."""
    variance = 2 * spread + total**2
    if noise.offsets:  # each is as large as its block's largest weight, and meets the block's sum
        offsets = np.abs(_blocks(terms.weights)).max(axis=-1) ** 2
        blocks = _blocks(terms.activations)
        variance += 2 * terms.product(offsets, blocks.sum(-1) ** 2 + (blocks**2).sum(-1) / 4)
    result: Array = noise.terms**2 / 3 * variance
    return result


def _running_sums(terms: Terms, parts: int) -> tuple[Array, Array]:
    """The sums, and a bound on the mean of their squares on the way there."""
    weights, activations, _ = terms
    count = np.count_nonzero(activations, axis=-1, keepdims=True).clip(min=1)
    total = squares = np.zeros((*activations.shape[:3], weights.shape[2]))
    step = max(math.ceil(weights.shape[-1] / parts), 1)
    for start in range(0, weights.shape[-1], step):
        part = activations[..., start : start + step]
        after = total + terms.product(weights[..., start : start + step], part)
        share = np.count_nonzero(part, axis=-1, keepdims=True) / count
        squares, total = squares + share * np.maximum(total**2, after**2), after
    return total, squares


def _lost(terms: Terms, running: Array) -> Array:
    """The sum of the terms that are too small to change a running sum of this size."""
    weights, activations, _ = terms
    ones = np.ones_like(activations[..., :1])
    typical = terms.product(np.abs(weights).mean(axis=-1, keepdims=True), ones)
    # An activation is too small below this. That differs along a row, so two levels are tried.
    smallest = F16 / 2 * finite(running / typical)
    level = np.sqrt((smallest**2).mean(axis=-1, keepdims=True))
    fourth, lost = np.square(np.square(activations)), np.zeros_like(running)
    for factor in _LEVELS:
        small = activations / (1 + fourth / np.maximum((factor * level) ** 4, _TINY))
        share = np.minimum(finite(smallest / (factor * level)), 1) ** 2 if factor > 1 else 1
        lost = np.maximum(lost, share * np.abs(terms.product(weights, small)))
    return lost


def _of_codes(terms: Terms, steps: Array | None, noise: Noise) -> Array | float:
    """The variance that comes of rounding to 8 bits in ways that are not repeated exactly."""
    weights, activations, _ = terms
    variance: Array | float = 0.0
    if steps is not None:
        steps = np.tile(steps, (1, 1, activations.shape[2] // steps.shape[2], 1))  # for each expert
        variance += terms.product(_met_by(steps, weights) ** 2, steps**2)
    if noise.f16_scales:
        variance += (_UNDERFLOW * _CODES) ** 2 / 27 * weights.shape[-1]  # both codes vary evenly
    if noise.rows:
        for w, x in ((weights**2, _row_error(activations)), (_row_error(weights), activations**2)):
            variance += terms.product(w, x)
    return variance


def _tied_steps(node: Isolated, noise: Noise) -> Array | None:
    """For the values next to a tie, the step between their block's codes; elsewhere 0."""
    if not noise.ties or node.unrounded is None:
        return None
    values = finite(node.unrounded)
    steps = np.zeros_like(values)
    for length in (_BLOCK, 2 * _BLOCK):
        if values.shape[-1] % length == 0:
            blocks = np.abs(values).reshape(-1, length)
            step = blocks.max(axis=-1, keepdims=True) / 127
            tied = np.abs(blocks / step % 1 - 0.5) < _NEAR_TIE
            steps = np.maximum(steps, (step * tied).reshape(values.shape))
    return steps if steps.any() else None


def _met_by(codes: Array, weights: Array) -> Array:
    """The weights, less their offsets where those follow them and meet unrounded sums."""
    length = codes.shape[-1]
    return weights[..., :length] - weights[..., length:] if weights.shape[-1] > length else weights


def _row_error(values: Array) -> Array:
    step = np.abs(values).max(axis=-1, keepdims=True) / 127
    return np.broadcast_to(step**2 / 6, values.shape)


def _of_scores(
    node: Isolated, attention: Attention, mixed: Terms, arithmetic: Arithmetic, noise: Noise
) -> tuple[Array, Array]:
    """A score that is off by d moves the result o by p·d·(v - o).

    Gives the variance of each element and, for scores in f16, that of the part along o, as a
    share of o. Where one cell takes much of the attention and adds little, as a sink does, its
    score scales the row.
    """
    products, (values, shares, _) = attention.products, mixed
    keys, queries, _ = products
    scale, length = node.params["scale"], keys.shape[-1]
    scores, result = finite(attention.scores), mixed.product(values, shares)
    in_f32 = (2 * arithmetic.unit + arithmetic.sums * math.sqrt(length)) ** 2
    if noise.terms or noise.f16_scores:
        spread = products.product(keys**2, queries**2)
        errors = scale**2 * _of_terms(products, 0.0, spread, noise)
    else:  # f32's errors hardly count, so the largest keys stand in for all
        spread = products.product((keys**2).max(axis=2, keepdims=True), queries**2)
        scores, errors = np.abs(scores * (shares > F16)).max(axis=-1, keepdims=True), 0 * spread
    count = length / noise.f16_scores + math.log2(noise.f16_scores) + 4 if noise.f16_scores else 0
    errors += (in_f32 + F16**2 / 6 * count) * (scale**2 * spread + scores**2)

    each = shares**2 * errors
    variance: Array = np.abs(
        mixed.product(values**2, each)
        - 2 * result * mixed.product(values, each)
        + result**2 * each.sum(axis=-1, keepdims=True)
    )
    factor = np.zeros_like(result[..., :1])
    if noise.f16_scores:
        energy = (result**2).sum(axis=-1, keepdims=True)
        along = (mixed.product(values.mT, result) - energy) / (energy + _TINY)
        factor = (each * along**2).sum(axis=-1, keepdims=True)
    if (steps := _tied_steps(node, noise)) is not None:
        # A query's error reaches all cells at once, so these add up and not in squares.
        each = shares * abs(scale) * products.product(np.abs(_met_by(steps, keys)), steps)
        moved = mixed.product(np.abs(values), each) + np.abs(result) * each.sum(-1, keepdims=True)
        variance += moved**2
    return variance, factor


def _blocks(values: Array) -> Array:
    return values.reshape(*values.shape[:-1], -1, _BLOCK)
