"""Small graphs that several tests share."""

import ggnb as gg
from ggnb import ops


def residual_stack(depth, name=lambda layer: "w"):
    x = ops.scale(ops.input("x", ne=(8, 3)), 2.0)
    for layer in range(depth):
        w = ops.input(name(layer), ne=(8, 8))
        x = x + ops.silu(ops.mul_mat(w, ops.rms_norm(x, eps=1e-5)))
    return gg.Graph(ops.sum(x))
