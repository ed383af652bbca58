import json
import os
import subprocess
import sys

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._cli import main
from support import models, needs, recordings

GGNB = [sys.executable, "-m", "ggnb"]
FINDING_KEYS = ["node", "index", "evaluation", "op", "kind", "message", "fix"]
FINDING_KEYS += ["layer", "source", "count"]


@pytest.fixture
def cli(capfd):
    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        return status, *capfd.readouterr()

    return run


def saved(path, values=(1.0, 2.0), **options):
    doubled = ops.scale(ops.tensor(list(values), name="x"), 2).named("doubled")
    graph = gg.Graph(ops.silu(ops.sqr(doubled).named("squared")).named("out"))
    gg.save(gg.run(graph, **options), path)
    return path


@pytest.fixture
def decode():
    return models.decode_command(models.tiny_models("llama-dense")["llama-dense"])


@pytest.mark.parametrize("tool", ["check", "audit"])
def test_a_clean_file_exits_0(cli, tmp_path, tool):
    status, out, _ = cli(tool, saved(tmp_path / "a.ggtrace"), "--json", "--strict")
    assert status == 0
    notes = list(getattr(gg, tool)(tmp_path / "a.ggtrace").notes)
    counts = {"checked": 3, "unchecked": [], "findings": [], "accepted": []}
    assert json.loads(out) == {"ok": True, "verdict": "ok", **counts, "notes": notes}


def test_a_finding_exits_1_and_can_be_saved(cli, tmp_path):
    path = saved(tmp_path / "a.ggtrace", values=(1.0, 1e30))
    status, out, _ = cli("check", path, "--json", "--reproduce", tmp_path / "bug.ggtrace")
    (finding,) = json.loads(out)["findings"]
    assert (status, list(finding)) == (1, FINDING_KEYS)
    assert (finding["node"], finding["index"], finding["op"]) == ("squared", 1, "SQR")
    assert not gg.check(gg.load(tmp_path / "bug.ggtrace")).ok


def test_unchecked_nodes_fail_only_when_strict(cli, tmp_path):
    path = saved(tmp_path / "a.ggtrace", keep="doubled")
    assert cli("audit", path)[0] == 0
    assert cli("audit", path, "--strict")[0] == 1


def test_nothing_to_check_exits_2(cli, tmp_path):
    gg.save(gg.Graph(ops.silu(ops.input("x", ne=4))), tmp_path / "graph.ggtrace")
    status, out, _ = cli("audit", tmp_path / "graph.ggtrace")
    assert status == 2
    assert "nothing could be checked" in out


@pytest.mark.parametrize("tool", ["print", "dot", "check", "audit"])
@pytest.mark.parametrize("content", [None, b"", b"GGUF\x03\0\0\0\xff", b"\x1b[2Jhello"])
def test_an_unusable_file_exits_2_with_one_message(cli, tmp_path, tool, content):
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    status, out, err = cli(tool, tmp_path / "bad")
    assert (status, out) == (2, "")
    assert err.startswith("ggnb: ")
    assert "bad" in err
    assert "\x1b" not in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "choose a command"),
        (["record"], "after --"),
        (["dot"], "either FILE"),
        (["dot", "a", "--layers", "3-1"], "not a number or a range"),
        (["compare", "a"], "either REFERENCE or --hf"),
        (["check", "a", "--", "b"], "runs no program"),
    ],
    ids=str,
)
def test_bad_usage(cli, words, message):
    status, _, err = cli(*words)
    assert status == 2
    assert message in err


def test_compare_two_files(cli, tmp_path):
    good = saved(tmp_path / "good.ggtrace")
    bad = saved(tmp_path / "bad.ggtrace", patch={"doubled": {"s": 3}})
    assert cli("compare", good, good)[0] == 0
    status, out, _ = cli("compare", bad, good, "--json")
    assert (status, json.loads(out)["findings"][0]["node"]) == (1, "doubled")


def test_print_and_dot_write_what_python_gives(cli, tmp_path):
    trace = gg.load(path := saved(tmp_path / "a.ggtrace"))
    assert cli("print", path)[1] == gg.to_log(trace)
    assert cli("print", path, "sq*", "--style", "ggnb")[1].strip() == str(trace["squared"])
    assert cli("dot", path, "--direction", "LR")[1] == gg.to_dot(trace, direction="LR")


def test_html_holds_the_findings(cli, tmp_path):
    path = saved(tmp_path / "a.ggtrace", values=(1.0, np.nan))
    assert cli("html", path, "-o", tmp_path / "a.html")[0] == 0
    assert (tmp_path / "a.html").read_text().lower().startswith("<!doctype html")


def test_record_passes_output_and_status_through(tmp_path, decode):
    plain = subprocess.run(decode, capture_output=True, text=True, check=True)
    script = ["sh", "-c", '"$@"; exit 7', "--", *decode]
    out = tmp_path / "run.ggtrace"
    done = subprocess.run(
        [*GGNB, "record", "-o", out, "--", *script], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (7, plain.stdout)
    assert [trace[-1].name for trace in gg.Recording(out)] == ["result_output"] * 2


def test_print_takes_every_evaluation_on_request(cli):
    path = recordings.tiny("llama-dense").path
    _, out, err = cli("print", path, "result_output")
    assert out.count("sum =") == 1
    assert "evaluation 0 of 2" in err
    assert cli("print", path, "result_output", "--evaluation", "all")[1].count("sum =") == 2


def test_dot_goes_from_a_program_to_its_picture(cli, tmp_path, decode):
    needs.program("dot")
    status, out, _ = cli("dot", "--layers", "0", "-o", tmp_path / "a.svg", "--", *decode)
    assert (status, out) == (0, "")
    picture = (tmp_path / "a.svg").read_text().replace("&#45;", "-")
    assert "Qcur-0" in picture
    assert "Qcur-1" not in picture


def test_diagnose_names_the_root_cause_first(cli):
    needs.module("transformers")
    wrong = ("--override-kv", "llama.rope.freq_base=float:10000")
    command = recordings.completion_command(models.smollm2_gguf("Q8_0"), flags=wrong)
    status, out, _ = cli("diagnose", "--json", "--hf", models.hub_folder(), "--", *command)
    (finding,) = json.loads(out)["findings"]
    assert (status, finding["node"], finding["op"]) == (1, "Qcur-0", "ROPE")
    assert "llama.rope.freq_base=float:100000" in finding["fix"]


def test_a_closed_pipe_ends_print_quietly():
    command = [*GGNB, "print", recordings.smollm2().path, "--evaluation", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_demo_copies_the_course_and_keeps_the_users_edits(cli, tmp_path, monkeypatch):
    needs.module("jupyterlab")
    started = []
    monkeypatch.setattr(os, "execv", lambda _, words: started.extend(words))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "course.py").write_text("mine")
    cli("demo", "--dir", tmp_path, "--", "--no-browser")
    assert (tmp_path / "course.py").read_text() == "mine"
    assert (tmp_path / "01-tour.ipynb").exists()
    assert started[1:4] == ["-m", "jupyterlab", "--LabApp.default_url=/lab/tree/01-tour.ipynb"]
    assert started[-1] == "--no-browser"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.txt", {}, "must end in one of .ggtrace"),
        ("a.npz", {"layers": 0}, "no option 'layers'"),
        ("missing/a.ggtrace", {}, "missing"),
    ],
)
def test_save_refuses_what_it_cannot_write(tmp_path, name, options, message):
    with pytest.raises(gg.Error, match=message):
        gg.save(gg.run(ops.tensor([1.0])), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
