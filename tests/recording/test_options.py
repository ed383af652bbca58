"""What `gg.record` keeps, and how it treats the program."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import ggnb as gg
from ggnb._capture import launch
from ggnb._capture.record_options import size_in_bytes
from ggnb._formats.ggtrace.store import interruption
from support import programs
from support.statistics import assert_describes


def kept(trace):
    return [value.name for value in trace if value.complete and value.op != "NONE"]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_keep_chooses_nodes_besides_the_output(record):
    trace = record("loop", 1, keep=["step-[12]", "stop-*"]).first()
    assert kept(trace) == ["step-1", "step-2", "step-7"]
    assert "keep='stop-*' matches no tensor" in repr(trace)
    with pytest.raises(gg.Error, match="keep= or layers= left it out"):
        trace["step-3"].numpy()


def test_a_layer_is_kept_with_its_inputs(record):
    assert kept(record("loop", 1, layers=3).first()) == ["step-2", "step-3", "step-7"]
    assert "layers= matches no node" in repr(record("loop", 1, layers=99))
    both = record("loop", 1, layers=range(0, 6, 2), keep="step-[2-5]")
    assert kept(both.first()) == ["step-2", "step-4", "step-7"]


@pytest.mark.parametrize(
    ("evaluations", "want"),
    [
        (2, [0, 1]),
        ([7, 3, 4], [3, 4, 7]),
        (range(1, 2**62, 4), [1, 5, 9]),
        (range(2, -1, -2), [0, 2]),
    ],
)
def test_evaluations(record, evaluations, want):
    recording = record("loop", 10, evaluations=evaluations)
    assert ([trace["x"][0] for trace in recording], recording.stdout) == (want, "done\n")
    assert (f"program's evaluation {want[-1]}" in repr(recording[-1])) == (want != [0, 1])


def test_the_size_limit_stops_the_recording_and_not_the_program(record, out):
    recording = record("loop", 1000, max_size="20 kB")
    assert 19_000 < out.stat().st_size <= 20_000
    assert (recording.stdout, recording.returncode) == ("done\n", 0)
    assert "the size limit was reached" in repr(gg.Recording(out))
    assert recording[-2]["step-7"][0] == len(recording) + 2


def test_structure_only(record):
    trace = record("mixed", "scheduler", mode="structure").first()
    assert trace["soft"].params["scale"] == 1
    assert not any(value.complete for value in trace)
    for name in ("x", "out"):
        with pytest.raises(gg.Error, match="only the structure"):
            trace[name].numpy()


@pytest.mark.parametrize(("value", "count"), [(4e4, "pos_inf"), (-4e4, "neg_inf"), ("nan", "nan")])
def test_the_flight_recorder_keeps_the_first_bad_evaluation(record, value, count):
    full = record("overflow", value)
    recording = record("overflow", value, mode="flight")
    assert [trace["half"].complete for trace in recording] == [False] * 3 + [True] + [False] * 2
    assert [getattr(trace["half"].stats, count) for trace in recording] == [0] * 3 + [1] * 3
    assert "Evaluation 3 has an unexpected NaN or Inf" in repr(recording)
    for got, want in zip(recording[3], full[3], strict=True):
        np.testing.assert_array_equal(got.numpy(), want.numpy())
    for got, want in zip(recording[5], full[5], strict=True):
        assert_describes(got.stats, want.numpy())


@pytest.mark.parametrize("keep", [None, "masked"])
def test_a_mask_does_not_set_off_the_flight_recorder(record, keep):
    recording = record("overflow", 1, mode="flight", keep=keep)
    assert all(trace["masked"].stats.neg_inf == 1 for trace in recording)
    assert not any(kept(trace) for trace in recording)
    with pytest.raises(gg.Error, match="keeps only statistics"):
        recording[0]["out"].numpy()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "all"}, "mode is one of"),
        ({"output": None}, "output is one of"),
        ({"keep": 3}, "keep is a glob"),
        ({"layers": "3"}, "layers takes whole numbers"),
        ({"layers": []}, "layers is empty"),
        ({"evaluations": 0}, "from 1 up"),
        ({"evaluations": [-1]}, "from 0 up"),
        ({"max_size": "a lot"}, "like '500MB'"),
        ({"max_size": float("nan")}, "max_size takes"),
        ({"mode": "structure", "keep": "x"}, "keeps no values"),
        ({"env": ["A=1"]}, "env is a dict"),
        ({"env": {"A": 1}}, "cannot start"),
        ({"cwd": "no such folder"}, "No such file or directory: no such folder"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(record, out, options, message):
    with pytest.raises(gg.Error, match=message):
        record("loop", 1, **options)
    assert not list(out.parent.iterdir())


def test_sizes():
    sizes = [5000, 1e6, "2MB", "1.5g", "4 KiB"]
    assert list(map(size_in_bytes, sizes)) == [5000, 10**6, 2 * 10**6, 15 * 10**8, 4096]


def test_bad_commands_and_paths(program, out):
    for command in ([], None, [None], "'unclosed"):
        with pytest.raises(gg.Error, match="the command is a list"):
            gg.record(command, out=out)
    with pytest.raises(gg.Error, match="no such program on PATH"):
        gg.record("no-such-program -m x", out=out)
    with pytest.raises(gg.Error, match="not a regular file"):
        gg.record(program("loop", 1), out=out.parent)
    with pytest.raises(gg.Error, match="Cannot write"):
        gg.record(program("loop", 1), out=out / "below")
    (model := out.with_name("model.gguf")).write_text("precious")
    with pytest.raises(gg.Error, match="is an input of this command"):
        gg.record(program("loop", 1, model), out=model)


def test_a_failure_before_any_graph_is_an_error_and_keeps_the_old_file(record, out):
    record("loop", 3)
    with pytest.raises(gg.Error, match=r"sh exited with status 7 before.*\n  no model") as caught:
        gg.record(["sh", "-c", "echo no model >&2; exit 7"], out=out)
    assert caught.value.returncode == 7
    assert len(gg.Recording(out)) == 3
    assert list(out.parent.iterdir()) == [out]


def test_a_static_build_is_told_how_to_rebuild(compile_text, out):
    source = """
        #include <stdio.h>
        int ggml_graph_compute(void* graph) { return graph ? 0 : puts("GGML_ASSERT(graph)"); }
        int main(int count, char** words) { return ggml_graph_compute(words); }
    """
    with pytest.raises(gg.Error, match=r"linked in statically, where.*BUILD_SHARED_LIBS=ON"):
        gg.record([compile_text("static.c", source, "-static")], out=out)
    assert not out.exists()


def test_deepbind_is_named_as_a_cause(out, tmp_path):
    source = out.with_name("program.c")
    shutil.copy(os.path.join(os.path.dirname(__file__), "program.c"), source)
    shared = programs.compiled(source, tmp_path / "program.so", "-shared", "-fPIC", release="1.0")
    script = (
        "import ctypes as c, os, sys;"
        "c.CDLL(sys.argv[1], int(sys.argv[2])).main(3, (c.c_char_p * 3)(b'', b'loop', b'2'))"
    )
    assert len(gg.record([sys.executable, "-c", script, shared, os.RTLD_LOCAL], out=out)) == 2
    with pytest.raises(gg.Error, match="RTLD_DEEPBIND"):
        gg.record([sys.executable, "-c", script, shared, os.RTLD_DEEPBIND], out=out)


def test_a_preload_that_wraps_the_same_function_is_kept(record, compile_text, monkeypatch):
    source = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdio.h>
        int ggml_graph_compute(void* graph, void* plan) {
          puts("wrapped");
          return ((int (*)(void*, void*))dlsym(RTLD_NEXT, "ggml_graph_compute"))(graph, plan);
        }
    """
    monkeypatch.setenv("LD_PRELOAD", compile_text("wrap.c", source, "-shared", "-fPIC", "-ldl"))
    recording = record("loop", 2)
    assert (recording.stdout, len(recording)) == ("wrapped\nwrapped\ndone\n", 2)


