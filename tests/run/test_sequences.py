"""Whole runs of real llama.cpp against transformers, which gets each sequence's own tokens."""

import gc
import sys
import weakref

import pytest

import ggnb as gg
from ggnb._capture.transformers import Pretrained
from ggnb._diagnose.compare import Comparison
from ggnb._diagnose.findings import combined
from support import models, needs, runs, zoo
from support.comparing import assert_healthy
from support.runs import LONG, OTHER, SHIFTING, completion
from support.zoo.editing import key
from support.zoo.runs import edited


@pytest.fixture(scope="module")
def model():
    needs.module("transformers")
    return Pretrained(models.small_llama_folder())


@pytest.fixture
def record(tmp_path):
    def record(command, fault=None, **options):
        env = runs.planted(fault, "b6191" if "b6191" in command[0] else "b9222")
        return gg.record(command, out=tmp_path / "run.ggtrace", env=env, **options)

    return record


def fed(run, reference):
    comparison = Comparison(reference)
    for trace in run:
        comparison.feed(trace)
    return comparison.report()


def kinds(report):
    return [finding.kind for finding in report.findings]


def with_check(run, report):
    return combined("both", {"check": gg.check(run), "compare": report})


def batched(release):
    """Without -kvu it fails by itself. In b9222 its two sequences draw the same tokens."""
    flags = ("-p", models.PROMPT, "-n", "9", "-np", "2", "-kvu", "--temp", "1", "--seed", "1")
    return runs.command("llama-batched", *flags, release=release)


def parallel(*flags):
    return runs.command("llama-parallel", "-np", "2", "-ns", "3", "-n", "3", "-c", "2048", *flags)


@pytest.mark.parametrize("release", ["b9222", "b6191"])
def test_two_sequences_in_one_batch(record, model, release):
    run = record(batched(release))
    assert len({tuple(s.ids) for s in run.sequences()}) == (2 if release == "b6191" else 1)
    report, at_once = fed(run, model), gg.compare(run, model.like(run))
    assert_healthy(report)
    assert (at_once.verdict, at_once.checked) == ("ok", report.checked)


@pytest.mark.parametrize("same_text", [True, False])
def test_one_sequence_sees_another(record, model, same_text):
    run = record(batched("b9222") if same_text else parallel("-pps", "-kvu", "-ns", "2"), "leak")
    report = fed(run, model)
    assert kinds(report) == ["mask"], report
    assert "outside its sequence" in report.findings[0].message
    assert kinds(with_check(run, report)) == ["other sequence", "mask"]


def test_clients_that_share_a_system_prompt_in_separate_streams(record, model):
    assert_healthy(fed(record(parallel("-pps")), model))


def test_a_server_with_two_slots_and_a_reused_prompt(tmp_path, model):
    with runs.server(tmp_path / "run.ggtrace", "-np", "2") as (run, post):
        for slot, prompt in [(0, LONG), (1, "One two three"), (0, OTHER), (1, LONG), (1, LONG)]:
            post("completion", prompt=prompt, n_predict=2, id_slot=slot, temperature=0)
    assert_healthy(fed(run, model))
    assert_healthy(gg.compare(run, model.like(run)))


def test_restored_tokens(record, model, tmp_path):
    run = record(runs.restoring(tmp_path))
    assert_healthy(gg.compare(run, gg.from_transformers(models.small_llama_folder(), like=run)))


def test_diagnosing_a_command_that_restores_its_prompt(tmp_path):
    report = gg.diagnose(runs.restoring(tmp_path), hf=models.small_llama_folder())
    assert_healthy(report)


def test_restored_tokens_that_cannot_be_told_are_not_ok(record, model):
    report = fed(record(completion(), evaluations=[3], keep="l_out-*"), model)
    assert (report.verdict, report.checked) == ("incomplete", 0), report
    assert "cannot be told" in report.unchecked[0].reason


def test_a_wrong_setting_is_named_across_restored_cells(record, model, tmp_path):
    run = record(runs.restoring(tmp_path, "--rope-freq-base", "1000"))
    (finding,) = fed(run, model).findings
    assert (finding.kind, finding.op) == ("parameter", "ROPE")
    assert "100000 fits" in finding.message


def test_b9222_feeds_the_last_restored_token_again(record, model, tmp_path):
    run = record(runs.restoring(tmp_path, release="b9222"))
    report = fed(run, model)
    (finding,) = report.findings
    assert (finding.kind, finding.node) == ("input", "inp_tokens")
    assert "' city' is fed twice" in finding.message
    assert report.checked > 9 * len(report.unchecked)
    assert kinds(with_check(run, report)) == ["repeated token", "input"]


