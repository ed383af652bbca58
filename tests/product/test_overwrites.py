"""No writer replaces an input, a file of another kind, or a recording in progress."""

import ast
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import ggnb as gg
from ggnb import ops
from ggnb._cli import main
from support import needs, programs

TESTS = Path(__file__).parents[1]
EARLIER = TESTS / "data/outputs-0.1"  # as release 0.1 wrote them; of the page, only its start
GGNB = [sys.executable, "-m", "ggnb"]
GGML_DUMP = """digraph G {
  newrank = true;
  "0x1" [ style = filled; fillcolor = pink; shape = record; label="<x>x (f32)|CONST 0 [2, 1]"; ]
}
"""


def faulty():
    return gg.run(ops.sqr(ops.tensor([1.0, 1e30], name="x")).named("squared"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder, with files that a user cares about."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("GGNB_UPDATE_SNAPSHOTS", raising=False)
    for name in ("a.ggtrace", "b.ggtrace", "a b.ggtrace"):
        gg.save(faulty(), name)
    Path("m.gguf").write_bytes(b"GGUF\x03" + bytes(27))
    Path("g.dot").write_text(GGML_DUMP)
    Path("mine.ipynb").write_text(json.dumps({"cells": [{"source": "# My notes"}]}))
    Path("mine.html").write_text("<!doctype html>\n<html>\n<title>Mine</title>")
    Path("mine.svg").write_text('<?xml version="1.0"?><svg><title>Mine</title></svg>')
    np.savez("mine.npz", x=np.ones(2))
    Path("hf").mkdir()
    Path("hf/config.json").write_text("{}")
    save_file({"v": np.ones(2), "w": np.zeros(2)}, "hf/model.safetensors")
    Path("soft.ggtrace").symlink_to("a.ggtrace")
    Path("hard.ggtrace").hardlink_to("a.ggtrace")
    return tmp_path


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    out = tmp_path_factory.mktemp("program") / "program"
    return programs.compiled(TESTS / "recording/program.c", out, release="1.0")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@contextlib.contextmanager
def refused(name):
    """The block fails with an error that names the file, and changes nothing."""
    before = contents()
    with pytest.raises(gg.Error, match=rf"{re.escape(name)} .*Choose another path"):
        yield
    assert contents() == before


RAN = ["sh", "-c", "echo > ran"]


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("html m.gguf -o m.gguf", "m.gguf"),
        ("html a.ggtrace -o b.ggtrace", "b.ggtrace"),
        ("html a.ggtrace -o mine.html", "mine.html"),
        ("html a.ggtrace --weights m.gguf -o m.gguf", "m.gguf"),
        ("html hf -o hf/config.json", "config.json"),
        ("dot g.dot -o ./g.dot", "g.dot"),
        ("dot a.ggtrace -o g.dot", "g.dot"),
        ("dot a.ggtrace -o mine.svg", "mine.svg"),
        (["dot", "-o", "g.dot", "--", *RAN], "g.dot"),
        (["record", "-o", "m.gguf", "--", "sh", "-c", "echo > ran; true -m m.gguf"], "m.gguf"),
        (["record", "-o", "m.gguf", "--", *RAN], "m.gguf"),
        (["record", "-o", "new.gguf", "--", "sh", "-c", "cp m.gguf new.gguf"], "new.gguf"),
        (["diagnose", "-o", "m.gguf", "--", *RAN], "m.gguf"),
        (["diagnose", "-o", "c.ggtrace", "--reproduce", "./c.ggtrace", "--", *RAN], "c.ggtrace"),
        (["diagnose", "--reproduce", "mine.ggtrace", "--", *RAN], "mine.ipynb"),
        (["diagnose", "--reproduce", "a.ggtrace", "--", *RAN, "a.ggtrace"], "a.ggtrace"),
        ("check a.ggtrace --reproduce a.ggtrace", "a.ggtrace"),
        ("check a.ggtrace --reproduce hf/../a.ggtrace", "a.ggtrace"),
        ("check ~/a.ggtrace --reproduce a.ggtrace", "a.ggtrace"),
        ("check a.ggtrace --reproduce soft.ggtrace", "soft.ggtrace"),
        ("audit soft.ggtrace --reproduce hard.ggtrace", "hard.ggtrace"),
        ("check a.ggtrace --reproduce mine.ggtrace", "mine.ipynb"),
        ("compare a.ggtrace b.ggtrace --reproduce b.ggtrace", "b.ggtrace"),
        ("compare a.ggtrace --hf hf --reproduce hf/model.safetensors", "model.safetensors"),
    ],
    ids=str,
)
def test_a_command_refuses_before_it_does_anything(words, name, capfd):
    before = contents()
    status = main(words.split() if isinstance(words, str) else words)
    out, err = capfd.readouterr()
    assert (status, out, contents()) == (2, "", before)
    assert re.fullmatch(rf"ggnb: \S*{re.escape(name)} .*Choose another path.\n", err)


