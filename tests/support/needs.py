"""What tests need from outside. A missing need skips the test, except in CI, where it fails.

Asking for a model, a program or a heavy package is also what makes a test slow: `--fast` leaves it
out at that point. So ask before doing any work.
"""

import importlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
CACHE = Path(os.environ.get("GGNB_TEST_CACHE", Path.home() / ".cache" / "ggnb-tests"))

# These take seconds to import, or start a kernel, a browser or a build.
_HEAVY = {"build", "jupyterlab", "nbclient", "nbval", "playwright", "torch", "transformers"}
_HEAVY |= {"marimo", "selenium", "voila"}
# Where a program's Debian package has another name.
_DEBIAN = {
    "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu",
    "c++": "g++",
    "clang++": "clang",
    "dot": "graphviz",
    **dict.fromkeys(["qemu-aarch64", "qemu-x86_64"], "qemu-user"),
    "setarch": "util-linux",
    **dict.fromkeys(["as", "ld", "nm", "readelf"], "binutils"),
}

fast = False  # set by --fast


def slow():
    if fast:
        _skip("a run without --fast", "scripts/test")


def missing(what, remedy):
    if os.environ.get("CI"):
        pytest.fail(f"needs {what}: {remedy}", pytrace=False)
    _skip(what, remedy)


def _skip(what, remedy):
    pytest.skip(f"needs {what}: {remedy}", allow_module_level=True)


def module(name):
    package = name.partition(".")[0]
    if package in _HEAVY:
        slow()
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing(f"the Python package {package} ({error})", "scripts/test installs it")


def program(name, *alternatives):
    """The first of these that is on PATH."""
    slow()
    for candidate in (name, *alternatives):
        if path := shutil.which(candidate):
            return path
    missing(name, f"apt install {_DEBIAN.get(name, name)}")


def simde():
    """SIMDe's headers, which spell x86's intrinsics in portable code."""
    command = [program("g++"), "-E", "-x", "c++", "-include", "simde/simde-common.h", os.devnull]
    if subprocess.run(command, capture_output=True).returncode:
        missing("SIMDe", "apt install libsimde-dev")


def llama_program(name, release="b9222"):
    """A program from conda-forge's build of a llama.cpp release."""
    slow()
    path = CACHE / release / "bin" / name
    if not path.exists():
        missing("llama.cpp's programs", "install micromamba or conda; scripts/test fetches them")
    return str(path)


def whisper_program():
    """whisper-cli, from conda-forge's build of whisper.cpp."""
    slow()
    path = CACHE / "whisper-1.8.3" / "bin" / "whisper-cli"
    if not path.exists():
        missing("whisper.cpp", "install micromamba or conda; scripts/test fetches it")
    return str(path)


def firefox():
    """Firefox and its geckodriver, from conda-forge."""
    slow()
    paths = [CACHE / "firefox" / "bin" / name for name in ("FirefoxApp/firefox", "geckodriver")]
    if not all(path.exists() for path in paths):
        missing("Firefox", "install micromamba or conda; scripts/test fetches it")
    return [str(path) for path in paths]


def quantiser(type):
    """ggml's quantiser, which for some types first builds search tables for many seconds."""
    if type.startswith(("iq1", "iq2")):
        slow()


def sample(name):
    return DATA / "samples" / name


def software_vulkan():
    """The variables that run ggml's Vulkan backend on Mesa's software driver."""
    drivers = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not drivers:
        missing("a software Vulkan driver", "apt install mesa-vulkan-drivers")
    return {"GGML_VK_VISIBLE_DEVICES": "0", "VK_ICD_FILENAMES": str(drivers[0])}
