"""Programs that use ggml directly: every interface, and every trap that needs no model."""

import subprocess
import sys

import gguf
import numpy as np
import pytest

import ggnb as gg
from ggnb._capture.launch import library
from ggnb._formats.ggtrace.store import interruption
from support import needs, programs, rounding
from support.statistics import assert_describes


def plain(command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def printed(text):
    return np.array([line.split() for line in text.splitlines()], np.float32)


@pytest.mark.parametrize("release", programs.RELEASES)
@pytest.mark.parametrize("interface", ["context", "plan", "backend", "scheduler"])
def test_each_interface_records_each_evaluation_once(record, program, interface, release):
    recording = record("mixed", interface, release=release)
    assert recording.stdout == plain(program("mixed", interface, release=release))
    assert (len(recording), recording.returncode) == (2, 0)
    for trace, want in zip(recording, printed(recording.stdout), strict=True):
        assert trace["out"].numpy().ravel().tolist() == want.tolist()
        assert all(value.complete for value in trace)
        assert [node.name for node in trace.graph.nodes if node.opaque] == ["custom"]
        assert {node.backend for node in trace.graph.nodes if not node.alias} == {"CPU"}
        for name in ("product", "put", "sum", "half", "soft", "out"):
            rounding.assert_replays(trace[name], "reference")


def test_a_view_made_before_a_write_reads_what_was_written(record):
    first, second = record("mixed", "scheduler")
    assert first["out"].tensor.src[0] is first["early"].tensor
    assert first["out"].tensor.reads[0] is first["put"].tensor
    assert not first["early"].numpy().any()
    assert (first["put"][:2] == first["product"].numpy()[::-1]).all()
    assert (second["cache"].numpy() == first["put"].numpy()).all()
    assert (second["state"].numpy() == first["sum"].numpy()).all()


def test_slots_names_casts_and_empty_tensors(record):
    trace = record("mixed", "backend").first()
    assert [source and source.name for source in trace["soft"].src[1:]] == [None, "sinks"]
    assert [source.name for source in trace["half"].src] == ["sum"]
    assert trace["product"].src[0].name == 'w "<b>\\\n\ufffd'
    assert trace["empty"].numpy().shape == (0, 4)
    assert 0 < trace.store.seconds(trace["product"].tensor) < 60


def test_a_cache_takes_the_room_of_its_used_rows(record, out):
    put = record("mixed", "plan")[1]["put"]
    assert out.stat().st_size < 16_000 < put.tensor.capacity
    assert_describes(put.stats, put.numpy())


@pytest.mark.parametrize("release", programs.RELEASES)
def test_copies_between_devices_alias_their_originals(record, release):
    recording = record("devices", release=release)
    trace = recording.first()
    first, tail = trace["out"].src
    assert (first.name, tail.name) == ("CPU#twin#0", "CPU#tail#0")
    assert (first.tensor.alias, tail.tensor.alias) == trace.graph.nodes[:2]
    assert tail.numpy().tolist() == [90, 160]
    assert trace["CPU#x#0"].numpy().tolist() == [1, 2, 3, 4]
    assert trace["out"].numpy().tolist() == printed(recording.stdout)[0].tolist()
    changed = gg.run(trace.graph, {"x": np.ones(4)}, backend="reference")
    assert changed["out"].numpy().tolist() == [-9] * 4


@pytest.mark.parametrize("action", ["look", "change", "cancel", "exit"])
def test_the_programs_own_callback_sees_what_it_would_have(record, program, action):
    recording = record("callback", action)
    assert recording.stdout == plain(program("callback", action))
    trace = recording[-1]
    assert trace["second"].numpy().tolist() == ([100, 100] if action == "change" else [-1, -4])
    assert trace["third"].complete == (action in ("look", "change"))
    assert recording.returncode == (3 if action == "exit" else 0)


def test_python_with_rtld_local_and_a_callback_set_through_ctypes(out):
    script = """if True:
        import ctypes as c, sys
        from ctypes import c_void_p as p
        class Params(c.Structure):
            _fields_ = [("size", c.c_size_t), ("memory", p), ("no_alloc", c.c_bool)]
        ggml = c.CDLL(sys.argv[1], c.RTLD_LOCAL)
        def call(name, *arguments):
            function = getattr(ggml, "ggml_" + name)
            function.restype = p
            return p(function(*arguments))
        ctx = call("init", Params(1 << 20, None, True))
        graph = call("new_graph", ctx)
        x = call("arange", ctx, c.c_float(0), c.c_float(4), c.c_float(1))
        call("build_forward_expand", graph, call("sqr", ctx, x))
        cpu = call("backend_cpu_init")
        scheduler = call("backend_sched_new", c.byref(cpu), None, 1, c.c_size_t(2048), 0, 0)
        callback = c.CFUNCTYPE(c.c_bool, p, c.c_bool, p)(lambda _, *rest: print(*rest) or True)
        call("backend_sched_set_eval_callback", scheduler, callback, p(7))
        call("backend_sched_graph_compute", scheduler, graph)
    """
    cpu = programs.ggml_folders("1.0")[1] / "libggml-cpu.so"
    recording = gg.record([sys.executable, "-c", script, cpu], out=out)
    assert recording.stdout.splitlines() == ["True 7", "False 7"] * 2
    assert recording[0][-1].numpy().tolist() == [0, 1, 4, 9]


def test_an_exception_passes_through_the_hooks(compile_text, out):
    source = """
        #include <cstdio>
        #include <stdexcept>
        #include "ggml-backend.h"
        #include "ggml-cpu.h"
        int main() {
          ggml_context* ctx = ggml_init({1 << 20, nullptr, true});
          ggml_cgraph* graph = ggml_new_graph(ctx);
          ggml_build_forward_expand(graph, ggml_arange(ctx, 0, 4, 1));
          ggml_backend_t cpu = ggml_backend_cpu_init();
          auto* scheduler = ggml_backend_sched_new(&cpu, nullptr, 1, 2048, false, false);
          ggml_backend_sched_set_eval_callback(scheduler, [](ggml_tensor*, bool ask, void*) {
            return ask ? true : throw std::runtime_error("thrown");
          }, nullptr);
          for (int i = 0; i < 2; ++i) try {
            ggml_backend_sched_graph_compute(scheduler, graph);
          } catch (const std::exception& error) { std::puts(error.what()); }
        }
    """
    recording = gg.record([compile_text("throws.cpp", source, release="1.0")], out=out)
    assert (recording.stdout, len(recording)) == ("thrown\nthrown\n", 2)
    assert interruption(recording[0]).crashed


def test_a_ggml_with_another_tensor_struct_is_left_alone(compile_text, out):
    other = """
        #include <stddef.h>
        void ggml_cpu_init(void);
        size_t ggml_tensor_overhead(void) { return 400; }
        int ggml_graph_compute(void* graph, void* plan) { return ggml_cpu_init(), 42; }
    """
    main = "int ggml_graph_compute(void*, void*); int main() { return ggml_graph_compute(0, 0); }"
    other = compile_text("other.c", other, "-shared", "-fPIC", release="1.0")
    with pytest.raises(gg.Error, match="a layout that ggnb does not know") as caught:
        gg.record([compile_text("main.c", main, other)], out=out)
    assert caught.value.returncode == 42


def test_threads_and_forks_share_one_file(record):
    recording = record("crowd")
    assert sorted(trace["x"][0] for trace in recording) == list(range(100))
    for trace in recording:
        assert interruption(trace) is None
        assert (trace["step-7"].numpy() == trace["x"].numpy() + 4).all()


def test_children_are_recorded_in_turn(program, out):
    recording = gg.record(["sh", "-c", '"$0" loop 2; ls /; "$0" loop 3', *program()], out=out)
    assert [trace["x"][0] for trace in recording] == [0, 1, 0, 1, 2]


def test_a_program_that_closes_descriptors_keeps_its_own_file(record, tmp_path):
    assert len(record("daemon", tmp_path / "its own")) == 2
    assert (tmp_path / "its own").read_bytes() == b""


@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({}, "apart"),
        ({"keep": "norm"}, "apart"),
        ({"keep": ["square", "scaled"]}, "fused"),
        ({"mode": "structure"}, "fused"),
    ],
)
def test_nodes_that_are_not_kept_stay_fused(record, options, result):
    assert record("fusion", **options).stdout == f"{result}\n"


