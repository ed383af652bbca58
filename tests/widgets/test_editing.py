"""Edits, steps and references, and what becomes of them when the evaluation changes."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core.types import TYPES
from ggnb._widgets.session import Session
from support import models, recordings
from support.asking import ask, numbers

X = {"x": np.array([[1.0, 2.0], [3.0, 4.0]])}


@pytest.fixture
def graph():
    a = ops.scale(ops.input("x", ne=(2, 2)), 2.0).named("a")
    return gg.Graph(ops.scale(ops.cont(ops.transpose(a).named("turned")), 10.0).named("b"))


def put(session, key, at, text):
    box = [[i, i + 1] for i in (0,) * (4 - len(at)) + at]
    ask(session, "edit_value", index=session.trace[key].index, box=box, text=str(text))


def notices(session):
    return " ".join(ask(session, "view")["state"]["notices"])


def errors(session):
    return np.array(numbers(session, "error"))[: len(session.trace.graph.nodes)]


@pytest.mark.parametrize(("key", "at"), [("a", (0, 1)), ("turned", (1, 0))])
@pytest.mark.parametrize("upstream", ["element", "array", "parameter"])
def test_only_the_edited_element_stays_when_its_tensor_is_computed_again(graph, key, at, upstream):
    session = Session(gg.run(graph, X))
    put(session, key, at, 7)
    if upstream == "element":
        put(session, "x", (1, 1), 5)
        put(session, "x", (0, 1), 99)
    elif upstream == "array":
        session.edit({"x": np.array([[1.0, 99.0], [3.0, 5.0]])})
    else:
        session.edit({"a": {"s": 3.0}})
    a = [[3, 7], [9, 12]] if upstream == "parameter" else [[2, 7], [6, 10]]
    assert session.trace["a"].numpy().tolist() == a
    np.testing.assert_array_equal(session.trace["b"], 10 * np.array(a).T)
    assert session.source["a"].numpy().tolist() == [[2, 4], [6, 8]]


def test_a_whole_array_stays_whole_and_replaces_earlier_elements(graph, backend):
    session = Session(gg.run(graph, X), backend=backend)
    put(session, "a", (0, 0), 7)
    session.edit({"a": np.zeros((2, 2))})
    put(session, "a", (1, 1), 8)
    put(session, "x", (0, 0), 9)
    assert session.trace["b"].numpy().tolist() == [[0, 0], [0, 80]]


def test_an_edit_that_changes_nothing_shows_no_error_at_all():
    trace = recordings.tiny("llama-dense")[0]
    rope = trace.find("Qcur-0", op="ROPE")[0]
    weight = trace["blk.0.attn_v.weight"]
    for reference in (None, trace):
        session = Session(trace)
        session.set_reference(reference)
        put(session, "l_out-0", (0, 3), trace["l_out-0"][0, 3])
        put(session, weight, (1, 2), weight[1, 2])
        assert session.trace[-1].numpy().tobytes() == trace[-1].numpy().tobytes()
        session.edit({rope: {"freq_base": rope.params["freq_base"]}, weight: weight.numpy()})
        assert np.nanmax(errors(session)) == 0
        put(session, "l_out-0", (0, 3), 50)
        assert np.nanmax(errors(session)[: trace["l_out-0"].index]) == 0
        assert errors(session)[-1] > 0


def test_the_replay_widens_a_weight_as_the_edit_does():
    weights = gg.load(models.small_llama("Q4_K_M"))
    value = next(value for value in weights if value.type.endswith("_K"))
    x = ops.tensor(np.random.default_rng(0).normal(size=value.ne[0]))
    session = Session(gg.run(ops.mul_mat(ops.tensor(value, name="w"), x)))
    put(session, "w", (1, 5), 3)
    assert "now held as f32" in notices(session)
    difference = session.field(0, "difference").read(tuple(map(range, session.trace[0].ne[::-1])))
    assert np.flatnonzero(difference).tolist() == [1]


def leaf(array, type):
    return Session(gg.run(ops.tensor(array, name="w", type=type)))


@pytest.mark.parametrize("type", ["q8_0", "q4_0", "q5_1", "mxfp4"])
def test_the_neighbours_that_a_quantised_edit_changes_are_named(type):
    session = leaf(np.random.default_rng(0).normal(size=(2, 96)), type)
    before = session.trace["w"].numpy()
    put(session, "w", (1, 40), 300)
    rows, columns = np.nonzero(session.trace["w"].numpy() != before)
    assert set(rows) == {1}
    assert set(columns) <= set(range(32, 64))
    assert f"{len(columns) - 1} neighbours changed" in notices(session)
    put(session, "w", (1, 40), before[1, 40])
    np.testing.assert_array_equal(session.trace["w"], before)


@pytest.mark.parametrize(
    ("type", "text"),
    [
        *[(type, "9" * 400) for type in ("i8", "i32", "i64", "f32", "f64", "q8_0")],
        *[("i16", "32768"), ("f16", "70000"), ("bf16", "1e39"), ("f32", "-1e999")],
        *[("q8_0", "1e10"), ("q4_0", "1e38"), ("q4_1", "nan"), ("i32", "1.5"), ("f32", "")],
    ],
)
def test_a_number_that_does_not_fit_is_a_message(type, text):
    session = leaf(np.ones(max(TYPES[type].block, 2)), type)
    with pytest.raises(gg.Error, match=f"{type}|is not a") as caught:
        put(session, "w", (0,), text)
    assert "Error" not in str(caught.value)
    assert not session.edits


def test_rounding_is_announced_and_an_infinity_can_be_asked_for():
    session = leaf(np.ones(2), "f16")
    put(session, "w", (0,), 0.1)
    assert notices(session) == "f16 stores 0.1 as 0.09997559."
    put(session, "w", (1,), "-inf")
    assert session.trace["w"][1] == -np.inf


@pytest.mark.parametrize("text", ["1e39", "1e999", "9" * 400])
def test_a_parameter_that_does_not_fit_is_a_message(graph, text):
    with pytest.raises(gg.Error, match="out of range"):
        ask(Session(gg.run(graph, X)), "edit_param", index=0, name="s", text=text, everywhere=0)


def test_each_evaluation_keeps_its_edits():
    view = gg.show(recordings.tiny("llama-dense"), select="l_out-0")
    view.edit({"l_out-0": np.ones(view.selection.shape)})
    view.evaluation = -1
    assert (view.evaluation, view.colour) == (1, "largest")
    assert "Evaluation 0 keeps its 1 edit" in repr(view)
    assert view.selection.numpy().std() > 0
    view.evaluation = 0
    assert (view.selection.numpy() == 1).all()
    for wrong in (2, -3, "0", None):
        with pytest.raises(gg.Error, match="evaluation"):
            view.evaluation = wrong


def test_edits_that_a_new_run_ends_are_mentioned(graph):
    view = gg.show(graph, inputs=X)
    view.edit({"a": {"s": 3.0}})
    gg.run(graph, X)
    assert "without the earlier 1 edit" in repr(view)


@pytest.mark.parametrize("kind", ["recording", "trace", "report", "shown report"])
def test_a_reference_follows_the_evaluation(kind):
    run, other = recordings.tiny("llama-dense"), recordings.tiny("llama-dense", False)
    given = {"recording": other, "trace": other[0]}.get(kind) or gg.compare(run, other)
    session = Session(given if kind == "shown report" else run)
    session.set_reference(None if kind == "shown report" else given)
    for number in (1, 0):
        session.open_evaluation(number)
        logits = session.trace["result_output"]
        theirs = session.field(logits.index, "reference").take([[0], [0], [0], [0, 1, 2]])
        assert (
            theirs.ravel().tolist() == other[number]["result_output"].numpy().ravel()[:3].tolist()
        )
        assert session.colour == "error"
        assert errors(session)[logits.index] >= 0


def test_an_audit_follows_the_evaluation():
    session = Session(gg.audit(recordings.tiny("llama-dense")))
    session.open_evaluation(1)
    assert 0 <= ask(session, "describe", index=session.trace["result_norm"].index)["error"] < 1e-10


def test_a_reference_that_cannot_follow_says_so():
    run = recordings.tiny("llama-dense")
    view = gg.show(run, select="result_norm", reference=run[0]["result_norm"].numpy())
    view.evaluation = 1
    assert view.colour == "largest"
    assert "for evaluation 0 only" in repr(view)


@pytest.mark.parametrize("has_run", [False, True])
def test_after_a_reset_the_first_step_is_node_0(graph, has_run):
    view = gg.show(gg.run(graph, X)) if has_run else gg.show(graph, inputs=X)
    view.breakpoints = "a"
    for go in (view.step, view.resume):
        view.run_to("b")
        view.reset()
        go()
        assert view.position == 0


@pytest.mark.parametrize(
    ("point", "hint"), [("turnd", "'turned'"), ("scale", "'SCALE'"), ("x", "leaves"), ("z*", "")]
)
def test_a_breakpoint_that_matches_nothing_says_so(graph, point, hint):
    view = gg.show(graph, inputs=X)
    with pytest.warns(UserWarning, match=f"matches no node.*{hint}"):
        view.breakpoints = ["nonfinite", "CONT", point]
    assert repr(view).count("matches no node") == 1


def test_statistics_of_the_reference_and_of_the_difference():
    a, b = np.random.default_rng(0).normal(3, size=(2, 1100, 1000)).astype("f")
    a[0, :3], b[0, :3] = (np.nan, np.inf, 1), (0, 0, 1)
    session = Session(gg.run(ops.tensor(a))[0])
    session.set_reference(b)
    stats = ask(session, "statistics", index=0, mode="difference")["stats"]
    finite = (a.astype(float) - b).ravel()[2:]
    assert (stats["nan"], stats["pos_inf"], stats["zero"]) == (1, 1, (finite == 0).sum())
    for name in ("min", "max", "mean", "std", "sum"):
        assert stats[name] == pytest.approx(getattr(finite, name)())
    assert ask(session, "statistics", index=0, mode="reference")["stats"]["max"] == b.max()


@pytest.mark.parametrize(
    "key", [..., np.s_[..., 1], np.s_[1, ...], np.s_[1, ..., 2:4], (0, 1, ..., 2)]
)
def test_a_slice_may_have_an_ellipsis(key):
    array = np.arange(24).reshape(2, 3, 4)
    view = gg.show(gg.run(ops.tensor(array))[0])
    view.slice = key
    np.testing.assert_array_equal(view.selection[view.slice], array[key])
    with pytest.raises(gg.Error, match="no slice of it"):
        view.slice = ..., 0, ...


def test_a_graph_follows_only_its_own_plain_runs(graph):
    view = gg.show(graph)
    trace = gg.run(graph, X)
    spoilt = {"x": np.full((2, 2), np.inf)}
    gg.run(trace.graph, patch=spoilt)
    gg.run(trace.graph, spoilt)
    gg.run(graph, spoilt, patch={"turned": np.ones((2, 2))})
    gg.audit(trace)
    assert view.trace is trace
