"""Ten times the work, against ten times the cost of the small job. Each run is a new process."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import Pair, Seconds, job

_MEASURED = """
import re, sys, time, numpy as np, ggnb as gg
from ggnb import ops
from ggnb._render.groups import tree

def work(size):
{body}

def peak():  # getrusage's would start from that of the parent process
    return int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 1024

work(2)
memory, start = peak(), time.perf_counter()
work(int(sys.argv[1]))
print(time.perf_counter() - start, peak() - memory)
"""
_NODES = """
    x, one = ops.tensor(np.zeros(64)), ops.tensor(np.ones(64))
    for n in range(size // 2):
        x = (ops.rms_norm(x, eps=1e-5) + one).named(f"l_out-{n}")
    tree(gg.run(x).graph)
"""
_TOKENS = """
    trace = gg.run(gg.models.llama(gg.load(sys.argv[2]), np.arange(size) + 500))
    gg.check(trace).raise_if_failed()
    gg.audit(trace, backend="native").raise_if_failed()
"""


def _tenfold(body: str, size: int, *arguments: str) -> Iterator[Pair]:
    def measure(size: int) -> list[float]:
        command = [sys.executable, "-c", _MEASURED.format(body=body), str(size), *arguments]
        return [float(word) for word in subprocess.check_output(command).split()]

    note = f"memory grows by {measure(10 * size)[1]:.0f} MB, against {measure(size)[1]:.0f} MB"
    yield Pair(lambda: Seconds(measure(10 * size)[0]), lambda: Seconds(10 * measure(size)[0]), note)


@job("scale-nodes", "Build, run and fold 100,000 nodes", peer="10 × 10,000", target=None, rounds=3)
def nodes() -> Iterator[Pair]:
    yield from _tenfold(_NODES, 10_000)


@job("scale-tokens", "Run, check and audit 160 tokens", peer="10 × 16", target=None, rounds=1)
def tokens() -> Iterator[Pair]:
    from support import models

    yield from _tenfold(_TOKENS, 16, str(models.smollm2_gguf("Q8_0")))
