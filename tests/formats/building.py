"""Small files of each format, written without ggnb's help where a library or a few lines can."""

import io
import json
import struct

import gguf
import numpy as np

import ggnb as gg
from ggnb import ops


def value_of(array, type=None, name="x"):
    return gg.run(gg.Graph(ops.tensor(array, name=name, type=type)), backend="reference")[name]


def write_gguf(path, tensors, fill=lambda writer: None, **options):
    """`tensors` maps names to arrays, or to (array, quantised type)."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    for name, array in tensors.items():
        array, kind = array if isinstance(array, tuple) else (array, None)
        writer.add_tensor(name, gguf.quantize(array, kind) if kind else array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def text(string):
    return struct.pack("<Q", len(string.encode())) + string.encode()


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def entry(name, ne, type=0, offset=0):
    return text(name) + struct.pack(f"<I{len(ne)}QIQ", len(ne), *ne, type, offset)


def raw_gguf(keys=(), entries=(), data=b"", version=3, counts=None):
    counts = counts or (len(entries), len(keys))
    head = b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join((*keys, *entries))
    return head + bytes(-len(head) % 32) + data


def version_1():
    head = (
        b"GGUF"
        + struct.pack("<III", 1, 1, 1)
        + struct.pack("<I1sIIII1s", 1, b"k", 9, 8, 1, 1, b"v")
    )
    head += struct.pack("<I4sIIIQ", 4, b"good", 1, 8, 0, 0)
    return head + bytes(-len(head) % 32) + np.arange(8, dtype="<f4").tobytes()


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def raw_safetensors(tensors):
    """`tensors` maps names to (dtype, shape, bytes)."""
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += content
    encoded = json.dumps(header).encode()
    return struct.pack("<Q", len(encoded)) + encoded + data


def layered_trace(layers=3, tokens=8):
    """A run with named layers, repeated names and a tensor of four axes."""
    random = np.random.default_rng(0)
    table = ops.tensor(random.normal(size=(9, 32)), name="token_embd.weight")
    x = ops.get_rows(table, ops.tensor(np.arange(tokens), name="inp_tokens")).named("embd")
    for layer in range(layers):
        w = ops.tensor(random.normal(size=(32, 32)), name=f"blk.{layer}.w.weight", type="q8_0")
        y = ops.rms_norm(x, eps=1e-5).named(f"cur-{layer}")
        y = ops.silu(ops.mul_mat(w, y).named(f"cur-{layer}")).named(f"act-{layer}")
        x = ops.add(y, x).named(f"l_out-{layer}")
    cube = ops.reshape(x, ne=(2, 8, tokens, 2)).named("cube")
    return gg.run(gg.Graph(ops.scale(cube, 2.0).named("result_output")), backend="reference")


def loaded(folder, content, name="file", **options):
    path = folder / name
    path.unlink(missing_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return gg.load(path, **options)


def everything(trace):
    """All that a trace says of its tensors, to compare two readings of one file."""
    sources = [[source and source.index for source in value.src] for value in trace]
    return gg.to_log(trace, names="*", style="ggnb", edge=9), sources
