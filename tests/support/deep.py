"""Small graphs of many layers."""

import numpy as np

import ggnb as gg
from ggnb import ops

WIDTH, TOKENS, CELLS = 32, 3, 4


def weight(name, *shape, type="f32"):
    values = np.random.default_rng(list(name.encode())).normal(size=shape) / shape[-1] ** 0.5
    return ops.tensor(values, name=name, type=type)


def mlp(depth, type_of=lambda layer: "f32", width=WIDTH):
    x = ops.input("x", ne=(width, TOKENS))
    for n in range(depth):
        normed = ops.rms_norm(x, eps=1e-5).named("norm")
        up = ops.mul_mat(weight(f"blk.{n}.up", width, width, type=type_of(n)), normed)
        x = (x + ops.silu(up) * weight(f"blk.{n}.gain", width)).named(f"l_out-{n}")
    return gg.Graph(x.named("out"))


def attention(depth, cache_type="f16"):
    """Every other layer sees only two cells. The last token sees none at all."""
    x = ops.input("x", ne=(WIDTH, TOKENS))
    cells = ops.tensor(np.arange(TOKENS), name="cells", type="i64")
    distance = np.arange(TOKENS)[:, None] - np.arange(CELLS)
    seen = [(distance >= 0) & (distance < reach) & (distance[:, :1] < 2) for reach in (9, 1)]
    masks = [ops.tensor(np.where(visible, 0, -np.inf), type="f16") for visible in seen]
    for n in range(depth):
        empty = ops.tensor(np.zeros((CELLS, WIDTH)), name=f"cache_{n}", type=cache_type)
        cache = ops.set_rows(empty, ops.mul_mat(weight(f"blk.{n}.kv", WIDTH, WIDTH), x), cells)
        mixed = ops.flash_attn_ext(x, cache, cache, masks[n % 2], scale=0.1)
        x = ops.tanh(x + ops.reshape(mixed, x.ne)).named(f"l_out-{n}")
    return gg.Graph(x.named("out"))


def experts(depth):
    x = ops.input("x", ne=(WIDTH, TOKENS))
    for n in range(depth):
        chosen = ops.argsort_top_k(ops.mul_mat(weight(f"blk.{n}.router", 4, WIDTH), x), 1)
        all_experts = weight(f"blk.{n}.experts", 4, WIDTH, WIDTH, type="q8_0")
        routed = ops.mul_mat_id(all_experts, ops.reshape(x, (WIDTH, 1, TOKENS)), chosen)
        x = ops.tanh(x + ops.reshape(routed, x.ne))
    return gg.Graph(x.named("out"))


def inputs(*batch, width=WIDTH):
    return {"x": np.random.default_rng(0).normal(size=(*batch, TOKENS, width)).astype(np.float32)}


def reference(graph, given, name="out", **options):
    return gg.run(graph, given, backend="reference", **{"rounding": "none", **options})[
        name
    ].numpy()


def assert_near(actual, expected):
    """For some tens of nodes in f32, none of which rounds to a narrower type."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())
