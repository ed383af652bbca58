"""Faults planted in SmolLM2's files, and run by real llama.cpp."""

import re
import sys

import numpy as np
import pytest

import ggnb as gg
from support import models, needs, recordings
from support.planting import planted

KINDS = ["F16", "Q8_0", "Q4_K_M"]


@pytest.fixture
def model(tmp_path):
    yield tmp_path / "planted.gguf"
    (tmp_path / "planted.gguf").unlink(missing_ok=True)


def record(model, **options):
    command = recordings.completion_command(model, flags=("-n", "2"))
    return gg.record(command, out=model.with_suffix(".ggtrace"), **options)


def level_activations(weights, where, level):
    """Make the first layer's normed input `level` at `where`, for the prompt's last token."""
    row = weights.stored("token_embd.weight")[models.PROMPT_IDS[-1]]
    if row.dtype == np.uint8:
        row[:] = np.frombuffer(np.float16(0.01).tobytes() + bytes([100] * 32), np.uint8)
    else:
        row[:] = 1
    weights.stored("blk.0.attn_norm.weight")[where] = level


def test_a_healthy_model_and_its_headroom():
    report = gg.check(models.smollm2_gguf("Q4_K_M"))
    assert (report.ok, report.checked, report.unchecked) == (True, 272, [])
    nearest = gg.check(recordings.smollm2()).tables["headroom"].rows[0]
    assert nearest["op"] in ("ADD", "MUL_MAT")
    assert 1 < nearest["headroom"] < 10


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_block_scale(kind, model):
    name = "blk.4.ffn_down.weight"
    with planted(models.smollm2_gguf(kind), model) as weights:
        (weights.stored if kind == "F16" else weights.block_scales)(name)[100, 3] = np.nan
    told = "holds NaN at [100, 3]" if kind == "F16" else "block 3 of row [100]"
    for subject in (model, record(model)):
        (finding,) = gg.check(subject).findings
        assert (finding.node, finding.kind) == (
            name,
            "bad weight" if kind == "F16" else "bad block",
        )
        assert told in finding.message
    assert re.search(r"ffn_out-4 \(node \d+, MUL_MAT\) is the first to read it", finding.message)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spike", [np.inf, np.nan])
def test_one_bad_norm_weight(kind, spike, model):
    with planted(models.smollm2_gguf(kind), model) as weights:
        weights.stored("blk.2.ffn_norm.weight")[77] = spike
    (finding,) = gg.check(record(model)).findings
    assert finding.node == "blk.2.ffn_norm.weight"
    assert " at [77]" in finding.message
    if np.isnan(spike):
        assert ("swallows it" in finding.message) == (kind != "F16")


@pytest.mark.parametrize("kind", KINDS)
def test_an_inf_is_born_before_a_norm(kind, model):
    with planted(models.smollm2_gguf(kind), model) as weights:
        weights.stored("blk.5.ffn_norm.weight")[:] = 3e38
    finding, *others = gg.check(record(model)).findings
    assert (finding.node, finding.kind, others) == ("ffn_norm-5", "overflow", [])
    assert "blk.5.ffn_norm.weight is 3e+38" in finding.message


@pytest.mark.parametrize("mode", ["full", "flight"])
def test_an_activation_of_70000_meets_f16_weights(mode, model):
    with planted(models.smollm2_gguf("F16"), model) as weights:
        level_activations(weights, 17, 70_000)
    (finding,) = gg.check(record(model, mode=mode)).findings
    assert (finding.node, finding.op, finding.kind) == ("Qcur-0", "MUL_MAT", "f16 overflow")
    assert "because blk.0.attn_norm.weight is 70000 at [17]" in finding.message


def test_32_activations_of_3000_meet_q4_1_weights(model):
    with planted(models.smollm2_gguf("Q4_1"), model) as weights:
        level_activations(weights, np.s_[64:96], 3000)
    (finding,) = gg.check(record(model)).findings
    assert (finding.node, finding.op, finding.kind) == ("Qcur-0", "MUL_MAT", "q8_1 overflow")
    assert "[4, 64:96] sum to 9" in finding.message


def test_statistics_alone_are_enough_for_a_healthy_run(tmp_path):
    command = models.decode_command(models.tiny_models("llama-dense")["llama-dense"])
    recording = gg.record(command, out=tmp_path / "run.ggtrace", mode="flight")
    assert not recording.first()[0].complete
    gg.check(recording).raise_if_failed(strict=True)
    assert gg.audit(recording).checked == 0


CRASH = """
import ctypes, sys, llama_cpp as llama
from pathlib import Path
lib = Path(llama.__file__).parent / "lib"
ggml = ctypes.CDLL(str(next(lib.glob("libggml-cpu.*"))), ctypes.RTLD_GLOBAL)
P, I = ctypes.c_void_p, ctypes.c_int64
class Init(ctypes.Structure):
    _fields_ = [("size", I), ("buffer", P), ("no_alloc", ctypes.c_bool)]
def call(name, *arguments):
    function = getattr(ggml, "ggml_" + name)
    function.restype = P
    return P(function(*arguments))
context = call("init", Init(1 << 24, None, False))
table = call("set_zero", call("new_tensor_2d", context, 0, I(8), I(4)))
ids = call("set_i32", call("new_tensor_1d", context, 26, I(2)), int(sys.argv[1]))
rows = call("get_rows", context, table, call("set_name", ids, b"ids"))
abort = ctypes.CFUNCTYPE(None)(lambda: ctypes.CDLL(None).abort())
graph = call("new_graph", context)
call("build_forward_expand", graph, call("map_custom1", context, rows, abort, 1, None))
call("graph_compute_with_ctx", context, graph, 1)
"""


@pytest.mark.parametrize(
    ("index", "op", "told"),
    [("9", "GET_ROWS", "from 0 to 3, but ids is 9 at [0]"), ("1", "MAP_CUSTOM1", "by SIGABRT")],
)
def test_a_recording_cut_short_by_a_crash(index, op, told, tmp_path):
    needs.module("llama_cpp")
    command = [sys.executable, "-c", CRASH, index]
    recording = gg.record(command, out=tmp_path / "run.ggtrace", env={"GGML_NO_BACKTRACE": "1"})
    (finding,) = gg.check(recording).findings
    assert finding.op == op
    assert told in finding.message
    gg.save(finding, tmp_path / "crash.ggtrace")
    assert gg.load(tmp_path / "crash.ggtrace")[0].op == op
