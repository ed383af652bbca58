"""Random LoRAs for the small llama: as a GGUF, and merged into the model."""

import copy
import re

import gguf
import numpy as np

from support import conversion, needs
from support.small_runs import base_model

RANK, ALPHA = 4, 1.0
MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def adapter(modules=MODULES, seed=1, size=0.2):
    """A and B by the weight's name in transformers. At scale 1/4, B·A is `size` of the weight."""
    rng, found = np.random.default_rng(seed), {}
    for name, weight in base_model().named_parameters():
        if name.split(".")[-2] in modules:
            rows, columns = weight.shape
            a = rng.normal(0, 2 * size * weight.std().item(), (RANK, columns))
            found[name] = a.astype("f4"), rng.normal(size=(rows, RANK)).astype("f4")
    return found


def merged(*adapters, dtype="float32"):
    torch, model = needs.module("torch"), copy.deepcopy(base_model())
    with torch.no_grad():
        for factors in adapters:
            for name, (a, b) in factors.items():
                weight = model.get_parameter(name)
                total = weight + torch.from_numpy(ALPHA / RANK * b @ a)
                weight.copy_(total.to(getattr(torch, dtype)))
    return model


def converted(factors):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4)
    for theirs, (a, b) in factors.items():
        if re.search("[qk]_proj", theirs):
            b = conversion.interleaved(b, base_model().config.head_dim)
        yield names.get_name(theirs, try_suffixes=[".weight"]), a, b


def written(path, factors, alpha=ALPHA, dtype="f4", invocation=None):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    if invocation:
        types = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32
        writer.add_key_value("adapter.alora.invocation_tokens", invocation, *types)
    for name, a, b in converted(factors):
        writer.add_tensor(f"{name}.lora_a", a.astype(dtype))
        writer.add_tensor(f"{name}.lora_b", b.astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
