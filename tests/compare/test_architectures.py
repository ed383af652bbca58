"""Other architectures in real llama.cpp: healthy, and with what a porter might get wrong."""

import functools
from pathlib import Path

import numpy as np
import pytest

import ggnb as gg
from support import conversion, models, needs, recordings, zoo
from support.comparing import assert_healthy, only_finding, tried
from support.conversion import IDS
from support.zoo.editing import Model, key, swapped, tensor


@functools.cache
def file_and_reference(name):
    if name != "biased":
        model = zoo.model(name, **({"sliding_window": 4} if name == "mistral" else {}))
        return zoo.gguf(name), gg.from_transformers(model, prompt=IDS)
    folder, model = (
        Path(recordings.folder(), name),
        conversion.random_model("Llama", attention_bias=True),
    )
    model.save_pretrained(folder)
    return zoo.convert(folder, folder / "model.gguf"), gg.from_transformers(model, prompt=IDS)


def run_of(file, folder, edit=None, **options):
    if edit:
        edit(model := Model(file))
        file = model.write(folder / "model.gguf")
    return conversion.recorded(file, folder / "run.ggtrace", **options)


def dropped(name):
    return tensor(name, lambda _: None)


def noise(values):
    return np.random.default_rng(0).normal(0, 0.1, values.shape)


def one_bad_row(values):
    return np.where(np.arange(len(values))[:, None] == 100, 0.5, values)


