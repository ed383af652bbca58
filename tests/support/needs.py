"""What tests need from outside. A missing need skips the test, except in CI, where it fails."""

import importlib
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("GGNB_TEST_CACHE", Path.home() / ".cache" / "ggnb-tests"))


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing(f"needs the Python package {name}: {error}")


def program(*names):
    """The first of `names` that is on PATH."""
    return next(filter(None, map(shutil.which, names)), None) or missing(f"needs {names[0]}")


def llama_program(name, release="b9222"):
    """A program from conda-forge's build of a llama.cpp release, which `.ci/run` installs."""
    path = CACHE / release / "bin" / name
    return str(path) if path.exists() else missing(f"needs llama.cpp {release}'s {name}")


def shared(relative):
    path = ROOT.parent / "shared" / relative
    return path if path.exists() else missing(f"needs ../shared/{relative}")
