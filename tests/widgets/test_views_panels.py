"""The panels as Python controls them, and the answers that the browser gets."""

import gc
import weakref

import gguf
import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._widgets.session import Session
from support import models, recordings, runs, viewed, zoo
from support.asking import ask
from support.zoo import runs as zoo_runs


def opened(obj, name=None, reference=None, **change):
    session = Session(obj)
    session.set_reference(reference)
    ask(session, "panels", change={"name": name, **change})
    return session


def whole_strip(session, **options):
    tokens, found = [], {"done": False, "run": None}
    while not found["done"]:
        found = ask(session, "strip", known=found["run"], start=len(tokens), **options)
        tokens += found["tokens"]
    return found | {"tokens": tokens}


def test_python_chooses_the_panel_and_the_text_follows():
    view = gg.show(viewed.small(), panel="attention")
    assert (view.panel, view.layer, view.head) == ("attention", 0, 0)
    view.layer, view.head = -1, 2
    assert "Attention in layer 3, head 2 of 4: 12 queries on 12 keys" in repr(view)
    view.panel = "predictions"
    assert repr(view).endswith(repr(view.trace.predictions(layer=3)))
    view.layer = None
    assert repr(view).endswith(repr(view.trace.predictions()))
    for name, setting, cause in [
        ("panel", "experts", "It has 'predictions', 'attention', 'model'"),
        ("panel", "heads", "A panel is"),
        ("layer", 4, "layers 0 to 3"),
        ("head", 0, "Only the panel 'attention'"),
    ]:
        with pytest.raises(gg.Error, match=cause):
            setattr(view, name, setting)
    view.panel = None
    assert repr(view) == repr(viewed.small())


def test_panels_are_offered_only_where_they_apply(tmp_path):
    def offered(obj):
        return ask(Session(obj), "panels")["offered"]

    assert offered(gg.run(ops.soft_max(ops.tensor(np.ones((2, 3)))))) == []
    assert offered(gg.load(models.small_llama())) == ["model"]
    assert offered(gg.models.llama(gg.load(models.small_llama()), [1, 2])) == ["model"]
    assert offered(viewed.in_zoo("mamba")) == ["predictions", "model"]
    assert offered(viewed.in_zoo("qwen3_moe")) == ["predictions", "attention", "experts", "model"]
    (tmp_path / "run.log").write_text(gg.to_log(viewed.in_zoo("qwen3_moe")[0]))
    assert offered(gg.load(tmp_path / "run.log")) == []


def test_a_reference_is_paired_by_context_whatever_its_batches():
    session = opened(viewed.small(), "predictions", viewed.small("-ub", "3"), layer=1)
    first, last = (ask(session, "predictions", around=row) for row in (0, None))
    rows = first["rows"] + last["rows"]
    assert [row["row"] for row in rows] == list(range(12))
    assert all(row["error"] < 1e-4 for row in rows)
    other = opened(viewed.small(), "predictions", viewed.small(prompt=runs.OTHER), layer=1)
    shared = [row["row"] for row in ask(other, "predictions")["rows"] if row["theirs"]]
    assert shared == [4, 5, 6, 7]


@pytest.mark.parametrize("reported", [gg.compare, lambda a, b: gg.diagnose(a, reference=b)])
def test_a_reports_panels_show_the_layer_in_which_a_run_leaves_transformers(reported):
    report = reported(viewed.misrouted(), zoo_runs.reference("qwen3_moe"))
    session = opened(report, "predictions")
    errors = [row["error"] for row in ask(session, "through_layers", row=4)["rows"]]
    assert errors[0] < 1e-4 < min(errors[1:])
    ask(session, "panels", change={"name": "experts", "layer": 1})
    found = ask(session, "experts")
    assert (found["differing"], found["marked"][0]) == ([0, 1, 2, 3, 4], 1)
    assert [finding["evaluation"] for finding in whole_strip(session)["findings"]] == [0]
    view = gg.show(report, panel="experts")
    assert "others for 0 of 5 tokens" in repr(view)
    view.layer = 1
    assert repr(view).count("reference  ≠") == 5


