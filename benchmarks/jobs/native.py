"""The native backend on SmolLM2, against llama.cpp compiled for this processor."""

import contextlib
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

import ggnb as gg
from benchmarks.harness import THREADS, Pair, Seconds, job
from support import models, needs

_KINDS = ("Q8_0", "Q4_K_M", "F16")


def _median_of(count: int, call: Callable[[], object]) -> Callable[[], Seconds]:
    """Calls in a row, as in generation: the first meets cold caches and sleeping threads."""

    def timed() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return lambda: Seconds(statistics.median(timed() for _ in range(count)))


def _forward(kind: str, tokens: int, keep: str | None) -> Iterator[Pair]:
    """Both sides start from an empty f16 cache, use flash attention, and give the last logits."""
    llama_cpp, path = needs.module("llama_cpp"), models.smollm2_gguf(kind)
    ids = (models.PROMPT_IDS * tokens)[:tokens]
    graph = gg.models.llama(gg.load(path), ids, cache_type="f16")
    options = {"n_threads": THREADS, "n_threads_batch": THREADS, "flash_attn": True}
    with contextlib.closing(llama_cpp.Llama(str(path), verbose=False, **options)) as llama:
        memory = llama_cpp.llama_get_memory(llama.ctx)
        array = (llama_cpp.llama_token * tokens)(*ids)
        batch = llama_cpp.llama_batch_get_one(array, tokens)

        def ours() -> np.ndarray:
            return gg.run(graph, keep=keep, threads=THREADS)["result_output"].numpy()

        def peer() -> np.ndarray:
            llama_cpp.llama_memory_clear(memory, False)
            llama_cpp.llama_decode(llama.ctx, batch)
            logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
            return np.ctypeslib.as_array(logits, (llama.n_vocab(),))

        assert np.corrcoef(ours(), peer())[0, 1] > 0.99, "the two sides' logits differ"
        calls = 9 if tokens == 1 else 1
        yield Pair(_median_of(calls, ours), _median_of(calls, peer))


for _kind in _KINDS:
    job(
        f"native-64-{_kind.lower()}",
        f"Native, 64 tokens, {_kind}, keeping the logits",
        peer="llama.cpp",
        target=1.0,
    )(functools.partial(_forward, _kind, 64, "result_output"))

for _kind in _KINDS:
    job(f"native-1-{_kind.lower()}", f"Native, one token, {_kind}", peer="llama.cpp", target=1.3)(
        functools.partial(_forward, _kind, 1, "result_output")
    )


@job(
    "native-keep-all",
    "Native, 64 tokens, Q8_0, keeping every node",
    peer="llama.cpp keeping none",
    target=1.5,
)
def keep_all() -> Iterator[Pair]:
    yield from _forward("Q8_0", 64, None)


@job("native-512", "Native, 512 tokens, Q8_0", peer="llama.cpp", target=None, rounds=3)
def long_prompt() -> Iterator[Pair]:
    yield from _forward("Q8_0", 512, "result_output")


@job(
    "native-busy-core",
    "Native, 64 tokens, Q8_0, while another process takes a core",
    peer="llama.cpp, likewise",
    target=None,
    rounds=3,
)
def busy_core() -> Iterator[Pair]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            yield from _forward("Q8_0", 64, "result_output")
        finally:
            spinner.kill()
