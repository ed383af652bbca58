"""Two runs of real llama.cpp, paired token by token by context."""

import functools
import gc
import json
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.tokens import position_leaf
from ggnb._cli import main
from ggnb._diagnose.compare import Comparison
from support import conversion, models, recordings, runs
from support.comparing import assert_healthy, only_finding
from support.runs import LONG, OTHER, SHIFTING, completion


def record(command, env=None, **options):
    out = Path(tempfile.mkdtemp(dir=recordings.folder()), "run.ggtrace")
    recording = gg.record(command, out=out, env=env, **options)
    assert recording.returncode == 0, recording.stderr
    return recording


@functools.cache
def run(*flags, prompt=LONG, release="b9222", kind="F16", fault=None, source="kernels"):
    command = completion(*flags, prompt=prompt, release=release, kind=kind)
    return record(command, runs.planted(fault, release, source))


def parting(report):
    (note,) = (note for note in report.notes if note.startswith("The texts part"))
    return note


def first_difference(one, other):
    (mine,), (theirs,) = one.sequences(), other.sequences()
    return np.flatnonzero(np.not_equal(mine.ids, theirs.ids))[0]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (("-ub", "4"), {}),
        (("-b", "1"), {}),
        (("-fa", "off", "-ub", "5"), {}),
        (("-ctk", "q8_0", "-ctv", "q8_0"), {}),
        ((), {"release": "b6191"}),
    ],
    ids=str,
)
def test_a_healthy_pair(flags, options):
    pair = run(*flags, **options), run()
    for report in gg.compare(*pair), gg.compare(*pair[::-1]):
        assert report.ok, report
        if flags != ("-b", "1"):  # which computes logits that the other run has no need of
            assert_healthy(report)


def test_healthy_builds_with_quantised_weights():
    assert_healthy(gg.compare(run(kind="Q8_0"), run(kind="Q8_0", release="b6191")))


def test_several_sequences_against_one():
    flags = ("-np", "3", "-kvu", "-fa", "off")
    batched = record(runs.command("llama-batched", "-p", LONG, "-n", "15", *flags))
    assert_healthy(gg.compare(batched, run()))
    assert_healthy(gg.compare(run(), batched))


def test_requests_in_other_slots_and_another_order(tmp_path):
    def serve(name, requests, *flags):
        with runs.server(tmp_path / name, *flags) as (live, post):
            for slot, prompt in requests:
                post("completion", prompt=prompt, n_predict=3, id_slot=slot, temperature=0)
        return live

    one = serve("one.ggtrace", [(0, LONG), (0, OTHER), (0, "One two three")], "-np", "1")
    two = serve("two.ggtrace", [(1, "One two three"), (0, OTHER), (1, LONG)], "-np", "2")
    for report in gg.compare(one, two), gg.compare(two, one):
        assert_healthy(report)


def test_parallel_clients_against_one_at_a_time():
    def clients(*flags):
        fixed = ("-ns", "2", "-n", "3", "-c", "2048", "-pps")
        return record(runs.command("llama-parallel", *fixed, *flags))

    assert_healthy(gg.compare(clients("-np", "2"), clients("-np", "1")))


def test_a_restored_prompt_against_a_fresh_one(tmp_path):
    fresh, command = run(prompt=OTHER), runs.restoring(tmp_path)
    assert_healthy(gg.compare(record(command), fresh))
    finding = gg.compare(record(command, runs.planted("one k late", "b6191")), fresh).findings[0]
    assert (finding.kind, finding.layer, finding.op) == ("difference", 2, "SOFT_MAX")


def test_a_generated_text_given_as_a_prompt():
    generating = run("-n", "3", prompt="1 2 3 4 5 6")
    (sequence,) = generating.sequences()
    given = run("-n", "1", prompt=sequence.text)
    assert given.sequences()[0].ids == sequence.ids
    assert_healthy(gg.compare(given, generating))


def test_runs_with_context_shifts():
    flags = (*SHIFTING, "-n", "22")
    healthy = run(*flags, release="b6191")
    assert_healthy(gg.compare(run(*flags, "-ub", "4", release="b6191"), healthy))
    faulty = run(*flags, release="b6191", fault="shift base", source="caches")
    finding = gg.compare(faulty, healthy).findings[0]
    assert (finding.layer, finding.evaluation >= 20) == (0, True)