@pytest.mark.parametrize(
    ("command", "cwd", "name"),
    [
        (["true", "a.ggtrace"], None, "a.ggtrace"),
        (["true", "--model=a b.ggtrace"], None, "a b.ggtrace"),
        (["true", "../a.ggtrace"], "hf", "a.ggtrace"),
        (["true", "soft.ggtrace"], None, "hard.ggtrace"),
        (["sh", "-c", "true<~/a.ggtrace; true"], None, "a.ggtrace"),
        (["sh", "-c", "true --model='a b.ggtrace' -n 1"], None, "a b.ggtrace"),
    ],
    ids=str,
)
def test_a_recording_does_not_replace_a_file_of_its_command(command, cwd, name):
    with refused(name):
        gg.record(command, out=name, cwd=cwd)


SUFFIXES = [".ggtrace", ".npy", ".npz", ".safetensors", ".dot", ".svg", ".png", ".html"]


def save(name):
    if name.endswith((".svg", ".png")):
        needs.program("dot")
    gg.save(faulty()["squared"] if name.endswith(".npy") else faulty(), name)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_save_replaces_only_an_empty_file_or_its_own_kind(suffix):
    (path := Path(f"out{suffix}")).touch()
    save(path.name)
    first = path.stat().st_ino
    save(path.name)
    assert path.stat().st_ino != first
    for other in set(SUFFIXES) - {suffix}:
        shutil.copy(path, f"copy{other}")
        with refused(f"copy{other}"):
            save(f"copy{other}")
    for content in (Path("m.gguf").read_bytes(), b"notes\n", b"PK\x05\x06" + bytes(18)):
        path.write_bytes(content)
        with refused(path.name):
            save(path.name)


@pytest.mark.parametrize("name", ["mine.html", "mine.svg", "g.dot", "hf/model.safetensors"])
def test_save_keeps_what_another_program_wrote_in_the_same_format(name):
    with refused(name):
        save(name)


def test_save_replaces_formats_in_which_every_program_writes_alike():
    np.save("mine.npy", np.ones(3))
    Image.new("RGB", (1, 1)).save("mine.png")
    before = contents()
    for name in ("mine.npy", "mine.npz", "mine.png"):
        save(name)
        assert Path(name).read_bytes() != before[Path(name)]


@pytest.mark.parametrize("name", ["a.ggtrace", "mine.npz", "hf/model.safetensors", "pin.npz"])
def test_save_writes_back_to_the_file_that_was_loaded(name):
    gg.assert_snapshot(faulty(), "pin.npz", update=True)
    loaded, inode = gg.load(name), Path(name).stat().st_ino
    gg.save(loaded, name)
    assert Path(name).stat().st_ino != inode
    for now, then in zip(gg.load(name), loaded, strict=True):
        assert (now.name, now.numpy().tolist()) == (then.name, then.numpy().tolist())


def test_a_model_is_saved_back_with_changes_but_not_in_part():
    model = gg.load(name := "hf/model.safetensors")
    with refused(name):
        gg.save(model["v"], name)
    gg.save({"v": model["v"], "w": gg.run(ops.tensor([7.0]))[0]}, name)
    assert load_file(name)["w"].tolist() == [7]


@pytest.mark.parametrize("name", ["m.gguf", "a.ggtrace", "mine.npz"])
def test_a_snapshot_replaces_only_a_snapshot(name, monkeypatch):
    with refused(name):
        gg.assert_snapshot(faulty(), name, update=True)
    monkeypatch.setenv("GGNB_UPDATE_SNAPSHOTS", "1")
    with refused(name):
        gg.assert_snapshot(faulty(), name)
    for _ in range(2):
        gg.assert_snapshot(faulty(), "pin.npz")
    with refused("pin.npz"):
        save("pin.npz")


def test_a_finding_is_saved_whole_or_not_at_all():
    (finding,) = gg.check("a.ggtrace").findings
    shutil.copy("m.gguf", "model.ggtrace")
    for name, culprit in ("a", "a.ggtrace"), ("mine", "mine.ipynb"), ("model", "model.ggtrace"):
        with refused(culprit):
            gg.save(finding, f"{name}.ggtrace")


def test_a_reproductions_notebook_is_ours_until_a_cell_is_added():
    nbformat = needs.module("nbformat")
    (finding,) = gg.check("a.ggtrace").findings
    gg.save(finding, "bug.ggtrace")
    notebook = nbformat.read("bug.ipynb", 4)
    nbformat.write(notebook, "bug.ipynb")  # as Jupyter saves it
    gg.save(finding, "bug.ggtrace")
    notebook.cells.append(nbformat.v4.new_code_cell("my_own_work()"))
    nbformat.write(notebook, "bug.ipynb")
    with refused("bug.ipynb"):
        gg.save(finding, "bug.ggtrace")


