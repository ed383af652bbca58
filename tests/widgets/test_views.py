"""Predictions, attention and experts, against llama.cpp's own output and against transformers."""

import functools
import re

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.measures import nmse
from ggnb._analysis.residuals import residuals
from ggnb._views import model
from ggnb._views.attention import attention_sites
from ggnb._views.experts import expert_sites
from ggnb._views.lens import lens_of
from support import models, needs, recordings, runs, zoo
from support.viewed import in_zoo, recorded, small
from support.zoo import runs as zoo_runs
from support.zoo.table import VOCAB

# llama.cpp keeps keys and values in f16, whose 11 bits leave an NMSE of about 1e-7 in each layer.
F16_CACHE = 1e-4
MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "deepseek_v2", "deepseek_v3"]
MIXTURES += ["jamba", "qwen3_next", "qwen35_moe"]

ONLY_LAST_LAYER = {"deepseek41", "zonos3"}  # their heads take more than the last residual
# Their last layers go on after the node that llama.cpp calls l_out.
GOES_ON = {*ONLY_LAST_LAYER, "hrm_text", "kimi-k3", "kimi-k31", "nemotron_h", "nemotron_h_moe"}


def forward(name, **options):
    torch = needs.module("torch")
    with torch.no_grad():
        loaded = zoo.model(name, attn_implementation="eager")
        return loaded, loaded(torch.tensor([zoo_runs.SHORT]), **options)


def logits_in(predictions):
    """Of predictions that hold the whole vocabulary."""
    return np.array([[p.logit for p in sorted(row)] for row in predictions])


def test_the_best_token_is_the_one_that_llama_cpp_prints():
    recording = recordings.smollm2()
    predictions = recording.first().predictions(3)
    (best, second, _), real = predictions[-1], recording.first()["result_output"].numpy()
    assert (best.id, best.text, best.logit) == (models.PARIS, " Paris", real.max())
    assert recording.stdout.strip().endswith(models.PROMPT + best.text)
    assert best.probability == pytest.approx(1 / np.exp(real - real.max()).sum(), rel=1e-5)
    assert best.probability > second.probability
    assert re.fullmatch(r"Predictions\n4 ' is'  → +\d\d\.\d% ' Paris' .*", repr(predictions))


def test_the_last_layer_gives_the_real_logits_through_a_quantised_head():
    trace = recordings.smollm2().first()
    size = trace["result_output"].ne[0]
    assert nmse(logits_in(trace.predictions(size, layer=-1)), trace["result_output"]) < 1e-10
    earlier = trace.predictions(1, layer=28)
    assert [token.id for token in earlier.tokens] == models.PROMPT_IDS


@pytest.mark.parametrize("name", ["gemma2", "granite", "phi2", "mamba"])
def test_a_layer_predicts_as_its_hidden_state_does_in_transformers(name):
    """Between them they cap, scale and bias their logits, and tie their heads."""
    loaded, outputs = forward(name, output_hidden_states=True)
    decoder, config = loaded.base_model, loaded.config
    norm = next(
        getattr(decoder, n) for n in ("norm", "final_layernorm", "norm_f") if hasattr(decoder, n)
    )
    state = outputs.hidden_states[0 if name == "mamba" else 1]  # the others' begin with the input
    right = loaded.lm_head(norm(state)).detach()[0] / getattr(config, "logits_scaling", 1)
    if cap := getattr(config, "final_logit_softcapping", None):
        right = cap * (right / cap).tanh()
    run, reference = in_zoo(name), zoo_runs.reference(name)
    mine = np.concatenate([logits_in(trace.predictions(VOCAB, layer=0)) for trace in run])
    assert nmse(mine, right) < F16_CACHE
    assert nmse(logits_in(reference.predictions(VOCAB, layer=0)), right) < 1e-10
    assert nmse(logits_in(reference.predictions(VOCAB)), outputs.logits) < 1e-10
    assert nmse(logits_in(run[0].predictions(VOCAB)), outputs.logits[0, 4]) < F16_CACHE


def test_a_batch_without_output_has_no_predictions_but_its_layers_have():
    whole, cut = small().first(), small("-ub", "3").first()
    assert cut.predictions() == []
    assert "outputs no row" in repr(cut.predictions())
    mine, right = (trace.predictions(1, layer=1) for trace in (cut, whole))
    assert [row[0].id for row in mine] == [row[0].id for row in right[:3]]


