"""Real builds of ggml to run graphs on, faults to plant in them, and the C++ reproducers."""

import functools
import os
import subprocess
from pathlib import Path

import numpy as np

import ggnb as gg
from ggnb import ops
from support import models, needs, programs, recordings


def normal(*ne, type=None, name=""):
    """A leaf whose values follow from its shape and name."""
    values = np.random.default_rng([*ne, *name.encode()]).standard_normal(ne[::-1])
    return ops.tensor(values, type=type, name=name)


def block():
    """A transformer's feed-forward block, with its norm and its residual."""
    x = ops.add(normal(128, 5, name="x"), normal(128, 5)).named("residual")
    normed = ops.rms_norm(x, eps=1e-5).named("norm") * normal(128, name="gain")
    up = ops.mul_mat(normal(128, 64, type="q8_0"), normed).named("up")
    return x + ops.mul_mat(normal(32, 128, type="q8_0"), ops.swiglu(up).named("glu"))


def library(release="b9222"):
    return programs.ggml_folders(release)[1]


def on_ggml(graph, inputs=None, release="b9222", **options):
    return gg.run(graph, inputs, backend="ggml", library=library(release), **options)


@functools.cache
def _faults():
    source, out = needs.ROOT / "tests/kernels/replayed.c", Path(recordings.folder(), "replayed.so")
    include = programs.ggml_folders("b9222")[0]
    return programs.compiled(source, out, "-shared", "-fPIC", f"-I{include}")


def fault(name):
    """The environment that plants one of tests/kernels/replayed.c's in b9222."""
    return {"LD_PRELOAD": _faults(), "FAULT": name}


def plant(monkeypatch, name):
    for variable, value in fault(name).items():
        monkeypatch.setenv(variable, value)


@functools.cache
def small_llama(release="b9222"):
    """A healthy recording of a prompt and one more token, with flash attention."""
    flags = ("-n", "2", "-fa", "on") if release == "b9222" else ("-n", "2", "-fa")
    command = recordings.completion_command(
        models.small_llama("Q8_0"), release=release, flags=flags
    )
    return gg.record(command, out=Path(recordings.folder(), f"replayed-{release}.ggtrace"))


def built(source, release="b9222"):
    """The program, compiled as its own header says."""
    include, lib = programs.ggml_folders(release)
    needs.program("c++")
    (line,) = (line for line in source.read_text().splitlines() if line.startswith("//   c++ "))
    # conda-forge's libraries need a newer libstdc++ than the compiler has; they find it themselves.
    command = f"{line[2:]} -Wall -Wextra -Werror -Wl,--allow-shlib-undefined"
    env = _healthy() | {"INCLUDE": str(include), "LIB": str(lib)}
    subprocess.run(command, shell=True, cwd=source.parent, env=env, check=True)
    return source.with_name("bug").rename(source.with_name(f"bug-{release}"))


def status(program, env=None, *arguments):
    env = _healthy() | {"GGML_NO_BACKTRACE": "1"} | (env or {})
    return subprocess.run([program, *arguments], env=env, timeout=120, check=False).returncode


def _healthy():
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
