import json
import re
import subprocess

import numpy as np
import pytest
from formats.building import layered_trace, loaded

import ggnb as gg
from ggnb import ops
from ggnb._analysis.layers import layers
from ggnb._render import dot
from support import needs

TRACE = layered_trace(4)


def drawn(source):
    """What Graphviz makes of DOT text: each box's colour and texts, and the edges."""
    command = [needs.program("dot"), "-Tjson"]
    done = subprocess.run(command, input=source.encode(), capture_output=True, check=True)
    assert not done.stderr
    picture = json.loads(done.stdout)
    boxes = [
        (box.get("fillcolor"), *(step["text"] for step in box["_ldraw_"] if step["op"] == "T"))
        for box in picture["objects"]
    ]
    edges = [
        (boxes[edge["tail"]][1], boxes[edge["head"]][1], edge["style"], edge.get("label", ""))
        for edge in picture.get("edges", [])
    ]
    return boxes, edges


@pytest.fixture
def gradients():
    """The graph of the samples."""
    w = ops.tensor(np.ones((3, 4)), name="w", param=True)
    y = ops.mul_mat(w, ops.tensor(np.ones((2, 4)), name="x")).named("y")
    return gg.backward(ops.sum(ops.sqr(y)).named("loss"))


def test_boxes_have_full_shapes_real_ops_and_parameters():
    boxes, edges = drawn(gg.to_dot(TRACE))
    assert len(boxes) == len(TRACE)
    assert ("white", "cur-0 (f32)", "1 [32, 8]", "RMS_NORM", "eps=1e-05") in boxes
    assert ("white", "act-0 (f32)", "3 [32, 8]", "SILU") in boxes
    assert ("pink", "blk.3.w.weight (q8_0)", "CONST 0 [32, 32]") in boxes
    assert any(box[1:3] == ("cube (f32)", "17 [2, 8, 8, 2]") for box in boxes)
    assert ("embd (f32)", "l_out-0 (f32)", "solid", "src 1") in edges
    assert gg.to_dot(layered_trace(4).graph) == gg.to_dot(TRACE)


def test_layers_are_drawn_with_stubs_for_their_inputs():
    boxes, _ = drawn(gg.to_dot(TRACE, layers=range(1, 3), direction="LR"))
    assert [box[1] for box in boxes if not box[0]] == ["l_out-0 (f32)"]
    assert {re.search(r"\d", box[1])[0] for box in boxes if box[0]} == {"1", "2"}
    assert len(boxes) == 11


def test_the_folded_overview():
    assert ("embd (f32)", "layers 0 to 3", "solid", "") in drawn(gg.to_dot(TRACE, fold=True))[1]
    boxes, edges = drawn(gg.to_dot(TRACE, fold=True, layers=1))
    assert [box[1] for box in boxes if box[0] == "gray90"] == ["layer 0", "layers 2 to 3"]
    assert ("l_out-1 (f32)", "layers 2 to 3", "solid", "") in edges


@pytest.mark.parametrize(
    "name", ['a"b', "a\\", 'a\\"b', "<b>x</b>", "{a|b}", r"\N\n\l", "&lt;&", "é√", "a\nb\x1b", "<"]
)
def test_names_stay_text(name):
    boxes, _ = drawn(gg.to_dot(ops.silu(ops.input(name, ne=(2,))).named(name)))
    shown = name.replace("\n", "\\n").replace("\x1b", "\\x1b")
    assert [box[1] for box in boxes] == [f"{shown} (f32)"] * 2


def test_colours_and_gradient_fields_are_ggmls(gradients):
    theirs, their_edges = drawn(needs.sample("gradients.dot").read_text(encoding="utf-8"))
    ours, our_edges = drawn(gg.to_dot(gradients))
    assert [box[:3] for box in ours[:4]] == [box[:3] for box in theirs[:4]]
    assert [box[3:5] for box in ours[:2]] == [("NONE", "OUT_PROD"), ("MUL_MAT", "SCALE")]
    assert [box[0] for box in ours] == [box[0] for box in theirs]
    # ggml starts this one edge at the loss's box, and leaves the box of its gradient unlinked.
    our_edges = [(tail.removeprefix("grad for "), *rest) for tail, *rest in our_edges]
    assert sorted(edge[:3] for edge in our_edges) == sorted(edge[:3] for edge in their_edges)


