"""Real and tiny models, made once and kept in the test cache."""

import functools
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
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
    from huggingface_hub import hf_hub_download

    from ggnb._formats.hub import _listing

    # File by file: snapshot_download asks for the newest commit, which a mirror may not have yet.
    try:
        wanted = re.compile(r".*\.(json|txt)|model.*\.safetensors")
        for file in filter(wanted.fullmatch, _listing(name, None)[0]):
            hf_hub_download(name, file)
        return Path(hf_hub_download(name, "config.json")).parent
    except OSError as error:
        needs.missing(f"{name} ({type(error).__name__})", "connect to Hugging Face once")


def smollm2_gguf(kind):
    """SmolLM2 as a GGUF in "F32", "F16", "Q8_0", "Q4_0", "Q4_K_M" or another of llama.cpp's."""
    needs.module("llama_cpp")
    hub_folder()
    return _course()["smollm2_gguf"](kind, needs.CACHE / "models")


def quantised(source, kind):
    """A GGUF of the test cache in another type, made once."""
    path = source.with_suffix(f".{kind.lower()}.gguf")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _course()["quantise"](source, path.with_suffix(".partial"), kind)
            path.with_suffix(".partial").replace(path)
    return path


def small_llama(kind="F16"):
    """A random llama of four narrow layers with SmolLM2's tokenizer, for llama.cpp's programs."""
    needs.module("llama_cpp")
    folder = small_llama_folder()
    return _course()["smollm2_gguf"](kind, folder.with_name("small-llama-gguf"), folder)


def small_llama_folder():
    """The same model for transformers."""
    from safetensors.numpy import load_file, save_file

    source, folder = hub_folder(), needs.CACHE / "models" / "small-llama"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if (folder / "config.json").exists():
            return folder
        _course()  # teaches NumPy the checkpoint's bfloat16
        rng, narrow, weights = np.random.default_rng(0), {576: 128, 192: 64, 1536: 256}, {}
        for name, real in sorted(load_file(source / "model.safetensors").items()):
            if not re.search(r"layers\.([4-9]|\d\d)", name):
                shape = [narrow.get(n, n) for n in real.shape]
                mean, spread = (1, 0.2) if real.ndim == 1 else (0, 1.5 * shape[1] ** -0.5)
                weights[name] = rng.normal(mean, spread, shape).astype(np.float32)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        for path in source.glob("tokenizer*.json"):
            shutil.copyfile(path, folder / path.name)
        config = json.loads((source / "config.json").read_text())
        config |= {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
        config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "torch_dtype": "float32"}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def tiny_models(*patterns):
    """Tiny random models by architecture name, of those that match; all 110 by default."""
    needs.slow()
    folder = needs.CACHE / "tiny-models"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / ".done").exists():
            for name, model in tiny_gguf.architectures().items():
                tiny_gguf.write(model, folder / f"{name}.gguf")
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
