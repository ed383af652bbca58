"""Faults that only fused kernels have, planted in real llama.cpp and in a small ggml program."""

import functools
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ggnb as gg
from ggnb._core.rerun import Outcome
from support import models, needs, programs, recordings

HERE = Path(__file__).parent
SWITCH = "GGML_CPU_DISABLE_FUSION"


@pytest.fixture(scope="session")
def plant(tmp_path_factory):
    """Gives the environment that plants a fault. faults/fused.c explains the settings."""
    include, _ = programs.ggml_folders("b9222")
    out = tmp_path_factory.mktemp("faults") / "fused.so"
    library = programs.compiled(HERE / "faults/fused.c", out, "-shared", "-fPIC", f"-I{include}")
    return lambda **settings: (
        {"LD_PRELOAD": library} | {name.upper(): str(value) for name, value in settings.items()}
    )


@pytest.fixture(scope="session")
def stateful(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")

    @functools.cache
    def built(release):
        return programs.compiled(HERE / "stateful.c", folder / release, release=release)

    return lambda *words, release="1.0": [built(release), *words]


@pytest.fixture
def record(tmp_path):
    """Records with `fused=True`, and checks that the program prints what it prints unrecorded."""

    def record(command, env=None, repeatable=True, **options):
        recording = gg.record(command, out=tmp_path / "run.ggtrace", fused=True, env=env, **options)
        assert recording.returncode == 0, recording.stderr
        if repeatable:
            assert recording.stdout == printed(command, env)
        return recording

    return record


def printed(command, env=None):
    run = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, check=True)
    return run.stdout.decode(errors="replace")


def llama(*flags, prompt=models.PROMPT, release="b9222"):
    flags = ("--no-warmup", "--ignore-eos", *flags)
    return recordings.completion_command(models.small_llama(), prompt, release=release, flags=flags)


def outcomes(recording):
    return {trace.store.rerun().outcome for trace in recording}


def only_finding(recording):
    (finding,) = gg.diagnose(recording).findings
    assert finding.kind == "fused kernel"
    return finding


def unjudged(report):
    return {entry.reason for entry in report.unchecked if "fusion" in entry.reason}


def test_a_kernel_that_overwrites_its_source_is_named_and_the_switch_mends_it(record, plant):
    command = recordings.completion_command(models.smollm2_gguf("Q8_0"), flags=["--no-warmup"])
    env = plant(fault="source", weight="blk.7.attn_norm")
    recording = record(command, env)
    assert " Paris" not in recording.stdout
    finding = only_finding(recording)
    assert (finding.node, finding.op, finding.evaluation) == ("norm-7", "RMS_NORM", 0)
    assert "attn_norm-7 (node" in finding.message
    assert "their source l_out-6" in finding.message
    assert finding.fix == f"Set {SWITCH}=1."
    assert finding.layer == 7
    assert " Paris" in printed(command, env | {SWITCH: "1"})


def test_diagnose_blames_the_fused_kernel_alone_and_passes_the_healthy_twin(plant, monkeypatch):
    for name, value in plant(fault="source", weight="blk.2.attn_norm").items():
        monkeypatch.setenv(name, value)
    (finding,) = gg.diagnose(llama("-n", "3")).findings
    assert (finding.kind, finding.node, finding.layer) == ("fused kernel", "norm-2", 2)
    assert finding.fix == f"Set {SWITCH}=1."
    monkeypatch.delenv("FAULT")
    report = gg.diagnose(llama("-n", "3"))
    assert report.ok
    assert report.checked > 9 * len(report.unchecked)
    assert any("3 evaluations gave the same bits" in note for note in report.notes)


def test_a_healthy_run_is_clean_and_so_is_a_faulty_one_with_the_switch(record, plant):
    for env in (None, plant(fault="source") | {SWITCH: "1"}):
        recording = record(llama("-n", "3"), env)
        report = gg.audit(recording)
        assert report.ok
        assert not report.unchecked
        assert outcomes(recording) == {Outcome.SAME}


def test_a_recording_without_the_option_says_what_it_cannot_show(plant, tmp_path):
    recording = gg.record(llama(), out=tmp_path / "run.ggtrace", env=plant(fault="result"))
    assert recording.first().store.rerun() is None
    assert any("fused=True" in note for note in gg.audit(recording).notes)
    assert not any("fused" in note for note in gg.audit(gg.run(gg.ops.tensor([1.0]) * 2)).notes)


