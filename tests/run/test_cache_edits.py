"""Programs that copy, remove and roll back sequences: healthy, and with a fault in doing so."""

import sys

import pytest

import ggnb as gg
from support import models, needs, programs, runs, zoo


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source, out = (
        needs.ROOT / "tests/run/faults/steps.c",
        tmp_path_factory.mktemp("steps") / "steps",
    )
    return programs.compiled(source, out, "-lllama", "-lggml", release="b9222")


@pytest.fixture
def record(program, tmp_path):
    def record(steps, fault=None, *, cache="unified", model=None, **options):
        command = [program, str(model or models.small_llama("F16")), cache, *steps.split("; ")]
        return gg.record(command, out=tmp_path / "run.ggtrace", env=runs.planted(fault), **options)

    return record


@pytest.fixture
def mamba():
    return zoo.gguf("mamba")


def only(run):
    report = gg.check(run)
    assert len(report.findings) == 1, report
    return report.findings[0]


FORK = "feed 0 0 6 10; decode; copy 0 1; feed 0 6 1 20; feed 1 6 1 30; decode"
REUSED = f"feed 1 0 6 40; decode; feed 1 6 1 50; decode; remove 1 0 -1; {FORK}"
APART = "feed 0 0 6 10; decode; feed 1 0 3 30; decode"
ROLLBACK = "feed 0 0 12 10; decode; remove 0 8 -1; feed 0 8 1 30; decode"
LONG = "feed 0 0 40 10; decode"


@pytest.mark.parametrize(
    ("steps", "cache", "fault", "kind", "node", "words"),
    [
        (FORK, "unified", "no prefix", "missing context", "__fattn__-0", "the cache holds"),
        (ROLLBACK, "unified", "draft", "other branch", "__fattn__-0", "left from a rollback"),
        (APART, "unified", "first cell", "other sequence", "__fattn__-0", "at one position"),
        (APART, "split", "stream 0", "misplaced write", "cache_k_l0", "attends to stream 1"),
        (FORK, "split", "v not copied", "wrong copy", "cache_v_l0", "is all zero"),
        (REUSED, "split", "v not copied", "wrong copy", "cache_v_l0", "holds something else"),
        (LONG, "unified", "short view", "missing context", "__fattn__-0", "cells 0 to 31"),
        (LONG, "unified", "positions restart", "wrong position", "leaf", "should be 32"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_fault_and_its_healthy_twin(record, steps, cache, fault, kind, node, words):
    finding = only(record(steps, fault, cache=cache))
    assert (finding.kind, finding.node[: len(node)]) == (kind, node)
    assert words in finding.message
    assert gg.check(record(steps, cache=cache)).ok


@pytest.mark.parametrize("removed", ["3 8", "0 5", "0 1"])
def test_tokens_that_are_evicted_without_a_shift(record, removed):
    steps = "; ".join(f"feed 0 {position} 1 30; decode" for position in range(14, 21))
    report = gg.check(record(f"feed 0 0 14 10; decode; remove 0 {removed}; {steps}"))
    assert report.ok, report
    assert any("evicted on purpose" in note for note in report.notes)


@pytest.mark.parametrize(
    "steps",
    [
        # The next token goes to a lower cell than those of the evicted ones.
        "feed 1 0 2 40; feed 0 0 9 10; decode; remove 1 0 -1; remove 0 3 6; feed 0 9 1 30; decode",
        "feed 0 0 9 10; decode; remove 0 0 -1; feed 0 4 1 30; decode",
    ],
    ids=["cells not reused", "cleared"],
)
def test_lost_tokens_that_may_have_been_removed_on_purpose(record, steps):
    assert gg.check(record(steps)).verdict == "incomplete"


def test_a_sequence_may_begin_at_any_position(record):
    report = gg.check(record("feed 0 7 3 10; decode"))
    assert report.ok, report
    assert "A sequence begins at position 7, with nothing before it." in report.notes


def test_a_rollback_past_what_a_sliding_cache_keeps(record):
    steps = "feed 0 0 288 10; decode; remove 0 33 -1; feed 0 33 1 5; decode"
    finding = only(record(steps, model=zoo.gguf("gemma2")))
    assert finding.kind == "missing context"
    assert "position 31 was evicted" in finding.message


AGAIN = "feed 0 0 4 10; decode; remove 0 0 -1; feed 0 0 3 30; decode"
TWO = "feed 0 0 3 10; feed 1 0 3 30; decode; feed 0 3 1 20; feed 1 3 1 40; decode"
BUSY = (
    "feed 0 0 40 10; feed 1 0 5 30; decode; feed 1 5 1 7; feed 0 40 1 7; decode; remove 0 0 -1; "
    "copy 1 0; feed 0 6 1 8; feed 1 6 1 9; decode; move 0 1; feed 1 7 2 8; decode; "
    "remove 0 0 -1; feed 0 0 2 30; feed 1 9 2 30; decode"
)


@pytest.mark.parametrize(
    ("steps", "fault", "words"),
    [
        (AGAIN, "state kept", "though it begins the sequence"),
        (TWO, "states swapped", "position 2 of sequence 1 left"),
    ],
    ids=["kept", "swapped"],
)
def test_a_recurrent_model_starts_from_the_wrong_state(record, mamba, steps, fault, words):
    finding = only(record(steps, fault, model=mamba))
    assert (finding.kind, finding.evaluation) == ("wrong state", 1)
    assert words in finding.message


def test_recurrent_sequences_that_are_copied_restored_and_begun_again(record, mamba):
    report = gg.check(record(BUSY, model=mamba))
    assert report.ok, report
    assert any("was restored is taken" in note for note in report.notes)


def test_a_request_whose_first_evaluation_was_left_out(record, mamba):
    run = record("feed 0 0 32 10; feed 0 32 32 10; decode", model=mamba, evaluations=[1])
    assert not gg.check(run).findings


def test_a_request_is_saved_with_its_trace(record, mamba, tmp_path):
    trace = record(TWO, model=mamba)[1]
    gg.save(trace, tmp_path / "saved.ggtrace")
    request = gg.Recording(tmp_path / "saved.ggtrace")[0].about.request
    assert request == trace.about.request
    assert [(part.after, part.tokens) for part in request.parts] == [(0, [20]), (1, [40])]


def test_one_recurrent_sequence_whose_requests_are_not_seen(tmp_path):
    command = models.decode_command(models.tiny_models("mamba2-dense")["mamba2-dense"])
    assert command[0] == sys.executable  # and so through ctypes
    report = gg.check(gg.record(command, out=tmp_path / "run.ggtrace"))
    assert report.ok, report
    assert any("that of one sequence" in note for note in report.notes)