def test_architectures_in_other_batches(tmp_path, exhaustive):
    names = ["mamba2-dense", "gpt-oss-moe", "minimax-m3-moe", "falcon-h1-dense"]
    ids = [1, 20, 30, 40, 50, 60, 70]
    files = models.tiny_models(*(["*"] if exhaustive else names))
    files.pop("rnd1-moe", None)  # it has no cache, so each batch is a text of its own
    for name, file in files.items():
        whole = conversion.recorded(file, tmp_path / "a.ggtrace", [ids[:6], ids[6:]])
        parts = [ids[:2], ids[2:6], ids[6:]]
        cut = conversion.recorded(file, tmp_path / "b.ggtrace", parts, flash_attention=False)
        report = gg.compare(whole, cut)
        assert report.ok, (name, report)
        if name != "qwen4exp-moe":  # whose sparse attention has an index by blocks of cells
            assert_healthy(report)


def test_a_result_that_depends_on_the_batch_size():
    wide, narrow = run(fault="mask row wraps"), run("-ub", "4", fault="mask row wraps")
    report = gg.compare(wide, narrow)
    finding = only_finding(report, "__fattn__-0", "row i % 8", "the last 4 tokens")
    assert (finding.op, finding.layer, finding.count) == ("FLASH_ATTN_EXT", 0, 4)
    assert "begins at __fattn__-0" in parting(report)
    assert not any("agree to f32" in note for note in report.notes)
    only_finding(gg.compare(narrow, wide), "__fattn__-0", "In the reference")


def test_a_graph_that_depends_on_the_batch_size():
    faulty = run("-b", "1", fault="by batch", source="caches")
    finding = gg.compare(faulty, run()).findings[0]
    assert (finding.kind, finding.node) == ("op", "ffn_swiglu-1")


def test_a_regression_between_builds():
    new, old = run(kind="Q8_0", fault="tail dropped"), run(kind="Q8_0", release="b6191")
    report = gg.compare(new, old)
    finding = only_finding(report, "ffn_out-0")
    assert (finding.op, finding.layer) == ("MUL_MAT", 0)
    assert f"at position {first_difference(new, old)}," in parting(report)
    assert "ffn_out-0" in parting(report)


@pytest.mark.parametrize(("flag", "cache"), [("-ctk", "cache_k_l0"), ("-ctv", "cache_v_l0")])
def test_a_cache_type_that_is_too_coarse(flag, cache):
    coarse = run(flag, "q4_0")
    report = gg.compare(coarse, run())
    (finding,) = report.findings
    assert (finding.kind, finding.layer, finding.fix) == ("cache-type", 0, f"Try {flag} f16")
    assert finding.node.startswith(cache)
    assert f"at position {first_difference(coarse, run())}," in parting(report)
    assert f"{cache} is q4_0 against f16" in parting(report)
    only_finding(gg.compare(run(), coarse), finding.node, "In the reference")


def test_cache_types_under_the_rounding_of_activations(exhaustive):
    model = models.smollm2_gguf("Q8_0") if exhaustive else models.small_llama("Q8_0")
    f16, q8, q4 = (
        record(recordings.completion_command(model, flags=("-n", "2", "-ctk", type)))
        for type in ("f16", "q8_0", "q4_0")
    )
    assert_healthy(gg.compare(q8, f16))
    assert [finding.kind for finding in gg.compare(q4, f16).findings] == ["cache-type"]


def test_a_coarse_cache_is_not_blamed_for_a_wrong_kernel():
    faulty = run("-ctk", "q4_0", kind="Q8_0", fault="tail dropped")
    only_finding(gg.compare(faulty, run(kind="Q8_0")), "ffn_out-0")


def test_a_fused_kernel_is_not_taken_for_sampling():
    env = runs.planted("source", source="fused") | {"WEIGHT": "blk.1.attn_norm"}
    report = gg.compare(record(completion(prompt=LONG), env, fused=True), run())
    assert (report.findings[0].kind, report.findings[0].layer) == ("fused kernel", 1)
    assert "The logits differ" in parting(report)


def test_a_mask_that_hides_a_token():
    faulty = run("-n", "6", fault="hole", source="caches")
    finding = only_finding(gg.compare(faulty, run("-n", "6")), "attn_inp_kq_mask", "position 14")
    assert finding.kind == "mask"


def test_texts_that_part_by_their_seeds():
    one, other = (run("--temp", "1", "--seed", seed) for seed in "12")
    report = gg.compare(one, other)
    assert (report.verdict, report.findings) == ("incomplete", [])
    assert f"at position {first_difference(one, other)}," in parting(report)
    assert "the sampling differs" in parting(report)
    assert "--temp 0" in report.notes[0]


