"""The course, as committed, under nbval with no configuration."""

import json
import shutil
import subprocess
import sys

import pytest

from support import models, needs

COURSE = needs.ROOT / "notebooks"
NOTEBOOKS = sorted(path.name for path in COURSE.glob("*.ipynb"))


def nbval(folder, name):
    needs.module("nbval")
    command = [sys.executable, "-m", "pytest", "--nbval", "-q", "-p", "no:cacheprovider", name]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def course(tmp_path):
    return shutil.copytree(COURSE, tmp_path / "course")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_passes(course, name):
    text = (course / name).read_text()
    if "SmolLM2" in text:
        models.hub_folder()
    if "import course" in text:
        models.smollm2_gguf("F16")
    if "from_transformers" in text:
        needs.module("transformers")
    done = nbval(course, name)
    assert done.returncode == 0, done.stdout[-6000:]


def test_fails_when_a_hidden_element_changes(course):
    path = course / "07-a-notebook-as-a-test.ipynb"
    notebook = json.loads(path.read_text())
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"][:2]
    cells[0]["source"] += [
        "\nout = trace['out'].numpy()\nout[2, 16] += 0.1\n",
        "trace = gg.run(trace.graph, patch={'out': out})",
    ]
    path.write_text(json.dumps(notebook | {"cells": cells}))
    assert "1 failed, 1 passed" in nbval(course, path.name).stdout


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_is_committed_with_its_outputs_and_no_dead_widget(name):
    text = (COURSE / name).read_text()
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert all(out["output_type"] != "error" for cell in cells for out in cell["outputs"])
    assert "image/png" in text
    assert "widget-view" not in text


def test_a_first_download_and_a_slow_job_leave_no_text_in_the_cell(tmp_path):
    nbformat, nbclient = needs.module("nbformat"), needs.module("nbclient")
    models.hub_folder()
    code = f"""
import os, time
os.environ["HF_HUB_CACHE"] = {str(tmp_path)!r}
from ggnb._core.progress import progress
from ggnb._formats.hub import download
download("hf://{models.SMOLLM2}/tokenizer.json")
for _ in progress(range(4), "Waiting"):
    time.sleep(0.5)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    outputs = nbclient.NotebookClient(notebook).execute().cells[0].outputs
    assert list(tmp_path.rglob("tokenizer.json"))
    assert outputs  # the bar was shown
    assert [output.get("data") for output in outputs] == [{}] * len(outputs)
