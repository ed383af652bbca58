"""Recordings of real llama.cpp, each made once in a test run. Treat their files as read-only."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import ggnb as gg
from support import models, needs


def completion_command(model, prompt=models.PROMPT, *, release="b9222", flags=()):
    """Evaluates a warm-up and then the prompt, and prints the likeliest next token."""
    program = needs.llama_program(
        "llama-cli" if release == "b6191" else "llama-completion", release
    )
    fixed = ["-no-cnv", "-n", "1", "-c", "256", "-t", "1", "--temp", "0", "--seed", "1"]
    return [program, "-m", str(model), "-p", prompt, *fixed, *flags]


def shifting_command(model, tokens, context):
    """Generates more tokens than fit. b9222 would round the context up to 256."""
    flags = ["-n", str(tokens), "-c", str(context), "--ignore-eos"]
    return completion_command(model, release="b6191", flags=flags)


@functools.cache
def smollm2(kind="Q8_0", prompt=models.PROMPT, release="b9222", flags=()):
    """SmolLM2 on `prompt`. `.first()` is the prompt's evaluation."""
    model = models.smollm2_gguf(kind)
    return _record(completion_command(model, prompt, release=release, flags=flags), "smollm2")


@functools.cache
def tiny(name, flash_attention=True):
    """A tiny model in llama-cpp-python: five tokens, and then one."""
    model = models.tiny_models(name)[name]
    return _record(models.decode_command(model, flash_attention=flash_attention), name)


def _record(command, name):
    recording = gg.record(command, out=Path(tempfile.mkdtemp(dir=folder()), f"{name}.ggtrace"))
    assert recording.returncode == 0, recording.stderr
    return recording


@functools.cache
def folder():
    folder = tempfile.mkdtemp(prefix="ggnb-recordings-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
