"""`gg.to_jax` on small graphs: its arguments, its outputs and JAX's transformations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._backends.jax import namespace
from support import deep

X = deep.inputs()


def total(f, name="x", **more):
    return lambda value: f({name: value, **more})["out"].sum()


def assert_is_the_slope(gradient, graph, given, name, at):
    """Against central differences of the reference along the gradient, and across it."""
    gradient = np.asarray(gradient, np.float64)
    for direction in (gradient, np.random.default_rng(0).normal(size=at.shape)):
        step = 0.01 * direction / np.linalg.norm(direction)
        ends = (deep.reference(graph, given, patch={name: at + s}) for s in (step, -step))
        difference = np.subtract(*ends).sum(dtype=np.float64) / 2
        assert abs(difference - (gradient * step).sum()) < 1e-4 * np.linalg.norm(gradient)


@pytest.fixture(scope="module")
def quantised():
    graph = deep.mlp(8, lambda layer: "q4_0")
    return graph, gg.to_jax(graph)


def test_weights_stay_quantised_and_are_no_constants(quantised):
    graph, f = quantised
    assert sum(w.nbytes for w in f.weights.values()) == sum(
        t.capacity for t in graph.leaves if t.data
    )
    stack = f.weights["blk.{1..7}.up"]
    assert (stack.dtype, stack.shape) == (np.uint8, (7, 32, 1, 18))
    deep.assert_near(f(X)["out"], deep.reference(graph, X))
    closed = jax.make_jaxpr(f)(X, f.weights)
    assert not closed.consts
    assert "while" in jax.jit(f).lower(X, f.weights).as_text()


@pytest.mark.slow
def test_gradients_of_inputs_nodes_and_weights(quantised):
    graph, f = quantised
    trace = gg.run(graph, X, backend="reference", rounding="none")
    assert_is_the_slope(jax.grad(total(f))(X["x"]), graph, X, "x", X["x"])
    inner = trace["l_out-1"].numpy()
    assert_is_the_slope(jax.grad(total(f, "l_out-1"))(inner), graph, X, "l_out-1", inner)
    floats = {key: w for key, w in f.weights.items() if w.dtype == np.float32}
    gradients = jax.grad(lambda weights: f(X, weights)["out"].sum())(floats)
    (stacked,) = (g for key, g in gradients.items() if "..7}" in key)
    assert_is_the_slope(stacked[-3], graph, X, "blk.5.gain", trace["blk.5.gain"].numpy())


@pytest.mark.slow
def test_one_quantised_weight_of_a_stack_can_be_given_as_floats(quantised):
    graph, f = quantised
    values = deep.weight("blk.4.up", 32, 32).data().view(np.float32).reshape(32, 32)
    gradient = jax.grad(total(f, "blk.4.up", **X))(values)
    wide = deep.mlp(8, lambda layer: "f32" if layer == 4 else "q4_0")
    assert_is_the_slope(gradient, wide, X, "blk.4.up", values)
    gain = np.ones(32, np.float32)
    changed = {**X, "blk.4.gain": gain}
    deep.assert_near(f(changed, f.weights)["out"], deep.reference(graph, changed))


@pytest.mark.slow
def test_a_gradient_keeps_no_decoded_weights(monkeypatch):
    monkeypatch.setattr(namespace, "_PANEL", 2**12)
    f, given = gg.to_jax(deep.mlp(6, lambda layer: "q4_0", 256)), deep.inputs(width=256)
    gradient = jax.jit(jax.grad(lambda x, weights: f(x, weights)["out"].sum()))
    memory = gradient.lower(given, f.weights).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 256 * 256 * 4


@pytest.mark.slow
@pytest.mark.parametrize("cache_type", ["f16", "q4_0"])
def test_by_default_no_cache_rounds_and_masks_leave_gradients_finite(cache_type):
    f, exact = gg.to_jax(deep.attention(6, cache_type)), deep.attention(6, "f32")
    out, pull = jax.vjp(lambda x: f({"x": x})["out"], X["x"])
    deep.assert_near(out, deep.reference(exact, X))
    assert_is_the_slope(*pull(jnp.ones_like(out)), exact, X, "x", X["x"])


@pytest.mark.slow
@pytest.mark.parametrize("op", ["sigmoid", "silu", "softplus", "elu", "gelu", "gelu_quick"])
def test_activations_have_gradients_where_exp_overflows(op):
    x = np.array([-200, -88, -1, 0.5, 30, 200], np.float32)
    graph = gg.Graph(getattr(ops, op)(ops.input("x", ne=6)).named("out"))
    above, below = (deep.reference(graph, {"x": x + step}) for step in (2**-6, -(2**-6)))
    np.testing.assert_allclose(
        jax.grad(total(gg.to_jax(graph)))(x), (above - below) * 32, atol=1e-3
    )


def test_l2_norm_has_a_gradient_at_zero():
    f = gg.to_jax(ops.l2_norm(ops.input("x", ne=2), eps=0.5).named("out"))
    assert jax.grad(total(f))(jnp.zeros(2)).tolist() == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["none", "ggml"])
def test_rounding_is_as_in_run(rounding):
    x = ops.input("x", ne=(32, 3))
    product = ops.mul_mat(deep.weight("w", 8, 32, type="q4_1"), x).named("product")
    graph = gg.Graph(product, *(ops.cast(ops.cast(x, t), "f32").named(t) for t in ("bf16", "q8_0")))
    f = gg.to_jax(graph, rounding=rounding)
    for name, values in jax.jit(f)(X).items():
        deep.assert_near(values, deep.reference(graph, X, name, rounding=rounding))
    with pytest.raises(gg.Error, match=r"no gradient passes through .* q8_0"):
        jax.grad(lambda x: f(x)["q8_0"].sum())(X)
    g = gg.to_jax(product, rounding=rounding)
    gradient = jax.grad(lambda x: g(x)["product"].sum())(X)["x"]
    deep.assert_near(gradient[0], gg.run(graph, X)["w"].numpy().sum(0))


@pytest.mark.slow
def test_vmap_over_routed_experts():
    graph, batch = deep.experts(6), deep.inputs(2)
    f = gg.to_jax(graph)
    outs = jax.jit(jax.vmap(f, (0, None)))(batch, f.weights)["out"]
    for out, x in zip(outs, batch["x"], strict=True):
        deep.assert_near(out, deep.reference(graph, {"x": x}))


@pytest.mark.slow
def test_survives_serialising(quantised):
    graph, f = quantised
    stored = jax.export.export(jax.jit(f))(X, f.weights).serialize()
    out = jax.export.deserialize(stored).call(X, f.weights)["out"]
    deep.assert_near(out, deep.reference(graph, X))


@pytest.mark.slow
def test_a_cache_is_a_value_that_goes_out_and_comes_in_again():
    cache = ops.tensor(np.zeros((4, 2)), name="cache", type="f16")
    written = ops.set_rows(cache, ops.input("x", ne=(2, 1)), ops.input("cell", ne=1, type="i64"))
    f = gg.to_jax(ops.sum(written).named("out"), keep="cache")
    assert f.weights == {}
    first = f({"x": [0.1, 2], "cell": [3]})
    second = jax.jit(f)({"x": [5.0, 6.0], "cell": [0], "cache": first["cache"]})
    assert second["cache"].tolist() == [[5, 6], [0, 0], [0, 0], [np.float32(0.1), 2]]
    assert f({"x": [1, 1], "cell": [1]})["out"].tolist() == [2]


@pytest.mark.slow
def test_names_that_repeat_and_views_can_be_given_and_kept():
    doubled = (ops.input("x", ne=(3, 2)) * 2).named("y")
    column = ops.view(doubled, (1, 2), nb=doubled.nb, offset=4).named("y")
    trace = gg.run(gg.Graph(column, ops.sum(doubled).named("out")), {"x": np.ones((2, 3))})
    f = gg.to_jax(trace, keep="y")
    assert sorted(f()) == ["out", "y#0", "y#1"]
    for key in ("y#1", 1, column):
        assert f({key: [[7], [8]]})["y#0"].tolist() == [[2, 7, 2], [2, 8, 2]]
    with pytest.raises(
        gg.Error, match=r"2 tensors are named 'y'.* 'y#0' \(SCALE\), 'y#1' \(VIEW\)"
    ):
        f({"y": 0})


@pytest.mark.slow
def test_a_bad_index_is_an_error_or_under_jit_nan():
    table = ops.tensor(np.ones((4, 2)))
    f = gg.to_jax(ops.get_rows(table, ops.input("ids", ne=1, type="i32")).named("out"))
    with pytest.raises(gg.Error, match=r"ids holds the index 4, .* below 4"):
        f({"ids": [4]})
    out = jax.vmap(f)({"ids": np.array([[3], [4], [-1]])})["out"]
    np.testing.assert_array_equal(out[:, 0], [1, np.nan, np.nan])


def test_the_users_configuration_does_not_matter_and_is_not_changed():
    ids = ops.tensor([2**40], name="ids", type="i64")
    f = gg.to_jax(gg.Graph(ops.cont(ids).named("big"), deep.mlp(1).outputs[0]))
    with pytest.raises(gg.Error, match=f"ids holds {2**40}, which needs JAX's x64"):
        f(X)
    assert f(X | {"ids": [7]})["big"].tolist() == [7]
    assert not jax.config.jax_enable_x64
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        outputs = f(X)
    assert (outputs["big"].tolist(), outputs["out"].dtype) == ([2**40], np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({},), r"x has no values. Pass an array of shape \(3, 32\)"),
        (({"l_out_1": 0},), "no tensor is named 'l_out_1'. Did you mean 'l_out-1'"),
        ((X, {"blk.{1..8}.up": 0}), r"Did you mean 'blk.\{1..7\}.up'"),
        (({"x": X["x"].T},), r"needs an array of shape \(3, 32\), but got \(32, 3\). ne lists"),
        ((deep.inputs(2),), "jax.vmap takes a batch"),
        ((X, {"blk.0.up": np.zeros(3)}), r"\(32, 32\), or \(32, 1, 18\) in uint8"),
        (({"x": "text"},), "expected an array of real numbers"),
        (({"x": jnp.zeros((3, 32), complex)},), "expected an array of real numbers"),
        ((X["x"],), "inputs is a dict by tensor name, but got ndarray"),
    ],
)
def test_bad_arguments(quantised, arguments, message):
    with pytest.raises(gg.Error, match=f"^to_jax: .*{message}"):
        quantised[1](*arguments)


def test_bad_graphs_and_options():
    x = ops.tensor([1.0]) * 2
    opaque = dataclasses.replace(x, op="CUSTOM", name="mine", opaque="it calls a function")
    for graph, options, message in [
        (opaque + 1, {}, r"mine \(node 0, CUSTOM\) cannot be computed: it calls a function"),
        (x, {"rounding": "exact"}, "rounding is None, 'ggml' or 'none'"),
        (x.named("out"), {"keep": "ot"}, "keep='ot' matches no tensor. Did you mean 'out'"),
        ("model.gguf", {}, "takes a Graph, .* but got str"),
    ]:
        with pytest.raises(gg.Error, match=f"^to_jax.*{message}"):
            gg.to_jax(graph, **options)
