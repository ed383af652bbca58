"""`backend="ggml"` and `ggnb replay`, on real releases of ggml."""

import json
import shutil

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._capture.ggml import Build, Crash, Unsupported, build
from ggnb._cli import main
from ggnb._core.graph import with_values
from ggnb._diagnose.reduce.case import Repacking
from support import mock_gpu, models, needs, programs, replays
from support.replays import library, normal, on_ggml, plant


def replay(capsys, path, *flags, release="b9222"):
    status = main(["replay", str(path), "--library", str(library(release)), "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("release", programs.RELEASES)
def test_a_built_graph_runs_and_keeps_its_tensors(release):
    x = ops.input("x", ne=(64, 3))
    y = ops.silu(ops.mul_mat(normal(64, 8, type="q8_0"), x)).named("y")
    inputs = {"x": np.random.default_rng(1).standard_normal((3, 64))}
    trace = on_ggml(y, inputs, release)
    np.testing.assert_allclose(trace[y].numpy(), gg.run(y, inputs)[y].numpy(), atol=0.2)
    assert (trace["y"].tensor.backend, trace["y"].tensor.origin) == ("CPU", y.origin)
    assert trace.metadata["ggnb.ggml_version"].startswith("1." if release == "1.0" else "0.")
    report = gg.audit(trace)
    assert (report.ok, report.checked, list(report.unchecked)) == (True, 2, [])


def test_writes_leave_earlier_versions_and_the_rest_of_a_large_cache_as_they_are():
    cache, rows = normal(64, 600, name="cache"), ops.tensor([7, 500])
    computed = ops.scale(normal(64, 600), 2.0)
    first, second = (ops.set_rows(into, normal(64, 2), rows) for into in (cache, computed))
    other = ops.cpy(normal(64, 2), ops.view(cache, (64, 2), offset=256))
    graph = gg.Graph(first, other, second, first - cache, second - computed)
    trace, expected = on_ggml(graph), gg.run(graph)
    for value in expected:
        assert np.array_equal(trace[value.index].numpy(), value.numpy()), value.name
    assert gg.audit(trace).ok


def test_an_operand_that_ggmls_constructor_would_refuse_is_copied_first():
    assert gg.audit(on_ggml(ops.soft_max(ops.transpose(normal(5, 7))))).ok


def test_patch_keep_and_until_mean_what_they_do_elsewhere():
    a = ops.scale(ops.input("x", ne=4), 2.0).named("a")
    graph, x = gg.Graph(ops.neg(ops.sqr(a).named("b")).named("c")), {"x": np.arange(4.0)}
    assert on_ggml(graph, x, patch={"a": {"s": 3}})["c"].numpy().tolist() == [0, -9, -36, -81]
    assert on_ggml(graph, x, patch={"b": np.ones(4)})["c"].numpy().tolist() == [-1] * 4
    for options, kept in (({"keep": "a"}, "ac"), ({"until": "b"}, "ab")):
        trace = on_ggml(graph, x, **options)
        assert "".join(name for name in "abc" if trace[name].complete) == kept
    with pytest.raises(gg.Error, match="Pass an array"):
        on_ggml(graph)


def test_what_a_release_lacks_is_unchecked_and_the_nodes_after_it_still_run():
    x, positions = normal(8, 2, 3), ops.tensor([0, 1, 2])
    nodes = [ops.cumsum(x), ops.rope(x, positions, n_offs=2), ops.cast(x, "f8_e4m3")]
    graph = gg.Graph(ops.neg(nodes[0]), ops.neg(nodes[1]), nodes[2])
    trace = on_ggml(graph, release="b6191")
    report = gg.audit(trace)
    reasons = {entry.op: entry.reason for entry in report.unchecked}
    assert (report.checked, report.findings, list(reasons)) == (2, [], ["CUMSUM", "ROPE", "CPY"])
    assert "has no CUMSUM" in reasons["CUMSUM"]
    assert "offset" in reasons["ROPE"]
    assert trace[nodes[0]].tensor.backend is None
    assert np.array_equal(trace[1].numpy(), -gg.run(graph)[0].numpy())
    with Build(library("b6191")) as old, pytest.raises(Unsupported):
        old.repeat(graph)


@pytest.mark.parametrize("release", programs.RELEASES)
def test_a_recording_replays_clean_and_its_results_are_kept(release, capsys, tmp_path):
    recording = replays.small_llama()
    out = tmp_path / "again.ggtrace"
    status, report = replay(capsys, recording.path, "-o", str(out), release=release)
    assert (status, report["unchecked"]) == (0, [])
    again = gg.Recording(out)
    assert len(again) == 2
    assert report["checked"] == sum(len(trace.graph.nodes) for trace in again)
    assert again[0].store.stored  # weights stay references
    ours, theirs = again[1]["result_output"], recording[2]["result_output"]
    assert ours.numpy().argmax() == theirs.numpy().argmax()
    assert ours.tensor.origin.function == theirs.tensor.origin.function


def test_a_recording_replays_clean_on_vulkan(capsys, monkeypatch, exhaustive):
    for name, value in needs.software_vulkan().items():
        monkeypatch.setenv(name, value)
    chosen = () if exhaustive else ("--evaluation", "2")
    status, report = replay(capsys, replays.small_llama().path, "--device", "Vulkan0", *chosen)
    assert (status, report["unchecked"]) == (0, [])


def test_a_backend_that_is_loaded_at_run_time(monkeypatch):
    monkeypatch.setenv("GGML_BACKEND_PATH", mock_gpu.library())
    trace = on_ggml(replays.block(), release="1.0", device="cuda1")
    assert trace[-1].tensor.backend == "CUDA1"
    assert gg.audit(trace).ok


def test_a_weight_that_was_repacked_is_so_again_where_the_build_can(tmp_path):
    weight = normal(128, 8, type="q4_0", name="weight")
    graph = gg.Graph(ops.mul_mat(weight, normal(128, 1)))
    graph = with_values(graph, Repacking({weight: "CPU_REPACK"}), {})
    for release in ("1.0", "b9222"):  # which of them can depends on the CPU
        trace = on_ggml(graph, release=release)
        is_repacked = trace.store.place(weight).name == "CPU_REPACK"
        assert is_repacked != any("does not repack" in note for note in trace.about.notes)
        assert gg.audit(trace).ok
        if is_repacked:
            gg.save(trace, tmp_path / "bug.cpp")
            assert "repack(backend" in (tmp_path / "bug.cpp").read_text()
            assert replays.status(replays.built(tmp_path / "bug.cpp", release)) == 0


@pytest.mark.parametrize("lookup", ["RTLD_NEXT", "dlopen"])
def test_a_preloaded_kernel_takes_effect(lookup, capsys, monkeypatch):
    path = replays.small_llama().path
    plant(monkeypatch, "tail")
    if lookup == "dlopen":
        monkeypatch.setenv("LIBRARY", "libggml-cpu.so.0")
    status, report = replay(capsys, path, "--evaluation", "2")
    assert (status, report["findings"][0]["op"]) == (1, "MUL_MAT")
    assert report["findings"][0]["evaluation"] == 2


@pytest.mark.parametrize(
    ("fault", "kind", "node"),
    [("fused", "fused kernel", "norm"), ("stray", "overwritten", "glu"), ("race", "race", "up")],
)
def test_faults_beyond_one_nodes_result_replay_too(fault, kind, node, monkeypatch, tmp_path):
    plant(monkeypatch, fault)
    trace = on_ggml(replays.block())
    finding = gg.audit(trace).findings[0]
    assert (finding.kind, finding.node) == (kind, node)
    gg.save(trace, tmp_path / "saved.ggtrace")
    assert gg.audit(tmp_path / "saved.ggtrace").findings[0].node == node


@pytest.mark.parametrize(
    ("fault", "node", "words"),
    [
        ("abort", "weights", "rows of over 20"),
        ("segfault", "weights", "SIGSEGV"),
        ("hang", "weights", "hung"),
        ("fused abort", "norm", "not node by node"),
    ],
)
def test_a_crash_is_a_finding_at_its_node(fault, node, words, monkeypatch, tmp_path):
    plant(monkeypatch, fault)
    monkeypatch.setattr(build, "PATIENCE", 3.0 if fault == "hang" else build.PATIENCE)
    trace = on_ggml(ops.soft_max(replays.block()).named("weights"))
    gg.save(trace, tmp_path / "crash.ggtrace")
    for subject in (trace, tmp_path / "crash.ggtrace"):
        (finding,) = gg.audit(subject).findings
        assert (finding.kind, finding.node) == ("crash", node)
        assert words in finding.message
    assert trace["norm"].complete


def test_ggmls_own_assertion_ends_the_command_with_status_1(capsys, tmp_path):
    gg.save(gg.Graph(ops.get_rows(normal(4, 3), ops.tensor([7]))), tmp_path / "rows.ggtrace")
    status, report = replay(capsys, tmp_path / "rows.ggtrace")
    assert (status, report["findings"][0]["kind"]) == (1, "crash")
    assert "GGML_ASSERT" in report["findings"][0]["message"]


def test_a_build_goes_on_after_a_crash_and_shows_a_race():
    product = gg.Graph(ops.mul_mat(normal(128, 64, type="q8_0"), normal(128, 5)))
    with Build(library(), "CPU", replays.fault("race")) as racy:
        with pytest.raises(Crash, match="GGML_ASSERT"):
            racy.repeat(gg.Graph(ops.get_rows(normal(4, 3), ops.tensor([7]))))
        several = {buffer.tobytes() for (buffer,) in racy.repeat(product, 20)}
        racy.threads = 1
        (alone,) = {buffer.tobytes() for (buffer,) in racy.repeat(product, 3)}
    assert several - {alone}


def test_nodes_whose_weights_are_missing_make_it_incomplete(capsys, tmp_path):
    shutil.copy(models.small_llama("Q8_0"), model := tmp_path / "model.gguf")
    gg.record(models.decode_command(model), out=tmp_path / "run.ggtrace", evaluations=1)
    model.unlink()
    status, report = replay(capsys, tmp_path / "run.ggtrace")
    assert (status, report["verdict"]) == (2, "incomplete")


@pytest.mark.parametrize("folder", ["", "bin", "lib/libggml.so"])
def test_the_library_may_be_named_loosely(folder):
    trace = gg.run(ops.neg(normal(3)), backend="ggml", library=library().parent / folder)
    assert trace.metadata["ggnb.library"] == str(library().resolve())


def test_bad_arguments_name_the_cause(tmp_path, monkeypatch):
    node, lib = ops.neg(normal(3)), library()
    (broken := tmp_path / "broken").mkdir()
    (broken / "libggml-base.so").write_text("no library")
    cases = [
        ({}, "needs library="),
        ({"library": tmp_path / "nowhere"}, "does not exist"),
        ({"library": tmp_path}, "no libggml-base.so"),
        ({"library": broken}, "cannot be loaded"),
        ({"library": 3}, "library is the folder"),
        ({"library": lib, "device": "TPU0"}, "no device TPU0. It has .*CPU"),
        ({"library": lib, "device": 0}, "device is a name"),
        ({"library": lib, "rounding": "none"}, "no rounding='none'"),
        ({"library": lib, "backend": "native"}, "library= is for backend='ggml'"),
    ]
    for options, message in cases:
        with pytest.raises(gg.Error, match=message):
            gg.run(node, **{"backend": "ggml", **options})
    monkeypatch.setenv("LD_PRELOAD", str(library("b6191") / "libggml-base.so"))
    with pytest.raises(gg.Error, match="LD_PRELOAD brings"):
        on_ggml(node)


def test_replay_does_not_write_over_its_input(capsys):
    path = replays.small_llama().path
    assert main(["replay", str(path), "--library", str(library()), "-o", str(path)]) == 2
    assert "is an input" in capsys.readouterr().err
