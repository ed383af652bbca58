import numpy as np
import pytest

import ggnb as gg
from ggnb import ops


@pytest.fixture
def graph():
    x = ops.input("x", ne=(4, 2))
    first = ops.scale(x, 2).named("twice")
    return gg.Graph(ops.sum((first + ops.tensor(np.ones(4))).named("twice")))


def test_nodes_come_first_and_get_ggmls_default_names(graph):
    trace = gg.run(graph, {"x": np.zeros((2, 4))})
    assert [value.name for value in trace] == ["twice", "twice", "node_2", "x", "leaf_1"]
    assert trace[-1].op == "SUM"
    assert trace["x"].index == 3


def test_a_repeated_name_lists_the_candidates(graph):
    with pytest.raises(gg.Error, match=r"2 tensors are named 'twice': 0 \(SCALE\), 1 \(ADD\)"):
        graph["twice"]


@pytest.mark.parametrize(
    ("key", "message"),
    [("twise", "Did you mean 'twice'"), (5, "3 nodes"), (-4, "3 nodes"), (1.5, "index or name")],
)
def test_bad_keys(graph, key, message):
    with pytest.raises(gg.Error, match=message):
        graph[key]


def test_find_takes_globs_ops_and_literal_brackets():
    x = ops.tensor(np.ones(2), name="a[0]")
    trace = gg.run(ops.scale(ops.silu(x).named("b-0"), 2).named("b-1"))
    assert [value.name for value in trace.find("b-*")] == ["b-0", "b-1"]
    assert [value.name for value in trace.find(op="silu")] == ["b-0"]
    assert [value.name for value in trace.find("a[0]")] == ["a[0]"]


def test_a_graph_takes_only_tensors():
    with pytest.raises(gg.Error, match="but got ndarray"):
        gg.Graph(np.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_chain_of_100_000_nodes_builds_runs_and_is_patched(backend):
    x, one = ops.tensor(np.zeros(2)), ops.tensor(np.ones(2))
    x = ops.scale(x, 1).named("first")
    for _ in range(99_999):
        x = x + one
    trace = gg.run(gg.Graph(x), backend=backend, keep=())
    assert trace[-1].numpy().tolist() == [99_999, 99_999]
    if backend == "native":
        patched = gg.run(trace.graph, patch={"first": {"bias": 1.0}}, keep=())
        assert patched[-1].numpy().tolist() == [100_000, 100_000]
