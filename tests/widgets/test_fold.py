import functools
import graphlib
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.layers import layers
from ggnb._analysis.topology import source_indices
from ggnb._core.graph import edited
from ggnb._render.acyclic import in_pieces
from ggnb._render.groups import ROOT, tree
from ggnb._render.labels import labels
from ggnb._widgets.scene import structure
from support import models, needs, recordings, tiny_gguf
from support.graphs import residual_stack

# Each strains folding in a way of its own.
STRAINING = [
    "mamba2-dense",  # a layer's state is read in the midst of the layer before
    "kimi-k3-moe",  # and here a weight is
    "gemma4-dense",  # layers read another's cache
    "mistral-large4-moe",  # a layer renames a result of the one before
    "hrm_text-dense",  # layers run on others' weights
    "metis16-moe",  # and name some nodes after those
    "kimi-linear-moe",  # the layer's own function builds nearly all of it
    "llama-moe",
]
RUN_TWICE = {"hrm_text-dense", "metis16-moe"}


def pytest_generate_tests(metafunc):
    if "model" in metafunc.fixturenames:
        every = metafunc.config.getoption("--exhaustive")
        metafunc.parametrize("model", sorted(tiny_gguf.architectures()) if every else STRAINING)


@functools.cache
def graph_of(model):
    """About half of the models run with flash attention."""
    flash_attention = len(model) % 2 == 0
    command = models.decode_command(
        models.tiny_models(model)[model], flash_attention=flash_attention
    )
    out = Path(recordings.folder(), f"{model}-structure.ggtrace")
    return gg.record(command, out=out, mode="structure", evaluations=1)[-1].graph


def titles(graph, layer):
    groups, _ = tree(graph)
    return [g.title for g in groups if g.title and groups[g.parent].label == f"layer {layer}"]


def title_at(graph, index):
    groups, parents = tree(graph)
    return groups[parents[index]].title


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


def test_no_edge_leads_to_an_earlier_layer_and_weights_are_read_in_their_own(model):
    graph = graph_of(model)
    layer, names, count = layers(graph), graph.index.names, len(graph.nodes)
    for index, sources in enumerate(source_indices(graph)[:count]):
        for source in sources:
            if source < count and None not in (layer[source], layer[index]):
                assert layer[source] <= layer[index], (source, index)
            if (weight := re.match(r"blk\.(\d+)\.", names[source])) and model not in RUN_TWICE:
                assert layer[index] == int(weight[1]), (names[source], index)


def test_nodes_lie_in_the_layer_that_their_name_gives(model):
    graph = graph_of(model)
    given = ((i, re.fullmatch(r"(\w+)-(\d+)", node.name)) for i, node in enumerate(graph.nodes))
    moved = {name[1] for i, name in given if name and int(name[2]) != layers(graph)[i]}
    if model == "metis16-moe":
        assert all(re.match("ffn_|continuation", name) for name in moved)
    else:
        assert moved == ({"top_k"} if model == "mistral-large4-moe" else set())


def test_however_far_it_is_folded_the_graph_has_no_cycle(model):
    graph = graph_of(model)
    groups, parents = tree(graph)

    def path(group):
        return [] if group == ROOT else [*path(groups[group].parent), f"group {group}"]

    paths = [[*path(group), index] for index, group in enumerate(parents)]
    for depth in range(max(map(len, paths))):
        boxes, order = [own[: depth + 1][-1] for own in paths], graphlib.TopologicalSorter()
        for box, sources in zip(boxes, source_indices(graph), strict=True):
            order.add(box, *({boxes[source] for source in sources} - {box}))
        order.prepare()


def test_every_layer_has_parts_and_every_tensor_a_name_or_label(model):
    graph = graph_of(model)
    assert all(titles(graph, layer) for layer in set(layers(graph)[: len(graph.nodes)]) - {None})
    for index, name in enumerate(graph.index.names):
        assert not re.match(r"(node|leaf)_\d| \(|$", labels(graph).get(index, name))


