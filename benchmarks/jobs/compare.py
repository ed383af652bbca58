"""Comparing a recording of SmolLM2 with transformers, against making that reference."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Pair, job

_PEER = "`gg.from_transformers`: loading and running the reference, torch already imported"


def _pair(*flags: str) -> Iterator[Pair]:
    import ggnb as gg
    from support import models, recordings

    folder = models.hub_folder()
    command = recordings.completion_command(models.smollm2_gguf("Q4_K_M"), flags=flags)
    with tempfile.TemporaryDirectory() as scratch:
        path = gg.record(command, out=Path(scratch, "run.ggtrace")).path
        ref = gg.from_transformers(folder, prompt=models.PROMPT)
        assert gg.compare(path, ref).ok != bool(flags)
        yield Pair(
            lambda: gg.compare(path, ref),
            lambda: gg.from_transformers(folder, prompt=models.PROMPT),
        )


@job("compare", "Comparing SmolLM2 Q4_K_M, 5 tokens", peer=_PEER, target=3.0, rounds=5)
def healthy() -> Iterator[Pair]:
    yield from _pair()


@job("compare-fault", "The same with a wrong RoPE base", peer=_PEER, target=3.0, rounds=5)
def faulty() -> Iterator[Pair]:
    yield from _pair("--override-kv", "llama.rope.freq_base=float:10000")
