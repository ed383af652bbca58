"""Small random models and GGUF files, and real llama.cpp runs on given token ids."""

import sys

import numpy as np

import ggnb as gg
from support import needs

IDS = [1, 20, 30, 40, 50, 60, 70, 80]

_SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODE = """
import json, sys, llama_cpp as llama
path, batches, flash = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
llama.llama_backend_init()
model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
params = llama.llama_context_default_params()
params.n_ctx, params.n_threads, params.n_threads_batch, params.flash_attn_type = 256, 1, 1, flash
context = llama.llama_init_from_model(model, params)
for ids in batches:
    tokens = (llama.llama_token * len(ids))(*ids)
    assert llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(ids))) == 0
"""


def random_model(family, **settings):
    """A small `{family}ForCausalLM`, in which norms and biases are random too."""
    torch, transformers = needs.module("torch"), needs.module("transformers")
    kind = getattr(transformers, f"{family}ForCausalLM")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = kind(kind.config_class(**_SIZES | settings))
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def interleaved(rows, head):
    """Each head's halves shuffled together, as llama.cpp's RoPE for llama pairs them."""
    return rows.reshape(-1, 2, head // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def separated(rows, head):
    """Undo `interleaved`."""
    return rows.reshape(-1, head // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def write(path, name, keys, tensors):
    """A GGUF without a vocabulary, with matrices in f16."""
    import gguf

    writer = gguf.GGUFWriter(path, name)
    writer.add_tokenizer_model("none")
    for key, value in keys.items():
        (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(
            f"{name}.{key}", value
        )
    for tensor, values in tensors.items():
        short = values.ndim > 1 and not tensor.startswith("position") and "gate_inp" not in tensor
        writer.add_tensor(tensor, np.ascontiguousarray(values, np.float16 if short else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def recorded(model_file, out, batches=(IDS[:6], IDS[6:7], IDS[7:]), *, flash_attention=True):
    """The model in llama-cpp-python, with one evaluation for each batch of ids."""
    needs.module("llama_cpp")
    arguments = [str(model_file), str(list(batches)), str(int(flash_attention))]
    recording = gg.record([sys.executable, "-c", _DECODE, *arguments], out=out)
    assert recording.returncode == 0, recording.stderr
    return recording
