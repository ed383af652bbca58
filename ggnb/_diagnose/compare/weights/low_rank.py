"""Recognises a difference of low rank, which is what merging a LoRA makes."""

import math
from typing import Any

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.weights.rows import rounding_noise

CORNER = 320  # the rows and columns that are looked at: enough for a rank of 128
_NARROW = 16  # fewer singular values do not show where those of noise end


def differs_by_low_rank(matrix: Array, reference: Array, noise: float) -> bool:
    """Whether a few singular values of the difference stand out, and the rest of it is noise.

    They stand out long before the difference as a whole exceeds a quantiser's noise.
    """
    # Every weight is looked at, and f32 is ample beside a quantiser's noise.
    precision: Any = np.float32 if noise > tol.SHORT_FLOAT else np.float64
    mine, theirs = (side[:CORNER, :CORNER].astype(precision) for side in (matrix, reference))
    difference, energy = mine - theirs, np.square(theirs).sum()
    if min(difference.shape) < _NARROW or not energy or not np.isfinite(difference).all():
        return False
    if noise > tol.SHORT_FLOAT:  # a quantiser may shrink the weight
        difference -= theirs * (difference * theirs).sum() / energy
    if len(difference) > difference.shape[1]:
        difference = difference.T
    # Noise is larger in some rows and columns. Evening them out leaves the rank as it is.
    sizes = _norms(difference, 1)
    sizes = sizes * _norms(difference / sizes, 0)
    leading = _above_noise(difference / sizes)
    if leading is None or not _is_spread(leading) or not _is_spread(leading * sizes):
        return False
    noise += rounding_noise(mine) + rounding_noise(theirs) + tol.COMPUTED
    return bool(np.square(difference - leading * sizes).sum() <= tol.WEIGHT_MARGIN * noise * energy)


def _above_noise(matrix: Array) -> Array | None:
    """The part of a wide matrix whose singular values are too large for noise."""
    rows, columns = matrix.shape
    gram = matrix @ matrix.T
    if np.square(gram).sum() <= tol.PEAKED * np.trace(gram) ** 2 * (1 / rows + 1 / columns):
        return None
    squares, vectors = np.linalg.eigh(gram.astype(float))
    # By Marchenko and Pastur's law, from the median.
    aspect = rows / columns
    edge = np.median(squares) * (1 + math.sqrt(aspect)) ** 2 / (1 - aspect / 3)
    chosen = vectors[:, squares > max(tol.ABOVE_NOISE * edge, tol.COMPUTED * squares[-1])]
    return chosen @ (chosen.T @ matrix) if chosen.size else None


def _is_spread(matrix: Array) -> bool:
    """A few damaged rows or columns are of low rank too, as is the rounding of a few equal rows."""
    lines = (np.square(matrix).sum(axis) for axis in (0, 1))
    return all(np.median(energies) > tol.SPREAD * energies.mean() for energies in lines)


def _norms(matrix: Array, axis: int) -> Array:
    norms = np.linalg.norm(matrix, axis=axis, keepdims=True)
    return np.where(norms > 0, norms, 1.0)
