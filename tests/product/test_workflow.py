"""A contributor's loop: what is rebuilt after an edit, and what a test run says that it skipped."""

import os
import shutil
import subprocess
import sys

import pytest

from support import needs


def run(*command, cwd, **variables):
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def edit(path):
    with path.open("a") as file:
        file.write("\n")


def taken(log):
    """The lines that the stand-in for a tool has logged since the last call."""
    log.touch()
    lines = log.read_text().splitlines()
    log.unlink()
    return lines


@pytest.fixture
def checkout(tmp_path):
    needs.program("bash")
    folder = tmp_path / "checkout"
    built = shutil.ignore_patterns("node_modules", "__pycache__")
    for name in ("ggnb", "js", "native", "notebooks", "scripts"):
        shutil.copytree(needs.ROOT / name, folder / name, ignore=built)
    for name in ("CMakeLists.txt", "pyproject.toml"):
        shutil.copy(needs.ROOT / name, folder)
    return folder


def test_pip_runs_only_when_the_install_is_out_of_date(checkout, tmp_path):
    log, venv = tmp_path / "log", tmp_path / "venv"
    python = f'[ "$1" = -m ] || exec "{sys.executable}" "$@"\necho "$*" >>"{log}"'
    script(venv / "bin" / "python", python)

    def installs(folder=checkout):
        command = "source scripts/install.sh; install_ggnb test"
        status, output = run("bash", "-euc", command, cwd=folder, VIRTUAL_ENV=venv)
        assert status == 0, output
        return ["ggnb" if "--editable" in line else "requirements" for line in taken(log)]

    assert installs() == ["requirements", "requirements", "ggnb"]
    edit(checkout / "ggnb" / "__init__.py")
    assert installs() == []
    for name in ("ggnb/new.py", "native/module.cpp", "js/src/app.ts", "pyproject.toml"):
        edit(checkout / name)
        assert installs() == ["ggnb"], name
    assert installs(shutil.copytree(checkout, tmp_path / "other")) == ["ggnb"]


def test_npm_installs_only_when_the_lock_file_changes(checkout, tmp_path):
    log, cmake = tmp_path / "log", needs.program("cmake")
    bundle = '[ "$1" = ci ] || { mkdir -p "$4"; touch "$4/widget.js"; }'
    npm = script(tmp_path / "npm", f'echo "$1" >>"{log}"\n{bundle}')
    pybind11 = f"-Dpybind11_DIR={needs.module('pybind11').get_cmake_dir()}"
    configure = ["-B", "build", f"-DNPM={npm}", f"-DPython_EXECUTABLE={sys.executable}", pybind11]

    def npm_commands():
        for arguments in (configure, ["--build", "build", "--target", "widgets"]):
            status, output = run(cmake, *arguments, cwd=checkout)
            assert status == 0, output
        return taken(log)

    assert npm_commands() == ["ci", "run"]
    assert npm_commands() == []
    edit(checkout / "js" / "src" / "app.ts")
    assert npm_commands() == ["run"]
    edit(checkout / "js" / "package-lock.json")
    assert npm_commands() == ["ci", "run"]


def test_the_lock_file_names_no_registry():
    assert '"resolved"' not in (needs.ROOT / "js" / "package-lock.json").read_text()


NEEDY = """
import pytest
from support import needs

@pytest.mark.parametrize("name", ["llama-cli", "llama-server"])
def test_a_program(name):
    needs.llama_program(name)

@pytest.mark.slow
def test_marked():
    pass

def test_plain():
    pass
"""
TO_FETCH = "needs llama.cpp's programs: install micromamba or conda; scripts/test fetches them"


@pytest.mark.parametrize(
    ("flags", "ci", "summary", "outcome"),
    [
        ([], "", [f"{TO_FETCH} (2 tests and 1 whole file)"], "2 passed, 3 skipped"),
        (
            ["--fast"],
            "",
            ["needs a run without --fast: scripts/test (3 tests and 1 whole file)"],
            "1 passed, 4 skipped",
        ),
        ([], "true", [], "2 failed, 2 passed, 1 error"),
    ],
    ids=["clone", "fast", "ci"],
)
def test_a_run_ends_with_what_it_skipped(tmp_path, flags, ci, summary, outcome):
    needs.slow()
    shutil.copy(needs.ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_needy.py").write_text(NEEDY)
    (tmp_path / "test_whole.py").write_text("from support import needs\nneeds.llama_program('a')")
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *flags]
    variables = {"PYTHONPATH": needs.ROOT / "tests", "GGNB_TEST_CACHE": tmp_path, "CI": ci}
    _, output = run(*command, "--tb=no", "--color=no", "-Wignore", cwd=tmp_path, **variables)
    lines = output.splitlines()
    assert [line for line in lines if line.startswith("needs")] == summary
    assert outcome in lines[-1]
