"""Overwritten tensors, overlapping ones and illegal views, in real ggml."""

import functools
from pathlib import Path

import pytest

import ggnb as gg
from ggnb._diagnose.audit.memory import overlap
from support import mock_gpu, models, needs, programs, recordings, runs

HERE = Path(__file__).parent


@functools.cache
def _program(release):
    out = f"{recordings.folder()}/memory-{release}"
    return programs.compiled(HERE / "memory.c", out, release=release)


@functools.cache
def _strays(release="b9222"):
    include, _ = programs.ggml_folders(release)
    out = f"{recordings.folder()}/strays-{release}.so"
    return programs.compiled(HERE / "strays.c", out, "-shared", "-fPIC", f"-I{include}", "-ldl")


@pytest.fixture
def record(tmp_path):
    return lambda scenario, release="b9222": gg.record(
        [_program(release), scenario], out=tmp_path / "run.ggtrace"
    )


@pytest.fixture
def planted(tmp_path):
    def planted(fault, *flags, layer=1, start=0, **options):
        env = {"LD_PRELOAD": _strays(), "FAULT": fault, "LAYER": str(layer), "FROM": str(start)}
        command = runs.completion("--no-warmup", "-fit", "off", "-n", "1", *flags)
        return gg.record(command, out=tmp_path / "run.ggtrace", env=env, **options)

    return planted


def places(report):
    return [(finding.kind, finding.node) for finding in report.findings]


def test_the_kernel_that_zeroes_the_residual_is_blamed_and_not_its_reader(planted, tmp_path):
    trace = planted("residual").first()
    gg.save(trace, tmp_path / "saved.ggtrace")
    for run in (trace, gg.load(tmp_path / "saved.ggtrace")):
        report = gg.audit(run)
        (finding,) = report.findings
        assert (finding.kind, finding.op, finding.layer) == ("overwritten", "SWIGLU", 1)
        assert "16 elements of ffn_inp-1" in finding.message
        assert "from [0, 0] to [0, 15], with zeros" in finding.message
        assert "ADD) reads the changed values" in finding.message
        assert "build_ffn" in finding.source
        assert not report.unchecked
        assert run.store.place(run.graph[0]) == trace.store.place(trace.graph[0])


def test_diagnose_gives_one_finding_for_every_layer_and_evaluation(planted):
    (finding,) = gg.diagnose(planted("residual", "-n", "2", layer="all", fused=True)).findings
    assert (finding.kind, finding.op, finding.layer, finding.count) == (
        "overwritten",
        "SWIGLU",
        0,
        8,
    )


@pytest.mark.parametrize(
    ("fault", "start", "victim"),
    [("positions", 0, "leaf_"), ("residual", 6, "ffn_inp-1"), ("cell", 0, "cache_v_l0")],
)
def test_inputs_cells_and_late_faults(planted, fault, start, victim):
    (finding,) = gg.audit(planted(fault, "-n", "3", start=start), backend="native").findings
    assert (finding.kind, finding.op, finding.layer) == ("overwritten", "SWIGLU", 1)
    assert f" of {victim}" in finding.message
    assert finding.evaluation == (2 if start else 0)


def test_a_cell_that_is_overwritten_late_is_noticed_and_then_its_writer_is_named(planted):
    report = gg.audit(planted("moving cell", "-n", "3", layer=3, start=5), backend="native")
    (finding,) = report.findings
    assert (finding.kind, finding.op, finding.evaluation) == ("overwritten", "SWIGLU", 1)
    assert "cache_v_l0" in finding.message


def test_a_small_weight_is_watched_too(planted):
    (finding,) = gg.audit(planted("weight", "--no-mmap")).findings
    assert (finding.kind, finding.op) == ("overwritten", "SWIGLU")
    assert "blk.1.ffn_norm.weight" in finding.message


@pytest.mark.parametrize(
    ("fault", "start", "victim"),
    [("residual", 0, "ffn_inp-0"), ("residual", 6, "ffn_inp-0"), ("positions", 0, "CUDA0#")],
)
def test_on_a_device(tmp_path, fault, start, victim):
    command = mock_gpu.command(models.tiny_models("llama-dense")["llama-dense"], "generate=3")
    env = {"LD_PRELOAD": _strays("1.0"), "FAULT": fault, "LAYER": "0", "FROM": str(start)}
    report = gg.audit(gg.record(command, out=tmp_path / "run.ggtrace", env=env), backend="native")
    (finding,) = report.findings
    assert (finding.kind, finding.op) == ("overwritten", "SWIGLU")
    assert victim in finding.message


def test_a_nan_that_is_written_into_another_tensor_is_laid_at_the_writer(planted):
    recording = planted("nan")
    for tool in (gg.check, gg.diagnose):
        (finding,) = tool(recording).findings
        assert (finding.kind, finding.op) == ("overwritten", "SWIGLU")


def test_a_race_that_stays_within_rounding_is_placed_by_stepping_again(planted):
    trace = planted("unsteady", "-m", models.small_llama("F32"), layer=3, fused=True).first()
    (unsteady,) = trace.store.rerun().unsteady
    (finding,) = gg.audit(trace).findings
    assert (finding.kind, finding.op, finding.node) == ("race", "SWIGLU", unsteady.name)


