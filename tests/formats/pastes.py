"""The ways in which people save and paste a program's output, and gguf-dump's listings."""

import contextlib
import gzip
import io
import re
import textwrap
import types

import gguf
import numpy as np
from formats.building import everything, write_gguf
from gguf.scripts import gguf_dump


def by_line(change):
    return lambda text: "".join(map(change, text.splitlines(keepends=True)))


MANGLED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "crcrlf": lambda text: text.replace("\n", "\r\r\n"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "quoted": by_line(lambda line: f"> > {line}"),
    "fenced": lambda text: f"It fails [sometimes]:\n```console\n{text}\n```\nAny idea? 1: yes\n",
    "fenced tightly": lambda text: f"```{text.strip()}```",
    "stripped": by_line(lambda line: line.strip() + "\n"),
    "spaces collapsed": lambda text: re.sub(" +", " ", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "no last newline": str.rstrip,
    "stderr between": by_line(lambda line: f"[12:00:01] srv: busy (3 tasks)\n{line}"),
    "docker": by_line(lambda line: f"llama-1  | 2026-01-02T03:04:05.678Z {line}"),
    "journal": by_line(lambda line: f"Jan 2 03:04:05 box ollama[77]: {line}"),
    "colours": by_line(lambda line: f"\x1b[34m0.01.050.581\x1b[0m \x1b[31mE {line[:-1]}\x1b[0m\n"),
}
WRAPPED = {
    "wrapped": by_line(lambda line: re.sub("(.{100})(?=.)", "\\1\n", line)),
    "wrapped at words": by_line(lambda line: textwrap.fill(line, 100) + "\n"),
}
CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "vocab_size": 10,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
}
_LAYER = {"attn_norm": (32,), "attn_q": (32, 32), "attn_k": (16, 32), "attn_v": (16, 32)}
_LAYER |= {"attn_output": (32, 32), "ffn_gate": (96, 32), "ffn_up": (96, 32), "ffn_down": (32, 96)}
_DUMPERS = {
    "text": gguf_dump.dump_metadata,
    "json": gguf_dump.dump_metadata_json,
    "markdown": gguf_dump.dump_markdown_metadata,
}
STYLES = list(_DUMPERS)


def model(path, changed=(), eps=1e-5):
    """CONFIG's GGUF. changed: other shapes by name, or None to leave a tensor out."""

    def fill(writer):
        writer.add_name("It's a | `model` = <b>")
        writer.add_block_count(2)
        writer.add_context_length(512)
        writer.add_embedding_length(32)
        writer.add_feed_forward_length(96)
        writer.add_head_count(4)
        writer.add_head_count_kv([2, 2])
        writer.add_rope_freq_base(5e5)
        writer.add_layer_norm_rms_eps(eps)
        writer.add_tags(["a, b", "c"])
        writer.add_add_bos_token(True)
        writer.add_token_list(list("abcdefghij"))
        writer.add_chat_template("{% for message in messages %}\n" * 3)
        writer.add_vocab_size(10)

    shapes = {f"blk.{n}.{role}.weight": shape for n in (0, 1) for role, shape in _LAYER.items()}
    shapes = {"token_embd.weight": (10, 32)} | shapes | dict(changed)
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items() if shape}
    tensors["token_embd.weight"] = tensors["token_embd.weight"], gguf.GGMLQuantizationType.Q8_0
    return write_gguf(path, tensors, fill)


def dumped(path, style="text", *, no_tensors=False, json_array=False):
    """What gguf-dump prints."""
    options = types.SimpleNamespace(model="m.gguf", no_tensors=no_tensors, json_array=json_array)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        _DUMPERS[style](gguf.GGUFReader(path), options)
    return out.getvalue()


def reading(trace):
    """All that was read of each of its evaluations."""
    return [
        {
            "tensors": len(t) and everything(t),
            "details": [(tensor.backend, tensor.params, tensor.layout) for tensor in t.graph],
            "keys": dict(t.metadata),
            "notes": [re.sub(r"Line \d+", "", note) for note in t.about.notes],
        }
        for t in trace.about.recording or [trace]
    ]