def test_a_wrong_result_in_every_layer_and_evaluation_is_one_finding(record, plant):
    finding = only_finding(record(llama("-n", "3"), plant(fault="result")))
    assert (finding.node, finding.evaluation) == ("norm-0", 0)
    assert "of 640 elements of attn_norm-0 (NMSE 1e-04" in finding.message
    assert "3 more layers and 2 later evaluations" in finding.message


def test_a_wrong_result_for_one_token(record, plant):
    finding = only_finding(record(llama(), plant(fault="token", weight="blk.1.ffn_norm")))
    assert finding.node == "norm-1"
    assert re.search(r"in 12\d of 640 elements of ffn_norm-1", finding.message)
    assert "So too" not in finding.message


def test_a_wrong_result_at_some_batch_sizes(record, plant):
    env = plant(fault="tail", weight="blk.2.attn_norm")
    assert "in 5 of 640 elements of attn_norm-2" in only_finding(record(llama(), env)).message
    assert gg.audit(record(llama("-ub", "4"), env)).ok


def test_a_nan_is_blamed_on_the_group_that_made_it(record, plant):
    env = plant(fault="nan", weight="blk.1.ffn_norm")
    recording = record(llama("-n", "2"), env, repeatable=False)
    cause, effect = gg.diagnose(recording).findings
    assert (cause.kind, effect.kind, effect.evaluation) == ("fused kernel", "not finite", 0)
    assert "in 5 of 640 elements of ffn_norm-1 (one is NaN" in cause.message


def test_a_stray_write_into_another_tensor(record, plant):
    finding = only_finding(record(llama(), plant(fault="neighbour", weight="blk.1.ffn_norm")))
    assert finding.node == "norm-1"
    assert "overwrite 1 element of another tensor" in finding.message


@pytest.mark.parametrize(
    ("flash", "decode", "weight"),
    [("on", 0, "blk.2.ffn"), ("off", 3, "blk.2.ffn"), ("on", 3, "blk.0.attn")],
)
def test_a_stray_write_into_a_new_or_an_older_cell(flash, decode, weight, record, plant):
    env = plant(fault="cell", weight=weight, decode=decode)
    finding = only_finding(record(llama("-n", "4", "-fa", flash), env))
    assert (finding.layer, finding.evaluation > 0) == (int(weight[4]), decode > 0)
    assert "of another tensor, cache_v_l0" in finding.message


def test_a_crash_in_a_fused_kernel_is_not_ok(plant, tmp_path):
    env = plant(fault="crash", decode=3)
    recording = gg.record(llama("-n", "4"), out=tmp_path / "run.ggtrace", fused=True, env=env)
    assert Outcome.UNFINISHED in outcomes(recording)
    report = gg.audit(recording)
    assert report.verdict == "incomplete"
    assert any(SWITCH in note for note in report.notes)


def test_a_fault_that_starts_late(record, plant):
    recording = record(llama("-n", "12"), plant(fault="result", weight="blk.2.", decode=11))
    first = next(t.evaluation for t in recording if t.store.rerun().outcome is not Outcome.SAME)
    finding = only_finding(recording)
    assert (finding.node, finding.evaluation) == ("norm-2", first)
    assert first > 8


def test_rounding_is_no_finding_and_hides_no_later_fault(record, plant):
    recording = record(llama("-n", "3"), plant(rounding=1))
    assert outcomes(recording) == {Outcome.NARROWED}
    report = gg.diagnose(recording)
    assert report.ok
    assert not unjudged(report)
    finding = only_finding(record(llama(), plant(rounding=1, fault="result", weight="blk.3.ffn")))
    assert finding.node == "norm-3"
    assert "of ffn_norm-3" in finding.message


@pytest.mark.parametrize("op", ["rope", "set_rows", "glu"])
def test_groups_of_other_ops_are_found_and_judged(op, record, plant):
    recording = record(llama(), plant(joined=op, factor=1 + 2**-22, rounding=1))
    assert outcomes(recording) == {Outcome.NARROWED}
    report = gg.audit(recording)
    assert report.ok
    assert not report.unchecked
    findings = gg.audit(record(llama(), plant(joined=op, factor=1.01, rounding=1))).findings
    assert {finding.kind for finding in findings} == {"fused kernel"}
    assert all(op.upper() in finding.message for finding in findings)


def test_a_race_is_not_blamed_on_fusion(record, plant):
    recording = record(llama(), plant(fault="race"), repeatable=False)
    assert outcomes(recording) == {Outcome.RACE}
    (finding,) = gg.audit(recording).findings
    assert finding.kind == "race"
    assert "two undisturbed runs" in finding.message


