import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from support import models

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def graph():
    x, w = ops.input("x", ne=(3, 2)), ops.tensor(np.full(3, 10.0), name="w")
    left, right = ops.scale(x, 2).named("left"), (x * w).named("right")
    flat = ops.reshape(left, (6,)).named("flat")
    return gg.Graph((ops.reshape(flat, (3, 2)) + right).named("out"))


def test_a_traces_graph_remembers_its_inputs(graph, backend):
    again = gg.run(gg.run(graph, {"x": X}).graph, backend=backend)
    np.testing.assert_array_equal(again["out"], 12 * X)


def test_a_later_run_leaves_an_earlier_trace_alone(graph, backend):
    first = gg.run(graph, {"x": X}, backend=backend)
    for _ in range(3):
        second = gg.run(graph, {"x": -X}, backend=backend)
    np.testing.assert_array_equal(first["left"], 2 * X)
    np.testing.assert_array_equal(second["left"], -2 * X)


def test_keep_leaves_out_the_rest_but_not_the_outputs(graph, backend):
    trace = gg.run(graph, {"x": X}, backend=backend, keep="fl*")
    np.testing.assert_array_equal(trace["flat"], 2 * X.ravel())
    np.testing.assert_array_equal(trace["out"], 12 * X)
    with pytest.raises(gg.Error, match=r"right \(node 3, MUL\) has no values: keep="):
        trace["right"].numpy()


def test_until_stops_after_a_node(graph, backend):
    trace = gg.run(graph, {"x": X}, backend=backend, until="flat")
    assert [value.name for value in trace if value.complete][:2] == ["left", "flat"]
    with pytest.raises(gg.Error, match="stopped after node 1"):
        trace["out"].numpy()


@pytest.mark.parametrize(
    ("patch", "factor"),
    [
        ({"w": np.ones(3)}, 3),
        ({"left": 5 * X}, 15),
        ({"flat": 5 * X.ravel()}, 15),
        ({"l*": {"s": 7}}, 17),
        ({"out": {"op": "SUB"}}, -8),
        ({"left": {"s": 1}, "right": X}, 2),
    ],
    ids=str,
)
def test_patch_replaces_a_weight_a_value_a_parameter_or_an_op(graph, backend, patch, factor):
    trace = gg.run(graph, {"x": X}, backend=backend)
    patched = gg.run(trace.graph, patch=patch, backend=backend)
    np.testing.assert_array_equal(patched["out"], factor * X)
    np.testing.assert_array_equal(trace["out"], 12 * X)


def test_patch_recomputes_only_what_depends_on_it(graph):
    # "right" gets values that no run would give, so recomputing it would show.
    marked = gg.run(gg.run(graph, {"x": X}).graph, patch={"right": X})
    patched = gg.run(marked.graph, patch={"left": {"s": 3}})
    np.testing.assert_array_equal(patched["out"], 4 * X)
    assert patched["left"].params["s"] == 3
    assert marked["left"].params["s"] == 2


def test_patching_part_of_a_node_keeps_the_rest_of_it():
    whole = ops.scale(ops.tensor(np.arange(4.0)), 2)
    graph = gg.Graph(ops.view(whole, (2,), offset=4).named("part"), ops.sum(whole).named("sum"))
    assert gg.run(graph, patch={"part": [10, 20]})["sum"][0] == 0 + 10 + 20 + 6


def test_a_weight_with_no_encoder_takes_an_array():
    weight = gg.load(models.smollm2_gguf("Q4_K_M"))["blk.0.ffn_down.weight"]
    assert weight.type == "q6_K"
    product = ops.mul_mat(ops.tensor(weight), ops.tensor(np.ones(1536)))
    trace = gg.run(product, patch={weight.name: np.full(weight.shape, 2.0)})
    assert set(trace[-1].numpy()) == {3072}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": None}, r"x has no values. Pass an array of shape \(2, 3\)"),
        ({"inputs": {"x": X.T}}, "the reverse of NumPy's shape"),
        ({"inputs": {"y": X}}, "No tensor is named 'y'"),
        ({"inputs": {"x": X, "left": X}}, "replace it with patch="),
        ({"inputs": [X]}, "inputs is a dict"),
        ({"backend": "cuda"}, "backend is 'native', 'jax' or 'reference'"),
        ({"rounding": "f16"}, "rounding is 'ggml' or 'none'"),
        ({"keep": "lefy"}, "matches no tensor. Did you mean 'left'"),
        ({"keep": 3}, "keep is a glob"),
        ({"until": "x"}, "is a leaf"),
        ({"threads": 0}, "threads is a whole number"),
        ({"device": "cpu"}, "device= is for backend='jax'"),
        ({"patch": {"left": {"eps": 1}}}, "Its parameters: s, bias"),
        ({"patch": {"left": {"op": "SUM"}}}, "would change its type or layout"),
        ({"patch": {"left": {"op": "ADD"}}}, "patch of left"),
        ({"patch": {"left": {"op": "SILUU"}}}, "Did you mean 'SILU'"),
        ({"patch": {"left": {"s": "big"}}}, "patch of left"),
    ],
    ids=str,
)
def test_bad_arguments_name_the_cause(graph, arguments, message):
    with pytest.raises(gg.Error, match=message):
        gg.run(graph, **{"inputs": {"x": X}, **arguments})


def test_a_graph_too_large_for_memory_is_an_error(backend):
    huge = ops.repeat(ops.tensor([1.0]), ne=(2**20, 2**19)).named("huge")
    with pytest.raises(gg.Error, match="memory"):
        gg.run(huge, backend=backend)
