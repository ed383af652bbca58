"""Opening files: a GGUF, a large log and a model's DOT dump."""

import gzip
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ggnb as gg
from benchmarks.harness import Pair, Seconds, job
from support import models, needs

_LOAD_LOG = """
import sys, time
import ggnb as gg
gg.load
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before, start = peak(), time.perf_counter()
evaluations = list(gg.load(sys.argv[1]).about.recording)
print(time.perf_counter() - start, peak() - before)
"""


@job("open-gguf", "Open a GGUF", peer="gguf's reader", target=1 / 40, rounds=3)
def open_gguf() -> Iterator[Pair]:
    from gguf import GGUFReader

    path = models.smollm2_gguf("Q4_K_M")
    yield Pair(lambda: gg.load(path), lambda: GGUFReader(path))


@job("load-log", "Load a log of 200 MB", peer="ten times a log of 20 MB", target=1.2, rounds=1)
def load_log() -> Iterator[Pair]:
    """Builds every evaluation's graph. A ratio of 1 is linear growth."""
    one = gzip.decompress(needs.sample("smollm2-q8_0.b9222.log.gz").read_bytes())
    copies = round(20e6 / len(one))
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.log"), Path(folder, "large.log")
        small.write_bytes(one * copies)
        large.write_bytes(one * copies * 10)

        def load(path: Path) -> list[float]:
            output = subprocess.check_output([sys.executable, "-c", _LOAD_LOG, path])
            return list(map(float, output.split()))

        memory = [f"{load(path)[1] / 1024:.0f} MB" for path in (large, small)]
        yield Pair(
            lambda: Seconds(load(large)[0]),
            lambda: Seconds(load(small)[0] * 10),
            f"memory {memory[0]}, against {memory[1]} for the smaller log",
        )


@job("open-dot", "Open SmolLM2's DOT dump, folded", peer="one second", target=1.0)
def open_dot() -> Iterator[Pair]:
    path = needs.sample("smollm2.dot")
    yield Pair(lambda: gg.show(gg.load(path)), lambda: Seconds(1), "in the kernel, not the browser")
