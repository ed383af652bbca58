"""The op table in the docs. `python tests/ops/test_docs.py` writes it again."""

import inspect
import re
from pathlib import Path

from ggnb import ops
from ggnb.ops._op import OPAQUE, OPS

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "ops.md"

FAMILIES = {
    "Leaves": ["leaves"],
    "Views": ["views"],
    "Copies and rows": ["copies", "rows", "repeat", "rearrange"],
    "Arithmetic": ["arithmetic", "generated"],
    "Unary ops": ["unary"],
    "Gated linear units": ["glu"],
    "Reductions and sorting": ["reductions", "sorting"],
    "Normalisation": ["norms"],
    "Matrices": ["matmul", "matrices"],
    "Attention and loss": ["rope", "softmax", "attention", "sparse_attention"],
    "Optimisers": ["optimisers"],
    "Recurrences": ["ssm", "linear_attention"],
    "Hyper-connections": ["hyper_connections"],
    "Convolution": ["conv", "im2col"],
    "Images": ["pool", "upscale", "windowed_attention"],
}

# The constructors that do not make just the op of their name.
MAKES = {
    "argsort_top_k": "ARGSORT VIEW",
    "cast": "CPY",
    "conv_1d": "IM2COL MUL_MAT",
    "conv_1d_dw": "IM2COL MUL_MAT",
    "conv_2d": "IM2COL MUL_MAT",
    "conv_2d_direct": "CONV_2D",
    "conv_2d_dw": "IM2COL MUL_MAT",
    "conv_2d_dw_direct": "CONV_2D_DW",
    "conv_3d": "IM2COL_3D MUL_MAT",
    "conv_3d_direct": "CONV_3D",
    "conv_transpose_2d_p0": "CONV_TRANSPOSE_2D",
    "input": "",
    "interpolate": "UPSCALE",
    "tensor": "",
}

INTRODUCTION = """# Ops

<!-- Generated from ggnb/ops by `python tests/ops/test_docs.py`. -->

ggnb computes {count} ops: those of ggml 1.0, and those that llama.cpp b9222 has and 1.0 dropped,
apart from the {opaque} [opaque ops](#opaque-ops).
Each can be built with `ggnb.ops`, read from a recording, and run on all three backends. Tuples are
`ne`, fastest axis first. A tick under ∇ means that `gg.backward` differentiates the op.
[The DSL](dsl.md) explains types, views and rounding.
"""


def made_by(name):
    return MAKES.get(name, name.upper()).split()


def row(name):
    function = getattr(ops, name)
    given = inspect.signature(function).parameters.values()
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in given])
    meaning = " ".join(inspect.getdoc(function).split())
    tick = "✓" * (bool(made_by(name)) and all(OPS[op].gradient for op in made_by(name)))
    return f"| `{name}{signature}` | {', '.join(made_by(name))} | {tick} | {meaning} |"


def page():
    lines = [INTRODUCTION.format(count=len(OPS), opaque=len(OPAQUE))]
    for title, modules in FAMILIES.items():
        lines += [f"## {title}\n", "| Constructor | Op | ∇ | Result |", "|---|---|---|---|"]
        for module in modules:
            names = (n for n in ops.__all__ if getattr(ops, n).__module__ == f"ggnb.ops._{module}")
            lines += map(row, names)
        lines.append("")
    lines += ["## Opaque ops\n", "These are shown and inspected, but never computed.\n"]
    lines += ["| Op | Why |", "|---|---|", *(f"| {op} | {why} |" for op, why in OPAQUE.items())]
    return "\n".join(lines) + "\n"


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == page(), "Run `python tests/ops/test_docs.py`."


def test_the_page_has_every_constructor_and_every_op():
    assert sorted(re.findall(r"^\| `(\w+)\(", page(), re.M)) == sorted(ops.__all__)
    assert {op for name in ops.__all__ for op in made_by(name)} == OPS.keys()


def test_the_worked_example_quotes_the_sources():
    text = (ROOT / "docs" / "adding-an-op.md").read_text("utf-8")
    quotations = re.findall(r"`(\S+/\S+)`:\n\n```(?:cpp|py)\n(.*?)```", text, re.S)
    assert len(quotations) == 3
    for path, code in quotations:
        assert set(code.splitlines()) <= set((ROOT / path).read_text("utf-8").splitlines())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
