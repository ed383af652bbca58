"""Views, copies and other ops that move elements."""

import numpy as np

from ggnb import ops
from ggnb._core.types import TYPES
from support.op_table.case import (
    CACHE_TYPES,
    WEIGHT_TYPES,
    case,
    maybe,
    row_length,
)


@case(exact=True)
def view(d):
    a = d.leaf(d.rng.standard_normal((3, 4, 5, 9)), d.float_type()).named("a")
    inner = ops.view(a, (8, 4, 3, 2), nb=a.nb, offset=a.nb[1])
    return ops.view(inner, (d.length(7), d.length(2), 2), nb=(2 * a.nb[1], a.nb[3]), offset=a.nb[0])


@case(exact=True)
def reshape(d):
    ne = d.ne()
    return ops.reshape(ops.cont(d.normal(ne)), d.rng.permutation(ne).tolist())


@case(exact=True)
def permute(d):
    return ops.transpose(ops.permute(d.normal(d.ne()), *d.rng.permutation(4).tolist()))


@case(exact=True)
def cont(d):
    ne = d.ne()
    return ops.cont(d.normal(ne, d.float_type()), ne=maybe(d, ne[::-1]))


@case(exact=True)
def dup(d):
    return ops.dup(d.indices(d.ne(), 2**31, -(2**31)) if d.flag() else d.normal(d.ne()))


@case(*CACHE_TYPES, "f8_e4m3", "mxfp4", "i32", exact=True)
def cast(d, type):
    a = d.normal([row_length(d, type), *d.lengths(3)], scale=d.pick(1, 300))
    return ops.cast(ops.cast(ops.cont(a), type), "f32")


@case(exact=True)
def cpy(d):
    ne = d.ne()
    return ops.cpy(d.normal(ne, d.float_type()), d.normal(ne[::-1], d.float_type()))


@case("set", "acc", exact=True)
def window(d, name):
    ne = d.lengths(4)
    a = d.normal([n + d.int(1, 2) for n in ne])
    return getattr(ops, name)(a, d.normal(ne), offset=4 * d.pick(0, 1, a.ne[0]))


@case(*WEIGHT_TYPES, "i32", exact=True)
def get_rows(d, type):
    ne = [row_length(d, type), d.int(1, 6), *d.lengths(2, 2)]
    a = d.indices(ne, 2**31) if type == "i32" else d.normal(ne, type)
    return ops.get_rows(a, d.indices([d.length(), *ne[2:]], ne[1]))


@case()
def get_rows_back(d):
    width, count, rows = d.length(20), d.length(8), d.int(1, 4)
    a = d.normal([width, count + d.int(0, 2)], d.pick("f32", "f16"))
    return ops.get_rows_back(a, d.indices([count], rows), (width, rows))


@case(*CACHE_TYPES, exact=True)
def set_rows(d, type):
    width, count, batch = row_length(d, type), d.length(), d.lengths(2)
    a = d.leaf(d.rng.standard_normal((*batch[::-1], 6, width)), type)
    ids = np.argsort(d.rng.random((*d.part(batch)[::-1], 6)))[..., :count]
    b = d.normal([width, count, *batch], d.float_type())
    return ops.set_rows(a, b, ops.tensor(ids, type=d.pick("i32", "i64")))


@case(exact=True)
def repeat(d):
    ne = d.ne()
    return ops.repeat(d.normal(d.part(ne), d.float_type()), ne)


@case()
def repeat_back(d):
    ne = d.ne()
    return ops.repeat_back(d.normal(ne), d.part(ne))


@case("f32", "f16", "i64", "q8_0", exact=True)
def concat(d, type):
    ne, dim = [row_length(d, type), *d.lengths(3)], d.int(0, 3)
    other = [*ne[:dim], d.length() * (TYPES[type].block if dim == 0 else 1), *ne[dim + 1 :]]
    a, b = (
        d.indices(n, 2**40, type=type) if type == "i64" else d.normal(n, type) for n in (ne, other)
    )
    return ops.concat(a, b, dim)


@case(exact=True)
def pad(d):
    ne = d.lengths(4)
    sides = {f"{side}p{axis}": d.int(0, n) for axis, n in enumerate(ne) for side in "lr"}
    return ops.pad(d.normal(ne), **sides, circular=d.flag())


@case(exact=True)
def pad_reflect_1d(d):
    n = d.int(1, 9)
    return ops.pad_reflect_1d(d.normal([n, *d.lengths(3)]), d.int(0, n - 1), d.int(0, n - 1))


@case(exact=True)
def roll(d):
    ne = d.ne()
    return ops.roll(d.normal(ne), *(n and d.int(1 - n, n - 1) for n in ne))