def test_paths_with_spaces_and_colons(program, tmp_path, monkeypatch):
    (folder := tmp_path / "a b:c $ORIGIN").mkdir()
    moved = shutil.copy(launch.library(), folder / "lib.so")
    monkeypatch.setattr(launch, "library", lambda: moved)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.chdir(folder)
    recording = gg.record(program("loop", 2), out="x y:z\n.ggtrace", cwd="/")
    assert (len(gg.Recording(folder / "x y:z\n.ggtrace")), recording.stderr) == (2, "")


def test_captured_output_stays_out_of_the_cell(record, capfd):
    recording = record("loop", 1)
    assert capfd.readouterr() == ("", "")
    assert repr(recording) == "<Recording run.ggtrace: 1 evaluation>"
    assert gg.Recording(recording.path).command[1:] == ("loop", "1")


def launcher(command, out, output):
    """A Python that records `command`, and exits as it did."""
    script = "import ggnb, sys; _, out, output, *command = sys.argv;"
    script += "sys.exit(abs(ggnb.record(command, out=out, output=output).returncode))"
    return [sys.executable, "-c", script, out, output, *command]


@pytest.mark.parametrize(
    ("output", "want"), [("inherit", ("in\ndone\n", "err\n")), ("stderr", ("", "in\ndone\nerr\n"))]
)
def test_streams_and_status_pass_through(program, out, output, want):
    command = ["sh", "-c", 'cat; "$0" loop 1; echo err >&2; exit 5', *program()]
    done = subprocess.run(
        launcher(command, out, output), input="in\n", capture_output=True, text=True
    )
    assert (done.stdout, done.stderr, done.returncode) == (*want, 5)


@pytest.mark.parametrize("output", ["inherit", "capture"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_leaves_a_good_file(program, out, output, send):
    command = ["sh", "-c", '"$0" loop 3; touch "$1.ready"; exec sleep 300', *program(), out]
    with subprocess.Popen(
        launcher(command, out, output),
        start_new_session=True,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        until(out.with_name(f"{out.name}.ready").exists)
        send(process.pid, signal.SIGINT)
    recording = gg.Recording(out)
    assert (len(recording), recording.returncode) == (3, -signal.SIGINT)
    assert "The program was stopped by SIGINT." in repr(recording)


def test_a_recording_can_be_read_while_it_grows(record, out):
    recording = record("loop", 10**9, wait=False, max_size="100MB")
    until(lambda: recording.refresh() and len(recording) > 1)
    seen, other = len(recording), gg.Recording(out)
    assert recording.running
    assert "still being written" in repr(other)
    assert recording[seen - 2]["step-7"][0] == seen + 2
    recording.stop()
    assert other.refresh()
    assert not other.refresh()
    assert len(other) == len(recording) >= seen
    assert not recording.running
    assert not any(cut.crashed for cut in [interruption(recording[-1])] if cut)
