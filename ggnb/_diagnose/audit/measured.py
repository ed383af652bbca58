"""A wrong result beside the right one, element by element."""

from typing import NamedTuple

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.audit.arithmetic import Arithmetic
from ggnb._diagnose.audit.limits import Case, limits
from ggnb._diagnose.pieces import Piece
from ggnb.ops._op import OPS


class Measured(NamedTuple):
    """Arrays in f64, with four axes."""

    actual: Array
    expected: Array
    limit: Array
    wrong: Array


def measured(piece: Piece, arithmetic: Arithmetic, backend: str) -> Measured:
    node = arithmetic.prepare(piece.node)
    expected = node.compute(backend, arithmetic.rounding).numpy().astype(np.float64, order="C")
    actual = piece.result.numpy().astype(np.float64, order="C")
    if unwritten := OPS[node.op].unwritten:
        left = unwritten(node.graph()[-1])
        actual.reshape(-1)[left] = expected.reshape(-1)[left]
    finite = np.isfinite(actual) & np.isfinite(expected)
    known = np.where(np.isfinite(expected), expected, 0)
    type = piece.result.layout.type
    case = Case(
        node, arithmetic, backend, type, known, np.where(finite, actual, known), piece.result
    )
    limit = np.maximum.reduce(np.broadcast_arrays(*limits(case)))
    return Measured(actual, expected, limit, ~agrees(actual, expected, limit))


def agrees(a: Array, b: Array, limit: Array) -> Array:
    within = (np.abs(a - b) <= limit) & np.isfinite(limit)
    agreeing: Array = within | (a == b) | (np.isnan(a) & np.isnan(b))
    return agreeing
