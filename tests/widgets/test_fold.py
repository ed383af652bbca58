import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.layers import layers
from ggnb._render.groups import ROOT, tree
from support.graphs import residual_stack


def most_boxes(graph):
    groups, parents = tree(graph)
    return np.bincount(np.array([*parents, *(g.parent for g in groups)]) - ROOT).max()


def test_gradients_get_groups_of_their_own():
    x = ops.input("x", ne=(8, 3))
    for layer in range(12):
        w = ops.tensor(np.eye(8), name=f"blk.{layer}.w", param=True)
        x = ops.silu(ops.mul_mat(w, x)).named(f"out-{layer}")
    labels = {group.label for group in tree(gg.backward(ops.sum(x))).groups}
    assert {"layer 5", "backward layer 5"} <= labels


@pytest.mark.slow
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
