import itertools

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.layers import layers
from ggnb._core.graph import edited
from ggnb._render.groups import ROOT, tree
from support import needs, recordings


def residual_stack(depth, name=lambda layer: "w"):
    x = ops.scale(ops.input("x", ne=(8, 3)), 2.0)
    for layer in range(depth):
        w = ops.input(name(layer), ne=(8, 8))
        x = x + ops.silu(ops.mul_mat(w, ops.rms_norm(x, eps=1e-5)))
    return gg.Graph(ops.sum(x))


def most_boxes(graph):
    groups, parents = tree(graph)
    return np.bincount(np.array([*parents, *(g.parent for g in groups)]) - ROOT).max()


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("Qcur-12", 12),
        ("Qcur-3 (view) (permuted)", 3),
        ("blk.7.attn_q.weight", 7),
        ("cache_k_l29 (view)", 29),
        ("model.layers.4.mlp.up_proj.weight", 4),
        ("transformer.h.2.attn.c_attn.weight", 2),
        ("CUDA0#l_out-5#0", 5),
        ("node_22", None),
        ("leaf_5", None),
        ("result_output", None),
    ],
)
def test_names(name, layer):
    assert layers(gg.Graph(ops.input(name, ne=(1,)))) == [layer]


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
    trace = gg.load(needs.shared("samples/smollm2.dot"))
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


def test_gradients_get_groups_of_their_own():
    x = ops.input("x", ne=(8, 3))
    for layer in range(12):
        w = ops.tensor(np.eye(8), name=f"blk.{layer}.w", param=True)
        x = ops.silu(ops.mul_mat(w, x)).named(f"out-{layer}")
    labels = {group.label for group in tree(gg.backward(ops.sum(x))).groups}
    assert {"layer 5", "backward layer 5"} <= labels


def test_a_hundred_thousand_nodes_open_a_few_boxes_at_a_time():
    graph = residual_stack(25_000)
    assert layers(graph)[len(graph.nodes) - 2] == 24_999
    assert most_boxes(graph) <= 100


def test_a_long_graph_without_layers_is_cut_into_parts():
    choices = np.random.default_rng(0).integers(4, size=6000)
    x = ops.input("x", ne=(2,))
    for choice in choices:
        x = (ops.sqr, ops.silu, ops.exp, ops.tanh)[choice](x)
    graph = gg.Graph(x)
    assert set(layers(graph)) == {None}
    assert most_boxes(graph) <= 100
