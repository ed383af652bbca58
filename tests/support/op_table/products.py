"""Matrix products and attention."""

import numpy as np

from ggnb import ops
from support.op_table.case import (
    CACHE_TYPES,
    WEIGHT_TYPES,
    case,
    maybe,
    row_length,
)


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


@case("normal", "neox", "mrope", "imrope", "vision", "back")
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


@case(exact=True)
def top_k_mask(d):
    cells, picks, rows = d.length(12), d.length(6), d.lengths(3)
    return ops.top_k_mask(
        d.mask([cells, *d.part(rows)], d.pick("f16", "f32")),
        d.indices([d.length(), *rows], 8, -1),
        score=maybe(d, d.mask([picks, *rows], "f32")),
        blocks=maybe(d, d.indices([d.length(), picks], 13, -1)),
        extra=maybe(d, d.indices([d.length(), *rows], 13, -1)),
    )


@case("sgd", "adamw")
def opt_step(d, which):
    ne = d.ne()
    a = ops.tensor(d.rng.standard_normal(ne[::-1]), param=True)
    if which == "sgd":
        return ops.opt_step_sgd(a, d.normal(ne), ops.tensor(d.rng.random(2)))
    squares, params = (ops.tensor(d.rng.random(shape)) for shape in (ne[::-1], 7))
    return ops.opt_step_adamw(a, d.normal(ne), d.normal(ne), squares, params)


@case("loss", "back")
def cross_entropy(d, which):
    ne = d.ne()
    labels = d.rng.random(ne[::-1])
    operands = d.normal(ne), ops.tensor(labels / labels.sum(-1, keepdims=True))
    if which == "loss":
        return ops.cross_entropy_loss(*operands)
    return ops.cross_entropy_loss_back(d.normal([1]), *operands)
