"""ggnb is built in other ways than its developers' own, and must pass the fast tests."""

import os
import re
import sys
import tomllib

import pytest

from support import needs
from support.installing import do_the_main_job, new_python, run

pytestmark = [pytest.mark.exhaustive, pytest.mark.xdist_group("install")]

PYPROJECT = tomllib.loads((needs.ROOT / "pyproject.toml").read_text("utf-8"))
TOOLS = ("hypothesis", "pytest", "pytest-xdist")


def oldest(*requirements):
    """The first version that each allows."""
    assert all(re.fullmatch(r"[\w-]+>=[\d.]+", requirement) for requirement in requirements)
    return [requirement.replace(">=", "==") for requirement in requirements]


def pip(python, *arguments, **variables):
    run(python, "-m", "pip", "install", *arguments, cwd=needs.ROOT, env=os.environ | variables)


def pass_the_fast_tests(python, folder):
    do_the_main_job(python, folder)
    elsewhere = {name: value for name, value in os.environ.items() if name != "CI"}
    command = [python.with_name("pytest"), "--fast", "-q", "-p", "no:cacheprovider"]
    summary = run(*command, needs.ROOT / "tests", cwd=folder, env=elsewhere).splitlines()[-1]
    assert int(re.search(r"(\d+) passed", summary)[1]) > 1000


def test_with_clang_on_the_newest_python(tmp_path):
    compiler, conda = needs.program("clang++"), needs.program("micromamba", "mamba", "conda")
    channel = ["--override-channels", "-c", "conda-forge"]
    run(conda, "create", "-qy", "-p", tmp_path / "venv", *channel, "python", "pip", cwd=tmp_path)
    python = tmp_path / "venv" / "bin" / "python"
    pip(python, ".", f"-Cbuild-dir={tmp_path / 'build'}", *TOOLS, CXX=compiler)
    (found,) = tmp_path.glob("build/CMakeFiles/*/CMakeCXXCompiler.cmake")
    assert 'CMAKE_CXX_COMPILER_ID "Clang"' in found.read_text()
    pass_the_fast_tests(python, tmp_path)


def test_with_the_oldest_dependencies(tmp_path):
    assert sys.version_info[:2] == (3, 11), "the oldest have no wheels for later Pythons"
    python = new_python(tmp_path)
    pip(python, *oldest(*PYPROJECT["build-system"]["requires"]), "cmake==3.18.*", "ninja")
    pip(python, "--no-build-isolation", ".", *oldest(*PYPROJECT["project"]["dependencies"]), *TOOLS)
    pass_the_fast_tests(python, tmp_path)