def test_a_llama_of_the_dsl_and_its_reference_predict_the_same_texts():
    folder = models.small_llama_folder()
    trace = gg.run(gg.models.llama(gg.load(folder), models.PROMPT_IDS, all_logits=True))
    reference = gg.from_transformers(folder, prompt=models.PROMPT)
    for layer in (None, 1):
        mine, theirs = (t.predictions(2, layer=layer) for t in (trace, reference))
        assert [[p[:2] for p in row] for row in mine] == [[p[:2] for p in row] for row in theirs]
        assert [token.text for token in theirs.tokens] == [
            "The",
            " capital",
            " of",
            " France",
            " is",
        ]
    mine, theirs = trace.attention(2), reference.attention(2)
    assert mine.keys == theirs.keys == mine.queries
    np.testing.assert_allclose(mine.probabilities, theirs.probabilities, atol=1e-4)


def test_a_nan_logit_comes_first_and_ids_stand_in_for_a_vocabulary():
    table = np.eye(4, 3, dtype=np.float32)
    head = ops.tensor(np.where(np.arange(4)[:, None] == 2, np.nan, table))
    ids = ops.tensor([1], type="i32")
    (row,) = predictions = gg.run(
        ops.mul_mat(head, ops.get_rows(ops.tensor(table), ids))
    ).predictions(9)
    assert [(p.id, p.text) for p in row] == [(2, None), (1, None), (0, None), (3, None)]
    assert repr(predictions).splitlines()[1].split()[:5] == ["0", "<1>", "→", "NaN", "<2>"]


def test_what_a_trace_cannot_show_is_said(tmp_path):
    bare = gg.run(ops.scale(ops.tensor([1.0]), 2.0))
    trace = recordings.smollm2().first()
    partial = gg.run(trace.graph, until=3)
    gg.save(zoo_runs.reference("mamba"), tmp_path / "saved.ggtrace")
    saved = gg.load(tmp_path / "saved.ggtrace")
    assert len(saved.predictions()) == len(zoo_runs.SHORT)
    for ask, cause in [
        (bare.predictions, "has no logits"),
        (lambda: bare.attention(0), "has no attention"),
        (lambda: trace.experts(0), "has no mixture of experts"),
        (lambda: trace.predictions(0), "k is how many"),
        (lambda: trace.predictions(layer=30), "layers 0 to 29"),
        (lambda: trace.attention(1.5), "chosen by number"),
        (lambda: trace.attention("result_norm"), "no part of any attention"),
        (partial.predictions, "the run stopped after node 3"),
        (lambda: partial.attention(4), "cannot be recomputed"),
        (lambda: saved.predictions(layer=0), "head at hand"),
    ]:
        with pytest.raises(gg.Error, match=cause):
            ask()


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "bloom"])
def test_attention_is_that_of_transformers_with_flash_and_without(name):
    """Between them they have a soft cap, a sliding window, sinks and ALiBi."""
    _, outputs = forward(name, output_attentions=True)
    for flash in (True, False):
        for layer in (0, 1):
            right = outputs.attentions[layer][0].numpy()
            for trace in in_zoo(name, flash):
                found = trace.attention(layer)
                queries, keys = ([t.position for t in side] for side in (found.queries, found.keys))
                assert found.recomputed == flash
                assert [t.id for t in found.keys] == [zoo_runs.SHORT[at] for at in keys]
                assert keys == np.flatnonzero(right[:, queries].any(axis=(0, 1))).tolist()
                assert nmse(found.probabilities, right[:, queries][:, :, keys]) < F16_CACHE
    assert ("sink" in repr(found)) == (name == "gpt_oss")


def test_an_encoder_attends_to_its_own_tokens():
    found = in_zoo("bert")[0].attention(1)
    assert found.keys == found.queries
    assert [token.id for token in found.keys] == zoo_runs.SHORT[:5]


