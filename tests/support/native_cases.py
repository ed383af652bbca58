"""Nodes for the tests of the native code, and their comparison with the reference."""

import numpy as np

import ggnb as gg
from ggnb import ops
from support.draw import Draw
from support.op_table import CASES, examples
from support.rounding import assert_close

# The op table, less the cases whose operands ggml is slow to make.
QUICK_CASES = [name for name in CASES if not any(f"iq{bits}" in name for bits in "123")]


def both(node, rounding="ggml"):
    backends = ("native", "reference")
    return [gg.run(node, backend=b, rounding=rounding)[node].numpy() for b in backends]


def assert_near_reference(node, rounding="ggml", exact=False):
    assert_close(*both(node, rounding), node, exact=exact, rounding=rounding, sides=1, native=True)


def table_nodes(count, **options):
    """`count` small nodes for each of the quick cases."""
    return [node for name in QUICK_CASES for node, _ in examples(name, count, **options)]


def large_nodes():
    """By name, nodes that span several tasks, tiles and chunks, and end in part of one."""
    draw = Draw(0)

    def normal(*ne, type="f32"):
        return ops.tensor(draw.rng.standard_normal(ne[::-1]), type=type)

    def attention(tokens, cells, type, **options):
        q, k = normal(64, tokens, 6), normal(64, cells, 2, type=type)
        v = normal(32 if type == "q4_1" else 37, cells, 2, type=type)
        ahead = np.arange(cells) - np.arange(cells - tokens, cells)[:, None]
        mask = ops.tensor(np.where((ahead > 0) | (ahead < -70), -np.inf, ahead / 8), type="f16")
        return ops.flash_attn_ext(q, k, v, mask, scale=0.2, **options)

    wide, rows = normal(4100, 5), normal(2304, 9, 2)
    repeated = ops.tensor(np.arange(9) % 4, type="i64")
    return {
        "add": normal(4100, 5) + normal(41),
        "sub": ops.sub(wide, normal(2050)),
        "scale": ops.scale(wide, 0.3, bias=2.0),
        "swiglu": ops.swiglu(wide, swapped=True),
        "gelu_quick": ops.gelu_quick(wide),
        "norm": ops.norm(wide, eps=1e-5),
        "rms_norm": ops.rms_norm(wide, eps=1e-5),
        "soft_max": ops.soft_max(wide, draw.mask((4100, 5)), scale=3.0),
        "rope": ops.rope(normal(64, 5, 40), draw.indices([40], 4000), mode="neox"),
        "cont": ops.cont(ops.transpose(wide), ne=(2050, 10)),
        "cast": ops.cast(rows, "q5_1"),
        "cpy": ops.cpy(normal(2304, 3, type="q8_0"), normal(3456, 2, type="f16")),
        "cpy-split-blocks": ops.cpy(normal(96, 50, type="q4_0"), normal(100, 48)),
        "get_rows": ops.get_rows(normal(2304, 7, type="q4_0"), draw.indices([20], 7)),
        "set_rows": ops.set_rows(normal(2304, 5, 2, type="f16"), rows, repeated),
        "mul_mat-f32": ops.mul_mat(normal(515, 53, 2), normal(515, 37, 4)),
        "mul_mat-f16": ops.mul_mat(normal(1100, 77, type="f16"), normal(1100, 2)),
        "mul_mat-q8_0": ops.mul_mat(normal(544, 53, type="q8_0"), normal(544, 66)),
        "mul_mat-transposed": ops.mul_mat(ops.transpose(normal(29, 300)), normal(300, 9)),
        "mul_mat-batches": ops.mul_mat(normal(8, 3), normal(8, 4200)),
        "mul_mat_id": ops.mul_mat_id(
            normal(288, 29, 5, type="q4_1"), normal(288, 1, 23), draw.indices([2, 23], 5, low=-1)
        ),
        "attention-prompt": attention(35, 130, "f16", max_bias=4.0),
        "attention-token": attention(1, 200, "f32", logit_softcap=3.0, sinks=normal(6)),
        "attention-q4_1": attention(7, 100, "q4_1"),
    }
