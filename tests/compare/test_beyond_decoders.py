"""Encoders, encoder-decoders, Whisper and vision towers against transformers.

The real models are left to --exhaustive. Tiny random ones of their kinds run in their place.
"""

import functools

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.lines import Lines
from support import models, needs, recordings, runs, tampering, whisper, zoo
from support.comparing import assert_healthy
from support.zoo import editing

MINILM, T5, WHISPER = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-t5/t5-small",
    "openai/whisper-tiny",
)
# Where ggml's programs really differ from transformers, by kind and op.
TANH_GELU = ("op", "GELU")
UNSCALED_LOGITS = ("missing-scale", "MUL")
PADDING = ("mask", "FLASH_ATTN_EXT")
NO_EPSILON = ("parameter", "RMS_NORM")  # b9222 does not read it for Qwen2-VL
SCALED = "weight-scale"


def pytest_generate_tests(metafunc):
    if "real" in metafunc.fixturenames:
        metafunc.parametrize("real", [False, True][: 1 + metafunc.config.getoption("--exhaustive")])


def record(command, folder):
    run = gg.record([str(word) for word in command], out=folder / "run.ggtrace")
    assert run.returncode == 0, run.stderr
    return run


def compared(command, checkpoint, folder):
    run = record(command, folder)
    return gg.compare(run, gg.from_transformers(checkpoint, like=run))


def scaled(source, folder, *names):
    """A GGUF in which these weights are 1.5, 2.5, … times what they should be."""
    model = editing.Model(source)
    for place, name in enumerate(names):
        model.tensors[name] = model.tensors[name] * (1.5 + place)
    return model.write(folder / source.name)


def assert_found(report, real_differences=(), weights=()):
    """Just these are found, and nearly all is checked. weights: of the reference, as `scaled`."""
    assert report.checked > 9 * len(report.unchecked), report
    assert not report.about.gaps, report
    faults = [finding for finding in report.findings if finding.kind == SCALED]
    others = [(f.kind, f.op) for f in report.findings if f.kind != SCALED]
    assert sorted(others) == sorted(real_differences), report
    assert len(faults) == len(weights), report
    for place, name in enumerate(weights):
        assert any(name in f.message and str(1.5 + place) in f.message for f in faults), report


# Encoders


def test_an_encoder_begins_anew_in_each_evaluation(tmp_path):
    report = compared(models.decode_command(zoo.gguf("bert")), zoo.checkpoint("bert"), tmp_path)
    assert_found(report, [TANH_GELU])
    assert "GELU_ERF" in report.findings[0].message


def embedding(model, *flags):
    prompts = "The cat sat on the mat\nParis is big"
    return [needs.llama_program("llama-embedding"), "-m", model, "-t", "1", "-p", prompts, *flags]


def test_two_prompts_in_llama_embedding(tmp_path):
    source, checkpoint = zoo.converted(MINILM), models.hub_folder(MINILM)
    assert_found(compared(embedding(source), checkpoint, tmp_path), [TANH_GELU])
    command = embedding(scaled(source, tmp_path, "blk.3.attn_v.weight"))
    report = gg.diagnose([str(word) for word in command], hf=checkpoint)
    assert_found(report, [TANH_GELU], ["layer.3.attention.self.value.weight"])


def test_each_prompt_is_tokenised_again(tmp_path):
    run = record(embedding(zoo.converted(MINILM)), tmp_path)
    texts = "The cat sat on the mat\nParis is small"
    reference = gg.from_transformers(models.hub_folder(MINILM), like=run, prompt=texts)
    wrong, _ = gg.compare(run, reference).findings
    assert wrong.node == "inp_tokens"
    assert "2502" in wrong.message
    assert "'small'" in wrong.message


