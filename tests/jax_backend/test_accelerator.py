"""Every op on JAX's default device against the reference backend, for a machine without ggml."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._backends.jax.settings import _MEMORY_SETTINGS
from support import deep, rounding
from support.op_table import CASES, examples

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def accelerator():
    if jax.default_backend() == "cpu" and not os.environ.get("GGNB_GPU_TESTS"):
        pytest.skip("needs a GPU: scripts/gpu")


def test_results_stay_on_the_default_device():
    weights = ops.tensor(np.ones((8, 64)), type="q8_0")
    trace = gg.run(ops.mul_mat(weights, ops.tensor(np.ones((3, 64)))), backend="jax")
    (home,) = trace.store.computed.homes.values()
    assert home.array.devices() == {jax.local_devices()[0]}


def test_a_small_graph_takes_little_of_the_devices_memory():
    code = (
        "import ggnb as gg, jax; gg.run(gg.ops.tensor([1.0]) * 2, backend='jax');"
        "stats = jax.local_devices()[0].memory_stats() or {};"
        "assert stats.get('pool_bytes', 0) <= stats.get('bytes_limit', 0) / 10, stats"
    )
    environment = {k: v for k, v in os.environ.items() if k not in _MEMORY_SETTINGS}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_the_function_of_to_jax_runs_there_from_quantised_weights():
    graph, given = deep.experts(8), deep.inputs()
    f = gg.to_jax(graph)
    out = jax.jit(f)(given, f.weights)["out"]
    assert all(array.devices() == {jax.local_devices()[0]} for array in (out, *f.weights.values()))
    deep.assert_near(out, deep.reference(graph, given))
    assert np.isfinite(jax.grad(lambda x: f(x)["out"].sum())(given)["x"]).all()


@pytest.mark.parametrize("name", CASES)
def test_op_agrees_with_the_reference(name, exhaustive):
    for node, _ in examples(name, 10 if exhaustive else 1):
        actual, expected = (gg.run(node, backend=b)[node].numpy() for b in ("jax", "reference"))
        rounding.assert_close(actual, expected, node, exact=CASES[name].exact, sides=1)