@pytest.fixture(scope="module")
def drawing_checker(tmp_path_factory):
    needs.program("node")
    bundle, js = tmp_path_factory.mktemp("js") / "models.mjs", needs.ROOT / "js"
    if not (esbuild := js / "node_modules/.bin/esbuild").exists():
        needs.missing("the front end's packages", "npm --prefix js ci")
    options = ["--bundle", "--platform=node", "--format=esm", f"--outfile={bundle}"]
    subprocess.run([esbuild, js / "test/models.js", *options], check=True, capture_output=True)
    return bundle


def test_no_edge_runs_behind_a_box_and_the_arrow_keys_reach_every_tensor(model, drawing_checker):
    given = json.dumps({model: structure(graph_of(model))})
    problems = subprocess.check_output(["node", drawing_checker], input=given, text=True)
    assert json.loads(problems) == {model: []}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-moe", ["norm", "attention", "norm", "experts"]),
        ("mamba2-dense", ["norm", "SSM"]),
    ],
)
def test_a_layer_reads_like_the_model(name, expected):
    assert titles(graph_of(name), 0) == titles(graph_of(name), 1) == expected


def test_attention_takes_in_what_is_built_for_it_elsewhere():
    graph = graph_of("gemma4-dense")
    for name in ("Qcur-0", "Qcur_normed-0", "Kcur_pos-0", "kqv_out-0"):
        assert {title_at(graph, index) for index in graph.index.by_name[name]} == {"attention"}
    assert title_at(graph, graph.index.find("attn_post_norm-0")) == "norm"


def test_a_recording_and_its_model_in_the_dsl_have_the_same_parts_but_not_without_origins():
    recorded = recordings.tiny("llama-dense").first().graph
    built = gg.models.llama(gg.load(models.small_llama()), [1, 2, 3])
    for graph in (recorded, built):
        assert titles(graph, 0) == ["norm", "attention", "norm", "feed-forward"]
        stripped = edited(graph, {tensor: {"origin": None} for tensor in graph})
        assert {group.noun for group in tree(stripped).groups} == {"layer"}


def test_a_set_that_would_wait_for_itself_is_cut():
    assert in_pieces([[0, 2], [1]], {0: [], 1: [0], 2: [0, 1]}) == [[0], [1], [2]]


def test_unnamed_tensors_are_labelled_by_role_weight_and_op():
    def unnamed(array):
        return ops.tensor(np.asarray(array))

    table = ops.tensor(np.ones((5, 4)), name="token_embd.weight")
    x = ops.mul_mat(
        ops.tensor(np.ones((4, 4)), name="blk.0.attn_q.weight"),
        ops.get_rows(table, unnamed([1, 2])),
    )
    x = ops.reshape(x + ops.tensor(np.ones(4), name="blk.0.attn_q.bias"), (4, 1, 2))
    x = ops.soft_max(ops.rope(x, unnamed([0, 1]), n_dims=4), unnamed(np.zeros((1, 4))))
    graph = gg.Graph(x)
    assert [labels(graph).get(index) for index in range(len(graph))] == [
        *("rows of token_embd", "attn_q projection", "attn_q + bias", "reshape of attn_q"),
        *("rope of attn_q", "soft_max of attn_q", None, None, "tokens", None, "positions", "mask"),
    ]
    assert gg.run(graph)["node_1"].op == "MUL_MAT"


def test_the_outline_is_the_folded_graph_as_text():
    view = gg.show(graph_of("llama-moe"))
    assert re.search(r"^layer 1: \d+ nodes; norm, attention, norm, experts$", view.outline(), re.M)
    heads = [line.split(":")[0] for line in view.outline(0).splitlines() if line[0].isalpha()]
    assert heads[:2] == ["norm (build_norm)", "attention (build_attn)"]
    assert "<attn_output projection>  MUL_MAT" in view.outline(0)
    with pytest.raises(gg.Error, match="layers 0 to 1"):
        view.outline(2)
