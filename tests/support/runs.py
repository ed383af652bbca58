"""Runs of llama.cpp's programs on the small llama, healthy or with a fault of run/faults/."""

import contextlib
import functools
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import ggnb as gg
from support import models, needs, programs, recordings

LONG = models.PROMPT + " a big city in the north of"
OTHER = models.PROMPT + " a big city on the river"
SHIFTING = ("-n", "50", "-c", "32", "--ignore-eos", "--keep", "2")  # for b6191


def command(name, *flags, release="b9222", kind="F16"):
    model = str(models.small_llama(kind))
    return [needs.llama_program(name, release), "-m", model, "-t", "1", "--temp", "0", *flags]


def completion(*flags, prompt=models.PROMPT, release="b9222", kind="F16"):
    name = "llama-cli" if release == "b6191" else "llama-completion"
    fixed = ("-no-cnv", "-p", prompt, "-n", "4", "-c", "256")
    return command(name, *fixed, *flags, release=release, kind=kind)


def restoring(folder, *flags, prompt=OTHER, release="b6191"):
    """A run whose prompt shares its first eight tokens with a saved one."""
    flags = ("--prompt-cache", str(folder / "saved.bin"), *flags)
    subprocess.run(
        completion(*flags, prompt=LONG, release=release), check=True, capture_output=True
    )
    return completion(*flags, "--prompt-cache-ro", prompt=prompt, release=release)


def planted(fault, release="b9222", source="caches"):
    """The environment that plants it. source: a path, or a name in run/faults/."""
    return {"LD_PRELOAD": _library(source, release), "FAULT": fault} if fault else {}


def server_command(*flags):
    """A llama-server on a spare port of this machine, and that port."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    where = ("--host", "127.0.0.1", "--port", str(port), "-c", "512")
    return command("llama-server", *where, *flags), port


def client(port, is_running):
    """A function that posts to a server, once that is ready."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        for _ in range(1200):
            with contextlib.suppress(urllib.error.URLError):
                url = f"http://127.0.0.1:{port}/{path}"
                return json.load(opener.open(url, json.dumps(body).encode()))
            assert is_running(), "the server has ended"
            time.sleep(0.1)
        raise TimeoutError(path)

    return post


@contextlib.contextmanager
def server(out, *flags, fault=None):
    """Gives the recording of a llama-server, and a function that posts to it."""
    words, port = server_command(*flags)
    live = gg.record(words, out=out, wait=False, env=planted(fault))
    try:
        yield live, client(port, lambda: live.running)
    finally:
        live.stop()


@functools.cache
def _library(name, release):
    include, _ = programs.ggml_folders(release)
    source = name if isinstance(name, Path) else needs.ROOT / f"tests/run/faults/{name}.c"
    out = f"{recordings.folder()}/{source.parent.name}-{source.stem}-{release}.so"
    return programs.compiled(source, out, "-shared", "-fPIC", f"-I{include}", "-ldl")
