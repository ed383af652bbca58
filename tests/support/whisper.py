"""A transformers Whisper in whisper.cpp's file format, and a sound to run it on.

The file is a magic number, eleven hyperparameters, the mel filters, the vocabulary, and then each
tensor as its rank, name length, type, ne, name and values. Everything is little-endian.
"""

import json
import struct
import wave

import numpy as np
from safetensors.numpy import load_file

from support import needs

_MAGIC = 0x67676D6C
_RATE, _BINS = 16000, 201
_WORDS = 50257  # the special tokens come after them
_SIZES = ["vocab_size", "max_source_positions", "d_model", "encoder_attention_heads"]
_SIZES += ["encoder_layers", "max_target_positions", "d_model", "decoder_attention_heads"]
_SIZES += ["decoder_layers", "num_mel_bins"]
# Applied in this order.
_RENAMED = {
    "model.": "", "layers": "blocks", "self_attn": "attn", "encoder_attn": "cross_attn",
    "final_layer_norm": "mlp_ln", "encoder.layer_norm": "encoder.ln_post", "layer_norm": "ln",
    "q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out",
    "fc1": "mlp.0", "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding", "embed_tokens": "token_embedding",
}  # fmt: skip


def write(checkpoint, out, scaled=()):
    """Matrices are in f16. scaled: factors by whisper.cpp's names for weights."""
    config = json.loads((checkpoint / "config.json").read_text())
    weights = {_name(k): v for k, v in load_file(checkpoint / "model.safetensors").items()}
    for name, factor in dict(scaled).items():
        weights[name] = weights[name] * factor
    with open(out, "wb") as file:
        file.write(struct.pack("<12i", _MAGIC, *(config[key] for key in _SIZES), 1))
        filters = _filters(config["num_mel_bins"])
        file.write(struct.pack("<2i", *filters.shape) + filters.tobytes())
        file.write(struct.pack("<i", _WORDS))
        for word in (f" w{id}".encode() for id in range(_WORDS - 1)):
            file.write(struct.pack("<i", len(word)) + word)
        file.write(struct.pack("<i", 1) + b" ")
        for name, values in weights.items():
            half = values.ndim > 1 and name.endswith("weight")
            shape = (1, len(values)) if "conv" in name and not half else values.shape[::-1]
            file.write(struct.pack(f"<{3 + len(shape)}i", len(shape), len(name), half, *shape))
            file.write(name.encode() + values.astype("<f2" if half else "<f4").tobytes())
    return out


def tone(path):
    time = np.arange(2 * _RATE) / _RATE
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, _RATE, 0, "NONE", ""))
        sound.writeframes((8000 * np.sin(2000 * time * (1 + time))).astype("<i2").tobytes())


def command(model, folder, *flags):
    """Transcribes a rising tone, greedily."""
    tone(folder / "tone.wav")
    fixed = ["-t", "1", "-l", "en", "-bs", "1", "-bo", "1", "-nf", "-nt"]
    return [
        needs.whisper_program(),
        "-m",
        str(model),
        "-f",
        str(folder / "tone.wav"),
        *fixed,
        *flags,
    ]


def _name(name):
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name


def _filters(count):
    """Evenly spaced triangles. Any will do, since the mel is compared from where it is recorded."""
    centres, step = np.linspace(0, _BINS - 1, count, retstep=True)
    return (1 - abs(np.arange(_BINS) - centres[:, None]) / step).clip(0).astype("<f4") / 50