def test_sequences_without_positions_are_told_apart_by_their_mask():
    ids = [5, 6, 7, 8, 9]
    apart = np.equal.outer([0, 0, 0, 1, 1], [0, 0, 0, 1, 1])
    x = ops.get_rows(ops.tensor(np.eye(16, dtype=np.float32)), ops.tensor(ids))
    mask = ops.tensor(np.where(apart, 0, -np.inf).astype(np.float32))
    _, lines = Lines().follow(gg.run(ops.soft_max(ops.mul_mat(x, x), mask)))
    assert [line.ids for line in lines] == [ids[:3], ids[3:]]


# Encoder-decoders


def t5(real):
    if real:
        return zoo.converted(T5), models.hub_folder(T5)
    return zoo.multipart("t5").with_suffix(".gguf"), zoo.multipart("t5")


@functools.cache
def t5_run():
    source, checkpoint = t5(False)
    command = models.decode_command(source)
    run = gg.record(command, out=f"{recordings.folder()}/t5.ggtrace")
    return run, gg.from_transformers(checkpoint, like=run)


def test_t5(real):
    source, checkpoint = t5(real)
    report = gg.diagnose([*models.decode_command(source), "--long"], hf=checkpoint)
    assert_found(report, [UNSCALED_LOGITS])
    assert ("0.04419" if real else "0.125") in report.findings[0].message  # 1 / √d_model


def test_t5_with_a_wrong_weight_in_each_part(real, tmp_path):
    source, checkpoint = t5(real)
    names = "dec.blk.1.cross_attn_v.weight", "enc.blk.0.ffn_up.weight", "dec.blk.0.attn_k.weight"
    report = compared(models.decode_command(scaled(source, tmp_path, *names)), checkpoint, tmp_path)
    theirs = [
        "decoder.block.1.layer.1.EncDecAttention.v",
        "encoder.block.0.layer.1.DenseReluDense.wi",
    ]
    assert_found(report, [UNSCALED_LOGITS], [*theirs, "decoder.block.0.layer.0.SelfAttention.k"])
    assert {finding.node for finding in report.findings} > set(names)


def test_a_saved_reference_serves_both_parts(tmp_path):
    run, reference = t5_run()
    gg.save(reference, tmp_path / "reference.ggtrace")
    assert_found(gg.compare(run, tmp_path / "reference.ggtrace"), [UNSCALED_LOGITS])


def test_a_decoder_without_its_encoder_is_incomplete(tmp_path):
    command = models.decode_command(t5(False)[0])
    run = gg.record(command, out=tmp_path / "run.ggtrace", evaluations=[1, 2])
    report = gg.compare(run, t5_run()[1])
    assert (report.ok, report.findings) == (False, []), report


def test_an_encoder_result_that_changes_on_the_way():
    run, reference = t5_run()
    handed = run[1]["cross_embd"]
    changed = tampering.tampered(handed, np.roll(handed.numpy(), 1, axis=0)).trace
    report = gg.compare([run[0], changed], reference)
    assert [f.node for f in report.findings] == ["cross_embd", "result_norm"], report
    assert "shifted by 1" in report.findings[0].message


def test_the_encoder_is_held_to_the_prompt():
    run, _ = t5_run()
    reference = gg.from_transformers(t5(False)[1], like=run, prompt=[11, 22, 33, 44, 55, 66, 7, 1])
    report = gg.compare(run, reference)
    assert [f.node for f in report.findings] == ["inp_tokens", "result_norm"], report
    assert not report.unchecked


# Whisper


def whisper_checkpoint(real):
    return models.hub_folder(WHISPER) if real else zoo.multipart("whisper")


def test_whisper_attends_to_its_padding(real, tmp_path):
    checkpoint = whisper_checkpoint(real)
    model = whisper.write(checkpoint, tmp_path / "model.bin")
    report = compared(whisper.command(model, tmp_path, "-bs", "2"), checkpoint, tmp_path)
    assert_found(report, [TANH_GELU, PADDING])
    assert "36 padding cells" in report.findings[1].message