@pytest.mark.parametrize("flags", [("-kvu", "-fa", "off"), ("-fa", "on")])
def test_several_sequences_attend_apart(flags):
    """In one cache, and in a stream for each."""
    command = runs.command("llama-batched", "-p", models.PROMPT, "-np", "2", "-n", "8", *flags)
    if "-kvu" not in flags:
        command = runs.command("llama-batched-bench", "-npp", "4", "-ntg", "2", "-npl", "2", *flags)
    run = recorded([*command, "-c", "512"])
    found = run[-1].attention(1)
    assert len({token.sequence for token in found.queries}) == len(found.queries) == 2
    assert [(t.sequence, t.position) for t in found.keys] == sorted(
        (t.sequence, t.position) for t in found.keys
    )
    for shares, query, sequence in zip(
        found.probabilities.mean(axis=0), found.queries, run.sequences()[-2:], strict=True
    ):
        seen = [token for token, share in zip(found.keys, shares, strict=True) if share]
        assert [token.id for token in seen] == sequence.ids
        assert seen[-1] == query


def test_flash_attention_does_not_hide_a_nan():
    q, k = np.ones((2, 3, 4), np.float32), np.ones((1, 3, 4), np.float32)
    k[0, 1, 0] = np.nan
    mask = ops.tensor(np.triu(np.full((3, 3), -np.inf), 1), type="f16")
    node = ops.flash_attn_ext(ops.tensor(q), ops.tensor(k), ops.tensor(k), mask, scale=1.0)
    found = gg.run(node).attention(0).probabilities
    np.testing.assert_array_equal(found[1], [[1, 0, 0], [np.nan, np.nan, 0], [np.nan] * 3])


def test_experts_are_those_that_transformers_is_given(exhaustive):
    for name in MIXTURES if exhaustive else ["qwen3_moe", "gpt_oss", "deepseek_v3"]:
        experts_agree(name)


def experts_agree(name):
    torch, loaded, given = needs.module("torch"), zoo.model(name), {}
    for path, module in loaded.named_modules():
        if path.endswith(".experts"):
            keep = functools.partial(
                lambda n, _, args: given.update({n: args[1:]}), int(path.split(".")[2])
            )
            module.register_forward_pre_hook(keep)
    with torch.no_grad():
        loaded(torch.tensor([zoo_runs.SHORT]))
    assert given
    for trace in (*in_zoo(name), zoo_runs.reference(name)):
        assert [site.layer for site in expert_sites(trace)] == list(given)
        for layer, (ids, weights) in given.items():
            found = trace.experts(layer)
            for token, *choice in zip(found.tokens, found.experts, found.weights, strict=True):
                right = zip(
                    ids[token.position].tolist(), weights[token.position].tolist(), strict=True
                )
                assert dict(zip(*choice, strict=True)) == pytest.approx(
                    dict(right), rel=F16_CACHE**0.5
                )
                assert list(choice[1]) == sorted(choice[1], reverse=True)


def test_every_architecture_has_its_views(exhaustive):
    some = [(name, n % 2 == 0) for n, name in enumerate(models.tiny_models())]
    failures = {}
    for name, flash in some if exhaustive else models.COVERING[:3]:
        try:
            for trace in recordings.tiny(name, flash):
                views_hold_together(trace)
        except (AssertionError, gg.Error) as error:
            failures[name] = str(error)
    assert not failures


def views_hold_together(trace):
    assert "parameters" in model.text_of(trace)
    layers = lens_of(trace).layers
    real = logits_in(trace.predictions(10**6))
    assert nmse(logits_in(trace.predictions(10**6, layer=-1))[-1:], real) < 1e-8
    name = trace.metadata["general.architecture"]
    assert (list(layers) == list(range(len(layers)))) == (name not in ONLY_LAST_LAYER)
    for layer, node in residuals(trace.graph).items():
        assert trace.predictions(1, layer=layer)
        for named in trace.find(f"l_out-{layer}")[-1:] if name not in GOES_ON else ():
            np.testing.assert_array_equal(trace[node].numpy().flat[-8:], named.numpy().flat[-8:])
    for site in attention_sites(trace):
        found = trace.attention(trace[site.node])
        assert found.probabilities.shape[1:] == (len(found.queries), len(found.keys))
        sums = found.probabilities.sum(axis=-1)
        assert (sums < 1.001).all()
        assert "sink" in repr(found) or (sums > 0.999).all()
    for site in expert_sites(trace):
        found = trace.experts(trace[site.node])
        assert np.isfinite(found.weights).all(), "weights"
        assert found.experts.max() < found.count
        assert found.tokens[-1].id in (50, 60)
