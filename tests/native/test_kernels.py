"""The vectorised kernels on every target. tests/ops has every op against ggml on the best one."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.measures import nmse
from support.native_cases import large_nodes, table_nodes
from support.oracle import assert_close


def both(node, **options):
    return [gg.run(node, backend=b, **options)[node].numpy() for b in ("native", "reference")]


@pytest.mark.parametrize("rounding", ["ggml", "none"])
def test_large_operands_agree_with_the_reference(target, rounding):
    errors = {name: nmse(*both(node, rounding=rounding)) for name, node in large_nodes().items()}
    assert {name: error for name, error in errors.items() if not error < 3e-13} == {}


def test_every_op_gives_the_same_on_each_target(target, exhaustive):
    for node in table_nodes(5 if exhaustive else 1):
        tolerance = 1e-9 if node.op in ("GELU", "GEGLU") else 1e-11  # a table entry may differ
        assert_close(*both(node), node.type, tolerance)


def test_silu_is_accurate_in_every_element(target):
    x = np.append(np.linspace(-86, 90, 20_001), [-200, 3e38, np.inf, -np.inf, np.nan, -0.0])
    np.testing.assert_allclose(*both(ops.silu(ops.tensor(x))), rtol=4e-7)


def test_soft_max_keeps_subnormal_shares_and_spreads_nan(target):
    rows = [[0, -100, -np.inf], [-np.inf] * 3, [np.nan, 0, 1], [0, 1, np.nan], [np.inf, 0, 0]]
    actual, expected = both(ops.soft_max(ops.tensor(rows)))
    np.testing.assert_array_equal(actual, expected)
    assert actual[0, 1] > 0


@pytest.mark.parametrize("cap", [0.01, 1.0, 50.0, 1e6])
def test_softcap_is_accurate_for_small_and_large_scores(cap, target):
    rng = np.random.default_rng(0)
    q, k, v = (ops.tensor(rng.standard_normal((n, 8))) for n in (5, 60, 60))
    assert nmse(*both(ops.flash_attn_ext(q, k, v, scale=1.0, logit_softcap=cap))) < 2e-13


@pytest.mark.parametrize("operand", [1, 2])
def test_a_nan_in_the_cache_reaches_only_the_queries_that_see_it(operand, target):
    arrays = np.random.default_rng(0).standard_normal((3, 20, 8))
    arrays[operand, 11, 3] = np.nan
    mask = np.where(np.tri(20), 0, -np.inf)
    mask[0] = -np.inf
    node = ops.flash_attn_ext(*map(ops.tensor, arrays), ops.tensor(mask, type="f16"), scale=1.0)
    actual, expected = both(node)
    assert np.isnan(actual).any((1, 2)).tolist() == [False] * 11 + [True] * 9
    assert not actual[0].any()
    assert nmse(actual, expected) < 1e-13


def test_long_rows_lose_no_accuracy(target):
    rng = np.random.default_rng(0)
    a, b = (ops.tensor(rng.standard_normal((n, 50_000))) for n in (7, 4))
    assert nmse(*both(ops.mul_mat(a, b))) < 5e-13


def test_integers_are_copied_exactly():
    whole = np.array([2**62 + 1, -(2**40) - 3, 7])
    assert both(ops.dup(ops.tensor(whole, type="i64")))[0].tolist() == whole.tolist()
    wide = ops.cast(ops.tensor([2**31 - 1, -5], type="i32"), "i64")
    assert both(wide)[0].tolist() == [2**31 - 1, -5]
    assert both(ops.cast(ops.tensor([2.9, -2.9]), "i32"))[0].tolist() == [2, -2]
