"""`diagnose` follows a whole run, in memory and disk space that do not grow with it."""

import gc
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import ggnb as gg
from ggnb._analysis import caches
from ggnb._backends import native
from ggnb._capture import follow
from ggnb._cli import main
from ggnb._core.unchecked import Tally, Unchecked
from ggnb._diagnose.audit import Audit
from ggnb._diagnose.check import Check
from ggnb._formats.ggtrace import space
from support import footprint, models, needs, programs, recordings, runs

GGNB = [sys.executable, "-m", "ggnb"]
NODES = 5  # in an evaluation of the `stream` scenario, which takes about a megabyte
LONG = 24  # evaluations, by which space has been given back more than once


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = needs.ROOT / "tests" / "recording" / "program.c"
    return programs.compiled(source, tmp_path_factory.mktemp("run") / "program", release="1.0")


@pytest.fixture
def stream(program):
    """Overflows in evaluation `bad`. Prints each one's number, and "done". A server then waits."""
    return lambda count, bad=-1, server=False: [program, "stream", f"{count},{bad},{server:d}"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """In this process, space is given back after a few evaluations."""
    monkeypatch.setattr(space, "REACH", 2**22)
    monkeypatch.setattr(space, "_STEP", 2**22)


@pytest.fixture
def started():
    """Starts `ggnb diagnose --json`, in a process group of its own as a shell would."""
    processes = []

    def start(*words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*GGNB, "diagnose", "--json", *map(str, words)]
        processes.append(subprocess.Popen(command, start_new_session=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def read_until(process, line):
    assert f"{line}\n" in iter(process.stderr.readline, "")


def checked(report, tool):
    return int(re.search(rf"{tool} (\d+)", "\n".join(report["notes"]))[1])


def kept_file(report):
    return Path(re.search(r"kept in (\S+\.ggtrace)", repr(report))[1])


def on_evaluation(monkeypatch, number, action, tool=Audit):
    feed = tool.feed

    def fed(self, trace):
        if trace.evaluation == number:
            action(trace)
        feed(self, trace)

    monkeypatch.setattr(tool, "feed", fed)


def test_a_late_fault_is_found_and_stays_readable_when_the_rest_is_gone(stream, scratch, tmp_path):
    report = gg.diagnose(stream(2 * LONG, bad=LONG // 2))
    (finding,) = report.findings
    assert (finding.node, finding.evaluation, finding.kind) == ("square", LONG // 2, "overflow")
    assert not list(scratch.iterdir())
    trace = finding.about.trace
    whole = gg.record(stream(LONG, bad=LONG // 2), out=tmp_path / "whole.ggtrace")[LONG // 2]
    for value in trace:  # the weight and most of the cache were saved by earlier evaluations
        np.testing.assert_array_equal(value.numpy(), whole[value.index].numpy())
    with pytest.raises(gg.Error, match="is gone"):
        trace.about.recording[LONG]
    gg.save(finding, tmp_path / "bug.ggtrace")
    assert gg.check(tmp_path / "bug.ggtrace").findings
    assert gg.show(report).selection.name == "square"


def test_an_array_that_a_tool_keeps_is_not_given_back(stream, monkeypatch):
    kept = []
    on_evaluation(monkeypatch, 5, lambda trace: kept.append(trace["sum"].numpy()[3:]))
    on_evaluation(monkeypatch, 6, lambda trace: kept.append(kept[0].copy()), Check)
    assert gg.diagnose(stream(LONG)).ok
    assert kept[1].any()
    np.testing.assert_array_equal(*kept)


def test_memory_and_disk_stay_the_same_for_five_times_the_run(stream, scratch):
    short, long = (
        footprint.measured([*GGNB, "diagnose", "--strict", "--", *stream(count)], scratch)
        for count in (60, 300)
    )
    assert (short.status, long.status) == (0, 0)
    assert long.memory < 1.2 * short.memory
    assert 0 < long.disk < 1.5 * short.disk


def test_out_keeps_the_whole_recording_and_a_file_gives_the_same_report(stream, tmp_path, capfd):
    out = tmp_path / "run.ggtrace"
    live = gg.diagnose(stream(LONG, bad=20), out=out).to_dict()
    assert len(gg.Recording(out)) == LONG
    assert gg.diagnose(str(out)).to_dict() == live
    assert main(["diagnose", "--json", str(out)]) == 1
    assert json.loads(capfd.readouterr().out) == live
    assert main(["diagnose", "--evaluations", "20", str(out)]) == 0
    assert main(["diagnose", "--evaluations", "19-21", str(out)]) == 1
    assert gg.diagnose(shlex.join(stream(LONG, bad=20)), evaluations=20).ok


def test_processes_that_start_or_wake_after_space_was_given_back(stream):
    first, second = shlex.join(stream(LONG)), shlex.join(stream(LONG, bad=LONG - 2))
    report = gg.diagnose(["sh", "-c", f"{first}; {second} & {first}; wait"])
    assert [finding.node for finding in report.findings] == ["square"]
    assert checked(report.to_dict(), "audit") == 3 * LONG * NODES - len(report.unchecked)
    assert len(report.unchecked) <= NODES


def test_an_evaluation_whose_process_died_does_not_hold_up_the_rest(program, stream, monkeypatch):
    monkeypatch.setattr(follow, "_PATIENCE", 0.5)
    report = gg.diagnose(["sh", "-c", f"{program} crash 9; {shlex.join(stream(LONG, bad=20))}"])
    assert [finding.evaluation for finding in report.findings] == [2 + 20]
    assert report.about.gaps


def test_a_file_system_without_holes(stream, monkeypatch):
    monkeypatch.setattr(space, "_punch", lambda *_: False)
    report = gg.diagnose(stream(LONG, bad=LONG - 1))
    assert "cannot punch holes" in repr(report)
    assert report.findings[0].about.trace.about.recording[10]["sum"].complete


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["from a terminal", "to ggnb alone"])
def test_ctrl_c_on_an_idle_program_gives_the_verdict_of_its_evaluations(started, stream, send):
    process = started("--", *stream(20, server=True))
    read_until(process, "done")
    send(process.pid, signal.SIGINT)
    report = json.loads(process.communicate()[0])  # the program's text is not on stdout
    assert (process.returncode, report["verdict"]) == (0, "ok")
    assert checked(report, "audit") == 20 * NODES
    assert any("You ended the run after 20 evaluations" in note for note in report["notes"])


@pytest.mark.parametrize("both", [True, False], ids=["from a terminal", "to ggnb alone"])
@pytest.mark.parametrize(("count", "verdict"), [(9, "ok"), (10, "incomplete")])
def test_ctrl_c_while_judging_is_behind(stream, monkeypatch, both, count, verdict):
    """Nine evaluations may run ahead, so a tenth has to wait."""

    def interrupt(trace):
        live = trace.about.recording
        while "8" not in live.stdout.split():
            time.sleep(0.01)
        while "done" not in live.stdout and not list(live.path.parent.glob("pace.*")):
            time.sleep(0.01)
        if both:
            live.about.program.process.send_signal(signal.SIGINT)
            live.about.program.ended.wait()
        signal.raise_signal(signal.SIGINT)

    on_evaluation(monkeypatch, 0, interrupt)
    report = gg.diagnose(stream(count, server=True))
    assert (report.verdict, checked(report.to_dict(), "audit")) == (verdict, 9 * NODES)


def test_the_title_is_the_program_that_computed(stream):
    assert repr(gg.diagnose(["env", "A=1", *stream(1)])).startswith("diagnosis of program: ok")


def test_a_server_is_judged_while_it_idles(stream, monkeypatch):
    on_evaluation(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGINT))
    report = gg.diagnose(stream(3, bad=2, server=True))
    assert [finding.evaluation for finding in report.findings] == [2]


def test_ctrl_c_stops_an_endless_program_and_gives_its_findings(started, stream):
    process = started("--", *stream(2**30, bad=10))
    read_until(process, 11)
    os.killpg(process.pid, signal.SIGINT)
    report = json.loads(process.communicate()[0])
    assert (process.returncode, report["findings"][0]["evaluation"]) == (1, 10)


def test_a_second_ctrl_c_says_what_was_not_judged(stream, monkeypatch):
    def twice(_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    on_evaluation(monkeypatch, 3, twice)
    report = gg.diagnose(stream(2**30))
    assert report.verdict == "incomplete"
    assert checked(report.to_dict(), "audit") == 3 * NODES
    assert "had not been judged" in repr(report)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_in_a_file_is_not_ok(stream, monkeypatch, tmp_path):
    run = gg.record(stream(6, bad=5), out=tmp_path / "run.ggtrace")
    on_evaluation(monkeypatch, 3, lambda _: signal.raise_signal(signal.SIGINT))
    report = gg.diagnose(run)
    assert report.verdict == "incomplete"
    assert "the last 3 had not been judged" in repr(report)


def test_a_recording_in_progress_is_followed_to_its_end(stream, tmp_path):
    live = gg.record(stream(LONG, bad=20), out=tmp_path / "run.ggtrace", wait=False)
    assert gg.diagnose(live).findings[0].evaluation == 20


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "suspended"])
def test_the_program_runs_on_without_its_judge(started, stream, number):
    process = started("--", *stream(100))
    read_until(process, 0)
    process.send_signal(number)
    read_until(process, "done")


def test_an_unusable_reference_leaves_the_other_findings_and_the_recording(stream, tmp_path):
    report = gg.diagnose(stream(LONG, bad=9), reference=tmp_path / "mistyped.ggtrace")
    assert [finding.evaluation for finding in report.findings] == [9]
    assert "mistyped.ggtrace" in repr(report)
    assert gg.diagnose(kept_file(report)).findings == report.findings
    assert main(["diagnose", "--against", str(tmp_path / "mistyped"), "--", *stream(2)]) == 2


@pytest.mark.slow
def test_a_mistyped_model(stream, tmp_path):
    needs.module("transformers")
    report = gg.diagnose(stream(2), hf=tmp_path)
    assert (report.verdict, report.about.own_fault) == ("incomplete", False)
    assert gg.check(kept_file(report)).ok


def test_the_first_finding_is_printed_while_the_program_runs(started, stream):
    process = started("--", *stream(3, bad=1, server=True))
    read_until(process, "ggnb: the first finding so far, while the rest is judged:")
    assert "square" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    out, errors = process.communicate()
    assert json.loads(out)["findings"][0]["node"] == "square"
    assert "first finding" not in errors


def test_an_accepted_finding_is_not_printed_early(stream, capfd):
    command = stream(LONG, bad=1)
    (kind,) = {finding.kind for finding in gg.diagnose(command).findings}
    main(["diagnose", "--accept", kind, "--", *command])
    assert "first finding" not in capfd.readouterr().err


def test_check_and_audit_do_not_wait_for_the_reference(stream, monkeypatch, capfd):
    def load(*_, **__):
        raise gg.Error(f"By now: {capfd.readouterr().err}")

    monkeypatch.setattr("ggnb._diagnose.diagnose.require_torch", lambda: None)
    monkeypatch.setattr("ggnb._diagnose.diagnose.Pretrained", load)
    recording = gg.record(stream(1, bad=0), out=Path(tempfile.gettempdir(), "run.ggtrace"))
    assert main(["diagnose", "--hf", "a/model", str(recording.path)]) == 1
    assert "the first finding so far" in capfd.readouterr().out


def test_our_own_exception_exits_3_with_the_findings(stream, monkeypatch, capfd):
    on_evaluation(monkeypatch, LONG, lambda _: 1 / 0)
    assert main(["diagnose", "--", *stream(2 * LONG, bad=LONG + 9)]) == 3
    monkeypatch.undo()
    out, errors = capfd.readouterr()
    assert "square" in out
    assert "ZeroDivisionError" in errors
    rest = gg.Recording(re.search(r"kept in (\S+\.ggtrace), from evaluation", out)[1])
    assert gg.audit(rest[LONG]).ok
    assert gg.check(rest).findings[0].evaluation == LONG + 9
    assert gg.audit(rest).verdict == "incomplete"  # its start is gone


def test_a_program_that_computes_nothing(scratch, capfd):
    assert main(["diagnose", "--", "sh", "-c", "exit 7"]) == 2
    assert "exited with status 7 before it computed any graph" in capfd.readouterr().err
    with pytest.raises(gg.Error, match="no such program"):
        gg.diagnose(["no-such-program"])
    assert not list(scratch.iterdir())


def test_a_crash_is_a_finding(program):
    (finding,) = gg.diagnose([program, "crash", signal.SIGSEGV.value]).findings
    assert (finding.kind, finding.node) == ("crash", "step-4")


def test_against_another_run(tmp_path, capfd):
    good = recordings.tiny("llama-dense")
    command = list(good.command)
    assert main(["diagnose", "--json", "--against", str(good.path), "--", *command]) == 0
    assert checked(json.loads(capfd.readouterr().out), "compare") > 0
    with pytest.raises(gg.Error, match="is an input"):
        gg.diagnose(command, reference=good, out=good.path)


def product(seed, backend="reference"):
    rng = np.random.default_rng(seed)
    a, b = (gg.ops.tensor(rng.normal(size=(8, 64)).astype(np.float32)) for _ in range(2))
    trace = gg.run(gg.ops.mul_mat(a, b), backend=backend)
    trace.metadata = {"ggnb.ggml_version": "1.0.0"}  # only then is it screened
    return trace


def test_a_later_evaluation_gets_the_finding_that_audit_gives():
    last = product(2)
    faulty = gg.run(last.graph, patch={0: last[0].numpy() * 1.001}, backend="reference")
    run = [product(0), product(1), faulty]
    (finding,) = gg.diagnose(run).findings
    assert finding.about.trace is faulty
    assert [finding] == list(gg.audit(run).findings)


def test_a_wrong_native_kernel_neither_blames_a_run_nor_passes_its_own(monkeypatch):
    first, execute, calls = product(0), native.execute, []

    def wrong(plan, buffers, options):
        calls.append(plan)
        return execute(plan, [np.roll(buffer, 4) for buffer in buffers], options)

    monkeypatch.setattr(native, "execute", wrong)
    assert gg.diagnose([first, product(1)]).ok
    assert calls
    assert gg.diagnose([first, product(1, "native")]).findings[0].op == "MUL_MAT"


def test_the_magic_takes_a_command_or_a_variable(stream, tmp_path):
    shell = needs.module("IPython.core.interactiveshell").InteractiveShell()
    gg.load_ipython_extension(shell)
    shell.user_ns["run"] = gg.record(stream(12, bad=11), out=tmp_path / "run.ggtrace")
    for line in ("diagnose run", f"diagnose -- {shlex.join(stream(12, bad=11))}"):
        assert shell.run_line_magic("ggnb", line).findings[0].evaluation == 11


def test_a_tool_reports_at_any_time(stream, tmp_path):
    run = gg.record(stream(3, bad=2), out=tmp_path / "run.ggtrace")
    for tool, function in ((Check("run"), gg.check), (Audit("run"), gg.audit)):
        reports = [tool.report()]
        for trace in run:
            tool.feed(trace)
            reports.append(tool.report())
        assert [report.verdict for report in reports[:3]] == ["incomplete", "ok", "ok"]
        assert tool.report().to_dict() == reports[-1].to_dict() == function(run).to_dict()


def test_what_is_unchecked_is_counted_without_being_listed():
    entries = [Unchecked(f"node {n}", "ADD", f"reason {n % 3}") for n in range(50_000)]
    report = gg.Report(checked=1, unchecked=Tally(entries).copy())
    listed = report.to_dict()["unchecked"]
    assert len(listed) < 11_000
    assert sum(entry.get("count", 1) for entry in listed) == len(report.unchecked) == 50_000
    assert sum(entry.reason == "reason 0" for entry in report.unchecked) == 16_667
    assert report.unchecked[:5] + report.unchecked[-1:] == [
        *entries[:5],
        list(report.unchecked)[-1],
    ]
    assert "node 0 (ADD) and 16666 more" in repr(report)


def assert_healthy(report):
    assert report["verdict"] == "ok", report
    assert sum(entry.get("count", 1) for entry in report["unchecked"]) < report["checked"] / 10
    assert any("gave the same bits" in note for note in report["notes"])


@pytest.mark.parametrize(
    "words",
    [
        ("llama-batched", "-p", models.PROMPT, "-n", "9", "-np", "2", "-kvu"),
        ("llama-parallel", "-np", "2", "-ns", "3", "-n", "2", "-c", "2048", "-pps"),
    ],
    ids=lambda words: words[0],
)
def test_several_healthy_sequences_are_ok(words):
    assert_healthy(gg.diagnose(runs.command(*words)).to_dict())


def test_a_healthy_server_with_two_slots_and_a_reused_prompt_is_ok(started):
    words, port = runs.server_command("-np", "2", "--log-disable")
    process = started("--", *words)
    post = runs.client(port, lambda: process.poll() is None)
    answers = [
        post("completion", prompt=prompt, n_predict=2, id_slot=slot, temperature=0)
        for slot, prompt in [(0, runs.LONG), (1, "One two three"), (0, runs.OTHER)]
    ]
    assert answers[-1]["timings"]["cache_n"] > 0
    os.killpg(process.pid, signal.SIGINT)
    assert_healthy(json.loads(process.communicate()[0]))
    assert process.returncode == 0


def test_a_wrong_shift_is_named_after_its_keys_were_written_and_given_back(monkeypatch):
    command = runs.completion(*runs.SHIFTING, "-n", "34", release="b6191")
    plant(monkeypatch, "shift base", "b6191")
    first = gg.diagnose(command).findings[0]
    assert (first.kind, first.op, first.layer) == ("wrong shift", "ROPE", 0)
    assert first.about.trace.about.recording.about.ending.released > 8


def plant(monkeypatch, fault, release):
    for name, value in runs.planted(fault, release).items():
        monkeypatch.setenv(name, value)


def test_a_kernel_that_goes_wrong_only_in_a_late_shift(monkeypatch):
    """Its healthy twin is the generation with context shifts, below."""
    command = runs.completion(*runs.SHIFTING, "-n", "10", prompt=runs.LONG * 2, release="b6191")
    plant(monkeypatch, "shift kernel", "b6191")
    first = gg.diagnose(command).findings[0]
    assert (first.kind, first.op, first.layer) == ("not written", "ROPE", 0)
    assert first.evaluation > 8
    assert caches.shifts(first.about.trace.graph)


def test_b9222_feeds_a_restored_token_twice_and_b6191_does_not(tmp_path):
    (finding,) = gg.diagnose(runs.restoring(tmp_path, release="b9222")).findings
    assert (finding.kind, finding.node) == ("repeated token", "inp_tokens")
    (tmp_path / "saved.bin").unlink()
    assert_healthy(gg.diagnose(runs.restoring(tmp_path)).to_dict())


@pytest.mark.parametrize("flags", [(), ("-fa",)])
def test_a_difference_in_attention_is_not_told_beside_its_cause(monkeypatch, tmp_path, flags):
    fresh = runs.completion(*flags, prompt=runs.OTHER, release="b6191")
    good = gg.record(fresh, out=tmp_path / "good.ggtrace")
    command = runs.restoring(tmp_path, *flags)
    plant(monkeypatch, "one k late", "b6191")
    report = gg.diagnose(command, reference=good)
    assert [finding.kind for finding in report.findings] == ["wrong restore"]
    assert any("Attention also differs" in note for note in report.notes)


def test_no_tool_holds_on_to_old_evaluations(monkeypatch, tmp_path):
    command = runs.completion(*runs.SHIFTING, "-n", "14", prompt=runs.LONG * 2, release="b6191")
    good, held = gg.record(command, out=tmp_path / "good.ggtrace"), []

    def count(trace):
        gc.collect()
        held.extend(len(run.about.stores) for run in (trace.about.recording, good))

    on_evaluation(monkeypatch, len(good) - 1, count)
    assert_healthy(gg.diagnose(command, reference=good).to_dict())
    assert any(caches.shifts(trace.graph) for trace in good)
    assert max(held) < len(good) / 2


def test_a_generation_with_context_shifts_takes_under_1_5_gb(exhaustive, scratch):
    model = models.smollm2_gguf("Q8_0") if exhaustive else models.small_llama()
    tokens, context = (500, 128) if exhaustive else (30, 32)
    command = recordings.shifting_command(model, tokens, context)
    used = footprint.measured([*GGNB, "diagnose", "--json", "--", *command], scratch)
    assert_healthy(json.loads(used.stdout))
    assert used.memory < 1.5e9
