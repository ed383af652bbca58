"""Real and tiny models, made once and kept in the test cache."""

import functools
import runpy
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from support import needs

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
PROMPT_IDS = [504, 3575, 282, 4649, 314]
PARIS = 7042


@functools.cache
def hub_folder(name=SMOLLM2):
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.json", "model*.safetensors", "*.txt"]
        return Path(snapshot_download(name, allow_patterns=patterns))
    except OSError as error:
        needs.missing(f"needs {name} from Hugging Face: {error}")


def smollm2_gguf(kind):
    """SmolLM2 as a GGUF in "F32", "F16", "Q8_0", "Q4_0", "Q4_K_M" or another of llama.cpp's."""
    needs.module("llama_cpp")
    hub_folder()
    return _course()["smollm2_gguf"](kind, needs.CACHE / "models")


def tiny_models(*patterns):
    """Tiny random models by architecture name, of those that match; all 110 by default."""
    folder = needs.CACHE / "tiny-models"
    tool = needs.shared("tools/tiny-models")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / ".done").exists():
            subprocess.run([sys.executable, tool, folder], check=True, capture_output=True)
            (folder / ".done").touch()
    paths = (path for pattern in patterns or ["*"] for path in folder.glob(f"{pattern}.gguf"))
    return {path.stem: path for path in sorted(paths)}


def decode_command(model, *, flash_attention=True):
    """Runs `model` in llama-cpp-python on five ids and then one, and prints a digest."""
    needs.module("llama_cpp")
    flags = [] if flash_attention else ["--no-flash-attn"]
    return [sys.executable, str(needs.shared("tools/decode")), str(model), *flags]


@functools.cache
def _course():
    return runpy.run_path(str(needs.ROOT / "notebooks" / "course.py"))
