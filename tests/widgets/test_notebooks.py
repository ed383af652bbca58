"""The IPython extension, and notebooks that are saved and run again under nbval."""

import subprocess
import sys

import pytest

import ggnb as gg
from ggnb._widgets.saving import MARK, drop_live_views
from support import models, needs, recordings

VIEW = "application/vnd.jupyter.widget-view+json"
CELLS = [
    "%load_ext ggnb\nimport numpy as np, ipywidgets, ggnb as gg\nfrom ggnb import ops",
    "x = ops.tensor(np.load('x.npy'), name='x')\ngraph = gg.Graph(ops.silu(x).named('y'))\ngraph",
    "trace = gg.run(graph)\ntrace",
    "trace['y']",
    "%ggnb check trace",
    "ipywidgets.VBox([ipywidgets.IntSlider(), gg.show(trace, select='y')])",
    "%ggnb --help",
    "%unload_ext ggnb\ntrace",
]


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kind = needs.module("IPython.core.interactiveshell").InteractiveShell
    config = needs.module("traitlets.config").Config({"HistoryManager": {"enabled": False}})
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    shell = kind(config=config)
    shell.run_line_magic("load_ext", "ggnb")
    return shell


def test_magics_give_their_results(shell):
    command = recordings.completion_command(models.smollm2_gguf("Q8_0"))
    shell.user_ns["out"] = "a run.ggtrace"
    line = " ".join(f"'{word}'" for word in command)
    recording = shell.run_line_magic("ggnb", f"record -o $out --keep l_out-0 -- {line}")
    assert recording.path.name == "a run.ggtrace"
    assert shell.run_line_magic("ggnb", "load $out --evaluation 0").evaluation == 0
    shell.user_ns["rec"] = recording
    assert shell.run_line_magic("ggnb", 'check rec.first()["l_out-0"]').ok
    view = shell.run_line_magic("ggnb", "show a run.ggtrace --select l_out-0 --colour headroom")
    assert (view.selection.shape, view.colour) == ((5, 576), "headroom")


@pytest.mark.parametrize(
    ("line", "program", "options"),
    [
        ("-- true -x", ["true", "-x"], {"keep": None, "wait": True, "output": "capture"}),
        ("--no-wait true --keep x -- y", ["true", "--keep", "x", "--", "y"], {"wait": False}),
        ("--keep a --keep b true -x", ["true", "-x"], {"keep": ["a", "b"]}),
        ("--keep a sh -c x -- y", ["sh", "-c", "x", "--", "y"], {"keep": ["a"]}),
        ("--keep a-0 b-0 -- true", ["true"], {"keep": ["a-0", "b-0"]}),
        ("--layers 0 2-3 --evaluations 2 -- true", ["true"], {"layers": [0, 2, 3]}),
        ("--evaluations 3-4 -- true", ["true"], {"evaluations": [3, 4]}),
    ],
)
def test_the_record_magic_takes_either_spelling(shell, monkeypatch, line, program, options):
    monkeypatch.setattr(gg, "record", lambda command, **given: (command, given))
    command, given = shell.run_line_magic("ggnb", f"record {line}")
    assert (command, {name: given[name] for name in options}) == (program, options)


def test_the_magic_has_the_command_lines_commands_and_its_guard(shell, capsys):
    shell.user_ns["path"] = "a.ggtrace"
    gg.save(gg.run(gg.ops.sqr(gg.ops.tensor([1e30])).named("y")), "a.ggtrace")
    assert shell.run_line_magic("ggnb", "audit path --evaluation 0").checked == 1
    assert shell.run_line_magic("ggnb", "compare $path $path").checked
    assert shell.run_line_magic("ggnb", "check path --reproduce b.ggtrace").findings[0].node == "y"
    assert shell.run_line_magic("ggnb", "load -- b.ggtrace")[0].name == "y"
    assert capsys.readouterr().out == ""
    for line in ("check path --reproduce a.ggtrace", "html b.ggtrace -o $path"):
        with pytest.raises(gg.Error, match=r"a\.ggtrace .*Choose another path"):
            shell.run_line_magic("ggnb", line)


@pytest.mark.parametrize("line", ["", "help", "--help", "record -h", "show --help"])
def test_magics_have_help(shell, capsys, line):
    assert shell.run_line_magic("ggnb", line) is None
    assert capsys.readouterr().out.startswith("usage: %ggnb")


@pytest.mark.parametrize("line", ["lode x", "load", "show missing.gguf", "load 'open"])
def test_a_wrong_magic_is_a_usage_error(shell, line):
    with pytest.raises(needs.module("IPython.core.error").UsageError):
        shell.run_line_magic("ggnb", line)


def test_a_missing_file_is_named(shell):
    with pytest.raises(gg.Error, match=r"missing\.gguf"):
        shell.run_line_magic("ggnb", "load missing.gguf")


def test_unloading_removes_the_magic(shell):
    shell.run_line_magic("unload_ext", "ggnb")
    assert shell.find_line_magic("ggnb") is None


def test_nbval_passes_elsewhere_and_fails_when_a_tensor_changes(tmp_path):
    np, nbformat, nbclient = map(needs.module, ("numpy", "nbformat", "nbclient"))
    needs.module("nbval")
    here, elsewhere = tmp_path / "here", tmp_path / "elsewhere"
    array = np.random.default_rng(0).normal(size=(20, 30))
    for folder in (here, elsewhere):
        folder.mkdir()
        np.save(folder / "x.npy", array)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in CELLS])
    nbclient.execute(notebook, cwd=here, timeout=300, store_widget_state=False)
    kinds = [set(cell.outputs[0].data) for cell in notebook.cells[1:5] + notebook.cells[-1:]]
    assert kinds == [*[{"text/plain", "image/png", VIEW}] * 4, {"text/plain"}]
    nbformat.write(notebook, here / "a.ipynb")
    drop_live_views(notebook)
    assert VIEW not in nbformat.writes(notebook)
    nbformat.write(notebook, elsewhere / "a.ipynb")

    def nbval(folder):
        command = [sys.executable, "-m", "pytest", "--nbval", "-q", "a.ipynb"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout

    assert f"{len(CELLS)} passed" in nbval(here)
    assert f"{len(CELLS)} passed" in nbval(elsewhere)
    array[10, 15] += 0.5  # behind the ellipses
    np.save(elsewhere / "x.npy", array)
    assert "FAILED a.ipynb::Cell 3" in nbval(elsewhere)


def test_other_libraries_views_and_views_with_state_are_left_alone():
    def notebook(metadata, state):
        outputs = [{"data": {VIEW: {"model_id": "m"}}, "metadata": dict(metadata)}]
        widgets = {"application/vnd.jupyter.widget-state+json": {"state": state}}
        cells = [{"cell_type": "code", "source": "import ggnb", "outputs": outputs}]
        return {"cells": cells, "metadata": {"widgets": widgets}}

    for arguments in (({}, {}), (MARK, {"m": {}})):
        saved = notebook(*arguments)
        drop_live_views(saved)
        assert saved == notebook(*arguments)
