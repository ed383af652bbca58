"""Decoding and statistics."""

import time
from collections.abc import Callable, Iterator

import numpy as np

import ggnb as gg
from benchmarks.harness import Pair, Seconds, job
from ggnb import ops
from ggnb._core.strided import Strided, as_bytes
from support import models


def _weights(look: Callable[[gg.Value], object]) -> Iterator[Pair]:
    """Opening the file is left out on both sides."""
    import gguf

    path = models.smollm2_gguf("Q4_K_M")
    stored = gguf.GGUFReader(path).tensors

    def ours() -> Seconds:
        values = gg.load(path).find("*")  # anew, since statistics are remembered
        start = time.perf_counter()
        for value in values:
            look(value)
        return Seconds(time.perf_counter() - start)

    def peer() -> None:
        for tensor in stored:
            x = gguf.dequantize(tensor.data, tensor.tensor_type)
            x.min(), x.max(), x.mean(), x.std(), np.isnan(x).sum(), np.isinf(x).sum()

    yield Pair(ours, peer)


@job(
    "weights-stats",
    "Decode and take statistics of all weights, Q4_K_M",
    peer="gguf and NumPy",
    target=0.1,
    rounds=5,
)
def weights_stats() -> Iterator[Pair]:
    yield from _weights(lambda value: value.stats)


@job(
    "weights-arrays",
    "The same, also returning each as an f32 array",
    peer="gguf and NumPy",
    target=None,
    rounds=5,
)
def weights_arrays() -> Iterator[Pair]:
    yield from _weights(lambda value: (value.numpy(), value.stats))


@job("stats-f32", "Statistics of 256 MB of f32", peer="NumPy's `max`", target=2.0)
def stats_f32() -> Iterator[Pair]:
    values = np.random.default_rng(0).standard_normal(2**26, np.float32)
    yield Pair(Strided(as_bytes(values), ops.input("x", ne=values.shape).layout).stats, values.max)
