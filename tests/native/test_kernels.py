"""The vectorised kernels on every target. tests/ops has every op against ggml on the best one."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from support import oracle
from support.native_cases import QUICK_CASES, assert_near_reference, both, large_nodes
from support.op_table import CASES, examples
from support.rounding import FUNCTION_STEPS, steps_limit


@pytest.mark.parametrize("rounding", ["ggml", "none"])
def test_large_operands_agree_with_the_reference(target, rounding):
    for name, node in large_nodes().items():
        assert_near_reference(node.named(name), rounding)


@pytest.mark.slow
def test_products_and_attention_agree_with_ggml(target, exhaustive):
    for name in QUICK_CASES:
        if name.startswith(("mul_mat", "flash_attn")):
            for node, call in examples(name, 5 if exhaustive else 1):
                oracle.agrees(node, "native", release=CASES[name].release, call=call)


def test_every_op_gives_the_same_on_each_target(target, exhaustive):
    for name in QUICK_CASES:
        for node, _ in examples(name, 5 if exhaustive else 1):
            assert_near_reference(node, exact=CASES[name].exact)


def test_silu_is_accurate_in_every_element(target):
    x = np.append(np.linspace(-86, 90, 20_001), [-200, 3e38, np.inf, -np.inf, np.nan, -0.0])
    steps = FUNCTION_STEPS + 2  # exp, a sum and a quotient
    np.testing.assert_allclose(*both(ops.silu(ops.tensor(x))), steps_limit(steps))


def test_soft_max_keeps_subnormal_shares_and_spreads_nan(target):
    rows = [[0, -100, -np.inf], [-np.inf] * 3, [np.nan, 0, 1], [0, 1, np.nan], [np.inf, 0, 0]]
    actual, expected = both(ops.soft_max(ops.tensor(rows)))
    np.testing.assert_array_equal(actual, expected)
    assert actual[0, 1] > 0


@pytest.mark.parametrize("cap", [0.01, 1.0, 50.0, 1e6])
def test_softcap_is_accurate_for_small_and_large_scores(cap, target):
    rng = np.random.default_rng(0)
    q, k, v = (ops.tensor(rng.standard_normal((n, 8))) for n in (5, 60, 60))
    assert_near_reference(ops.flash_attn_ext(q, k, v, scale=1.0, logit_softcap=cap))


@pytest.mark.parametrize("operand", [1, 2])
def test_a_nan_in_the_cache_reaches_only_the_queries_that_see_it(operand, target):
    arrays = np.random.default_rng(0).standard_normal((3, 20, 8))
    arrays[operand, 11, 3] = np.nan
    mask = np.where(np.tri(20), 0, -np.inf)
    mask[0] = -np.inf
    node = ops.flash_attn_ext(*map(ops.tensor, arrays), ops.tensor(mask, type="f16"), scale=1.0)
    actual, _ = both(node)
    assert np.isnan(actual).any((1, 2)).tolist() == [False] * 11 + [True] * 9
    assert not actual[0].any()
    assert_near_reference(node)


@pytest.mark.parametrize("columns", [1, 4])
def test_long_rows_lose_no_accuracy(columns, target):
    rng = np.random.default_rng(0)
    a, b = (ops.tensor(rng.standard_normal((n, 50_000))) for n in (7, columns))
    assert_near_reference(ops.mul_mat(a, b))


@pytest.mark.parametrize("mode", ["normal", "neox"])
def test_rope_is_accurate_at_any_position(mode, target):
    """Pairs of (1, 0) become the cosine and sine of their angles."""
    positions = np.array([0, 1, -7, 355, 131_071, 2**24 - 1, 2**24, 2**31 - 1, -(2**31)])
    pairs, axis = 21, 2 if mode == "normal" else 1
    x = np.stack([np.full((len(positions), pairs), part) for part in (1.0, 0.0)], axis)
    rows = ops.tensor(x.reshape(len(positions), 1, -1))
    node = ops.rope(rows, ops.tensor(positions), mode=mode, freq_base=2.0**pairs)
    angles = positions[:, None] * 0.5 ** np.arange(pairs)
    expected = np.stack([np.cos(angles), np.sin(angles)], axis).ravel()
    actual = gg.run(node)[node].numpy().ravel()
    speed_error = 2**-49 * np.stack([np.abs(angles)] * 2, axis).ravel()  # a few steps in f64
    assert (np.abs(actual - expected) <= 2**-24 + speed_error).all()


@pytest.mark.parametrize("columns", [1, 5, 700])
def test_products_in_a_row_give_what_each_gives_alone(columns, target):
    """One may reuse the columns that the one before prepared. Slots of memory are reused too."""
    rng = np.random.default_rng(0)
    x = ops.tensor(rng.standard_normal((2 * columns, 512)))
    first, second = (ops.view(x, (512, columns), offset=n * columns * 2048) for n in (0, 1))
    spaced = ops.view(x, (512, columns), nb=(4, 4096))
    operands = [first, first, second, spaced, *(ops.scale(first, s) for s in (2.0, 3.0, 4.0))]
    weights = [ops.tensor(rng.standard_normal((3, 512)), type=t) for t in ("f16", "q8_0", "q4_1")]
    nodes = [ops.mul_mat(weights[1], b) for b in operands] + [
        ops.mul_mat(a, first) for a in weights
    ]
    together = gg.run(gg.Graph(*nodes), keep=[])
    for node in nodes:
        assert together[node].numpy().tobytes() == gg.run(node)[node].numpy().tobytes()


def test_integers_are_copied_exactly():
    whole = np.array([2**62 + 1, -(2**40) - 3, 7])
    assert both(ops.dup(ops.tensor(whole, type="i64")))[0].tolist() == whole.tolist()
    wide = ops.cast(ops.tensor([2**31 - 1, -5], type="i32"), "i64")
    assert both(wide)[0].tolist() == [2**31 - 1, -5]
    assert both(ops.cast(ops.tensor([2.9, -2.9]), "i32"))[0].tolist() == [2, -2]
