"""Ops on single elements, rows and matrices."""

import numpy as np

from ggnb import ops
from support.op_table.case import (
    case,
    row_length,
)

# Element by element


@case("add", "sub", "mul", exact=True)
@case("div")
def binary(d, name):
    ne, type = d.ne(), d.float_type()
    return getattr(ops, name)(
        d.normal(ne, type), d.uniform(d.part(ne), 0.5, 2, d.pick(type, "f32"))
    )


@case("f16", "q8_0", "q4_K")
def add_cast(d, type):
    ne = [row_length(d, type), *d.lengths(3)]
    return ops.add(d.normal(ne, type), d.normal(ne), type="f32")


@case(exact=True, release="b9222")
def add1(d):
    return ops.add1(d.normal(d.ne()), d.normal([1]))


@case(exact=True)
def add_id(d):
    width, used, tokens, experts = d.length(40), *d.lengths(2), d.int(1, 4)
    ids = d.indices([used, tokens], experts, -1)
    return ops.add_id(d.normal([width, used, tokens, d.length(2)]), d.normal([width, experts]), ids)


@case("abs", "sgn", "neg", "step", "relu", "floor", "ceil", "round", "trunc", "sqr", exact=True)
@case("tanh", "elu", "sigmoid", "gelu_quick", "silu", "hardswish", "hardsigmoid", "exp", "expm1")
@case("softplus", "gelu_erf", "sin", "cos")
def unary(d, name):
    return getattr(ops, name)(d.normal(d.ne(), d.float_type(), scale=d.pick(1, 2)))


@case("sqrt", "log")
def positive(d, name):
    return getattr(ops, name)(d.uniform(d.ne(), 0.1, 9, d.float_type()))


@case()
def gelu(d):
    return ops.gelu(d.normal(d.ne(), d.float_type(), scale=d.pick(1, 8)))


@case()
def xielu(d):
    return ops.xielu(d.normal(d.ne()), alpha_n=d.real(), alpha_p=d.real(), beta=0.5, eps=-1e-6)


@case()
def leaky_relu(d):
    return ops.leaky_relu(d.normal(d.ne(), d.float_type()), d.real())


@case()
def scale(d):
    return ops.scale(d.normal(d.ne(), d.float_type()), d.real(), bias=d.pick(0, d.real()))


@case(exact=True)
def clamp(d):
    return ops.clamp(d.normal(d.ne(), d.float_type()), -d.real(), d.real())


@case("silu_back", "sigmoid_back")
def unary_back(d, name):
    ne = d.ne()
    return getattr(ops, name)(d.normal(ne), d.normal(ne))


@case("reglu", "swiglu", "geglu_erf", "geglu_quick", "swiglu_oai", "swiglu_clamp")
def glu(d, name):
    ne, type = d.ne(), d.float_type()
    options = {"swiglu_oai": {"alpha": 1.7, "limit": 1.2}, "swiglu_clamp": {"limit": 0.9}}.get(name)
    if d.flag():
        return getattr(ops, name)(d.normal(ne, type), d.normal(ne, type), **options or {})
    a = d.normal([2 * ne[0] + d.flag(), *ne[1:]], type)
    return getattr(ops, name)(a, **options or {"swapped": d.flag()})


@case()
def geglu(d):
    return glu(d, "geglu")


# Rows and matrices


@case("sum", "sum_rows", "mean", "cumsum")
def reduction(d, name):
    return getattr(ops, name)(d.uniform(d.ne(), -0.5, 1))


@case()
def count_equal(d):
    ne = d.ne()[:2]  # ggml miscounts the rows of axes 2 and 3.
    return ops.count_equal(d.indices(ne, 3), d.indices(ne, 3))


@case()
def argmax(d):
    return ops.argmax(ops.round(d.normal(d.ne()[:2])))


@case("asc", "desc")
def argsort(d, order):
    return ops.argsort(d.normal(d.ne()), order)


@case("top_k", "argsort_top_k")
def largest(d, name):
    a = d.normal(d.ne())
    k = d.int(min(a.ne[0], 1), a.ne[0])
    node = getattr(ops, name)(a, k)
    return node if name == "top_k" else (node, (name, a, k))


@case("norm", "rms_norm", "l2_norm")
def norm(d, name):
    return getattr(ops, name)(d.normal(d.ne()), eps=d.pick(1e-2, 2.0))


@case()
def rms_norm_back(d):
    ne = d.ne()
    return ops.rms_norm_back(d.normal(ne), d.normal(ne), eps=0.1)


@case()
def group_norm(d):
    return ops.group_norm(
        d.normal([*d.lengths(2), d.length(9), d.length(2)]), d.int(1, 5), eps=0.01
    )


@case("lower", "lower_diag", "upper", "upper_diag", exact=True)
def tri(d, type):
    n = d.length(9)
    return ops.tri(d.normal([n, n, *d.lengths(2)], d.float_type()), type)


@case(exact=True)
def diag(d):
    return ops.diag(d.normal([d.length(9), 1, *d.lengths(2)], d.float_type()))


@case("diag_mask_inf", "diag_mask_zero", exact=True, release="b9222")
def diag_mask(d, name):
    return getattr(ops, name)(d.normal(d.lengths(4, 6)), d.int(0, 2))


@case()
def solve_tri(d):
    n, batch = d.length(12), d.lengths(2)
    a = d.normal([n, n, *batch], scale=0.2) + ops.tensor(2 * np.eye(n))
    return ops.solve_tri(a, d.normal([d.length(9), n, *batch]))


@case(exact=True)
def fill(d):
    return ops.fill(d.normal(d.ne(), d.pick("f32", "f16")), d.pick(d.real(), -np.inf))


@case()
def arange(d):
    return ops.arange(-d.real(), 10 * d.real(), d.real())


@case()
def timestep_embedding(d):
    return ops.timestep_embedding(d.uniform([d.length()], 0, 30), d.length(21), max_period=1000)
