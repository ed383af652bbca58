"""Makes the GGUF files that the course and the tests use, from SmolLM2's safetensors."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy the checkpoint's bfloat16)
import numpy as np
from filelock import FileLock
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_QUANTISE = """
import sys, llama_cpp as llama
source, target, kind = sys.argv[1:]
params = llama.llama_model_quantize_default_params()
params.ftype = getattr(llama, "LLAMA_FTYPE_MOSTLY_" + kind)
sys.exit(llama.llama_model_quantize(source.encode(), target.encode(), params))
"""


def smollm2_gguf(kind: str, folder: Path = Path.home() / ".cache/ggnb-tests/models") -> Path:
    """SmolLM2 in "F32", "F16" or a quantisation of llama.cpp's, such as "Q8_0". Made once."""
    path = folder / f"smollm2-{kind.lower()}.gguf"
    partial = path.with_suffix(".partial")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return path
        if kind in ("F32", "F16"):
            _convert(partial, kind)
        else:
            command = [sys.executable, "-c", _QUANTISE, smollm2_gguf("F16", folder), partial, kind]
            subprocess.run(command, check=True, capture_output=True)
        return partial.replace(path)


def _convert(path: Path, kind: str) -> None:
    source = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((source / "config.json").read_text())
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
    _add_tokenizer(writer, source, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in sorted(load_file(source / "model.safetensors").items()):
        weight = stored.astype(np.float16 if kind == "F16" and stored.ndim > 1 else np.float32)
        if count := heads.get(name.split(".")[-2]):
            # transformers rotates a head's two halves against each other, ggml its neighbours.
            halves = weight.reshape(count, 2, -1, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, config: dict[str, int]) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    settings = json.loads((source / "tokenizer_config.json").read_text(encoding="utf-8"))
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
