"""The tests' own limits: they let any order of summation through, and catch a small fault."""

import functools

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from support import rounding
from support.arithmetic import Arithmetic
from support.op_table import CASES, examples


def one_by_one(terms):
    return np.cumsum(terms, -1, dtype=terms.dtype)[..., -1]


def in_lanes(lanes, terms):
    padding = [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % lanes)]
    rows = np.pad(terms, padding).reshape(*terms.shape[:-1], -1, lanes)
    return pairwise(one_by_one(rows.swapaxes(-1, -2)))


def pairwise(terms):
    half = terms.shape[-1] // 2
    if not half:
        return terms[..., 0]
    return pairwise(terms[..., :half]) + pairwise(terms[..., half:])


def single(terms):
    return terms.astype(np.float32)


def fused(terms):
    """As with FMA: each term is exact, and only the running sum is rounded."""
    total = np.zeros(terms.shape[:-1], np.float32)
    for term in np.moveaxis(terms, -1, 0):
        total = single(total + term)
    return total


def one_dropped(terms):
    """Each sum loses its last term but for zeros, as a loop that ends too soon would."""
    present = terms != 0
    counts = present.sum(-1, keepdims=True)
    last = present & (present.cumsum(-1) == counts) & (counts > 1)
    return np.where(last, 0, terms).sum(-1)


ORDERS = {
    "one by one": lambda terms: one_by_one(single(terms)),
    "reversed": lambda terms: one_by_one(single(terms[..., ::-1])),
    "8 lanes": lambda terms: in_lanes(8, single(terms)),
    "16 lanes": lambda terms: in_lanes(16, single(terms)),
    "pairwise": lambda terms: pairwise(single(terms)),
    "fused": fused,
}
FAULTS = {
    "a term dropped": one_dropped,
    "f16 sums": lambda terms: one_by_one(terms.astype(np.float16)),
}
FACTOR = 1 + 2e-5  # on the whole of an f32 result


class Single(Arithmetic):
    """Each step rounded to f32, and each sum taken by `order`."""

    def __init__(self, order):
        super().__init__()
        self.order = order

    def rounded(self, result, function, operands):
        return single(result).astype(np.float64)

    def add_up(self, terms):
        return self.order(terms).astype(np.float64)


def sums_in(node):
    """How many of the result's elements depend on a sum of several terms."""
    whole, short = (Single(order).run(node) for order in (one_by_one, one_dropped))
    return np.count_nonzero(whole != short)


@functools.cache
def example(name):
    """Of the case's first nodes, one in f32 with the most sums."""
    nodes = [node for node, _ in examples(name, 4)]
    return max(nodes, key=lambda node: (node.type == "f32", sums_in(node)))


def assert_tells_orders_from_faults(node, factor=FACTOR):
    limit = rounding.limit(node)
    results = {name: Single(order).run(node) for name, order in ORDERS.items()}
    exact = results["pairwise"]
    for name, result in results.items():
        assert limit.used(result, results["one by one"]) <= 1, name
    for name, fault in FAULTS.items():
        assert limit.used(Single(fault).run(node), exact) > 1, name
    if factor and node.type == "f32":
        assert limit.used(exact * factor, exact) > 1


# ggml's encoders for the iq types take seconds to start, and they sum like the other block types.
INEXACT = [name for name, case in CASES.items() if not case.exact and "-iq" not in name]


@pytest.mark.parametrize("name", INEXACT)
def test_each_case_passes_in_any_order_and_fails_with_a_fault(name):
    node = example(name)
    if sums_in(node):
        assert_tells_orders_from_faults(node)
        return
    exact = Arithmetic().run(node)
    with pytest.raises(AssertionError):
        rounding.assert_close(exact * (FACTOR if node.type == "f32" else 1.02), exact, node)


def test_the_sums_of_these_ops_are_seen():
    summing = {example(name).op for name in INEXACT if sums_in(example(name))}
    assert summing >= {
        "MUL_MAT",
        "FLASH_ATTN_EXT",
        "RMS_NORM",
        "CUMSUM",
        "GET_ROWS_BACK",
        "SSM_SCAN",
    }


@pytest.mark.parametrize("mean", [0, 1])
def test_long_sums(mean):
    a, b = np.random.default_rng(0).normal(mean, 1, (2, 8, 4096))
    assert_tells_orders_from_faults(ops.mul_mat(ops.tensor(a), ops.tensor(b)))


def test_the_native_limit_is_too_narrow_for_a_long_sum_taken_one_by_one():
    a, b = np.random.default_rng(0).standard_normal((2, 6, 50_000))
    node = ops.mul_mat(ops.tensor(a), ops.tensor(b))
    result, exact = Single(fused).run(node), Arithmetic().run(node)
    assert rounding.limit(node, sides=1).used(result, exact) <= 1
    assert rounding.limit(node, sides=1, native=True).used(result, exact) > 1


def test_terms_that_cancel_get_the_limit_of_their_size():
    terms = np.random.default_rng(0).normal(0, 1000, (50, 512))
    node = ops.sum_rows(ops.tensor(terms - terms.mean(-1, keepdims=True)))
    assert_tells_orders_from_faults(node, factor=None)


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("count", [2, 30, 700])
def test_the_variance_covers_every_order_and_is_near_that_of_the_worst(count, mean):
    terms = np.random.default_rng(0).normal(mean, 1, (2000, count))
    total = terms.sum(-1)
    bound = rounding.sum_variance(count, total, np.square(terms).sum(-1)) * rounding.F32**2 / 3
    errors = [order(terms) - total for order in ORDERS.values()]
    assert 1 / 3 < np.mean(np.square(errors) / bound, axis=1).max() < 1
    assert (np.abs(errors) < rounding.sum_limit(terms)).all()


def test_one_element_among_many_is_held_to_its_own_size():
    node = ops.exp(ops.tensor(np.linspace(-20, 20, 5000)))
    exact = Arithmetic().run(node)
    wrong = exact.copy()
    wrong[0] *= FACTOR
    assert rounding.limit(node).used(wrong, exact) > 1


def test_a_short_float_may_round_the_other_way_only_at_a_tie():
    step = 2.0**-10
    terms = [[1, step / 2, 2.0**-24], [1, step / 4, 2.0**-24]]
    node = ops.cast(ops.sum_rows(ops.tensor(terms)), "f16")
    limit, exact = rounding.limit(node), gg.run(node, backend="reference")[node].numpy().ravel()
    assert exact.tolist() == [1, 1]
    assert limit.used([1 + step, 1], exact) <= 1
    assert limit.used([1 + 2 * step, 1], exact) > 1
    assert limit.used([1, 1 + step], exact) > 1