FAULTS = {
    "window missing": ("mistral", None, "FLASH_ATTN_EXT", "a sliding window of 4 fits"),
    "window too wide": (
        "gemma2",
        key("attention.sliding_window", 7),
        "FLASH_ATTN_EXT",
        "gemma2.attention.sliding_window=int:3",
    ),
    "soft cap": (
        "gemma2",
        key("attn_logit_softcapping", 20.0),
        "FLASH_ATTN_EXT",
        "gemma2.attn_logit_softcapping=float:5",
    ),
    "final soft cap": (
        "gemma2",
        key("final_logit_softcapping", 10.0),
        "SCALE",
        "gemma2.final_logit_softcapping=float:3",
    ),
    "norm not offset": (
        "gemma2",
        tensor("blk.2.attn_norm.weight", lambda w: w - 1),
        "blk.2.attn_norm.weight",
        "model.layers.2.input_layernorm.weight + 1 is needed",
    ),
    "residual scale": ("granite", key("residual_scale", 0.5), "SCALE", "residual_scale=float:0.4"),
    "no residual scale": ("granite", key("residual_scale", 0.0), "ADD", "multiplying it by 0.4"),
    "no embedding scale": ("granite", key("embedding_scale", 0.0), "GET_ROWS", "it by 3 fits"),
    "attention scale": ("granite", key("attention.scale", 0.25), "FLASH_ATTN_EXT", "=float:0.1"),
    "no RoPE factors": ("llama3", dropped("rope_freqs.weight"), "ROPE", "factors are missing"),
    "partial RoPE": ("phi3", key("rope.dimension_count", 8), "ROPE", "dimension_count=int:16"),
    "RoPE scale": ("qwen3", key("rope.scaling.factor", 4.0), "ROPE", "freq_scale is 0.25; 1 fits"),
    "no bias": ("qwen2", dropped("blk.1.attn_v.bias"), "MUL_MAT", "layers.1.self_attn.v_proj.bias"),
    "no permuted bias": ("biased", dropped("blk.1.attn_q.bias"), "MUL_MAT", "lacks a bias"),
    "bias not permuted": (
        "biased",
        tensor("blk.2.attn_k.bias", lambda b: conversion.separated(b, 16)),
        "blk.2.attn_k.bias",
        "in another order",
    ),
    "needless interleave": (
        "qwen2",
        tensor("blk.2.attn_q.weight", lambda w: conversion.interleaved(w, 16)),
        "blk.2.attn_q.weight",
        "mis-ordered",
    ),
    "norms swapped": (
        "qwen3",
        swapped("blk.1.attn_q_norm.weight", "blk.1.attn_k_norm.weight"),
        "blk.1.attn_q_norm.weight",
        "swapped",
    ),
    "K for V": (
        "llama3",
        swapped("blk.2.attn_k.weight", "blk.2.attn_v.weight"),
        "blk.2.attn_v.weight",
        "swapped",
    ),
    "layers swapped": (
        "qwen3",
        swapped("blk.1.ffn_down.weight", "blk.2.ffn_down.weight"),
        "blk.1.ffn_down.weight",
        "holds model.layers.2.mlp.down_proj.weight",
    ),
    "transposed": (
        "qwen2",
        tensor("blk.0.attn_output.weight", np.transpose),
        "blk.0.attn_output.weight",
        "transposed",
    ),
    "garbage": ("qwen2", tensor("blk.2.ffn_up.weight", noise), "blk.2.ffn_up.weight", "differs"),
    "one bad row": (
        "qwen2",
        tensor("token_embd.weight", one_bad_row),
        "token_embd.weight",
        "in row 100",
    ),
    "vocabulary rotated": (
        "qwen2",
        tensor("output.weight", lambda w: np.roll(w, 1, axis=0)),
        "output.weight",
        "rotated by 1",
    ),
    "fused halves swapped": (
        "phi3",
        tensor("blk.1.ffn_up.weight", lambda w: np.roll(w, 96, axis=0)),
        "blk.1.ffn_up.weight",
        "mis-ordered",
    ),
    "expert gate for up": (
        "mixtral",
        swapped("blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"),
        "blk.1.ffn_gate_exps.weight",
        "swapped",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty(fault, tmp_path):
    name, edit, culprit, words = FAULTS[fault]
    file, ref = file_and_reference(name)
    report = gg.compare(run_of(file, tmp_path, edit), ref)
    assert len(report.findings) == 1, report
    assert culprit in (report.findings[0].node, report.findings[0].op), report
    assert words in str(report.findings[0]), report


def test_a_missing_window_without_flash_attention(tmp_path):
    file, ref = file_and_reference("mistral")
    trace = run_of(file, tmp_path, batches=[IDS], flash_attention=False).first()
    words = "2 more layers: it attends with a plain causal mask; a sliding window of 4 fits"
    finding = only_finding(gg.compare(trace, ref), "kq_soft_max-0", words)
    assert_healthy(gg.compare(tried(finding, trace), ref))


def test_two_faults_in_one_stretch(tmp_path):
    file, ref = file_and_reference("granite")
    run = run_of(file, tmp_path, key("attention.scale", 0.25))
    faulty = gg.run(run.first().graph, patch={"*": {"mode": "neox"}})
    report = gg.compare(faulty, ref)
    assert [finding.op for finding in report.findings] == ["ROPE", "FLASH_ATTN_EXT"], report


def test_one_decode_step_is_compared_with_its_history(tmp_path):
    file, ref = file_and_reference("qwen2")
    run = run_of(file, tmp_path)
    report = gg.compare(run[2], gg.from_transformers(zoo.checkpoint("qwen2"), like=run[2]))
    assert_healthy(report, 0.99)
    assert report.checked < len(run[2].graph.nodes) + 1
    assert_healthy(gg.compare(gg.run(run[2].graph), ref), 0.99)  # its cache tells the tokens


def test_fresh_norms_and_biases_are_told_apart_by_their_place(tmp_path):
    model = zoo.model("qwen3")
    for weight in (weight for weight in model.parameters() if weight.ndim == 1):
        weight.data.fill_(1)
    run = run_of(zoo.gguf("qwen3"), tmp_path, tensor("weight", lambda w: w if w.ndim > 1 else w**0))
    assert_healthy(gg.compare(run, gg.from_transformers(model, like=run)), 0.99)


def test_distilgpt2(tmp_path):
    transformers = needs.module("transformers")
    model = transformers.GPT2LMHeadModel.from_pretrained(models.hub_folder("distilbert/distilgpt2"))
    model.save_pretrained(tmp_path)  # without the masks that the published file has
    file = zoo.convert(tmp_path, tmp_path / "distilgpt2.gguf")
    ids = [464, 3139, 286, 4881, 318, 6342]
    ref = gg.from_transformers(model, prompt=ids)
    run = run_of(file, tmp_path, batches=[ids[:5], ids[5:]])
    report = gg.compare(run, ref)
    assert_healthy(report, 0.99)
    weights = {row["weight"]: row for row in report.tables["weights"].rows}
    assert weights["blk.0.attn_qkv.weight"]["reference"] == "transformer.h.0.attn.c_attn.weight"
    assert weights["blk.0.attn_qkv.weight"]["arrangement"] == "transposed"

    for block in model.transformer.h:
        block.mlp.act = transformers.activations.ACT2FN["gelu"]
    report = gg.compare(run, gg.from_transformers(model, prompt=ids))
    only_finding(report, "ffn_gelu-0", "5 more layers: the op is GELU (the tanh form); GELU_ERF")

    (tmp_path / "faulty").mkdir()
    forgotten = tensor("blk.4.attn_output.weight", np.transpose)
    run = run_of(file, tmp_path / "faulty", forgotten, batches=[ids])
    only_finding(gg.compare(run, ref), "blk.4.attn_output.weight", "transposed")
    for path in (*tmp_path.rglob("*.gguf"), tmp_path / "model.safetensors"):
        path.unlink()
