"""Recordings that the tests of the views share, each made once."""

import functools
import tempfile
from pathlib import Path

import ggnb as gg
from support import recordings, runs, zoo
from support.zoo import editing, runs as zoo_runs


def _folder():
    return Path(tempfile.mkdtemp(dir=recordings.folder()))


def recorded(command):
    run = gg.record(command, out=_folder() / "run.ggtrace")
    assert run.returncode == 0, run.stderr
    return run


@functools.cache
def small(*flags, prompt=runs.LONG):
    """The small llama on a prompt, and three evaluations more."""
    return recorded(runs.completion("--no-warmup", *flags, prompt=prompt))


@functools.cache
def in_zoo(name, flash_attention=True):
    return zoo_runs.recorded(zoo.gguf(name), _folder(), flash_attention=flash_attention)


@functools.cache
def misrouted():
    """qwen3_moe, whose router in layer 1 prefers the experts that it should avoid."""
    edit, folder = editing.tensor("blk.1.ffn_gate_inp.weight", lambda values: -values), _folder()
    return zoo_runs.recorded(zoo_runs.edited("qwen3_moe", folder, edit), folder)