@pytest.mark.parametrize("fault", ["", "result"])
def test_a_context_shift_is_applied_once(fault, record, plant):
    prompt = " ".join(["one two three four"] * 62)
    command = llama("--context-shift", "-n", "12", prompt=prompt)
    recording = record(command, plant(fault=fault), keep=[])
    shifts = [t for t in recording if {node.op for node in t.graph.nodes} == {"VIEW", "ROPE"}]
    assert outcomes(shifts) == {Outcome.SAME}


@pytest.mark.parametrize("fault", ["", "result"])
def test_a_recurrent_state_moves_on_once(fault, record, plant):
    command = models.decode_command(models.tiny_models("mamba2-dense")["mamba2-dense"])
    report = gg.diagnose(record(command, plant(fault=fault)))
    assert {finding.kind for finding in report.findings} == ({"fused kernel"} if fault else set())
    assert not unjudged(report)


@pytest.mark.parametrize("interface", ["scheduler", "devices", "backend", "context"])
@pytest.mark.parametrize("fault", ["", "result", "source"])
def test_weights_states_and_caches_are_written_once(interface, fault, record, plant, stateful):
    recording = record(stateful(interface), plant(fault=fault))
    assert outcomes(recording) == {Outcome.NARROWED if fault else Outcome.SAME}
    report = gg.audit(recording)
    assert [(f.kind, f.node) for f in report.findings] == [("fused kernel", "norm")] * bool(fault)
    assert not unjudged(report)


def test_a_release_without_fusion(record):
    recording = record(llama("-n", "2", release="b6191"))
    assert outcomes(recording) == {Outcome.SAME}
    assert gg.audit(recording).ok


@pytest.mark.parametrize("flash", [True, False])
def test_a_mixture_of_experts_raises_no_alarm(flash, record, plant):
    (model,) = models.tiny_models("qwen3moe-moe").values()
    report = gg.audit(
        record(models.decode_command(model, flash_attention=flash), plant(rounding=1))
    )
    assert report.ok
    assert "2 evaluations differed in fused groups" in " ".join(report.notes)


def test_vulkans_own_fusion_raises_no_alarm(record, exhaustive):
    flags = ("-n", "2", "-ngl", "4", "-fa", "on") if exhaustive else ("-ngl", "2", "-fa", "off")
    recording = record(llama(*flags), needs.software_vulkan(), repeatable=exhaustive)
    assert recording.first()["result_output"].tensor.backend == "Vulkan0"
    assert gg.audit(recording).ok


def test_the_next_evaluation_starts_from_what_was_left_in_memory(record, plant, stateful):
    first, second, _ = record(stateful("scheduler"), plant(fault="result"))
    for write, leaf in (("put", "cache"), ("sum", "state")):
        left = first.store.left_in_memory(first[write].tensor).view(np.float32)
        assert np.array_equal(left, second[leaf].numpy().ravel())
        assert not np.array_equal(left, first[write].numpy().ravel())
    healthy = record(stateful("scheduler"))[0]
    assert healthy.store.left_in_memory(healthy["put"].tensor) is None


def test_the_programs_callback_sees_each_node_once(record, plant, stateful):
    recording = record(stateful("scheduler", "watch"), plant(fault="result"))
    assert recording.stdout.count("tell residual") == 3
    assert only_finding(recording).node == "norm"


@pytest.mark.parametrize(
    ("extra", "outcome"),
    [("change", Outcome.CALLBACK), ("cancel", Outcome.CALLBACK), ("custom", Outcome.CUSTOM_OP)],
)
def test_what_cannot_be_repeated_runs_rightly_but_is_not_ok(extra, outcome, record, stateful):
    recording = record(stateful("scheduler", extra))
    assert outcomes(recording) == {outcome}
    report = gg.audit(recording)
    assert report.verdict == "incomplete"
    (reason,) = unjudged(report)
    assert outcome.value in reason


def test_the_program_is_undisturbed_wherever_the_recording_stops(record, plant, stateful):
    command, env = stateful("scheduler"), plant(fault="source")
    size = record(command, env).path.stat().st_size
    for limit in range(size // 2, size, size // 40):
        findings = gg.audit(record(command, env, max_size=limit)).findings
        assert {(finding.kind, finding.node) for finding in findings} <= {("fused kernel", "norm")}


def test_the_evidence_survives_saving(record, plant, tmp_path):
    recording = record(llama(), plant(fault="source", weight="blk.1.attn_norm"))
    message = only_finding(recording).message
    path = tmp_path / "saved.ggtrace"
    for obj, embed in ((recording, False), (recording, True), (recording[0], False)):
        gg.save(obj, path, embed_weights=embed)
        assert only_finding(path).message == message
