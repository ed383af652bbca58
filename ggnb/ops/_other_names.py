"""What was meant by a name that `ggnb.ops` does not have."""

import re
from collections.abc import Collection

from ggnb._base.errors import suggestion
from ggnb._base.mistakes import instead_of
from ggnb._core import near
from ggnb._core.absent import MUL_MAT

near.FAMILIES.update(UNARY="SILU", GLU="SWIGLU")
near.SPELLINGS.update(MATMUL="MUL_MAT", LINEAR="MUL_MAT", LAYERNORM="NORM")

_LEAVES = "ops.tensor(array) makes a leaf with values, and ops.input(name, ne=…) one without."
_INSTEAD = {
    "matmul mm bmm dot linear einsum": MUL_MAT,
    "new_tensor zeros ones full empty eye array asarray randn rand constant from_numpy": _LEAVES,
    "set_input placeholder": _LEAVES,
    "set_name format_name": "tensor.named(name) sets a name.",
    "set_param": "ops.tensor(array, param=True) makes a trainable leaf.",
    "init new_graph build_forward_expand graph_compute graph_compute_with_ctx set_output": (
        "gg.run(tensor) builds the graph and computes it."
    ),
    "softmax": "Did you mean 'soft_max'?",
    "layer_norm layernorm": "ops.norm normalises; multiply and add the weights after it.",
    "embedding gather index_select take": "ops.get_rows(table, ids) picks rows.",
    "cat concatenate stack": "ops.concat(a, b, dim) joins two; dim counts as ne does.",
    "attention sdpa scaled_dot_product_attention": "Did you mean 'flash_attn_ext'?",
    "contiguous": "Did you mean 'cont'?",
    "astype to quantize": "ops.cast converts a tensor.",
    "flatten squeeze unsqueeze": "Did you mean 'reshape'?",
    "tile broadcast_to expand": "Did you mean 'repeat'?",
    "slice split chunk narrow": "ops.view takes a part of a tensor.",
    "square pow": "ops.sqr squares, and ops.sqrt takes the root.",
    "multiply": "Did you mean 'mul'?",
    "clip": "Did you mean 'clamp'?",
    "sign": "Did you mean 'sgn'?",
    "swish": "Did you mean 'silu'?",
    "tril triu": "Did you mean 'tri'?",
}
# ggml has a function for each of these variants, and ggnb one for them all.
_VARIANT = re.compile(r"(_(inplace|[1-4]d|ext|multi|split|swapped|custom|bias|circular))+$")


def hint(name: str, known: Collection[str]) -> str:
    bare = name.lower().removeprefix("ggml_").removeprefix("op_")
    stem = _VARIANT.sub("", bare)
    if bare in known:
        return f" Did you mean {bare!r}?"
    if stem in known:
        return f" Did you mean {stem!r}? It stands for all of ggml's variants."
    return instead_of(stem, _INSTEAD) or suggestion(bare, known)
