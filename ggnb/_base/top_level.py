"""What was meant by a name that `ggnb` does not have."""

import importlib

from ggnb._base.errors import suggestion
from ggnb._base.mistakes import instead_of

_INSTEAD = {
    "open read from_file from_gguf load_gguf GGUFReader from_pretrained": "gg.load opens a file.",
    "array asarray from_numpy": "gg.ops.tensor makes a leaf of an array.",
    "diff allclose assert_close": "gg.compare finds where two runs, models or arrays part.",
    "trace capture": "gg.record records a program.",
    "compute eval forward graph_compute": "gg.run computes a graph.",
    "replay": "gg.run(graph, backend='ggml', library=…) runs a graph on a build of ggml.",
    "print dump": "gg.to_log gives tensors as text.",
    "dot draw": "gg.to_dot draws a graph.",
    "html to_html write export": "gg.save writes the format that the path ends in.",
    "plot visualize display debug": "gg.show opens the debugger.",
    "grad": "gg.backward adds gradients to a graph.",
    "init Context context": "There is no context: gg.ops makes tensors, and gg.run runs them.",
    "float32 float16 bfloat16 int32 f32 f16 F32 F16": "A type is a string, such as 'f16'.",
}


def hint(name: str) -> str:
    if found := instead_of(name, _INSTEAD):
        return found
    if name in importlib.import_module("ggnb.ops").__all__:
        return f" Did you mean gg.ops.{name}?"
    return suggestion(name, importlib.import_module("ggnb").__all__)