def test_what_an_earlier_release_wrote_is_an_earlier_output():
    shutil.copytree(EARLIER, ".", dirs_exist_ok=True)
    Path("bug.ipynb.json").rename("bug.ipynb")
    shutil.copy(TESTS / "data/recorded-v1.ggtrace", "bug.ggtrace")
    names = [path.name for path in EARLIER.glob("out.*")]
    before = {name: Path(name).stat().st_ino for name in (*names, "snapshot.npz", "bug.ipynb")}
    for name in names:
        save(name)
    gg.assert_snapshot(faulty(), "snapshot.npz", update=True)
    assert main(["check", "a.ggtrace", "--reproduce", "bug.ggtrace"]) == 1
    assert all(Path(name).stat().st_ino != inode for name, inode in before.items())


def test_a_page_goes_to_a_pipe_or_a_redirected_stdout():
    command = [*GGNB, "html", "a.ggtrace", "-o", "/dev/stdout"]
    piped = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    with open("page", "wb") as file:
        subprocess.run(command, stdout=file, check=True)
    assert piped.startswith(b"<!doctype html>")
    assert Path("page").read_bytes() == piped


@pytest.mark.parametrize("started", [False, True], ids=["before its first graph", "after it"])
def test_a_path_that_is_being_recorded_is_refused_to_everyone(program, started):
    os.mkfifo("gate")
    Path("link.ggtrace").symlink_to("run.ggtrace")
    before = set(contents())
    steps = ['"$0" loop 2', "cat gate"] if started else ["cat gate", '"$0" loop 2']
    first = gg.record(["sh", "-c", "; ".join(steps), program], out="run.ggtrace", wait=False)
    with open("gate", "w"):  # returns once the script has come to `cat`, which then waits
        for name in ("run.ggtrace", "link.ggtrace"):
            with refused(name):
                gg.record([program, "loop", "1"], out=name, wait=False)
            with refused(name):
                save(name)
        other = subprocess.run([*GGNB, "record", "--", program, "loop", "1"], capture_output=True)
        assert (other.returncode, other.stdout) == (2, b"")
    assert len(first.wait()) == len(gg.Recording("run.ggtrace")) == 2
    assert len(gg.record([program, "loop", "3"], out="run.ggtrace")) == 3
    assert set(contents()) - before == {Path("run.ggtrace"), Path("link.ggtrace")}


def test_a_killed_recording_does_not_block_its_path(program):
    os.mkfifo("gate")
    before = set(contents())
    command = [*GGNB, "record", "--", "sh", "-c", '"$0" loop 2; cat gate', program]
    with subprocess.Popen(command) as killed, open("gate", "w"):
        killed.kill()
        assert killed.wait() == -signal.SIGKILL
        assert len(gg.record([program, "loop", "3"], out="run.ggtrace")) == 3
    assert set(contents()) - before == {Path("run.ggtrace")}


WRITES = re.compile(
    r"\.(write_text|write_bytes|tofile|touch|rename|unlink|symlink_to|hardlink_to|truncate)\("
    r"|\b(os\.(replace|remove|link)|shutil\.(copy\w*|move|rmtree)|np\.save\w*|save_file)\("
    r"|\b(open|ZipFile)\(.*('[rbt]*[wax+][bt+]*'|O_WRONLY|O_RDWR)"
    r"|\.replace\([^,]*\)$|(?<!gg)\.save\("
)
# These write to what the guard gave them, to memory, or to a temporary folder.
HARMLESS = {
    "_base/signatures.py": ["p.replace(annotation="],
    "_capture/follow.py": ["rmtree(self._folder", "self.recording.path.open('r+b')"],
    "_capture/ggml/child/serving.py": ["open(replies"],
    "_capture/ggml/process.py": ["os.open(pipes[0]"],
    "_capture/launch.py": ["symlink_to(path)"],
    "_capture/pace.py": ["path.open('xb'", "self.path.unlink(", "mark.unlink("],
    "_capture/take.py": ["draft.path.replace(", "file.truncate("],
    "_cli/__init__.py": ["os.devnull"],
    "_core/spool.py": ["open(self._descriptor", "file.truncate(size)"],
    "_diagnose/snapshot.py": ["savez_compressed(file"],
    "_formats/arrays.py": ["ZipFile(file", "archive.open("],
    "_formats/ggtrace/space.py": ["self._recording.path.open('r+b')"],
    "_render/canvas.py": ["save(out"],
    "_widgets/session.py": ["self.replace(trace)"],
    "_widgets/widget.py": ["session.replace(trace)"],
}


def test_no_module_writes_a_file_except_through_the_guard():
    root, found = Path(gg.__file__).parent, set()
    for path in root.rglob("*.py"):
        name = path.relative_to(root).as_posix()
        calls = (node for node in ast.walk(ast.parse(path.read_bytes())) if type(node) is ast.Call)
        for call in filter(WRITES.search, map(ast.unparse, calls)):
            if not any(part in call for part in HARMLESS.get(name, ())):
                found.add((name, call))
    assert {name for name, _ in found if not name.startswith("_course/")} == {"_formats/guard.py"}
