import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.measures import nmse
from ggnb._widgets.handlers import answer
from ggnb._widgets.session import Session
from support import needs, recordings
from support.asking import ask, numbers

PLANE = {"y": 2, "x": 3, "fixed": [0, 0, 0, 0]}


def leaf(array, **options):
    return gg.run(ops.tensor(array, name="a", **options))["a"]


@pytest.mark.parametrize(
    "request_",
    [
        None,
        {"id": 1},
        {"method": "nothing"},
        {"method": "describe", "args": {"index": 99}},
        {"method": "describe", "args": {"wrong": 0}},
        {"method": "finding", "args": {"number": 0}},
        {"method": "evaluation", "args": {"number": 0}},
        {"method": "block", "args": {"index": 0, "at": [0, 0, 0, 0]}},
        {"method": "step", "args": {"count": 1}},
    ],
)
def test_a_bad_request_gets_an_error_and_raises_nothing(request_):
    reply, buffers = answer(Session(leaf(np.ones(3))), request_)
    assert reply["error"]
    assert not buffers


def test_a_tile_has_a_size_limit():
    session = Session(leaf(np.ones((600, 600))))
    whole = {"index": 0, "mode": "value", "plane": PLANE}
    with pytest.raises(gg.Error, match="at most 60000 cells"):
        ask(session, "tile", **whole, rows=[0, 600, 1], columns=[0, 600, 1])
    tile = ask(session, "tile", **whole, rows=[0, 999, 4], columns=[0, 600, 2])
    assert (tile["rows"], tile["data"].size) == ([0, 600, 4], 150 * 300)


def test_the_grid_is_exact_even_for_i64():
    session = Session(leaf(np.array([[2**60 + 1, 2], [3, 4]])))
    turned = PLANE | {"y": 3, "x": 2}
    grid = ask(session, "grid", index=0, mode="value", plane=turned, rows=[0, 1], columns=[0, 1])
    assert grid["values"] == [str(2**60 + 1), "3", "2", "4"]


def test_a_block_gives_the_scale_and_codes_of_its_values():
    value = leaf(np.random.default_rng(0).normal(size=(2, 64)), type="q4_1")
    block = ask(Session(value), "block", index=0, at=[0, 0, 1, 40])
    scale, offset, codes = (np.float32(block[key]) for key in ("scales", "offsets", "codes"))
    assert block["start"] == 32
    np.testing.assert_array_equal(np.float32(block["values"]), value[1, 32:])
    np.testing.assert_array_equal(scale * codes + offset, value[1, 32:])


def test_the_structure_is_sent_only_when_it_looks_different():
    x = ops.rms_norm(ops.tensor(np.ones(4)), eps=1.0)
    session = Session(gg.run(x))
    known = ask(session, "view")["structure"]["id"]
    ask(session, "edit_param", index=0, name="eps", text="3", everywhere=False)
    assert ask(session, "view", known=known)["structure"] is None
    assert session.trace[0].numpy().tolist() == [0.5] * 4


def test_masks_are_not_counted_as_non_finite():
    mask = ops.tensor(np.array([0, -np.inf]), name="m")
    masked = ops.tensor(np.array([0.0, 2.0]), name="x") + mask
    session = Session(gg.run(gg.Graph(masked, ops.log(masked.src[0]), ops.exp(masked * 99.0))))
    counts = dict(zip((v.op for v in session.trace), numbers(session, "nonfinite"), strict=True))
    assert (counts["ADD"], counts["LOG"], counts["EXP"], counts["NONE"]) == (0, 1, 0, 0)


def test_largest_headroom_and_error():
    x = ops.input("x", ne=(2,))
    graph = gg.Graph(ops.scale(x, 2.0))
    trace, other = (gg.run(graph, {"x": np.array([1, last])}) for last in (-8.0, -7.0))
    session = Session(trace)
    session.set_reference(other)
    assert numbers(session, "largest") == [16, 8]
    assert numbers(session, "headroom") == [65504 / 16, 65504 / 8]
    assert numbers(session, "error") == pytest.approx([nmse(trace[i], other[i]) for i in (0, 1)])
    assert ask(session, "locate", index=0, mode="difference", target="largest")["at"] == [
        0,
        0,
        0,
        1,
    ]


def test_a_view_names_what_it_aliases_and_the_line_that_made_it():
    base = ops.tensor(np.ones((2, 3)), name="base")
    session = Session(gg.run(ops.transpose(base)))
    details = ask(session, "describe", index=0)
    assert details["shares"] == {"index": 1, "writes": False}
    assert (details["nb"][:2], details["contiguous"]) == ([12, 4], False)
    assert details["origin"]["code"] == "session = Session(gg.run(ops.transpose(base)))"


@pytest.mark.parametrize(
    ("name", "op", "axis"),
    [("l_out-0", "ADD", 2), ("Qcur-0", "ROPE", 1), ("Qcur-0 (view) (permuted)", "PERMUTE", 2)],
)
def test_the_token_axis_is_followed_through_the_graph(name, op, axis):
    session = Session(recordings.smollm2())
    (value,) = session.trace.find(name, op=op)
    assert ask(session, "describe", index=value.index)["tokenAxis"] == axis
    assert ask(session, "tokens")["texts"] == ["The", " capital", " of", " France", " is"]


def test_as_many_heads_as_tokens_are_not_taken_for_tokens():
    ids = ops.tensor(np.arange(3), name="inp_tokens")
    rows = ops.get_rows(ops.tensor(np.ones((5, 6))), ids)
    heads = ops.reshape(rows, (2, 3, 3))
    session = Session(gg.run(ops.permute(heads, 0, 2, 1, 3)))
    assert [ask(session, "describe", index=i)["tokenAxis"] for i in range(3)] == [2, 1, 2]


def test_a_log_shows_corners_and_never_poses_as_complete():
    session = Session(gg.load(needs.sample("smollm2-q8_0.b6191.log")))
    details = ask(session, "describe", index=0)
    assert details["corners"]["indices"][3] == [0, 1, 2, 573, 574, 575]
    assert details["missing"]
    assert details["stats"] is None
    with pytest.raises(gg.Error, match="has no values"):
        ask(session, "histogram", index=0, mode="value")


@pytest.mark.parametrize(
    "name", ["gradients.dot", "gradients.graph-print.txt", "two-backends.log", "ollama-debug.txt"]
)
def test_every_tensor_of_every_sample_can_be_described(name):
    session = Session(gg.load(needs.sample(name)))
    names = ask(session, "view")["structure"]["names"]
    assert len(numbers(session, "nonfinite")) <= len(names) == len(session.trace)
    assert [ask(session, "describe", index=i)["index"] for i in range(len(names))] == [
        *range(len(names))
    ]
    assert gg.show(session.obj, select=0)._repr_mimebundle_()[0]["image/png"]


def test_an_empty_tensor():
    value = gg.run(ops.get_rows(ops.tensor(np.ones((2, 4))), ops.tensor(np.zeros(0, np.int32))))[0]
    session = Session(value)
    assert ask(session, "describe", index=0)["stats"]["count"] == 0
    assert ask(session, "histogram", index=0, mode="value")["counts"] == []
    assert gg.show(value)._repr_mimebundle_()[0]["image/png"]
