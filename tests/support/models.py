"""Real and tiny models, made once and kept in the test cache."""

import functools
import runpy
import sys
from pathlib import Path

from filelock import FileLock

from support import needs, tiny_gguf

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
PROMPT_IDS = [504, 3575, 282, 4649, 314]
PARIS = 7042
# Tiny models, and whether with flash attention. Between them they use every op that any of the 110
# does either way, and no fewer would.
COVERING = [
    ("qwen4exp-moe", True),
    ("deepseek41-moe", False),
    ("metis16-moe", False),
    ("minimax-m3-moe", True),
    ("flint-moe", False),
    ("gemma4-dense", False),
    ("limite-dense", False),
    ("cohere2-dense", False),
    ("domynedge-dense", False),
    ("gpt-oss-moe", False),
    ("smallthinker-moe", False),
]


@functools.cache
def hub_folder(name=SMOLLM2):
    needs.slow()
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.json", "model*.safetensors", "*.txt"]
        return Path(snapshot_download(name, allow_patterns=patterns))
    except OSError as error:
        needs.missing(f"{name} ({type(error).__name__})", "connect to Hugging Face once")


def smollm2_gguf(kind):
    """SmolLM2 as a GGUF in "F32", "F16", "Q8_0", "Q4_0", "Q4_K_M" or another of llama.cpp's."""
    needs.module("llama_cpp")
    hub_folder()
    return _course()["smollm2_gguf"](kind, needs.CACHE / "models")


def tiny_models(*patterns):
    """Tiny random models by architecture name, of those that match; all 110 by default."""
    needs.slow()
    folder = needs.CACHE / "tiny-models"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / ".done").exists():
            for name in tiny_gguf.architectures():
                tiny_gguf.write(name, folder / f"{name}.gguf")
            (folder / ".done").touch()
    paths = (path for pattern in patterns or ["*"] for path in folder.glob(f"{pattern}.gguf"))
    return {path.stem: path for path in sorted(paths)}


def decode_command(model, *, flash_attention=True):
    """Runs `model` in llama-cpp-python on five ids and then one, and prints a digest."""
    needs.module("llama_cpp")
    flags = [] if flash_attention else ["--no-flash-attn"]
    return [sys.executable, str(Path(__file__).with_name("decode.py")), str(model), *flags]


@functools.cache
def _course():
    return runpy.run_path(str(needs.ROOT / "notebooks" / "course.py"))
