"""The memory of a reference and a comparison: `python -m benchmarks.memory [1.1b] [smollm2]`.

Prints a Markdown table, and exits 1 if a limit is passed or a healthy run is not found so.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import ggnb as gg

_MEASURED = """
import sys, ggnb as gg
run = gg.load(sys.argv[1]).about.recording
ref = gg.from_transformers(sys.argv[2], like=run)
print(flush=True)
report = gg.compare(run, ref)
sys.exit(0 if report.ok else str(report))
"""
_BLOCK = 1_000_003  # random values that are tiled; a prime, so that no two rows are the same
_TINYLLAMA = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}


def _large(scratch: Path) -> tuple[Path, Path]:
    """TinyLlama's shapes, with random bf16 weights."""
    import torch
    import transformers

    from support import conversion, models, zoo

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TINYLLAMA))
    block = torch.from_numpy(np.random.default_rng(0).normal(0, 0.02, _BLOCK)).bfloat16()
    weights, start = {}, 0
    for name, like in model.state_dict().items():
        tiled = block.roll(-start).repeat(math.ceil(like.numel() / _BLOCK))[: like.numel()]
        weights[name] = tiled.view(like.shape) + (like.ndim == 1)
        start += like.numel()
    model.load_state_dict(weights, assign=True)
    model.save_pretrained(scratch / "model")
    gguf = models.quantised(zoo.convert(scratch / "model", scratch / "model.gguf"), "Q4_0")
    (scratch / "model.gguf").unlink()
    run = conversion.recorded(gguf, scratch / "run.ggtrace", [[1, 5, 9, 3, 7, 20]])
    return run.path, scratch / "model"


def _long(scratch: Path) -> tuple[Path, Path]:
    from support import models, recordings

    prompt, flags = " ".join([models.PROMPT] * 120), ("-c", "1024", "--no-warmup")
    command = recordings.completion_command(models.smollm2_gguf("Q8_0"), prompt, flags=flags)
    return gg.record(command, out=scratch / "run.ggtrace").path, models.hub_folder()


_CASES: dict[str, tuple[str, Callable[[Path], tuple[Path, Path]], float]] = {
    "1.1b": ("1.1B parameters in bf16; Q4_0, 6 tokens", _large, 1.5e9),
    "smollm2": ("SmolLM2-135M; Q8_0, 600 tokens", _long, 1.2e9),
}


def _peaks(run: Path, folder: Path) -> tuple[int, int, int]:
    """Sampled every 2 ms: while the reference is made, and then in compare; and the exit status."""
    peaks = [0, 0]
    with tempfile.TemporaryFile() as out:
        process = subprocess.Popen([sys.executable, "-c", _MEASURED, run, folder], stdout=out)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            size = 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))
            stage = min(out.tell(), 1)
            peaks[stage] = max(peaks[stage], size)
            time.sleep(0.002)
    return peaks[0], peaks[1], process.returncode


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(_CASES)}; default: both")
    names = parser.parse_args().cases or list(_CASES)
    if unknown := set(names) - set(_CASES):
        parser.error(f"no case is called {unknown.pop()!r}")
    print("| Reference; run | `from_transformers` | Then `compare` | Limit |\n|---|---|---|---|")
    well = True
    for title, prepare, limit in map(_CASES.__getitem__, names):
        with tempfile.TemporaryDirectory() as scratch:
            *peaks, status = _peaks(*prepare(Path(scratch)))
        sizes = " | ".join(f"{size / 1e9:.2f} GB" for size in (*peaks, limit))
        print(f"| {title} | {sizes} |", flush=True)
        well &= status == 0 and max(peaks) <= limit
    return 0 if well else 1


if __name__ == "__main__":
    sys.exit(main())
