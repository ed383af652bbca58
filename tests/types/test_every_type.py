"""Each element type decodes, prints, has statistics and multiplies, on every backend."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core import blocks
from ggnb._core.layout import Layout
from ggnb._core.types import TYPES
from support import rounding
from support.statistics import assert_describes

ROWS, WIDTH = 5, 512


def random_matrix(type):
    """A leaf of random bytes that stand for numbers of a moderate size, and those numbers."""
    data = np.random.default_rng(type.id).integers(0, 256, (2**20 // type.block, type.size), "u1")
    with np.errstate(invalid="ignore"):
        values = blocks.decode(np, type, data[:, None]) if type.quantised else data.view(type.dtype)
        largest = np.abs(values.astype(np.float64)).max(axis=1)
    chosen = np.flatnonzero((largest > 0.1) & (largest < 1000))[: ROWS * WIDTH // type.block]
    leaf = gg.Tensor("NONE", Layout.dense(type, (WIDTH, ROWS)), data=data[chosen].ravel)
    return leaf, values[chosen].astype(np.float64).reshape(ROWS, WIDTH)


@pytest.mark.parametrize("name", [name for name, type in TYPES.items() if not type.integer])
def test_type_works(name, backend):
    leaf, values = random_matrix(TYPES[name])
    x = np.random.default_rng(0).normal(size=(3, WIDTH)).astype(np.float32)
    outputs = ops.cont(leaf), ops.cast(leaf, "f32"), ops.mul_mat(leaf, ops.tensor(x))
    trace = gg.run(gg.Graph(*outputs), backend=backend, rounding="none")
    copy, decoded, product = (trace[output] for output in outputs)

    np.testing.assert_array_equal(decoded.numpy(), values.astype(np.float32))
    rounding.assert_close(product.numpy(), x @ values.T, product.tensor, rounding="none", sides=1)
    assert_describes(copy.stats, values)
    assert name in str(copy).splitlines()[0]
