"""Every op on JAX's default device against the reference backend, for a machine without ggml."""

import os

import jax
import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from support import rounding
from support.op_table import CASES, examples

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def accelerator():
    if jax.default_backend() == "cpu" and not os.environ.get("GGNB_GPU_TESTS"):
        pytest.skip("needs a GPU: scripts/gpu")


def test_results_stay_on_the_default_device():
    weights = ops.tensor(np.ones((8, 64)), type="q8_0")
    trace = gg.run(ops.mul_mat(weights, ops.tensor(np.ones((3, 64)))), backend="jax")
    (array,) = trace.store.computed.arrays.values()
    assert array.devices() == {jax.local_devices()[0]}


@pytest.mark.parametrize("name", CASES)
def test_op_agrees_with_the_reference(name, exhaustive):
    for node, _ in examples(name, 10 if exhaustive else 1):
        actual, expected = (gg.run(node, backend=b)[node].numpy() for b in ("jax", "reference"))
        rounding.assert_close(actual, expected, node, exact=CASES[name].exact, sides=1)
