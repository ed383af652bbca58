"""Audits of real llama.cpp, healthy and with a faulty kernel."""

import sys
from pathlib import Path

import pytest

import ggnb as gg
from support import models, recordings
from support.tampering import computed, tampered

LLAMA = Path(__file__).with_name("llama_program.py")
_NAMES = (
    "ABS ADD ADD_ID ARANGE ARGMAX ARGSORT CEIL CLAMP CONCAT CONT CPY DIV DSV4_HC_COMB "
    "DSV4_HC_POST DSV4_HC_PRE DUP EXP FILL FLASH_ATTN_EXT GATED_DELTA_NET GEGLU GELU GELU_ERF "
    "GET_ROWS L2_NORM LIGHTNING_INDEXER LOG MEAN MUL MUL_MAT MUL_MAT_ID NEG NORM PAD POOL_1D "
    "POOL_2D REGLU RELU REPEAT RMS_NORM ROPE ROPE_BACK SCALE SET_ROWS SGN SIGMOID SILU SOFTPLUS "
    "SOFT_MAX SQR SQRT SSM_CONV SSM_SCAN STEP SUB SUM_ROWS SWIGLU SWIGLU_CLAMP SWIGLU_OAI TANH "
    "TOP_K TOP_K_MASK "
)
TINY_OPS = set(_NAMES.split())
KINDS = ("F16", "Q8_0", "Q4_0", "Q4_K_M")
WORDS = " ".join(("The quick brown fox jumps over the lazy dog and " * 7).split()[:64])


def recorded(command, folder):
    recording = gg.record(command, out=folder / "run.ggtrace")
    assert recording.returncode == 0, recording.stderr
    return recording


def llama(folder, model, tokens, *options):
    return recorded([sys.executable, str(LLAMA), str(model), str(tokens), *options], folder)


def assert_healthy(recording, *backends):
    for backend in backends:
        report = gg.audit(recording, backend=backend)
        report.raise_if_failed(strict=True)
    gg.check(recording).raise_if_failed(strict=True)
    return report


def ops_of(recording):
    return {node.op for trace in recording for node in trace.graph.nodes if not node.alias}


@pytest.mark.parametrize(("name", "flash"), models.COVERING)
def test_tiny_models_that_cover_every_op(name, flash):
    assert_healthy(recordings.tiny(name, flash), None, "reference", "native")


def test_the_subset_covers_every_op():
    used = [ops_of(recordings.tiny(*case)) for case in models.COVERING]
    assert set().union(*used) == TINY_OPS


def test_jax_on_one_node_of_each_op():
    traces = [recordings.tiny(*case).first() for case in models.COVERING]
    values = {value.op: value for trace in traces for value in computed(trace)}
    for value in values.values():
        gg.audit(value, backend="jax").raise_if_failed(strict=True)


def test_all_tiny_models(exhaustive, tmp_path):
    """Without --exhaustive: llama, and the covering set with flash attention the other way."""
    if exhaustive:
        cases = [(name, flash) for name in models.tiny_models() for flash in (True, False)]
    else:
        cases = [("llama-dense", True), ("llama-dense", False)]
        cases += [(name, not flash) for name, flash in models.COVERING]
    used = set()
    for name, flash in cases:
        command = models.decode_command(models.tiny_models(name)[name], flash_attention=flash)
        recording = recorded(command, tmp_path)
        assert_healthy(recording, "reference", "native")
        if exhaustive:
            assert_healthy(recording, "jax")
        used |= ops_of(recording)
    assert "MUL_MAT" in used
    assert used <= TINY_OPS, "the covering set lacks an op"
    if exhaustive:
        assert used == TINY_OPS


def test_smollm2(exhaustive, tmp_path):
    cases = [("F16", "b9222", 5), ("Q4_K_M", "b9222", 64), ("Q4_0", "1.0", 64)]
    if exhaustive:
        cases = [(k, r, n) for k in KINDS for r in ("1.0", "b9222") for n in (5, 64)]
    for kind, release, tokens in cases:
        model = models.smollm2_gguf(kind)
        if release == "1.0":
            recording = llama(tmp_path, model, tokens)
        else:
            prompt = WORDS if tokens == 64 else models.PROMPT
            recording = recorded(recordings.completion_command(model, prompt), tmp_path)
        assert recording.first()[0].ne[1] == tokens
        report = assert_healthy(recording, *["native", "jax"] * exhaustive, "reference")
        assert report.checked == sum(
            "skipped" not in n.flags for n in recording.first().graph.nodes
        )


@pytest.mark.parametrize(
    ("release", "flags", "arithmetic"),
    [
        ("b9222", ("-ctk", "q8_0", "-ctv", "q4_1", "-fa", "on"), "q8_0 queries"),
        ("b6191", ("-fa",), "f16 queries, f16 sums"),
    ],
)
def test_quantised_caches_and_an_old_release(release, flags, arithmetic):
    report = assert_healthy(recordings.smollm2(release=release, flags=flags), "native")
    rows = report.tables["arithmetic"].rows
    assert [row["arithmetic"] for row in rows if row["op"] == "FLASH_ATTN_EXT"] == [arithmetic]


@pytest.mark.parametrize(
    ("kind", "name", "op"),
    [
        ("F16", "ffn_norm-3", "MUL"),
        ("Q8_0", "ffn_out-7", "MUL_MAT"),
        ("Q4_K_M", "ffn_out-0", "MUL_MAT"),
    ],
)
def test_a_kernel_of_llama_cpp_that_is_slightly_off(kind, name, op, tmp_path):
    recording = llama(tmp_path, models.smollm2_gguf(kind), 5, name, "1.001")
    (finding,) = gg.audit(recording, backend="native").findings
    assert (finding.node, finding.op, finding.evaluation) == (name, op, 0)
    assert "on CPU is 1.001 times what its inputs give" in finding.message
    assert "eval callback has changed what the kernel gave" in finding.message


def test_a_factor_is_told_from_the_noise_of_attention_that_sums_in_f16(exhaustive):
    layers = recordings.smollm2().first().find(op="FLASH_ATTN_EXT")
    assert len(layers) == 30
    for value in layers if exhaustive else layers[::14]:
        assert "f16 sums" in gg.audit(value).notes[0]
        (finding,) = gg.audit(tampered(value, value.numpy() * 1.001)).findings
        assert finding.kind == "scaled result"
