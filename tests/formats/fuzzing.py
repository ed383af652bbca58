"""Damages small files at random, loads each and uses the result.

Run as `python -m formats.fuzzing FORMAT COUNT FOLDER`. Anything but a result or a gg.Error, a
warning, a case that takes 20 seconds, or more than 1 GB of memory ends it with a failure, and
leaves the file in FOLDER.
"""

import contextlib
import faulthandler
import gzip
import io
import itertools
import json
import random
import re
import resource
import struct
import sys
import warnings
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from formats import building, pastes

import ggnb as gg
from ggnb._formats import vocabulary
from ggnb._formats.dumps.listed import Listed
from ggnb._formats.saved_logits import Saved
from support import needs

ROWS = np.linspace(-2, 2, 64, dtype=np.float32).reshape(2, 32)
EXTREMES = [0, 1, 2, 5, 8, 9, 255, 2**16, 2**20, 2**31 - 1, 2**32 - 1, 2**39, 2**63, 2**64 - 1]
WORDS = [b"nan", b"-inf", b"\n", b"...", b"[", b"]", b"{", b"}", b",", b'"', b"\0", b"-", b"null"]
DOT = """digraph G {
"0x1" [ style = filled; fillcolor = yellow; label="w (f32)|0 [4, 3] | <x>none | <g>X*Y"; ]
"0x2" [ style = filled; fillcolor = green; label="y-0 (f32)|1 [3, 2] | <x>X*Y | <g>x*v"; ]
"0x3" [ style = filled; fillcolor = green; label="y-1 (f32)|2 [1, 1, 2] | <x>Σx | <g>none"; ]
"0x4" [ style = filled; fillcolor = pink; label="<x>x (q8_0)|CONST 0 [32, 2]"; ]
"0x5" [ style = filled; fillcolor = pink; label="<x>(f32)|CONST 1 [1, 1] | (#)"; ]
"0x1" -> "0x2" [ arrowhead = vee; style = solid; label = "src 0"; ]
"0x4" -> "0x2" [ arrowhead = vee; style = solid; label = "src 1"; ]
"0x2":x -> "0x3":x [ arrowhead = vee; style = solid; label = "src 0"; ]
"0x3" -> "0x2" [ arrowhead = empty; style = dashed; label = "src 0"; ]
"0x2" -> "0x1" [ arrowhead = empty; style = dashed; label = "src 1"; ]
}
"""
TORCH = """ggml_debug: a_out = (f32)  ... = {torch.Size([1, 2, 4])}
[ 1.0000, 2.0000, 3.0000, ..., 2.0000, 3.0000, 4.0000]
[ 1.0000, 2.0000, 3.0000, ..., 2.0000, 3.0000, 4.0000]
sum = 20.000000
"""