def test_texts_that_part_at_a_near_tie():
    """In a random model, one token in ten is so close that a q8_0 cache's rounding decides."""
    flags = ("-n", "60", "--ignore-eos")
    rounded, plain = run(*flags, "-ctk", "q8_0", "-ctv", "q8_0"), run(*flags)
    report = gg.compare(rounded, plain)
    assert_healthy(report)
    assert f"at position {first_difference(rounded, plain)}," in parting(report)
    assert "near tie" in parting(report)


def test_the_last_token_is_told_from_the_logits():
    report = gg.compare(run("-n", "1", "-ctk", "q4_0"), run("-n", "1"))
    assert any(
        note.startswith("The likeliest tokens differ at position 12") for note in report.notes
    )


@pytest.mark.parametrize(
    ("prompt", "flags", "words"),
    [
        ("One two three", (), "at position 0"),
        (OTHER, (), "at position 8"),
        (OTHER, ("-b", "4"), "at position 8"),
        (OTHER, ("-b", "1"), "at position 8"),
        (LONG + " it", ("-n", "1"), "an extra token at position 12"),
        (models.PROMPT, ("-n", "1"), "lacks the tokens at position 5"),
        (models.PROMPT, (), "lacks the tokens at position 5"),
    ],
)
def test_another_prompt_is_the_only_finding(prompt, flags, words):
    report = gg.compare(run(*flags, prompt=prompt), run(*flags))
    assert only_finding(report, "inp_tokens", words).kind == "input"


@pytest.mark.parametrize("flags", [("-ub", "8"), ("-b", "4")])
def test_positions_that_restart_are_not_taken_for_other_tokens(flags):
    report = gg.compare(run(*flags, fault="positions restart", source="caches"), run())
    (finding,) = report.findings
    assert finding.index == finding.about.trace[position_leaf(finding.about.trace.graph)].index
    assert f"the positions are shifted by -{flags[1]}" in finding.message
    assert "different tokens" not in repr(report)


def test_a_reference_that_ends_early():
    longer = run("-n", "16", "--ignore-eos")
    assert gg.compare(longer, run("-n", "1")).verdict == "incomplete"
    chosen = record(completion(prompt=LONG), evaluations=2)
    assert gg.compare(longer, chosen).ok


def test_an_encoder_is_compared_whole():
    """Each of its tokens depends on the later ones, so a shared start is no shared context."""
    table = np.random.default_rng(0).normal(size=(16, 32))

    def encoded(*ids):
        x = ops.get_rows(ops.tensor(table, name="table"), ops.input("ids", ne=len(ids), type="i32"))
        mixed = ops.mul_mat(ops.cont(ops.transpose(x)), ops.soft_max(ops.mul_mat(x, x)))
        return gg.run(mixed, {"ids": np.array(ids)})

    assert_healthy(gg.compare(encoded(1, 2, 3), encoded(1, 2, 3)), 0.99)
    only_finding(gg.compare(encoded(1, 2, 4), encoded(1, 2, 3)), "ids", "at position 2")
    only_finding(gg.compare(encoded(1, 2, 3, 4), encoded(1, 2, 3)), "ids", "an extra token")


def test_diagnose_against_a_file(capfd):
    def diagnosed(*flags):
        against = ["diagnose", "--json", "--against", str(run().path)]
        status = main([*against, "--", *completion(*flags, prompt=LONG)])
        return status, json.loads(capfd.readouterr().out)

    status, report = diagnosed("-ub", "4", "-fa", "off")
    assert (status, report["verdict"], report["unchecked"]) == (0, "ok", [])
    status, report = diagnosed("-ctk", "q4_0")
    assert (status, [finding["kind"] for finding in report["findings"]]) == (1, ["cache-type"])


def test_diagnose_tells_a_wrong_kernel_once():
    new, old = run(kind="Q8_0", fault="tail dropped"), run(kind="Q8_0", release="b6191")
    only_finding(gg.diagnose(new, reference=old), "ffn_out-0")


def test_a_comparison_keeps_few_evaluations_and_reports_at_any_time():
    flags = ("-n", "16", "--ignore-eos")
    mine = gg.Recording(run(*flags).path)
    tool, alive, checked = Comparison(run(*flags)), weakref.WeakSet(), []
    for trace in mine:
        tool.feed(trace)
        alive.add(trace)
        checked.append(tool.report().checked)
    gc.collect()
    assert len(alive) <= 8  # of which the Recording keeps four
    assert checked == sorted(checked)
    assert checked[-1] > checked[12]
    assert tool.report().to_dict() == tool.report().to_dict()
    assert (tool.report().ok, checked[-1]) == (True, gg.compare(mine, run(*flags)).checked)