def test_context_shifts_without_holding_the_evaluations(record, model):
    run = record(completion(*SHIFTING, release="b6191"))
    comparison, traces = Comparison(model), []
    for trace in gg.Recording(run.path):
        comparison.feed(trace)
        traces.append(weakref.ref(trace))
    report = comparison.report()
    assert_healthy(report)
    assert {entry.reason for entry in report.unchecked if entry.op == "ROPE"} == {
        "it shifts the cache, which the reference never does"
    }
    gc.collect()
    held = [number for number, trace in enumerate(traces) if trace() is not None]
    assert held == [1, 49, 50, 51, 52]  # the one to show, and those that the recording itself keeps


def test_a_wrong_shift_is_one_finding(record, model):
    run = record(completion(*SHIFTING, "-n", "30", release="b6191"), "shift base")
    report = fed(run, model)
    assert kinds(report) == kinds(with_check(run, report)) == ["wrong shift"]


def test_a_mask_that_goes_wrong_late(record, model):
    run = record(completion("-n", "13", "--ignore-eos"), "hole")
    report = fed(run, model)
    assert kinds(report) == ["mask"], report
    assert report.findings[0].evaluation == gg.check(run).findings[0].evaluation


@pytest.mark.parametrize("flags", [("-ub", "8"), ("-b", "4", "-n", "1")])
def test_positions_that_restart_are_not_taken_for_other_tokens(record, model, flags):
    report = fed(record(completion(*flags, prompt=LONG), "positions restart"), model)
    assert kinds(report) == ["input"], report
    assert f"the positions are shifted by -{flags[1]}" in report.findings[0].message


def test_a_turn_of_a_chat_that_comes_after_the_first_window(record, model, tmp_path):
    template = tmp_path / "template.jinja"
    right = "message['content']"
    wrong = f"({right} if loop.index < 3 else 'Q: ' + {right})"
    template.write_text(model.tokenizer.chat_template.replace(right, wrong))
    flags = ("-p", "Hi", "-n", "40", "-c", "512", "--logit-bias", "2+100")  # which ends each turn
    chat = runs.command("llama-completion", *flags, "--jinja", "--chat-template-file", template)
    run = record(["sh", "-c", 'printf "And then?\\n" | "$@"', "sh", *chat])
    comparison = Comparison(model)
    for trace in run:
        comparison.feed(trace)
        report = comparison.report()  # ends a window
    assert kinds(report) == kinds(gg.compare(run, model.like(run))) == ["chat-template"], report


def test_a_recording_that_stops_within_the_prompt(record, model):
    assert_healthy(fed(record(completion("-ub", "2"), evaluations=2), model))


def test_a_saved_reference_covers_only_its_own_sequence(record, model, tmp_path):
    run = record(batched("b6191"))
    gg.save(model.like(run), tmp_path / "ref.ggtrace")
    report = gg.compare(run, tmp_path / "ref.ggtrace")
    assert report.verdict == "incomplete", report
    assert "the reference was not run" in report.unchecked[-1].reason


TWO = """
import sys, llama_cpp as llama
llama.llama_backend_init()
model = llama.llama_model_load_from_file(sys.argv[1].encode(), llama.llama_model_default_params())
params = llama.llama_context_default_params()
params.n_ctx, params.n_seq_max, params.n_threads, params.n_threads_batch = 512, 2, 1, 1
params.kv_unified = sys.argv[2] == "unified"
params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
context = llama.llama_init_from_model(model, params)
for positions in (range(6), [6], [7]):
    entries = [(sequence, position) for position in positions for sequence in (0, 1)]
    batch = llama.llama_batch_init(len(entries), 0, 1)
    batch.n_tokens = len(entries)
    for i, (sequence, position) in enumerate(entries):
        batch.token[i], batch.pos[i] = 10 + 20 * sequence + position, position
        batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, sequence, position >= 5
    assert llama.llama_decode(context, batch) == 0
"""


@pytest.mark.parametrize("cache", ["unified", "split"])
@pytest.mark.parametrize("window", [4, 6])
def test_two_sequences_under_a_sliding_window(tmp_path, cache, window):
    needs.module("llama_cpp")
    gemma = zoo.model("gemma2", sliding_window=4)
    path = edited("gemma2", tmp_path, key("attention.sliding_window", window))
    run = gg.record([sys.executable, "-c", TWO, path, cache], out=tmp_path / "run.ggtrace")
    report = gg.compare(run, gg.from_transformers(gemma, like=run))
    if window == 4:
        assert_healthy(report)
    else:
        assert kinds(report) == ["mask"], report
        assert "sliding_window=int:4" in report.findings[0].fix
