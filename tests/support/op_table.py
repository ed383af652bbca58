"""The table of op tests. A case takes a `Draw` and returns a node.

A case for a constructor that makes several nodes also returns the call by which ggml does it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ggnb import ops
from ggnb._core.types import TYPES
from support.oracle import TOLERANCE

F16_TABLE = 2e-9  # A few entries of ggml's table, computed in f32, round the other way.
ANGLES = 2e-11  # ggml multiplies up its angles in f32.

WEIGHT_TYPES = [
    name for name, type in TYPES.items() if not type.integer and name not in ("f64", "q8_1", "q8_K")
]
CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1")


class Case(NamedTuple):
    build: Callable
    tolerance: float = TOLERANCE
    release: str = "1.0"


CASES = {}


def case(*variants, **options):
    """Enter a function in the table, once for each variant, which it gets after the Draw."""

    def enter(build):
        for variant in variants:
            CASES[f"{build.__name__}-{variant}"] = Case(lambda d, v=variant: build(d, v), **options)
        if not variants:
            CASES[build.__name__] = Case(build, **options)
        return build

    return enter


def maybe(d, value):
    return value if d.flag() else None


def row_length(d, type, most=40):
    block = TYPES[type].block
    return d.length(most) if block == 1 else block * d.int(1, 3)


# Views and copies


@case(tolerance=0)
def view(d):
    a = d.leaf(d.rng.standard_normal((3, 4, 5, 9)), d.float_type()).named("a")
    inner = ops.view(a, (8, 4, 3, 2), nb=a.nb, offset=a.nb[1])
    return ops.view(inner, (d.length(7), d.length(2), 2), nb=(2 * a.nb[1], a.nb[3]), offset=a.nb[0])


@case(tolerance=0)
def reshape(d):
    ne = d.ne()
    return ops.reshape(ops.cont(d.normal(ne)), d.rng.permutation(ne).tolist())


@case(tolerance=0)
def permute(d):
    return ops.transpose(ops.permute(d.normal(d.ne()), *d.rng.permutation(4).tolist()))


@case(tolerance=0)
def cont(d):
    ne = d.ne()
    return ops.cont(d.normal(ne, d.float_type()), ne=maybe(d, ne[::-1]))


@case(tolerance=0)
def dup(d):
    return ops.dup(d.indices(d.ne(), 2**31, -(2**31)) if d.flag() else d.normal(d.ne()))


@case(*CACHE_TYPES, "f8_e4m3", "mxfp4", "i32", tolerance=0)
def cast(d, type):
    a = d.normal([row_length(d, type), *d.lengths(3)], scale=d.pick(1, 300))
    return ops.cast(ops.cast(ops.cont(a), type), "f32")


@case(tolerance=0)
def cpy(d):
    ne = d.ne()
    return ops.cpy(d.normal(ne, d.float_type()), d.normal(ne[::-1], d.float_type()))


@case("set", "acc")
def window(d, name):
    ne = d.lengths(4)
    a = d.normal([n + d.int(1, 2) for n in ne])
    return getattr(ops, name)(a, d.normal(ne), offset=4 * d.pick(0, 1, a.ne[0]))


@case(*WEIGHT_TYPES, "i32", tolerance=0)
def get_rows(d, type):
    ne = [row_length(d, type), d.int(1, 6), *d.lengths(2, 2)]
    a = d.indices(ne, 2**31) if type == "i32" else d.normal(ne, type)
    return ops.get_rows(a, d.indices([d.length(), *ne[2:]], ne[1]))


@case()
def get_rows_back(d):
    width, count, rows = d.length(20), d.length(8), d.int(1, 4)
    a = d.normal([width, count], d.pick("f32", "f16"))
    return ops.get_rows_back(a, d.indices([count], rows), (width, rows))


@case(*CACHE_TYPES, tolerance=0)
def set_rows(d, type):
    width, count, batch = row_length(d, type), d.length(), d.lengths(2)
    a = d.leaf(d.rng.standard_normal((*batch[::-1], 6, width)), type)
    ids = np.argsort(d.rng.random((*d.part(batch)[::-1], 6)))[..., :count]
    b = d.normal([width, count, *batch], d.float_type())
    return ops.set_rows(a, b, ops.tensor(ids, type=d.pick("i32", "i64")))


@case(tolerance=0)
def repeat(d):
    ne = d.ne()
    return ops.repeat(d.normal(d.part(ne), d.float_type()), ne)


@case()
def repeat_back(d):
    ne = d.ne()
    return ops.repeat_back(d.normal(ne), d.part(ne))


@case("f32", "f16", "i64", "q8_0", tolerance=0)
def concat(d, type):
    ne, dim = [row_length(d, type), *d.lengths(3)], d.int(0, 3)
    other = [*ne[:dim], d.length() * (TYPES[type].block if dim == 0 else 1), *ne[dim + 1 :]]
    a, b = (
        d.indices(n, 2**40, type=type) if type == "i64" else d.normal(n, type) for n in (ne, other)
    )
    return ops.concat(a, b, dim)


@case(tolerance=0)
def pad(d):
    ne = d.lengths(4)
    sides = {f"{side}p{axis}": d.int(0, n) for axis, n in enumerate(ne) for side in "lr"}
    return ops.pad(d.normal(ne), **sides, circular=d.flag())


@case(tolerance=0)
def pad_reflect_1d(d):
    n = d.int(1, 9)
    return ops.pad_reflect_1d(d.normal([n, *d.lengths(3)]), d.int(0, n - 1), d.int(0, n - 1))


@case(tolerance=0)
def roll(d):
    ne = d.ne()
    return ops.roll(d.normal(ne), *(n and d.int(1 - n, n - 1) for n in ne))


# Element by element


@case("add", "sub", "mul", "div")
def binary(d, name):
    ne, type = d.ne(), d.float_type()
    return getattr(ops, name)(
        d.normal(ne, type), d.uniform(d.part(ne), 0.5, 2, d.pick(type, "f32"))
    )


@case("f16", "q8_0", "q4_K")
def add_cast(d, type):
    ne = [row_length(d, type), *d.lengths(3)]
    return ops.add(d.normal(ne, type), d.normal(ne), type="f32")


@case(release="b9222")
def add1(d):
    return ops.add1(d.normal(d.ne()), d.normal([1]))


@case()
def add_id(d):
    width, used, tokens, experts = d.length(40), *d.lengths(2), d.int(1, 4)
    ids = d.indices([used, tokens], experts, -1)
    return ops.add_id(d.normal([width, used, tokens, d.length(2)]), d.normal([width, experts]), ids)


@case(
    *("abs", "sgn", "neg", "step", "tanh", "elu", "relu", "sigmoid", "gelu_quick", "silu"),
    *("hardswish", "hardsigmoid", "exp", "expm1", "softplus", "gelu_erf", "floor", "ceil"),
    *("round", "trunc", "sqr", "sin", "cos"),
)
def unary(d, name):
    return getattr(ops, name)(d.normal(d.ne(), d.float_type(), scale=d.pick(1, 2)))


@case("sqrt", "log")
def positive(d, name):
    return getattr(ops, name)(d.uniform(d.ne(), 0.1, 9, d.float_type()))


@case(tolerance=F16_TABLE)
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


@case(tolerance=0)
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


@case(tolerance=F16_TABLE)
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


@case("lower", "lower_diag", "upper", "upper_diag", tolerance=0)
def tri(d, type):
    n = d.length(9)
    return ops.tri(d.normal([n, n, *d.lengths(2)], d.float_type()), type)


@case(tolerance=0)
def diag(d):
    return ops.diag(d.normal([d.length(9), 1, *d.lengths(2)], d.float_type()))


@case("diag_mask_inf", "diag_mask_zero", tolerance=0, release="b9222")
def diag_mask(d, name):
    return getattr(ops, name)(d.normal(d.lengths(4, 6)), d.int(0, 2))


@case()
def solve_tri(d):
    n, batch = d.length(12), d.lengths(2)
    a = d.normal([n, n, *batch], scale=0.2) + ops.tensor(2 * np.eye(n))
    return ops.solve_tri(a, d.normal([d.length(9), n, *batch]))


@case(tolerance=0)
def fill(d):
    return ops.fill(d.normal(d.ne(), d.pick("f32", "f16")), d.pick(d.real(), -np.inf))


@case()
def arange(d):
    return ops.arange(-d.real(), 10 * d.real(), d.real())


@case(tolerance=ANGLES)
def timestep_embedding(d):
    return ops.timestep_embedding(d.uniform([d.length()], 0, 30), d.length(21), max_period=1000)


# Products and attention


@case(*WEIGHT_TYPES)
def mul_mat(d, type):
    k, batch = row_length(d, type, 70), d.lengths(2)
    a = d.normal([k, d.length(20), *d.part(batch)], type, scale=max(k, 1) ** -0.5)
    b = d.normal([k, d.length(9), *batch], d.float_type() if type == "f32" else "f32")
    return ops.mul_mat(a, b, prec=maybe(d, "f32"), src_prec=maybe(d, "f16"))


@case()
def hadamard(d):
    matrix = np.kron(*[np.kron(*[[[1, 1], [1, -1]]] * 2)] * 2) / 4
    return ops.mul_mat(ops.tensor(matrix), d.normal([16, *d.lengths(3)]), hint="src0_is_hadamard")


@case("f32", "f16", "bf16", "q8_0", "q4_1", "q4_K", "mxfp4")
def mul_mat_id(d, type):
    k, experts, used, tokens = row_length(d, type), d.int(1, 6), d.length(), d.length(12)
    a = d.normal([k, d.length(9), experts], type, scale=max(k, 1) ** -0.5)
    b = d.normal([k, *d.part([used]), tokens])
    return ops.mul_mat_id(a, b, d.indices([used, tokens], experts, -1))


@case("f32", "f16", "q8_0")
def out_prod(d, type):
    rows, batch = d.length(20), d.lengths(2)
    a = d.normal([row_length(d, type), rows, *(d.part(batch) if type == "f32" else batch)], type)
    return ops.out_prod(a, d.normal([d.length(9), rows, *batch]))


@case("normal", "neox", "mrope", "imrope", "vision", "back", tolerance=ANGLES)
def rope(d, mode):
    turn, mode = (ops.rope_back, d.pick("normal", "neox")) if mode == "back" else (ops.rope, mode)
    n_dims, tokens = 2 * d.int(4, 12), d.length()
    options = {"n_dims": n_dims, "mode": mode, "freq_base": d.pick(100, 1e4, 1e6)}
    multi, size = mode not in ("normal", "neox"), 2 * n_dims
    if multi:
        options["sections"] = [d.int(0, 2), d.int(1, 2), d.int(0, 2), d.int(0, 2)]
    if mode != "vision":
        options["n_offs"] = 2 * d.int(0, 2)
        size = options["n_offs"] + n_dims + 2 * d.int(0, 2)
    if d.flag():
        options |= {"freq_scale": d.real(0.2, 1), "attn_factor": d.real(), "truncate": d.flag()}
        options |= {"ext_factor": d.pick(0, 0.7, 1), "n_ctx_orig": d.pick(64, 4096)}
    a = d.normal([size, d.length(), tokens, d.length(2)], "f32" if multi else d.pick("f32", "f16"))
    factors = maybe(d, ops.tensor(d.rng.uniform(1, 3, size // 2)))
    return turn(a, d.indices([tokens * (4 if multi else 1)], 9), factors, **options)


def masking(d, cells, tokens, batch, type):
    mask = d.pick(None, *[d.mask([cells, tokens + d.int(0, 2), *d.part(batch)], type)] * 3)
    sinks = maybe(d, ops.tensor(d.rng.standard_normal(batch[0])))
    return mask, {
        "max_bias": d.pick(0, 8) if mask else 0,
        "sinks": sinks,
        "scale": d.real(0.1, 0.5),
    }


@case()
def soft_max(d):
    ne = [d.length(40), d.length(), d.length(7), d.length(2)]
    mask, options = masking(d, *ne[:2], ne[2:], d.pick("f16", "f32"))
    return ops.soft_max(d.normal(ne, scale=5), mask, **options)


@case()
def soft_max_back(d):
    ne = d.ne()
    return ops.soft_max_back(d.normal(ne), d.uniform(ne, 0, 0.5), scale=d.real())


@case(*CACHE_TYPES)
def flash_attn_ext(d, type):
    cells, tokens, batch = d.length(20), d.length(), [d.length(6), d.length(2)]
    shared = [*d.part(batch[:1]), batch[1]]
    k, v = (d.normal([row_length(d, type), cells, *shared], type) for _ in "kv")
    mask, options = masking(d, cells, tokens, batch, "f16")
    options |= {"logit_softcap": d.pick(0, 3), "prec": maybe(d, "f32")}
    return ops.flash_attn_ext(d.normal([k.ne[0], tokens, *batch]), k, v, mask, **options)


@case()
def flash_attn_rows(d):
    size, cells, tokens, seqs = d.length(20), d.length(9), d.length(), d.length()
    k, v = (d.normal([size, 7, 2], "f16") for _ in "kv")
    q, mask = d.normal([size, tokens, 4, seqs]), d.mask([cells, tokens, 1, seqs])
    rows = d.indices([cells, seqs], 7, -2)
    return ops.flash_attn_ext(q, k, v, mask, scale=0.3, kv_rows=rows, n_kv_max=cells)


@case("f32", "f16", "q8_0")
def lightning_indexer(d, type):
    size, cells, (heads, tokens, streams) = row_length(d, type), d.length(9), d.lengths(3)
    q, k = d.normal([size, heads, tokens, streams]), d.normal([size, 1, cells, streams], type)
    mask = d.mask([cells, tokens, 1, *d.part([streams])])
    return ops.lightning_indexer(q, k, d.normal([heads, tokens, 1, streams]), mask)


@case(tolerance=0)
def top_k_mask(d):
    cells, picks, rows = d.length(12), d.length(6), d.lengths(3)
    return ops.top_k_mask(
        d.mask([cells, *d.part(rows)], d.pick("f16", "f32")),
        d.indices([d.length(), *rows], 8, -1),
        score=maybe(d, d.mask([picks, *rows], "f32")),
        blocks=maybe(d, d.indices([d.length(), picks], 13, -1)),
        extra=maybe(d, d.indices([d.length(), *rows], 13, -1)),
    )


@case("loss", "back")
def cross_entropy(d, which):
    ne = d.ne()
    labels = d.rng.random(ne[::-1])
    operands = d.normal(ne), ops.tensor(labels / labels.sum(-1, keepdims=True))
    if which == "loss":
        return ops.cross_entropy_loss(*operands)
    return ops.cross_entropy_loss_back(d.normal([1]), *operands)