def test_the_table_is_ggmls(gradients):
    sample = needs.sample("gradients.graph-print.txt")
    assert gg.to_log(gradients, style="graph") == sample.read_text().replace(
        "       leaf_1", "grad for loss"
    )
    assert [value.op for value in gg.load(sample)] == [tensor.op for tensor in gradients]
    assert "UNARY" in gg.to_log(TRACE, style="graph", names="act-0")


def test_a_dump_gives_back_the_gradients_that_it_hides():
    trace = gg.load(needs.sample("gradients.dot"))
    table = needs.sample("gradients.graph-print.txt").read_text()
    assert gg.to_log(trace, style="graph") == table
    sources = [[source.index for source in value.src] for value in trace][:8]
    assert sources == [[], [0, 8], [1], [2], [9], [1, 4], [5], [8, 6]]
    assert trace["w"].grad.index == 7


def test_a_models_dump_matches_its_log_and_is_drawn_folded():
    trace = gg.load(needs.sample("smollm2.dot"))
    log = gg.load(needs.sample("smollm2-q8_0.b9222.log.gz"))
    for ours, logged in zip(trace.graph.nodes, log.graph.nodes, strict=True):
        assert (ours.name, ours.op) == (logged.name, logged.op.replace("SWIGLU", "GLU"))
    assert set(layers(trace.graph)) == {None, *range(30)}
    needs.program("dot")
    assert re.search(rb"layers \d to 28", dot.picture(trace, ".svg"))
    assert "Too large" in gg.to_dot(trace)._repr_mimebundle_()["text/plain"]


OLD = """digraph G {
  "0x1" [ style = filled; fillcolor = white; shape = record; label="a"|b (f32)|0 [2, 3] | <x>x+y"; ]
  "0x2" [ style = filled; fillcolor = pink; shape = record; label="<x>(f16)|CONST 0 [2, 3]"; ]
  "0x2":x -> "0x1":x [ arrowhead = vee; style = solid; label = "x"; ]
  "0x9":x -> "0x1":x [ arrowhead = vee; style = solid; label = "y"; ]
}
"""


def test_an_old_dump_with_ports_and_unescaped_names(tmp_path):
    value = loaded(tmp_path, OLD)['a"|b']
    assert (value.op, [source.type for source in value.src]) == ("ADD", ["f16", "?"])
    assert "Line 4: the file is cut off" in repr(loaded(tmp_path, OLD[:-90]))


def test_other_dot_files_are_refused(tmp_path):
    for text in ("digraph G {\n a -> b\n}\n", gg.to_dot(TRACE), OLD.replace("CONST", "?")):
        with pytest.raises(gg.Error, match=r"line \d: this is not a box or an edge"):
            loaded(tmp_path, text)


def test_pictures(monkeypatch):
    needs.program("dot")
    assert dot.picture(TRACE, ".png", layers=0).startswith(b"\x89PNG")
    assert gg.to_dot(TRACE, layers=0)._repr_mimebundle_()["image/png"].startswith(b"\x89PNG")
    monkeypatch.setenv("PATH", "")
    assert dot.picture(TRACE, ".dot").decode() == gg.to_dot(TRACE)
    with pytest.raises(gg.Error, match="apt install graphviz"):
        dot.picture(TRACE, ".svg")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": range(10**12)}, "no layer 4: the graph has layers 0 to 3"),
        ({"layers": "1"}, "a number or several"),
        ({"direction": "up"}, "'TB' .top-down. or 'LR'"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(gg.Error, match=cause):
        gg.to_dot(TRACE, **options)


def test_a_long_chain_is_written_without_recursion():
    x = ops.input("x", ne=(1,))
    for _ in range(5000):
        x = ops.silu(x)
    assert gg.to_dot(x).count(" -> ") == 5000
