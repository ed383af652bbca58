"""Two mock GPUs, CUDA0 and CUDA1, for ggml 1.0: the CPU's kernels behind a device's interface.

Their memory is not the host's to ggml, and their work waits in a queue until somebody
synchronises. So whoever reads too early gets stale values, as on a real device.
"""

import functools
import re
from pathlib import Path

from support import programs, recordings, zoo

_HERE = Path(__file__).parent


@functools.cache
def library():
    """For `ggml_backend_load`, or for GGML_BACKEND_PATH."""
    private = f"-I{zoo.llama_source() / 'ggml' / 'src'}"
    out = f"{recordings.folder()}/libmock-gpu.so"
    return programs.compiled(_HERE / "backend.c", out, "-shared", "-fPIC", private, release="1.0")


def command(model, *settings):
    """Runs llama.cpp on them, and prints a digest of the logits. decode.c lists the settings."""
    return [_program(), library(), str(model), *settings]


def bytes_read(recording):
    """How much of the weights, and of other tensors, came back from the devices."""
    return tuple(map(int, re.search(r"read back: (\d+) (\d+)", recording.stderr).groups()))


@functools.cache
def _program():
    out = f"{recordings.folder()}/decode-on-mock-gpus"
    flags = ("-lllama", "-lggml", "-Wno-deprecated-declarations")
    return programs.compiled(_HERE / "decode.c", out, *flags, release="1.0")
