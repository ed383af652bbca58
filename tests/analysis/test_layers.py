import itertools
from pathlib import Path

import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.layers import in_layer, layer_in, layers, unnumbered
from ggnb._core.graph import edited
from support import needs, programs, recordings
from support.graphs import residual_stack

# As llama.cpp and ggml make them.
LLAMA_NAMES = {
    "Qcur-12": 12,
    "Qcur-3 (view) (permuted)": 3,
    "__fattn__-0": 0,
    "blk.7.attn_q.weight": 7,
    "v.blk.11.attn_q.weight (reshaped)": 11,
    "cache_k_l29 (view)": 29,
    "cache_v_l2 (view) (copy of Vcur-2)": 2,
    " (copy of Vcur-2)": None,
    "node_22": None,
    "leaf_5": None,
    "conv1": None,
    "mm.2.weight": None,
    "result_output": None,
}
# The recorder sees no layer in these.
OTHER_NAMES = {
    "model.layers.4.mlp.up_proj.weight": 4,
    "transformer.h.2.attn.c_attn.weight": 2,
    "CUDA0#l_out-5#0": 5,
}


@pytest.mark.parametrize(("name", "layer"), (LLAMA_NAMES | OTHER_NAMES).items())
def test_names(name, layer):
    assert layers(gg.Graph(ops.input(name, ne=(1,)))) == [layer]


def test_the_recorder_reads_the_same_layer_in_a_name(tmp_path):
    source = Path(__file__).with_name("named.c")
    names = LLAMA_NAMES | OTHER_NAMES
    command = [programs.compiled(source, tmp_path / "named", release="1.0"), *names]
    chosen = {}
    for layer in {*names.values(), 1, 22} - {None}:  # 1 and 22 are in names that state none
        trace = gg.record(command, out=tmp_path / f"{layer}.ggtrace", layers=layer).first()
        chosen |= {name: layer for name in names if trace[name].complete}
    assert {name: chosen.get(name) for name in names} == LLAMA_NAMES | dict.fromkeys(OTHER_NAMES)


def test_a_weights_name_gives_its_layer_and_its_like_in_another():
    names = ["blk.7.attn_q.weight", "net.12.bias", "output.weight"]
    assert [layer_in(name) for name in names] == [7, 12, None]
    assert [in_layer(name, 3) for name in names] == ["blk.3.attn_q.weight", "net.3.bias", names[2]]


def test_numbers_of_layers_and_experts_are_taken_out_of_a_name():
    assert unnumbered("model.layers.3.experts.15.w1.weight") == "model.layers.#.experts.#.w1.weight"
    assert unnumbered("Qcur-12 (view)") == "Qcur-# (view)"


def test_what_feeds_several_layers_from_inputs_alone_is_in_none():
    x = ops.scale(ops.input("x", ne=(4,)), 2.0).named("in-0")
    shared = ops.exp(ops.input("bias", ne=(4,))).named("shared")
    graph = gg.Graph((((x + shared).named("out-0")) * shared).named("out-1"))
    found = dict(zip(graph.index.names, layers(graph), strict=True))
    assert found == {"in-0": 0, "shared": None, "out-0": 0, "out-1": 1, "x": 0, "bias": None}


def test_unnamed_nodes_follow_the_weights():
    graph = residual_stack(3, lambda layer: f"blk.{layer}.w")
    assert layers(graph)[: len(graph.nodes)] == [None, *[0] * 4, *[1] * 4, *[2] * 4, None]


def test_layers_are_found_from_repetition():
    graph = residual_stack(5)
    expected = [None, *(layer for layer in range(5) for _ in range(4)), None]
    assert layers(graph) == [*expected, None, 0, 1, 2, 3, 4]


def test_a_graph_that_does_not_repeat_has_no_layers():
    x = ops.input("x", ne=(4,))
    assert set(layers(gg.Graph(ops.sum(ops.silu(ops.sqr(ops.exp(x + x))))))) == {None}


def test_smollm2_leaves_only_its_ends_and_shared_inputs_outside():
    trace = gg.load(needs.sample("smollm2.dot"))
    found = layers(trace.graph)
    nodes = trace.graph.nodes
    outside = [trace[i].name for i in range(len(nodes)) if found[i] is None]
    assert outside == ["embd", "attn_inp_kq_mask (copy)", "norm", "result_norm", "result_output"]
    assert found[trace["node_925"].index] == 29


def test_smollm2_without_its_names_has_the_same_thirty_layers():
    graph = recordings.smollm2().first().graph
    nameless = edited(graph, {tensor: {"name": ""} for tensor in graph})
    found = layers(nameless)[: len(graph.nodes)]
    assert [layer for layer, _ in itertools.groupby(found) if layer is not None] == [*range(30)]
