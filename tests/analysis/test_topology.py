import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis import topology
from ggnb._analysis.weights import is_weight


@pytest.fixture
def graph():
    """Rows are written to a cache, which is then read through a view."""
    x, at = ops.input("x", ne=(4, 1)), ops.input("at", ne=(1,), type="i32")
    cache = ops.tensor(np.zeros((3, 4)), name="cache")
    rows = ops.sqr(ops.cast(x, "f16").named("cast")).named("rows")
    written = ops.set_rows(cache, rows, at).named("written")
    return gg.Graph(ops.sum(ops.reshape(written, 12).named("flat")).named("total"))


def names(tensors):
    return [tensor.name for tensor in tensors]


def test_views_are_computed_but_do_no_work(graph):
    assert names(topology.computed(graph)) == ["cast", "rows", "written", "flat", "total"]
    assert names(topology.working(graph)) == ["cast", "rows", "written", "total"]


def test_a_buffer_is_consumed_through_its_views(graph):
    assert names(topology.consumers(graph)[graph["written"]]) == ["total"]


def test_a_leaf_takes_effect_just_before_its_first_use(graph):
    places = topology.places(graph)
    assert [places[graph[name]] for name in ("x", "cast", "at", "written")] == [-0.5, 0, 1.5, 2]


def test_sources_and_consumers_by_index(graph):
    assert topology.source_indices(graph) == [[5], [0], [1, 6, 7], [2], [3], [], [], []]
    assert topology.consumer_indices(graph) == [[1], [2], [3], [4], [], [0], [2], [2]]


def test_origins_lie_behind_views_and_copies(graph):
    assert names(topology.origins(graph)[graph["rows"]]) == ["x"]
    assert names(topology.origins(graph)[graph["total"]]) == ["written"]
    assert topology.leaf_behind(graph["rows"], 0) is graph["x"]
    assert topology.leaf_behind(graph["total"], 0) is None


def test_a_node_comes_with_its_views(graph):
    assert set(names(topology.with_views(graph, [graph["total"]]))) == {"total", "flat"}
    assert set(names(topology.with_views(graph, [graph["written"]]))) == {"written", "flat"}


def test_a_partial_write_depends_on_what_was_there(graph):
    written = graph["written"]
    assert topology.root(written) is graph["cache"]
    assert (topology.is_dense(written), topology.read_slots(written)) == (False, [0, 1])
    assert names(topology.inputs_of(written)) == ["rows", "at", "cache"]


def test_a_whole_write_does_not():
    copy = ops.cpy(ops.input("new", ne=4), ops.input("old", ne=4))
    assert names(topology.inputs_of(copy)) == ["new"]


def test_weights_are_real_constants():
    constant = ops.tensor([1.0])
    others = [ops.tensor([1]), ops.input("x.weight", ne=1), ops.sqr(constant).named("y.weight")]
    assert is_weight(constant)
    assert is_weight(ops.tensor([1], name="table.weight"))
    assert not any(map(is_weight, others))
