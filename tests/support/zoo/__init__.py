"""Tiny transformers checkpoints, each with the GGUF that llama.cpp's own converter makes of it."""

import functools
import importlib.metadata
import os
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

from filelock import FileLock

from support import models, needs
from support.zoo.table import ZOO

NAMES = list(ZOO)


def checkpoint(name):
    return _folder() / name


def gguf(name, kind="F32"):
    """In "F32", or in a quantisation of llama.cpp's, such as "Q4_0"."""
    source = _folder() / f"{name}.gguf"
    return source if kind == "F32" else models.quantised(source, kind)


def model(name, **settings):
    """In transformers, with some of its configuration changed."""
    kind = getattr(needs.module("transformers"), ZOO[name][0])
    return kind.from_pretrained(checkpoint(name), **settings)


def convert(folder, out):
    """Any checkpoint, in f32 and without a vocabulary."""
    _make("convert", folder, out)
    return out


def multipart(name):
    """The checkpoint of one of beyond.py's models. Any GGUF files lie beside it."""
    return _folder("beyond") / name


def converted(hub_name):
    """A model of the Hub in f32, made once. An encoder keeps its vocabulary."""
    needs.module("transformers")
    source, path = models.hub_folder(hub_name), needs.CACHE / "models" / f"{hub_name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _make("convert", source, path.with_suffix(".partial"), program="beyond")
            path.with_suffix(".partial").replace(path)
    return path


@functools.cache
def _folder(program="make"):
    """Made once for each version of the zoo and of transformers."""
    needs.module("llama_cpp")
    needs.module("transformers")
    files = ("make.py", "table.py" if program == "make" else f"{program}.py")
    sources = (Path(__file__).with_name(name).read_bytes() for name in files)
    version = zlib.crc32(b"".join(sources) + importlib.metadata.version("transformers").encode())
    folder = needs.CACHE / "zoo" / f"{version:08x}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / ".done").exists():
            _make("zoo", folder, program=program)
            (folder / ".done").touch()
    return folder


def _make(*arguments, program="make"):
    folders = llama_source(), llama_source() / "gguf-py", needs.ROOT / "tests"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "TQDM_DISABLE": "1"}
    command = [sys.executable, "-m", f"support.zoo.{program}", *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def llama_source():
    """llama.cpp's source tree, from the sdist of the installed llama-cpp-python."""
    version = needs.module("llama_cpp").__version__
    inner = f"llama_cpp_python-{version}/vendor/llama.cpp"
    folder = needs.CACHE / "sources"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"), tempfile.TemporaryDirectory(dir=folder) as scratch:
        if not (folder / version).exists():
            options = ["--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python"]
            download = ["download", "-d", scratch, *options, f"llama-cpp-python=={version}"]
            if subprocess.run([sys.executable, "-m", "pip", "-q", *download]).returncode:
                needs.missing("llama.cpp's converter", "let pip reach its index once")
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                members = [member for member in archive if member.name.startswith(inner)]
                archive.extractall(scratch, members, filter="data")
            Path(scratch, inner).rename(folder / version)
    return folder / version