def test_whisper_with_a_wrong_weight_in_each_graph(real, tmp_path):
    checkpoint = whisper_checkpoint(real)
    names = {
        "encoder.conv2.weight": "encoder.conv2.weight",
        "encoder.blocks.1.attn.query.weight": "encoder.layers.1.self_attn.q_proj.weight",
        "decoder.blocks.0.cross_attn.value.weight": "decoder.layers.0.encoder_attn.v_proj.weight",
        "decoder.blocks.1.mlp.2.weight": "decoder.layers.1.fc2.weight",
    }
    factors = {name: 1.5 + place for place, name in enumerate(names)}
    model = whisper.write(checkpoint, tmp_path / "model.bin", factors)
    report = gg.diagnose(whisper.command(model, tmp_path, "--no-flash-attn"), hf=checkpoint)
    assert_found(report, [TANH_GELU], list(names.values()))


# Vision towers


def mtmd(model, tower, folder, width=32):
    """Shows two pictures of noise."""
    rng, pictures = np.random.default_rng(0), [folder / "a.ppm", folder / "b.ppm"]
    for path in pictures:
        path.write_bytes(b"P6 %d %d 255\n" % (width, 32) + rng.bytes(3 * width * 32))
    files = ["-m", model, "--mmproj", tower, "--image", ",".join(map(str, pictures))]
    fixed = ["-p", "what is it", "-n", "2", "-t", "1", "--temp", "0", "--chat-template", "chatml"]
    return [needs.llama_program("llama-mtmd-cli"), *map(str, files), *fixed, "-c", "512"]


def vision(name):
    checkpoint = zoo.multipart(name)
    return checkpoint, checkpoint.with_suffix(".gguf"), checkpoint.with_suffix(".mmproj.gguf")


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_a_vision_model(name, tmp_path):
    checkpoint, model, tower = vision(name)
    assert_healthy(gg.diagnose(mtmd(model, tower, tmp_path), hf=checkpoint))


def test_a_vision_model_with_a_wrong_weight_in_each_part(tmp_path):
    checkpoint, model, tower = vision("idefics3")
    model = scaled(model, tmp_path, "blk.1.ffn_down.weight")
    edited = editing.Model(tower)
    edited.tensors["v.blk.0.attn_k.weight"] *= 2.5
    edited.tensors["mm.model.fc.weight"] *= 3.5
    command = mtmd(model, edited.write(tmp_path / tower.name), tmp_path)
    theirs = ["text_model.layers.1.mlp.down_proj", "encoder.layers.0.self_attn.k_proj", "connector"]
    assert_found(compared(command, checkpoint, tmp_path), [], theirs)


def test_a_tower_that_takes_patches(tmp_path):
    checkpoint, model, tower = vision("qwen2vl")
    tower = scaled(tower, tmp_path, "v.patch_embd.weight.1", "v.blk.1.attn_k.weight")
    report = compared(mtmd(model, tower, tmp_path, width=64), checkpoint, tmp_path)
    assert_found(report, [NO_EPSILON, TANH_GELU], ["patch_embed.proj", "blocks.1.attn.qkv"])


def test_images_that_the_reference_has_not_seen_are_incomplete(tmp_path):
    checkpoint, model, tower = vision("idefics3")
    run = record(mtmd(model, tower, tmp_path), tmp_path)
    reference = gg.from_transformers(checkpoint, prompt=run.first()["inp_tokens"].numpy().tolist())
    report = gg.compare(run, reference)
    assert (report.ok, report.findings) == (False, []), report


# Several sequences


def test_llama_perplexity(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The capital of France is a big city in the north, on a river. " * 9)
    flags = "-f", str(text), "-c", "16", "-b", "64", "--chunks", "6"
    command, checkpoint = (
        runs.command("llama-perplexity", *flags, kind="F32"),
        models.small_llama_folder(),
    )
    run = record(command, tmp_path)
    assert run.first()["inp_tokens"].shape == (64,)  # four sequences
    assert_healthy(gg.compare(run, gg.from_transformers(checkpoint, like=run)))
    command[2] = str(scaled(models.small_llama("F32"), tmp_path, "blk.2.attn_v.weight"))
    assert_found(gg.diagnose(command, hf=checkpoint), [], ["layers.2.self_attn.v_proj.weight"])
