"""Writes tiny random checkpoints, and converts checkpoints with llama.cpp's own converter.

Usage: python -m support.zoo.make zoo FOLDER [NAME…]
       python -m support.zoo.make convert CHECKPOINT OUT.gguf

llama.cpp's source tree and its gguf-py must be on PYTHONPATH. This is a program of its own because
the converter needs that version of the gguf package. The files are in f32, without a vocabulary.
"""

import importlib
import json
import sys
import tempfile
import zlib
from pathlib import Path

import torch
import transformers

from support.zoo.table import BASE, LEGACY, ZOO


def make(name, folder):
    """Save a seeded model, in which no norm, bias or scalar has its neutral value."""
    kind, changes = ZOO[name]
    kind = getattr(transformers, kind)
    options = {key: value for key, value in (BASE | changes).items() if value is not None}
    torch.manual_seed(zlib.crc32(name.encode()))
    model = kind(kind.config_class(**json.loads(json.dumps(options)))).eval()
    for key, weight in model.state_dict(keep_vars=True).items():
        weight = weight.data
        if weight.ndim > 1 and not key.endswith(("A_log", "bias")):
            weight.normal_(0, 0.4 if "conv" in key and weight.ndim == 3 else 0.1)
        elif key.endswith(("dt_bias", "dt_proj.bias")):
            weight.normal_(-1, 0.5)
        elif weight.is_floating_point():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)


@torch.inference_mode()
def convert(checkpoint, out):
    """What convert_hf_to_gguf.py --outtype f32 does, but for the vocabulary."""
    conversion, gguf = map(importlib.import_module, ("conversion", "gguf"))
    conversion.ModelBase.load_hparams_guess = staticmethod(lambda _: None)  # imports every model
    config = json.loads((checkpoint / "config.json").read_text()) | LEGACY.get(checkpoint.name, {})

    def set_vocab():
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(config["vocab_size"])
        if count := model.hparams.get("type_vocab_size"):
            model.gguf_writer.add_token_type_count(count)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, checkpoint.name)
        folder.mkdir()
        for path in (*checkpoint.glob("*.safetensors"), checkpoint / "config.json"):
            (folder / path.name).symlink_to(path.resolve())
        tokenizer = {"model": {"vocab": [0] * config["vocab_size"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))  # Gemma's counts the tokens
        kind = conversion.get_model_class(config["architectures"][0])
        kind.no_mtp = True
        legacy = {"hparams": config} if checkpoint.name in LEGACY else {}
        model = kind(folder, gguf.LlamaFileType.ALL_F32, out, eager=True, **legacy)
        model.set_vocab = set_vocab
        model.write()


def main(job, folder, *rest):
    if job == "convert":
        convert(Path(folder), Path(rest[0]))
        return
    for name in rest or ZOO:
        make(name, Path(folder, name))
        convert(Path(folder, name), Path(folder, f"{name}.gguf"))


if __name__ == "__main__":
    main(*sys.argv[1:])
