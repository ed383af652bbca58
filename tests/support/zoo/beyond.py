"""Writes tiny random checkpoints that are more than a decoder, and converts them.

Usage: python -m support.zoo.beyond zoo FOLDER [NAME…]
       python -m support.zoo.beyond convert CHECKPOINT OUT.gguf

It runs as make.py does. A checkpoint with a tokenizer keeps its vocabulary, and one with a vision
tower gets a second file, OUT.mmproj.gguf.
"""

import importlib
import json
import re
import sys
import zlib
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.zoo import make

SPECIAL = ["<s>", "</s>", "<image>", "<start_of_image>", "<end_of_image>"]
SPECIAL += ["<fake_token_around_image>", "<global-img>"]
VOCAB = 288
_TOWER = r"^vision_tower\.(?!vision_model)"
TEXT = dict(
    vocab_size=VOCAB, hidden_size=64, intermediate_size=96, num_hidden_layers=2, head_dim=16,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=512,
    pad_token_id=1, bos_token_id=0, eos_token_id=1,
)  # fmt: skip
VISION = dict(
    hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2,
    image_size=32, patch_size=4, hidden_act="gelu_pytorch_tanh",
)  # fmt: skip
TINY = {
    "t5": ("T5ForConditionalGeneration", dict(
        vocab_size=128, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4,
        decoder_start_token_id=0,
    )),
    "whisper": ("WhisperForConditionalGeneration", dict(
        vocab_size=51865, d_model=32, max_source_positions=220, max_target_positions=64,
        encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=128,
        decoder_layers=2, decoder_attention_heads=2, decoder_ffn_dim=128,
    )),
    "idefics3": ("Idefics3ForConditionalGeneration", dict(
        text_config=TEXT | dict(model_type="llama", architectures=["LlamaForCausalLM"]),
        vision_config=VISION, scale_factor=2, image_token_id=2, pad_token_id=1,
    )),
    "gemma3": ("Gemma3ForConditionalGeneration", dict(
        text_config=TEXT | dict(query_pre_attn_scalar=16, sliding_window=256, num_hidden_layers=6),
        vision_config=VISION | dict(image_size=64, vision_use_head=False),
        mm_tokens_per_image=16, image_token_index=2, boi_token_index=3, eoi_token_index=4,
    )),
    "qwen2vl": ("Qwen2VLForConditionalGeneration", dict(
        text_config=TEXT | dict(rope_parameters=dict(rope_theta=1e4, mrope_section=[2, 3, 3])),
        vision_config=dict(depth=3, embed_dim=32, hidden_size=64, num_heads=2, image_size=56),
        image_token_id=2, video_token_id=5, vision_start_token_id=3, vision_end_token_id=4,
    )),
}  # fmt: skip


def tiny(name, folder):
    kind, options = TINY[name]
    kind = getattr(transformers, kind)
    torch.manual_seed(zlib.crc32(name.encode()))
    model = kind(kind.config_class(**json.loads(json.dumps(options)))).eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 0.1)
        else:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    if "vision_config" in options:
        path = folder / "model.safetensors"  # the converter knows only the published names
        weights = {re.sub(_TOWER, r"\g<0>vision_model.", k): v for k, v in load_file(path).items()}
        save_file(weights, path, {"format": "pt"})
        _tokenizer().save_pretrained(folder)
        size = {"longest_edge": options["vision_config"]["image_size"]}
        processing = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": size}
        processing["image_seq_length"] = 16
        (folder / "preprocessor_config.json").write_text(json.dumps(processing))


def _tokenizer():
    """Bytes, and a few pairs of them."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    merges = [("Ċ", "Ċ"), *(("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwx")]
    words = [*SPECIAL, *sorted(bytewise.alphabet()), *map("".join, merges)]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, merges))
    inner.pre_tokenizer, inner.decoder = bytewise, tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>"
    )


@torch.inference_mode()
def convert(checkpoint, out):
    conversion, gguf = map(importlib.import_module, ("conversion", "gguf"))
    conversion.ModelBase.load_hparams_guess = staticmethod(lambda _: None)  # imports every model
    config = json.loads((checkpoint / "config.json").read_text())
    name, f32 = config["architectures"][0], gguf.LlamaFileType.ALL_F32
    if config.get("is_encoder_decoder"):
        make.convert(checkpoint, out)  # its vocabulary would need sentencepiece
    elif "vision_config" in config:
        inner = config["text_config"].get("architectures") or [name]
        text = conversion.get_model_class(inner[0])(checkpoint, f32, out, eager=True)
        text.get_vocab_base_pre = lambda _: "gpt-2"
        text.set_vocab = text._set_vocab_gpt2
        text.write()
        tower = conversion.get_model_class(name, mmproj=True)
        tower(checkpoint, f32, out.with_suffix(".mmproj.gguf"), eager=True).write()
    else:
        conversion.get_model_class(name)(checkpoint, f32, out, eager=True).write()


def main(job, folder, *rest):
    if job == "convert":
        convert(Path(folder), Path(rest[0]))
        return
    for name in rest or TINY:
        tiny(name, Path(folder, name))
        if name != "whisper":
            convert(Path(folder, name), Path(folder, f"{name}.gguf"))


if __name__ == "__main__":
    main(*sys.argv[1:])