def test_check_does_not_blame_the_mask_for_garbage_times_zero(planted):
    (finding,) = gg.check(planted("garbage", "-fa", "off")).findings
    assert (finding.kind, finding.op, finding.layer) == ("not finite", "SOFT_MAX", 1)
    assert "from finite inputs, which cannot explain it" in finding.message


@pytest.mark.parametrize("scenario", ["reused", "reused large"])
def test_a_result_that_is_placed_on_a_live_tensor(record, scenario):
    report = gg.audit(record(scenario))
    assert places(report) == [("overwritten", "late")]
    assert "16 elements of early" in report.findings[0].message
    assert "placed in that memory" in report.findings[0].message


def test_the_edits_of_a_callback_are_laid_to_it(record, tmp_path):
    trace = record("callback").first()
    assert trace["second"].stats.min > 0
    gg.save(trace, tmp_path / "saved.ggtrace")
    for run in (trace, tmp_path / "saved.ggtrace"):
        report = gg.audit(run)
        assert report.checked == 3
        assert report.findings
        assert all("eval callback has changed" in finding.message for finding in report.findings)


@pytest.mark.parametrize("scenario", ["norm", "interleaved"])
def test_sharing_memory_can_be_harmless(record, scenario):
    trace = record(scenario).first()
    assert gg.audit(trace).ok
    assert overlap(trace, trace.graph["out"]) is None


@pytest.mark.parametrize(
    ("scenario", "release", "words"),
    [
        ("product", "b9222", "MUL_MAT cannot run in place"),
        ("ahead", "b9222", "starting 64 bytes after it"),
        ("gradient", "b6191", "overwrites that before it has read it"),
    ],
)
def test_an_overlap_explains_a_wrong_result(record, scenario, release, words):
    trace = record(scenario, release).first()
    (finding,) = gg.audit(trace).findings
    assert (finding.kind, finding.node) == ("overlap", "out")
    assert words in finding.message


def test_a_kernel_that_can_run_in_place_is_not_blamed_for_it(record):
    trace = record("gradient", "1.0").first()
    assert gg.audit(trace).ok
    assert overlap(trace, trace.graph["out"]) is None


def test_a_shifted_overlap_is_a_finding_though_the_result_is_right(record):
    assert places(gg.audit(record("behind"))) == [("overlap", "out")]


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        ("beyond", "needs 1152 bytes, but its buffer has 1024"),
        ("before", "starts 64 bytes before"),
        ("wild", "killed by SIGSEGV there"),
        ("misaligned", "cuts through q8_0's 34 bytes"),
        ("split", "rows are 16 long"),
        ("overhang", "256 bytes past its buffer's end"),
    ],
)
def test_an_illegal_view_is_the_one_finding(record, tmp_path, scenario, words):
    recording = record(scenario)
    gg.save(recording[0], tmp_path / "saved.ggtrace")
    assert not recording[0]["view"].complete
    for run in (recording, tmp_path / "saved.ggtrace"):
        for tool in (gg.check, gg.audit, gg.diagnose):
            report = tool(run)
            assert places(report) == [("illegal view", "view")]
            assert words in report.findings[0].message


def test_b9222_shifts_a_quantised_cache_whose_heads_are_half_a_block(tmp_path):
    keys = {"attention.head_count": 8, "attention.head_count_kv": 4, "rope.dimension_count": 16}
    keys |= {"attention.key_length": 16, "attention.value_length": 16}
    flags = [word for k, n in keys.items() for word in ("--override-kv", f"llama.{k}=int:{n}")]
    flags += ["-ctk", "q8_0", "-fa", "off", "--context-shift", "--ignore-eos", "-n", "12"]
    command = runs.completion(*flags, "--no-warmup", prompt="a " * 249)
    recording = gg.record(command, out=tmp_path / "run.ggtrace", env={"GGML_NO_BACKTRACE": "1"})
    assert recording.returncode < 0
    for tool in (gg.check, gg.audit):
        (finding,) = tool(recording[-1]).findings
        assert finding.kind == "illegal view"
        assert "rows are 16 long" in finding.message


def test_b6191_trains_with_a_gradient_that_overwrites_its_source(tmp_path):
    (text := tmp_path / "text.txt").write_text(models.PROMPT * 14)
    command = [needs.llama_program("llama-finetune", "b6191"), "-m", models.small_llama("F32")]
    command += ["-f", text, "-c", "32", "-b", "32", "-ub", "32", "-t", "1", "-o", tmp_path / "o"]
    env = {"LLAMA_SET_ROWS": "0"}  # which has no gradient
    trace = gg.record([*command, "-epochs", "1"], out=tmp_path / "run.ggtrace", env=env).first()
    report = gg.audit(trace, backend="native")
    assert [(finding.kind, finding.op) for finding in report.findings] == [
        ("overlap", "RMS_NORM_BACK")
    ]
