"""Repeated layers become loops."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._backends import jax as backend
from ggnb._backends.jax import namespace, programs, repeats, residents, structure, views
from ggnb._backends.jax.settings import Mode
from ggnb._backends.plan import Plan
from support import deep


def structure_of(graph):
    plan = Plan.of(graph, [output.owner for output in graph.outputs], ())
    forms = [views.form_of(owner.layout, owner.capacity) for owner in plan.given]
    return structure.lower(plan, forms, Mode("none")).structure


def traced_steps(graph):
    found = structure_of(graph)
    return len(found.steps) - sum(loop.spared for loop in found.loops)


def assert_every_node_is_right(graph, given):
    trace = gg.run(graph, given, backend="jax", rounding="none")
    expected = gg.run(graph, given, backend="reference", rounding="none")
    for node in graph.nodes:
        deep.assert_near(trace[node].numpy(), expected[node].numpy())


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(programs, "PROGRAMS", {})
    return programs.PROGRAMS


def test_a_loop_reads_only_what_is_there_whatever_the_wiring():
    rng, spared = np.random.default_rng(0), 0
    for _ in range(300):
        period, given, count = rng.integers(1, 6), 200, 100
        kinds, own = np.resize(rng.integers(0, 3, period), count), given + np.arange(count)
        choices = [own - 1, own - rng.integers(1, 12), own - given, np.minimum(own - 1, given + 7)]
        choices.append(np.where(own < given + 50, 0, 2 * given + 99 - own))  # as a backward pass
        picks = np.resize(rng.integers(0, 5, (period, 2)), (count, 2))
        picks[rng.integers(0, count, 2), 0] = rng.integers(0, 5, 2)
        operands = np.choose(picks.T, choices).T
        stop = 0
        for loop in repeats.find(kinds, operands, given):
            assert stop <= loop.start < loop.stop <= count
            stop, spared = loop.stop, spared + loop.spared
            assert not np.diff(kinds[loop.start : stop].reshape(loop.turns, -1), axis=0).any()
            for column in operands[loop.start : stop].reshape(loop.turns, -1).T:
                assert column.max() < given + loop.start or set(np.diff(column)) == {loop.period}
    assert spared > 300 * 25


def mixed_as_q4_k_m(depth):
    def type_of(n):
        has_more_bits = n < depth // 8 or n >= 7 * depth // 8 or (n - depth // 8) % 3 == 2
        return "q8_0" if has_more_bits else "q4_0"

    return deep.mlp(depth, type_of)


@pytest.mark.parametrize("model", [deep.mlp, deep.attention, deep.experts, mixed_as_q4_k_m])
def test_the_program_does_not_grow_with_depth(model):
    assert traced_steps(model(192)) == traced_steps(model(96)) < 50


@pytest.mark.slow
@pytest.mark.parametrize(
    "graph",
    [lambda: deep.attention(8, "f32"), lambda: deep.experts(6), lambda: mixed_as_q4_k_m(16)],
)
def test_every_node_of_a_loop_is_right(graph, monkeypatch):
    monkeypatch.setattr(namespace, "_PANEL", 2**8 + 2**7)
    graph = graph()
    assert structure_of(graph).loops
    assert_every_node_is_right(graph, deep.inputs())


@pytest.mark.slow
def test_a_backward_pass_reads_the_forward_loops_results():
    x = ops.input("x", ne=(deep.WIDTH, deep.TOKENS))
    older = x
    for n in range(12):
        gain = ops.tensor(np.full(deep.WIDTH, 1 - n / 50), name=f"gain{n}", param=True)
        older, x = x, ops.silu(x * gain) + older * 0.5
    graph = gg.backward(ops.sum(x))
    assert len(structure_of(graph).loops) >= 2
    assert_every_node_is_right(graph, deep.inputs())


@pytest.mark.slow
def test_only_some_turns_results_are_kept():
    graph, kept = deep.mlp(12), ["l_out-2", "l_out-7"]
    trace = gg.run(graph, deep.inputs(), backend="jax", keep=kept)
    for name in (*kept, "out"):
        deep.assert_near(trace[name].numpy(), deep.reference(graph, deep.inputs(), name))
    assert max(home.array.size for home in trace.store.computed.homes.values()) <= 3 * 3 * 32


def test_thousands_of_nodes_are_one_program(compiled):
    graph = deep.mlp(900)
    assert len(graph.nodes) > 4000
    out = gg.run(graph, deep.inputs(), backend="jax", keep=[])["out"].numpy()
    np.testing.assert_allclose(out, gg.run(graph, deep.inputs())["out"].numpy(), atol=0.01)
    assert len(compiled) == 1


@pytest.mark.slow
def test_a_costly_program_runs_a_node_at_a_time(compiled, monkeypatch):
    monkeypatch.setattr(backend, "MAX_COST", 1)
    assert_every_node_is_right(deep.mlp(8), deep.inputs())
    assert all(len(key[0].steps) == 1 for key in compiled)


@pytest.mark.slow
def test_a_bad_index_in_a_loop_names_its_own_node():
    x = ops.tensor(np.eye(4))
    for n in range(20):
        x = ops.get_rows(x, ops.tensor([3, 0, 1, 2 + 5 * (n == 13)], name=f"ids{n}"))
    with pytest.raises(gg.Error, match=r"node 13, GET_ROWS\): ids13 holds the index 7"):
        gg.run(x, backend="jax")


@pytest.mark.slow
def test_weights_are_held_once_however_they_are_stacked():
    graph = deep.mlp(16, lambda layer: "q8_0")
    size = sum(leaf.capacity for leaf in graph.leaves)
    for until in (None, "l_out-9", None):
        trace = gg.run(graph, deep.inputs(), backend="jax", until=until, rounding="none")
        deep.assert_near(trace["l_out-9"].numpy(), deep.reference(graph, deep.inputs(), "l_out-9"))
        hosts = {leaf.data().ctypes.data for leaf in graph.leaves if leaf.data}
        held = [r.array for key, r in residents._residents.items() if key[0][0] in hosts]
        assert sum(array.nbytes for array in held) <= size
    assert max(len(array) for array in held) >= 14


@pytest.mark.slow
def test_the_cpu_copies_no_large_matrix_out_of_a_stack(compiled):
    graph, given = deep.mlp(6, width=256), deep.inputs(width=256)
    out = gg.run(graph, given, backend="jax", keep=[], device="cpu")["out"].numpy()
    deep.assert_near(out, deep.reference(graph, given))
    (((found, _), (program, _)),) = compiled.items()
    assert found.loops
    assert program.memory_analysis().temp_size_in_bytes < 256 * 256 * 4
