"""Recording llama.cpp on devices, with the mock GPUs."""

import functools
import subprocess
from pathlib import Path

import pytest

import ggnb as gg
from support import mock_gpu, models, needs, programs, recordings, zoo


@pytest.fixture
def record(tmp_path):
    """Gives a recording whose program has printed what it prints unrecorded."""

    def record(name, *settings, **options):
        command = mock_gpu.command(models.tiny_models(name)[name], *settings)
        plain = subprocess.run(command, capture_output=True, text=True, check=True)
        recording = gg.record(command, out=tmp_path / "run.ggtrace", **options)
        assert (recording.returncode, recording.stdout) == (0, plain.stdout), recording.stderr
        return recording

    return record


def assert_healthy(recording):
    for report in (gg.check(recording), gg.audit(recording, backend="native")):
        assert (report.verdict, len(report.unchecked)) == ("ok", 0), report


@pytest.mark.parametrize(
    ("name", "settings", "backends"),
    [
        ("llama-dense", ["flash=0"], {"CPU", "CUDA0", "CUDA1"}),
        ("llama-dense", ["layers=0", "prompt=32", "generate=0"], {"CPU", "CUDA0"}),
        ("llama-moe", ["cpu-moe=1", "prompt=32"], {"CPU", "CUDA0", "CUDA1"}),
        ("llama-dense", ["prompt=10", "ubatch=2", "generate=0"], {"CPU", "CUDA0", "CUDA1"}),
    ],
    ids=["layer split", "op offload", "cpu-moe", "pipeline copies"],
)
def test_healthy_runs_on_several_devices(record, name, settings, backends):
    recording = record(name, *settings, fused=True)
    assert {node.backend for node in recording[0].graph.nodes} == backends
    assert recording[0].metadata["ggnb.devices"]["CUDA0"] == {
        "description": "Mock GPU",
        "type": "gpu",
    }
    assert_healthy(recording)


@pytest.mark.parametrize("fused", [False, True])
def test_tensors_that_are_split_across_devices_are_unchecked(record, fused):
    report = gg.diagnose(record("llama-dense", "split=3", fused=fused))
    assert report.verdict == "incomplete"
    assert "split across devices" in report.unchecked[0].reason


def test_a_cache_is_read_only_once_the_backend_has_finished(record):
    recording = record("llama-dense", "prompt=12", "ubatch=4", evaluations=[0, 2])
    assert "pipeline parallelism enabled" in recording.stderr
    assert_healthy(recording)


def test_a_cache_of_experts_changes_weights_while_the_graph_runs(record, tmp_path):
    settings = ("cpu-moe=1", "moe-cache=8000000", "prompt=1", "generate=2")
    recording = record("qwen3moe-moe", *settings)
    assert recording[0].store.stray_writes()
    assert_healthy(recording)
    gg.save(recording[0], tmp_path / "saved.ggtrace")
    assert_healthy(tmp_path / "saved.ggtrace")


@functools.cache
def _changing_weights():
    source, out = Path(__file__).with_name("weights.c"), f"{recordings.folder()}/weights"
    return programs.compiled(source, out, "-lggml", release="1.0")


@pytest.mark.parametrize("way", ["async", "copy", "memset", "directly"])
def test_a_weight_that_changes_between_evaluations(tmp_path, way):
    command = [_changing_weights(), mock_gpu.library(), way]
    recording = gg.record(command, out=tmp_path / "run.ggtrace")
    assert len({trace["w"][0, 0] for trace in recording}) == 4
    assert_healthy(recording)


@pytest.mark.parametrize("mmap", ["mmap=0", "mmap=1"])
def test_with_keep_the_weights_stay_on_their_devices(record, mmap):
    recording = record("llama-dense", mmap, keep="l_out-*")
    assert mock_gpu.bytes_read(recording)[0] == 0
    trace = recording.first()
    again = gg.run(trace.graph, backend="native")
    assert again["result_output"].numpy().argmax() == trace["result_output"].numpy().argmax()


def test_a_weight_that_is_in_no_file_is_read_only_if_a_kept_node_needs_it(tmp_path, record):
    recording = record("qwen3moe-moe", "cpu-moe=1", "moe-cache=8000000", "prompt=1", keep="l_out-*")
    assert mock_gpu.bytes_read(recording)[0] == 0
    assert gg.check(recording).ok


def test_watching_memory_reads_little_more_than_is_saved(record):
    def bytes_read(evaluations):
        return mock_gpu.bytes_read(record("llama-dense", f"generate={evaluations - 1}"))[1]

    one_more = bytes_read(3) - bytes_read(2)
    graph = record("llama-dense")[1].graph
    on_devices = [t for t in graph.nodes if not t.alias and not t.over and t.backend != "CPU"]
    caches = [leaf for leaf in graph.leaves if leaf.name.startswith("cache_")]
    assert one_more < 2.5 * sum(tensor.capacity for tensor in (*on_devices, *caches))


def test_copies_and_the_undisturbed_run_have_their_own_times(record, tmp_path):
    gg.save(record("llama-dense", fused=True).first(), tmp_path / "saved.ggtrace")
    trace = gg.load(tmp_path / "saved.ggtrace")
    copies = [leaf for leaf in trace.graph.leaves if leaf.name.startswith("CUDA")]
    assert copies
    assert all(trace.store.seconds(copy) is not None for copy in copies)
    assert trace.store.rerun().seconds > 0


def test_a_build_with_longer_names(tmp_path):
    """ggml.c, which has the tensor's struct, is built anew; the rest takes it from there."""
    source, (_, lib) = zoo.llama_source() / "ggml", programs.ggml_folders("1.0")
    flags = ["-DGGML_MAX_NAME=160", "-D_GNU_SOURCE", "-w", f"-I{source / 'src'}"]
    flags += ['-DGGML_VERSION="1.0.0"', "-DGGML_VERSION_MAJOR=1", '-DGGML_COMMIT=""']
    (tmp_path / "ggml-version.h").touch()
    library = tmp_path / "libggml-base.so.160"
    flags += [f"-I{source / 'include'}", f"-I{tmp_path}"]
    command = [needs.program("gcc"), "-shared", "-fPIC", *flags, source / "src" / "ggml.c"]
    subprocess.run(
        [*command, "-o", library, f"-L{lib}", "-lggml-base", f"-Wl,-rpath,{lib}"], check=True
    )
    (main := tmp_path / "main.c").write_text(f"""
        #include "ggml-cpu.h"
        int main() {{
          struct ggml_context* ctx = ggml_init((struct ggml_init_params){{1 << 20}});
          struct ggml_tensor* x = ggml_set_f32(ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 4), 3);
          struct ggml_tensor* y = ggml_format_name(ggml_sqr(ctx, x), "%s", "{"y" * 150}");
          struct ggml_cgraph* graph = ggml_new_graph(ctx);
          ggml_build_forward_expand(graph, ggml_neg(ctx, ggml_reshape_2d(ctx, y, 2, 2)));
          ggml_graph_compute_with_ctx(ctx, graph, 1);
          return ggml_tensor_overhead() != 464;
        }}""")
    program = programs.compiled(main, tmp_path / "main", *flags, library, release="1.0")
    recording = gg.record(program, out=tmp_path / "run.ggtrace", fused=True)
    assert recording.returncode == 0
    assert recording[0]["y" * 150][0] == 9
    assert_healthy(recording)