def test_parameters_are_nodes_and_have_gradients(record):
    w = record("training").first()["w"]
    assert (w.index, w.op, w.tensor.flags) == (0, "NONE", {"param"})
    assert w.grad.numpy().tolist() == [2, 4, 6, 8]


def test_a_weight_that_the_program_changes_is_saved_as_it_is(record, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "two.gguf", "test")
    for name in "ab":
        writer.add_tensor(name, np.arange(4, dtype=np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    before, after = record("tampering", path)
    assert (len(before.store.stored), len(after.store.stored)) == (2, 1)
    assert (before["b"][0], after["b"][0], after["a"][1]) == (0, 100, 1)


def test_a_repacked_weight_without_a_file_is_embedded_in_its_stored_layout(record):
    recording = record("repacked")
    assert recording.stdout == "CPU_REPACK\n"
    for trace in recording:
        weight = trace[-1].src[0].numpy()
        ramp = -2 + 0.004 * np.arange(1024)
        # Q4_0's step is an eighth of a block's largest value, and is stored in f16.
        np.testing.assert_allclose(weight.ravel(), ramp, atol=ramp.max() * (1 / 16 + rounding.F16))
        rounding.assert_replays(trace[-1])


def test_the_library_exports_only_hooks_and_needs_no_libstdcxx():
    listing = plain([needs.program("nm"), "-D", "--defined-only", library()])
    names = [line.split()[-1] for line in listing.splitlines()]
    assert "ggml_graph_compute" in names
    assert all(name.startswith(("ggml_", "gguf_", "llama_")) for name in names)
    needed = plain([needs.program("readelf"), "-d", library()])
    assert not any(name in needed for name in ("libstdc++", "libggml.", "libggml-", "libpython"))