def gguf_seeds(folder):
    def fill(writer):
        writer.add_custom_alignment(32)
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(["a", "Ġb"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_uint16("split.count", 1)

    tensors = {"f": ROWS[:, :4].copy(), "q": (ROWS, gguf.GGMLQuantizationType.Q8_0)}
    tensors["five"] = ROWS[:, :8].reshape(2, 2, 1, 2, 2).copy()
    seeds = (
        building.write_gguf(folder / "seed", tensors, fill, endianess=e) for e in gguf.GGUFEndian
    )
    return [*(path.read_bytes() for path in seeds), building.version_1()]


def safetensors_seeds(folder):
    tensors = {"a": ("BF16", [2, 4], bytes(range(16))), "b": ("U8", [1, 1, 1, 2, 2], b"abcd")}
    return [building.raw_safetensors(tensors | {"c": ("F32", [0, 2], b"")})]


def array_seeds(folder):
    streams = {save: io.BytesIO() for save in (np.save, np.savez, np.savez_compressed)}
    for save, stream in streams.items():
        others = {} if save is np.save else {"b": ROWS[0, :3].astype(ml_dtypes.bfloat16), "o": None}
        save(stream, ROWS[:, :3].T, **others)
    return [ROWS.tobytes(), *(stream.getvalue() for stream in streams.values())]


def log_seeds(folder):
    log = gg.to_log(building.layered_trace(1), names=["embd", "cur-0", "cube"], edge=1)
    old = log.replace("common_debug_cb_eval", "\x1b[34m0.01.050.581\x1b[0m \x1b[31mE ggml_debug")
    texts = [log.encode() * 2, old.encode(), TORCH.encode(), log.encode("utf-16")]
    return [*texts, gzip.compress(log.encode(), mtime=0)]


def print_seeds(folder):
    trace = building.layered_trace(1)
    return [gg.to_log(trace, style=style, names="cur-0").encode() for style in ("ollama", "graph")]


def sample_lines(name, *parts):
    lines = needs.sample(name).read_bytes().splitlines(keepends=True)
    return b"".join(line for part in parts for line in lines[part])


def vulkan_seeds(folder):
    parts = slice(1, 12), slice(20, 24), slice(34, 36)
    return [sample_lines(f"vulkan-{form}.log", *parts) for form in ("average", "invalid")]


def split_seeds(folder):
    nodes = sample_lines("splits-2.b9222.log", slice(2), slice(58, 63), slice(69, 73))
    return [sample_lines("splits-1.b9222.log", slice(1, 2)), nodes]


def listing_seeds(folder):
    path = pastes.model(folder / "seed")
    texts = [pastes.dumped(path, style, json_array=True) for style in pastes.STYLES]
    loader = sample_lines("loader.b9222.log", slice(None))
    return [loader, *(text.encode() for text in (*texts, json.dumps(pastes.CONFIG)))]


def logit_seeds(folder):
    """Each is the one damaged file of a set."""
    ROWS.tofile(folder / "case.bin")
    values = "".join(f"{n}: {value:g}\n" for n, value in enumerate(ROWS[0]))
    prompt = b"prompt: Hi\nn_tokens: 2\ntoken ids: 1, 20\n"
    return [("other.txt", values.encode()), ("case-prompt.txt", prompt)] + [
        (f"llamacpp-a-embeddings{end}", content)
        for end, content in ((".bin", ROWS.tobytes()), ("-tokens.bin", struct.pack("<2i", 1, 20)))
    ]


SEEDS = {
    "gguf": gguf_seeds,
    "safetensors": safetensors_seeds,
    "arrays": array_seeds,
    "log": log_seeds,
    "dot": lambda folder: [DOT.encode()],
    "prints": print_seeds,
    "vulkan": vulkan_seeds,
    "splits": split_seeds,
    "listings": listing_seeds,
    "logits": logit_seeds,
}


def damaged(content, chance):
    data = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, other = (chance.randrange(len(data) + 1) for _ in range(2))
        numbers = list(re.finditer(rb"\d+", data))
        match chance.randrange(9):
            case 0:
                data[at : at + 1] = chance.randbytes(1)
            case 1:
                data[at : at + 8] = struct.pack("<Q", chance.choice(EXTREMES))
            case 2:
                data[at : at + 4] = struct.pack("<I", chance.choice(EXTREMES) % 2**32)
            case 3:
                del data[at : at + chance.choice([1, 3, 40, len(data)])]
            case 4:
                data[at:at] = data[other : other + chance.choice([9, 300])] * chance.choice([1, 99])
            case 5:
                data[at:at] = chance.choice(WORDS) * chance.choice([1, 1, 3000])
            case 6 | 7 if numbers:
                data[slice(*chance.choice(numbers).span())] = b"%d" % chance.choice(EXTREMES)
            case _:
                lines = data.splitlines(keepends=True) or [b""]
                lines.insert(chance.randrange(len(lines)), lines.pop(chance.randrange(len(lines))))
                data = bytearray().join(lines)
    if content[8:9] == b"{" and chance.random() < 0.8:  # a safetensors header of the right length
        data[:8] = struct.pack("<Q", max(0, data.rfind(b"}") - 7))
    return bytes(data)


def use(trace):
    repr(trace), repr(trace.metadata), dict(trace.metadata)
    vocabulary.texts_of(trace.metadata, [0, 1, 2])
    gg.to_dot(trace, fold=True), gg.to_log(trace, style="graph")
    for value in itertools.islice(trace, 12):
        for style in ("ggnb", "llama", "ollama"):
            with contextlib.suppress(gg.Error):
                value.format(style=style).encode()
        with contextlib.suppress(gg.Error):
            value.numpy()
    with contextlib.suppress(gg.Error):
        str(gg.check(trace))
    if isinstance(trace.store, Listed | Saved) or trace.store.losses():
        use_paste(trace)


def use_paste(trace):
    other = pastes.CONFIG if isinstance(trace.store, Listed) else trace
    for step in (lambda: gg.compare(trace, other), lambda: gg.audit(trace), trace.predictions):
        with contextlib.suppress(gg.Error):
            repr(step())


def main(kind, count, folder):
    seeds, opened = [s if isinstance(s, tuple) else ("case", s) for s in SEEDS[kind](folder)], 0
    for name, seed in seeds:
        use(building.loaded(folder, seed, name))
    resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
    warnings.simplefilter("error")
    for case in range(count):
        faulthandler.dump_traceback_later(20, exit=True)
        name, seed = seeds[case % len(seeds)]
        try:
            trace = building.loaded(folder, damaged(seed, random.Random(case)), name)
        except gg.Error as error:
            message = str(error)
        else:
            use(trace)
            message, opened = "", opened + 1
        assert message.isprintable()
        (folder / name).write_bytes(seed)  # it may be read with the next
    faulthandler.cancel_dump_traceback_later()
    print(opened, count - opened)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
