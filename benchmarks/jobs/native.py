"""The native backend on SmolLM2, against llama.cpp compiled for this processor."""

import contextlib
import ctypes
import functools
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import ggnb as gg
from benchmarks.harness import THREADS, Pair, Seconds, job
from ggnb import _native, ops
from support import models, needs

_KINDS = ("Q8_0", "Q4_K_M", "F16")
_STREAMS = (1, 4, 8, 16)  # how many runs of bytes a core may read best side by side


def _median_of(count: int, call: Callable[[], object]) -> Callable[[], Seconds]:
    """Calls in a row, as in generation: the first meets cold caches and sleeping threads."""

    def timed() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return lambda: Seconds(statistics.median(timed() for _ in range(count)))


def _llama(kind: str, tokens: int) -> tuple[list[int], gg.Graph]:
    ids = (models.PROMPT_IDS * tokens)[:tokens]
    return ids, gg.models.llama(gg.load(models.smollm2_gguf(kind)), ids, cache_type="f16")


def _forward(kind: str, tokens: int, keep: str | None) -> Iterator[Pair]:
    """Both sides start from an empty f16 cache, use flash attention, and give the last logits."""
    llama_cpp, path = needs.module("llama_cpp"), models.smollm2_gguf(kind)
    ids, graph = _llama(kind, tokens)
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


def _on_target(target: str, kind: str, tokens: int) -> Iterator[Pair]:
    _native.use_target(target)
    try:
        yield from _forward(kind, tokens, "result_output")
    finally:
        _native.use_target(_native.targets()[-1])


@functools.cache
def _ceilings() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).parents[1] / "ceilings.cpp", f"{folder}/ceilings.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared"]
        subprocess.run([needs.program("c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _against_memory(graph: gg.Graph, keep: str) -> Iterator[Pair]:
    """The peer only reads the mapped bytes from the graph's first weight to its last."""
    weights = [leaf.data() for leaf in graph.leaves if leaf.data and "weight" in leaf.flags]
    start = min(weight.ctypes.data for weight in weights)
    share = (max(weight.ctypes.data + weight.size for weight in weights) - start) // THREADS
    with ThreadPoolExecutor(THREADS) as pool:
        read = _ceilings().read_lines
        read.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]

        def read_all(streams: int) -> None:
            list(pool.map(lambda n: read(start + n * share, share, streams), range(THREADS)))

        readers = [_median_of(9, functools.partial(read_all, streams)) for streams in _STREAMS]
        seconds, best = min((reader(), n) for n, reader in enumerate(readers))
        size = share * THREADS
        note = f"{size / 1e6:.0f} MB at {size / seconds / 1e9:.1f} GB/s in {_STREAMS[best]} streams"
        ours = _median_of(9, lambda: gg.run(graph, keep=keep, threads=THREADS))
        yield Pair(ours, readers[best], note)


def _token_against_memory(kind: str) -> Iterator[Pair]:
    yield from _against_memory(_llama(kind, 1)[1], "result_output")


def _head_against_memory(columns: int) -> Iterator[Pair]:
    head = ops.tensor(gg.load(models.smollm2_gguf("Q8_0"))["token_embd.weight"])
    x = np.random.default_rng(0).standard_normal((columns, head.ne[0]))
    yield from _against_memory(gg.Graph(ops.mul_mat(head, ops.tensor(x)).named("y")), "y")


for _tokens, _size, _goal in ((64, "64 tokens", 0.6), (1, "one token", 0.95)):
    for _kind in _KINDS:
        _name, _title = f"{_tokens}-{_kind.lower()}", f"{_size}, {_kind}"
        job(f"native-{_name}", f"Native, {_title}", peer="llama.cpp", target=_goal)(
            functools.partial(_forward, _kind, _tokens, "result_output")
        )
        # The peer still uses all that the processor has, so these have no target.
        for _lesser in _native.targets()[1:-1]:
            job(
                f"{_lesser}-{_name}",
                f"Native on {_lesser}, {_title}",
                peer="llama.cpp",
                target=None,
                rounds=3,
            )(functools.partial(_on_target, _lesser, _kind, _tokens))

for _kind in _KINDS:
    job(
        f"bandwidth-{_kind.lower()}",
        f"Native, one token, {_kind}",
        peer="reading its weights",
        target=None,
    )(functools.partial(_token_against_memory, _kind))

for _columns in (1, 12):
    job(
        f"bandwidth-head-{_columns}",
        f"Native, 49152 × 576 in Q8_0 times 576 × {_columns}",
        peer="reading the matrix",
        target=None,
    )(functools.partial(_head_against_memory, _columns))


@job("peak-f16", "Native, 64 tokens, F16", peer="its products' arithmetic alone", target=None)
def against_arithmetic() -> Iterator[Pair]:
    graph = _llama("F16", 64)[1]
    products = [node for node in graph.nodes if node.op == "MUL_MAT"]
    count = sum(math.prod(node.ne) * node.src[0].ne[0] for node in products)
    multiply_add = _ceilings().multiply_add
    multiply_add.argtypes = [ctypes.c_int64, ctypes.c_float]
    with ThreadPoolExecutor(THREADS) as pool:
        yield Pair(
            lambda: gg.run(graph, keep="result_output", threads=THREADS),
            lambda: list(pool.map(multiply_add, [count // THREADS] * THREADS, [0.5] * THREADS)),
            f"{2 * count / 1e9:.1f} GFLOP",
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
