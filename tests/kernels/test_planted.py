"""Faults in the kernels of real llama.cpp. The first finding has the place and the cause."""

import pytest

import ggnb as gg
from support import models, needs, programs, recordings, runs, zoo


def planted(fault, release="b9222"):
    return runs.planted(fault, release, needs.ROOT / "tests/kernels/faults.c")


@pytest.fixture
def record(tmp_path):
    def record(command, env, **options):
        recording = gg.record(command, out=tmp_path / "run.ggtrace", env=env, **options)
        assert recording.returncode == 0, recording.stderr
        return recording

    return record


def only_finding(report):
    assert len(report.findings) == 1, report
    return report.findings[0]


def test_the_healthy_twin_passes(record):
    assert gg.audit(record(runs.completion(kind="Q8_0"), planted("none")), backend="native").ok


def test_heads_by_modulo(record):
    report = gg.audit(record(runs.completion("-fa", "on"), planted("heads by modulo")))
    finding = only_finding(report)
    assert (finding.kind, finding.op, finding.layer) == ("wrong index", "FLASH_ATTN_EXT", 0)
    assert "by modulo: its head i reads head i % 2" in finding.message
    assert "so this is no race" in finding.message
    assert finding.count == 4 * 4
    assert "build_attn" in finding.source


def test_a_dropped_tail_is_one_finding_that_says_which_nodes_have_it(record):
    faulty = runs.planted("tail dropped", source="kernels")
    report = gg.audit(record(runs.completion(kind="Q8_0"), faulty))
    finding = only_finding(report)
    assert (finding.kind, finding.node, finding.count) == ("terms dropped", "ffn_out-0", 4 * 4)
    assert "the last 96 of the 256 terms (3 of 8 blocks)" in finding.message
    assert "src0's ne[0] = 256" in finding.message
    assert "steps of 160" in finding.fix
    assert sum(row["count"] for row in report.tables["failures"].rows) == finding.count


def test_garbage_times_zero_is_not_blamed_on_the_mask(record):
    recording = record(runs.completion("-fa", "off", "-n", "1"), planted("garbage"))
    first = gg.diagnose(recording).findings[0]
    assert (first.op, first.layer, first.kind) == ("SOFT_MAX", 0, "unexplained NaN")
    assert "cannot explain that NaN" in first.message


@pytest.mark.parametrize("fault", ["strides", "none"])
def test_a_shift_that_ignores_strides_in_place(record, tmp_path, fault):
    source = needs.ROOT / "tests/run/faults/steps.c"
    program = programs.compiled(source, tmp_path / "steps", "-lllama", "-lggml", release="b9222")
    steps = "feed 0 0 12 10; decode; remove 0 2 5; shift 0 5 -3; feed 0 9 1 30; decode"
    # Only a quarter of each head is rotated, so the view that the shift turns is not contiguous.
    command = [program, str(zoo.gguf("gpt_neox")), "unified", *steps.split("; ")]
    report = gg.diagnose(record(command, planted(fault)))
    if fault == "none":
        assert report.ok, report
        return
    first = report.findings[0]
    assert (first.kind, first.op, first.layer) == ("strides ignored", "ROPE", 0)
    assert "as if contiguous, and wrote its result so" in first.message
    assert "written in place" in first.message
    assert "so this is no race" in first.message


def test_a_race_is_told_by_running_the_node_again(record):
    recording = record(runs.completion("-t", "2", "-n", "2", kind="Q8_0"), planted("barrier"))
    finding = only_finding(gg.audit(recording, backend="native"))
    assert (finding.kind, finding.op) == ("race", "MUL_MAT")
    assert "with one thread always the right one" in finding.message

    # A file may name any library, so nothing is run for one.
    report = gg.audit(recording.path, backend="native")
    assert not any("Run again" in finding.message for finding in report.findings)
    assert any("ggnb replay" in (finding.fix or "") for finding in report.findings)


def test_a_tail_that_is_never_written(record):
    finding = only_finding(gg.audit(record(runs.completion(), planted("not written"))))
    assert (finding.kind, finding.op, finding.layer) == ("not written", "SWIGLU", 0)
    assert "the last 16 columns" in finding.message


def test_what_earlier_nodes_left_in_the_memory_is_recognised(record):
    finding = gg.audit(record(runs.completion("-n", "1"), planted("accumulates"))).findings[0]
    assert (finding.kind, finding.op) == ("terms added", "GET_ROWS")
    assert "left in that memory" in finding.message


def test_a_write_into_the_wrong_cell_is_judged_with_that_cell(record):
    command = runs.completion("-n", "2", "-fa", "on")
    finding = only_finding(gg.audit(record(command, planted("no indices"))))
    assert (finding.kind, finding.op) == ("operand ignored", "SET_ROWS")
    assert "rows 0 and 5" in finding.message


def test_a_dropped_tail_in_every_product_of_a_real_model(record):
    command = recordings.completion_command(models.smollm2_gguf("Q8_0"))
    run = record(
        command, runs.planted("tail dropped", source="kernels"), layers=[0, 1]
    )  # and the head
    finding = only_finding(gg.audit(run, backend="native"))
    assert (finding.kind, finding.node, finding.count) == ("terms dropped", "Qcur-0", 2 * 7 + 1)
    assert "the last 96 of the 576 terms" in finding.message
