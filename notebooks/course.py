"""Makes the GGUF files that the course and the tests use."""

import atexit
import ctypes
import importlib.metadata
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy the checkpoint's bfloat16)
import numpy as np
from filelock import FileLock
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import disable_progress_bars
from safetensors.numpy import load_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODELS = Path.home() / ".cache" / "ggnb-tests" / "models"

_QUANTISE = """
import sys, llama_cpp as llama
source, target, kind = sys.argv[1:]
params = llama.llama_model_quantize_default_params()
params.ftype = getattr(llama, "LLAMA_FTYPE_MOSTLY_" + kind)
sys.exit(llama.llama_model_quantize(source.encode(), target.encode(), params))
"""


def smollm2_gguf(kind: str, folder: Path = _MODELS, checkpoint: Path | None = None) -> Path:
    """SmolLM2 in "F32", "F16" or a quantisation of llama.cpp's, such as "Q8_0". Made once.

    checkpoint: a folder with another configuration and weights for the same tokenizer.
    """
    path = folder / f"smollm2-{kind.lower()}.gguf"
    partial = path.with_suffix(".partial")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return path
        if kind in ("F32", "F16"):
            _convert(partial, kind, checkpoint)
        else:
            quantise(smollm2_gguf("F16", folder, checkpoint), partial, kind)
        return partial.replace(path)


def quantise(source: Path, target: Path, kind: str) -> None:
    """As llama-quantize does."""
    command = [sys.executable, "-c", _QUANTISE, source, target, kind]
    subprocess.run(command, check=True, capture_output=True)


def ggml_folder() -> Path:
    """Where llama-cpp-python has ggml's libraries."""
    return Path(importlib.metadata.distribution("llama-cpp-python").locate_file("llama_cpp/lib"))


def compiled(source: Path, out: Path, *flags: str) -> Path:
    """A C or C++ file, built against that ggml."""
    lib = ggml_folder()
    folders = [f"-I{lib.parents[1] / 'include'}", f"-L{lib}", f"-Wl,-rpath,{lib}"]
    libraries = ["-Wl,--no-as-needed", "-lggml", "-lggml-base", "-lggml-cpu"]
    compiler = "c++" if source.suffix == ".cpp" else "cc"
    subprocess.run([compiler, source, "-o", out, *flags, *folders, *libraries], check=True)
    return out


def complete(model: Path, prompt: str, tokens: int = 1) -> list[str]:
    """The command line that makes llama.cpp continue `prompt`."""
    program = Path(__file__).with_name("complete.py")
    return [sys.executable, str(program), "-m", str(model), "-p", prompt, "-n", str(tokens)]


def decode(model: Path, ids: list[int]) -> list[str]:
    """The command line that evaluates `ids`, in a model that needs no vocabulary."""
    program = Path(__file__).with_name("decode.py")
    return [sys.executable, str(program), "-m", str(model), *map(str, ids)]


def resume(model: Path, prompt: str, state: Path) -> list[str]:
    """The command line that saves `prompt`'s cache in `state`, or goes on from what that holds."""
    program = Path(__file__).with_name("resume.py")
    return [sys.executable, str(program), "-m", str(model), "-p", prompt, "--state", str(state)]


def scratch() -> Path:
    """A new folder that is removed when Python exits."""
    folder = Path(tempfile.mkdtemp(prefix="ggnb-course-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def quantised_copies(matrix: np.ndarray, types: list[str], path: Path) -> Path:
    """A GGUF that holds `matrix` once in each type, named by it and encoded by ggml itself."""
    import llama_cpp

    library = next(Path(llama_cpp.__file__).with_name("lib").glob("libggml-base.*"))
    quantise = ctypes.CDLL(str(library)).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    quantise.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    values = np.ascontiguousarray(matrix, np.float32)
    importance = np.ones(values.shape[1], np.float32)
    writer = gguf.GGUFWriter(path, "none")
    for name in types:
        kind = gguf.GGMLQuantizationType[name.upper()]
        blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
        source, target = values.ctypes.data, blocks.ctypes.data
        quantise(kind, source, target, 0, *values.shape, importance.ctypes.data)
        writer.add_tensor(name, blocks, raw_dtype=kind)
    _write(writer)
    return path


def _convert(path: Path, kind: str, checkpoint: Path | None) -> None:
    names = ("config.json", "model.safetensors")
    settings, weights = (checkpoint / name if checkpoint else _download(name) for name in names)
    config = json.loads(settings.read_text(encoding="utf-8"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("SmolLM2-135M-Instruct")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else "MOSTLY_F16"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads["q_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    _add_tokenizer(writer, config)

    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in sorted(load_file(weights).items()):
        weight = stored.astype(np.float16 if kind == "F16" and stored.ndim > 1 else np.float32)
        if count := heads.get(name.split(".")[-2]):
            # transformers rotates a head's two halves against each other, ggml its neighbours.
            halves = weight.reshape(count, 2, -1, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(table.get_name(name, try_suffixes=[".weight"]), weight)
    _write(writer)


def _add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, int]) -> None:
    tokenizer, settings = _json("tokenizer.json"), _json("tokenizer_config.json")
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = [gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens]
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def _download(name: str) -> Path:
    disable_progress_bars()  # they would be part of a cell's output on the first run only
    return Path(hf_hub_download(SMOLLM2, name))


def _json(name: str) -> Any:
    return json.loads(_download(name).read_text(encoding="utf-8"))


def _write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
