import base64
import io

import numpy as np
import pytest
from PIL import Image

import ggnb as gg
from ggnb import ops
from ggnb._backends import native
from support import recordings, rounding

X = {"x": np.array([[1.0, 2.0], [3.0, -4.0]])}


@pytest.fixture
def graph():
    a = ops.scale(ops.input("x", ne=(2, 2)), 2.0).named("a")
    b = ops.rms_norm(ops.transpose(a).named("turned"), eps=1e-5).named("b")
    return gg.Graph(ops.sum(ops.log(b).named("c")).named("d"))


@pytest.fixture
def computed(monkeypatch):
    """The names of the nodes that the native backend has computed."""
    names, execute = [], native.execute

    def counting(plan, *rest):
        names.extend(node.name for node in plan.steps)
        return execute(plan, *rest)

    monkeypatch.setattr(native, "execute", counting)
    return names


def test_the_selection_is_a_value_that_can_be_set_and_observed(graph):
    trace = gg.run(graph, X)
    view, seen = gg.show(trace), []
    view.observe(lambda change: seen.append(change["new"]), "selection")
    for key in ("a", 1, graph["b"], trace["c"], None):
        view.selection = key
    assert seen == [trace[0], trace[1], trace[2], trace[3], None]
    with pytest.raises(gg.Error, match="No tensor is named 'e'"):
        view.selection = "e"


def test_the_slice_indexes_the_selection(graph):
    view = gg.show(gg.run(graph, X), select="a")
    view.slice = -1
    assert view.selection[view.slice].tolist() == [6, -8]
    with pytest.raises(gg.Error, match="no slice of it"):
        view.slice = np.s_[0, 5]
    view.selection = "b"
    assert view.slice is None


def test_stepping_computes_each_node_once(graph, computed, backend):
    view = gg.show(graph, inputs=X, backend=backend)
    assert view.position == -1
    assert not view.trace["a"].complete
    for _ in range(3):
        view.step()
    assert (view.selection.name, view.trace["c"].complete) == ("b", False)
    view.back(2)
    assert (view.position, view.trace["b"].complete) == (0, False)
    view.run_to("d")
    assert computed == ["a", "b", "c", "d"] * (backend == "native")
    np.testing.assert_array_equal(view.trace["b"], gg.run(graph, X, backend=backend)["b"])


@pytest.mark.parametrize(
    ("point", "stop"), [("b", "b"), ("t*", "turned"), ("SUM", "d"), ("nonfinite", "c")]
)
def test_breakpoints(graph, point, stop):
    view = gg.show(graph, inputs=X)
    view.breakpoints = point
    view.resume()
    assert view.selection.name == stop
    assert view.trace["d"].complete == (stop == "d")


def test_a_run_that_fails_stops_before_the_node_and_an_edit_can_mend_it():
    ids = ops.tensor(np.array([5]), name="ids")
    view = gg.show(ops.sum(ops.get_rows(ops.sqr(ops.tensor(np.full((2, 2), 3.0))), ids)))
    with pytest.raises(gg.Error, match="holds the index 5"):
        view.resume()
    assert view.selection.op == "SQR"
    view.edit({"ids": np.array([1])})
    view.resume()
    assert view.selection.numpy().item() == 18


def test_a_recording_is_replayed_without_computing(computed):
    trace = recordings.smollm2().first()
    view = gg.show(trace)
    view.breakpoints = ["l_out-3", "nonfinite"]
    view.resume()
    np.testing.assert_array_equal(view.selection, trace["l_out-3"])
    assert not view.trace["l_out-4"].complete
    assert not computed


def test_edits_add_up_recompute_only_what_follows_and_can_be_undone(graph, computed):
    trace = gg.run(graph, X)
    view = gg.show(trace, select="b")
    computed.clear()
    view.edit({"b": {"eps": 16.0}})
    assert computed == ["b", "c", "d"]
    view.edit({"x": np.full((2, 2), 1.5)})  # 3 / √(9 + 16): a root, its inverse and a product
    np.testing.assert_allclose(view.selection, 0.6, rounding.steps_limit(3))
    assert view.colour == "error"
    with pytest.raises(gg.Error, match="wrong"):
        view.edit({"b": {"wrong": 1}})
    np.testing.assert_allclose(view.selection, 0.6, rounding.steps_limit(3))
    view.reset()
    assert view.selection == trace["b"]


def test_a_graph_follows_runs_but_a_trace_stays(graph):
    first = gg.run(graph, X)
    following, staying = gg.show(graph, select="a"), gg.show(first)
    second = gg.run(graph, {"x": np.ones((2, 2))})
    staying.edit({"b": {"eps": 1.0}})
    assert following.selection == second["a"]
    assert staying.trace["a"].numpy()[1, 1] == -8
    following.trace = first
    gg.run(graph, X)
    assert following.trace is first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colour": "larges"}, "Did you mean 'largest'"),
        ({"colour": {"a": "red"}}, "numbers or None"),
        ({"colour": {"e": 1}}, "No tensor is named 'e'"),
        ({"colour": 3}, "a name, a dict of numbers or a function"),
        ({"reference": np.ones(3)}, "select it first"),
        ({"reference": np.ones(3), "select": "a"}, "reference has shape"),
        ({"inputs": X}, "inputs= is for a Graph"),
        ({"height": "tall"}, "height is a whole number"),
    ],
)
def test_bad_options(graph, options, message):
    with pytest.raises(gg.Error, match=message):
        gg.show(gg.run(graph, X), **options)


def test_only_ggnbs_objects_can_be_shown():
    with pytest.raises(gg.Error, match=r"show takes .* but got object"):
        gg.show(object())


def test_every_display_carries_its_text_and_a_small_picture(graph):
    recording, trace = recordings.smollm2(), gg.run(graph, X)
    embedding = recording.first()["token_embd.weight"]
    for obj in (graph, trace, trace["c"], gg.check(trace), recording, embedding):
        data, _ = gg.show(obj)._repr_mimebundle_()
        png = base64.b64decode(data["image/png"])
        assert data["text/plain"] == repr(obj)
        assert len(png) < 30_000
        assert len(Image.open(io.BytesIO(png)).getcolors()) > 8