def test_an_edit_is_shown_beside_the_run_without_it():
    session = opened(viewed.small()[2], "predictions")
    session.edit({"l_out-2": np.ones(128)})
    errors = [row["error"] for row in ask(session, "through_layers", row=0)["rows"]]
    assert errors[:2] == [0, 0]
    assert min(errors[2:]) > 0.1
    ask(session, "panels", change={"name": "attention", "layer": 3})
    keys = ask(session, "attention")["keys"]
    assert [key["id"] for key in keys] == viewed.small().sequences()[0].ids[:14]


def test_the_strip_has_the_sequences_and_where_two_runs_part():
    run = viewed.small()
    found = whole_strip(opened(run, reference=viewed.small(prompt=runs.OTHER)))
    assert [token["id"] for token in found["tokens"]] == run.sequences()[0].ids
    assert [token["evaluation"] for token in found["tokens"]] == [0] * 12 + [1, 2, 3]
    assert found["parted"] == [{"place": 8, "rival": "' on'"}]
    assert whole_strip(opened(run, reference=viewed.small("-ub", "3")))["parted"] == []


def test_a_long_run_is_read_only_so_far_and_is_not_kept_alive():
    run = gg.Recording(viewed.small("-n", "40", "--ignore-eos").path)
    session = Session(run)
    assert whole_strip(session)["unread"] == 15
    assert len(whole_strip(session, whole=True)["tokens"]) == 12 + 39
    alive = weakref.ref(run)
    del run, session
    gc.collect()
    assert alive() is None


def test_a_large_map_is_pooled_and_a_window_of_it_is_exact():
    q = ops.tensor(np.random.default_rng(0).normal(size=(3, 400, 8)).astype(np.float32))
    trace = gg.run(ops.flash_attn_ext(q, q, q, scale=1.0))
    session, right = opened(trace, "attention", head=2), trace.attention(0).probabilities[2]
    assert ask(session, "attention")["spans"] == [[0, 400, 3]] * 2
    assert ask(session, "attention")["data"][1] == right[:3, 3:6].max()
    part = ask(session, "attention", window=[[10, 12], [395, 427]])["data"]
    np.testing.assert_array_equal(part[:10].reshape(2, 5), right[10:12, 395:])


def test_the_logits_axes_are_the_output_rows_and_the_vocabulary():
    trace = recordings.smollm2().first()
    session = Session(trace)

    def axes(name):
        details = ask(session, "describe", index=trace[name].index)
        return [details[key] for key in ("tokenAxis", "tokenRows", "vocabularyAxis")]

    assert axes("result_output") == [2, [4], 3]
    assert axes("l_out-29") == [2, [4], None]
    assert axes("l_out-28") == [2, None, None]
    assert ask(session, "words", ids=[models.PARIS])["texts"] == [" Paris"]


def test_a_models_sizes_are_those_that_gguf_reads():
    path = zoo.gguf("qwen3_moe", "Q8_0")
    found, sizes = ask(Session(gg.load(path)), "model"), {}
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.name.startswith("blk.2."):
            kind = tensor.tensor_type.name.lower()
            sizes[kind] = sizes.get(kind, 0) + tensor.n_bytes
    assert dict(next(part for part in found["parts"] if part["layer"] == 2)["types"]) == sizes


@pytest.mark.parametrize("load", [models.small_llama, models.small_llama_folder])
def test_a_vocabulary_is_searched_in_the_kernel(load):
    session = Session(gg.load(load()))

    def ids(**options):
        return [token["id"] for token in ask(session, "vocabulary", **options)["tokens"]]

    assert ids(query=" Paris")[0] == ids(query="ĠParis")[0] == ids(query="7042")[0] == models.PARIS
    assert models.PARIS in ids(query="paris")
    assert ids(special=True) == list(range(17))
    assert ids(start=100) == list(range(100, 200))


def test_a_file_with_only_a_vocabulary_opens_on_it():
    view = gg.show(gg.load(zoo.llama_source() / "models/ggml-vocab-llama-spm.gguf"))
    assert view.panel == "model"
    assert repr(view).splitlines()[:4] == [
        "<Trace ggml-vocab-llama-spm.gguf: a vocabulary of 32000 tokens, no tensors>",
        "Model: llama, no weights, a vocabulary of 32,000 tokens",
        "Special tokens",
        "  bos      1  '<s>'",
    ]
