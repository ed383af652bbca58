"""Tests over many elements, which see errors that are far below each element's limit."""

import math

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.audit.arithmetic import Noise
from ggnb._diagnose.audit.noise import Estimate, roundings
from ggnb._diagnose.audit.terms import finite

GGML_NMSE = 5e-4  # what test-backend-ops allows a product or attention on any backend

# Errors are in units of their estimated deviation, and chance reaches these once in 1e9 or so.
_CHANCE = 5.5  # over √n: how far the RMS of n errors exceeds 1
_ROW = 1.5  # a row's errors may share a cause, such as one score
_SIGNIFICANT = 8.0  # a term's correlation with the errors, in units of that of a typical term
_SHARE = 0.5  # of a term that is missing or doubled; no rounding that counts here loses as much
_ROUNDING = 3.0  # over √roundings: the largest error of one, which can swallow a smaller term
_MEDIAN = 0.6745  # of |x|, for a standard normal x


def beyond_noise(
    difference: Array, expected: Array, deviation: Array, estimate: Estimate, noise: Noise
) -> Array:
    """The elements to blame where the errors, taken together, are not this noise."""
    errors = difference / deviation
    squares = errors**2
    length = errors.shape[-1]
    rows = np.sqrt(squares.mean(axis=-1, keepdims=True)) > _ROW + _CHANCE / math.sqrt(length)
    # Equal rows err equally, so only the shorter side counts as independent.
    independent = min(length, errors.size // length)
    whole = math.sqrt(squares.mean()) > 1 + _CHANCE / math.sqrt(independent)
    # Attention's sums grow with the context, and what they lose must not become an excuse.
    is_lossy = (
        estimate.is_attention
        and np.square(difference).sum() > GGML_NMSE * np.square(expected).sum()
    )
    if (
        whole
        or is_lossy
        or (noise.f16_sums and _follows_a_term(errors, deviation, estimate, noise))
    ):
        return (squares >= min(1.0, float(np.median(squares)))) & (squares > 0)
    blamed: Array = rows & (squares > 1)
    return blamed


def _follows_a_term(errors: Array, deviation: Array, estimate: Estimate, noise: Noise) -> bool:
    """Whether the errors hold much of one term of every sum, as when the last one is dropped."""
    if estimate.is_attention:
        errors, deviation = errors.swapaxes(1, 2), deviation.swapaxes(1, 2)
    terms = estimate.terms
    weights, activations, _ = terms
    weight = np.where(errors != 0, 1 / deviation, 0)

    def by_term(weights: Array, activations: Array, results: Array) -> Array:
        sums: Array = (terms.product(weights.mT, results) * activations).sum(axis=(0, 1, 2))
        return sums

    overlap = by_term(weights, activations, errors * weight)
    energy = by_term(weights**2, activations**2, weight**2)
    if not (seen := energy > 0).any():
        return False
    overlap, energy = np.abs(overlap[seen]), energy[seen]
    swallowed = finite(_ROUNDING**2 / roundings(terms, noise) * (weight > 0)).sum()
    scores = overlap / np.sqrt(energy)
    typical = max(float(np.median(scores)) / _MEDIAN, math.sqrt((errors**2).mean()))
    significant = scores > _SIGNIFICANT * typical + math.sqrt(swallowed)
    return bool((significant & (overlap > _SHARE * energy)).any())
