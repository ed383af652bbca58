"""Recording a program, and opening the file."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ggnb as gg
from benchmarks.harness import THREADS, Pair, job
from support import models, recordings

PROMPT = " ".join(["one two three four"] * 16)  # 64 tokens

_DECODE = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=4096, n_threads={0}, n_threads_batch={0}, verbose=False)
model.eval(range(100, 164))
"""


def completion(*flags: str) -> list[str]:
    flags = ("-t", str(THREADS), "-c", "4096", *flags)
    return recordings.completion_command(models.smollm2_gguf("Q8_0"), PROMPT, flags=flags)


def _recorded(command: list[str], mode: str = "full") -> Iterator[Pair]:
    """Both sides are whole runs of the program, from its start to its exit."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run.ggtrace")
        gg.record(command, out=out, mode=mode)
        yield Pair(
            lambda: gg.record(command, out=out, mode=mode),
            lambda: subprocess.run(command, capture_output=True, check=True),
            f"{out.stat().st_size / 1e6:.1f} MB",
        )


@job("record", "Record 64 tokens, every value", peer="plain llama-completion", target=1.6)
def record() -> Iterator[Pair]:
    yield from _recorded(completion())


@job("record-python", "The same in llama-cpp-python", peer="the plain program", target=1.6)
def record_python() -> Iterator[Pair]:
    model = models.smollm2_gguf("Q8_0")
    yield from _recorded([sys.executable, "-c", _DECODE.format(THREADS), str(model)])


@job(
    "record-flight",
    "Flight-record 64 tokens and generate 32",
    peer="plain llama-completion",
    target=None,
    rounds=5,
)
def record_flight() -> Iterator[Pair]:
    yield from _recorded(completion("-n", "32", "--ignore-eos"), "flight")


@job(
    "open-recording",
    "Open a recording of 200 evaluations and read the last logits",
    peer="the same with 2 evaluations",
    target=None,
)
def open_recording() -> Iterator[Pair]:
    folder = Path(tempfile.mkdtemp())
    try:
        long, short = folder / "long.ggtrace", folder / "short.ggtrace"
        gg.record(completion("-n", "199", "--ignore-eos"), out=long)
        gg.record(completion(), out=short)
        yield Pair(
            lambda: gg.Recording(long)[-1][-1].numpy(),
            lambda: gg.Recording(short)[-1][-1].numpy(),
            f"{long.stat().st_size / 1e6:.0f} MB against {short.stat().st_size / 1e6:.0f} MB",
        )
    finally:
        shutil.rmtree(folder)
