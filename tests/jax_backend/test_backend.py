"""What is particular to the JAX backend. The op table checks its arithmetic."""

import gc
import weakref

import jax
import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._backends import jax as backend
from ggnb._backends.jax import namespace, programs, residents, settings
from support import rounding


def run(graph, inputs=None, **options):
    return gg.run(graph, inputs, backend="jax", **options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def layer(weights):
    x = ops.rms_norm(ops.input("x", ne=(64, 3)), eps=1e-5)
    return gg.Graph(ops.silu(ops.mul_mat(weights, x).named("product")).named("out"))


def assert_near_reference(graph, inputs):
    actual, expected = run(graph, inputs)["out"], gg.run(graph, inputs, backend="reference")["out"]
    rounding.assert_close(actual.numpy(), expected.numpy(), actual.tensor, graph, inputs, sides=1)


def spy(monkeypatch, module, name):
    """Collects the arguments and result of each call."""
    calls, original = [], getattr(module, name)

    def wrapper(*arguments):
        calls.append((*arguments, original(*arguments)))
        return calls[-1][-1]

    monkeypatch.setattr(module, name, wrapper)
    return calls


@pytest.fixture
def compiles(monkeypatch):
    monkeypatch.setattr(programs, "PROGRAMS", {})
    return spy(monkeypatch, programs, "_compile")


def test_new_inputs_weights_and_graphs_share_one_program(compiles):
    for seed in range(3):
        graph = layer(ops.tensor(normal(8, 64, seed=seed), name=f"w{seed}", type="q8_0"))
        for x in (normal(3, 64), normal(3, 64, seed=1)):
            assert_near_reference(graph, {"x": x})
    assert len(compiles) == 1
    assert "/product/" in compiles[0][-1].as_text()


def test_parameters_that_compare_equal_are_told_apart():
    x = ops.tensor([1.0])
    filled = [run(ops.fill(x, zero))[-1].numpy() for zero in (0.0, -0.0)]
    assert np.signbit(filled).tolist() == [[False], [True]]


def test_the_cache_drops_the_least_recently_used(compiles, monkeypatch):
    monkeypatch.setattr(programs, "_COST_KEPT", 2)
    for length in (1, 2, 1, 3, 1, 2):
        run(ops.silu(ops.tensor(normal(length))))
    assert [structure.forms[0].shape[-1] for structure, *_ in compiles] == [1, 2, 3, 2]


def test_the_cache_keeps_no_graph_or_weights_alive():
    weights = ops.tensor(normal(8, 64))
    run(layer(weights), {"x": normal(3, 64)})
    alive = [weakref.ref(weights), weakref.ref(weights.data().base)]
    del weights
    run(ops.silu(ops.tensor([1.0])))
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_weights_move_to_the_device_once_and_stay_quantised(monkeypatch):
    moves = spy(monkeypatch, residents, "_moved")
    weights = ops.tensor(normal(8, 64), type="q4_0")
    for _ in range(3):
        run(layer(weights), {"x": normal(3, 64)})
        gc.collect()
    assert sorted(array.nbytes for *_, array in moves) == [8 * 2 * 18, *[3 * 64 * 4] * 3]


@pytest.mark.parametrize("type", ["q4_0", "f16"])
def test_large_weights_are_decoded_in_panels(monkeypatch, compiles, type):
    monkeypatch.setattr(namespace, "_PANEL", 2**16)
    graph = layer(ops.tensor(normal(16_001, 64), type=type))
    assert_near_reference(graph, {"x": normal(3, 64)})
    assert compiles[0][-1].memory_analysis().temp_size_in_bytes < 16_001 * 64 * 4 / 4


def test_64_bit_types_are_exact_and_the_configuration_is_untouched():
    whole, third = np.array([2**62 + 1, -(2**53) - 1]), np.array([1 / 3, 1e300])
    leaves = ops.tensor(whole, type="i64"), ops.tensor(third, type="f64")
    trace = run(gg.Graph(*map(ops.cont, leaves)))
    assert trace[0].numpy().tolist() == whole.tolist()
    assert trace[1].numpy().tolist() == third.tolist()
    assert not jax.config.jax_enable_x64


def test_the_users_configuration_does_not_matter():
    x = ops.tensor([[0.0, 1.0], [0.0, 4.0]]) / ops.tensor([0.0, 2.0])
    with (
        jax.debug_nans(True),
        jax.disable_jit(),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.set_mesh(jax.make_mesh((1,), ("users",))),
    ):
        np.testing.assert_array_equal(run(x)[-1].numpy(), [[np.nan, 0.5], [np.nan, 2]])


def test_nothing_is_simplified_across_nodes():
    x = ops.tensor([1e20, 1 + 2.0**-12])
    rescaled = ops.scale(ops.scale(x, 2.0**100), 2.0**-100)
    narrowed = ops.cast(ops.cast(x, "f16"), "f32")
    unfused = x * x - ops.tensor([0, 1 + 2.0**-11])  # a fused multiply-add would leave 2^-24
    trace = run(gg.Graph(rescaled, narrowed, unfused), keep=[])
    assert trace[rescaled].numpy().tolist() == [np.inf, 1 + 2.0**-12]
    assert trace[narrowed].numpy().tolist() == [np.inf, 1]
    assert trace[unfused].numpy().tolist() == [np.inf, 0]


def test_short_subnormals_survive_arithmetic_and_f32s_survive_copies():
    half = ops.cast(ops.cast(ops.tensor([2.0**-24]), "f16"), "f32") * 2
    copied = ops.cont(ops.transpose(ops.tensor([[2.0**-149, 1], [2, 3]])))
    trace = run(gg.Graph(half, copied))
    assert trace[half].numpy().tolist() == [2.0**-23]
    assert trace[copied].numpy()[0].tolist() == [2.0**-149, 2]


@pytest.mark.parametrize("max_cost", [backend.MAX_COST, 1])
@pytest.mark.parametrize("index", [-1, 4, 2**40 + 1])
def test_the_first_bad_index_is_an_error(monkeypatch, index, max_cost):
    monkeypatch.setattr(backend, "MAX_COST", max_cost)
    table = ops.tensor(normal(4, 8))
    rows = ops.get_rows(table, ops.tensor([3, 0, 1]))
    written = ops.set_rows(table, rows, ops.tensor([0, index, 9], name="ids", type="i64"))
    with pytest.raises(gg.Error, match=f"SET_ROWS.*ids holds the index {index}, .* below 4"):
        run(ops.get_rows(written, ops.tensor([7])))


def test_a_long_chain_runs(compiles, exhaustive):
    length = 100_000 if exhaustive else 5000
    x = one = ops.tensor([1.0])
    for _ in range(length):
        x = x + one
    assert run(x, keep=[])[-1].numpy().tolist() == [length + 1]
    assert len(compiles) == 1


def test_options_that_xla_lacks_are_left_out(monkeypatch):
    known = set(settings._CPU_OPTIONS)
    monkeypatch.setitem(settings._CPU_OPTIONS, "xla_cpu_of_another_release", True)
    assert settings.compiler_options.__wrapped__("cpu").keys() - known == {
        "xla_allow_excess_precision"
    }


def test_takes_a_device_or_a_platform():
    x = ops.tensor([1.0]) * 2
    for device in ("cpu", jax.devices()[0]):
        assert run(x, device=device)[-1].numpy().tolist() == [2]
    with pytest.raises(gg.Error, match="JAX has no 'abacus' device"):
        run(x, device="abacus")
    with pytest.raises(gg.Error, match=r"device is a jax\.Device.* but got 0"):
        run(x, device=0)


def test_running_out_of_memory_is_an_error():
    column = ops.tensor(np.ones((2**19, 1)))
    with pytest.raises(gg.Error, match="keep="):
        run(ops.mul_mat(column, column))
