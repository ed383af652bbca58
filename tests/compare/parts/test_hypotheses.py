"""Each family of hypotheses on a graph of a few nodes: the kind, the node and the fitted value."""

import numpy as np
import pytest

from ggnb import ops
from ggnb._diagnose.compare.hypotheses.masks import Pattern, Shape
from ggnb._diagnose.compare.weights.orders import interleaved
from support.segments import changes, normal

X, Y = ops.tensor(normal(8, 8), name="x"), ops.tensor(normal(8, 8, seed=1), name="y")
HEADS = ops.tensor(normal(6, 2, 16), name="heads")
POSITIONS = ops.tensor(np.arange(6), name="positions", type="i32")


def only(wrong, right, *arguments, **options):
    (change,) = changes(wrong, right, *arguments, **options)
    return change, (change.kind, change.culprits[0].name)


@pytest.mark.parametrize(
    ("make", "name", "old", "new"),
    [
        (lambda v: ops.rms_norm(X * 0.01, eps=v), "eps", 1e-6, 1e-5),
        (lambda v: ops.soft_max(X, scale=v), "scale", 1.0, 0.125),
        (lambda v: ops.soft_max(X, scale=v), "scale", 0.5, pytest.approx(48**-0.5, rel=1e-6)),
        (lambda v: ops.rope(HEADS, POSITIONS, freq_base=v), "freq_base", 1e4, 5e5),
        (lambda v: ops.rope(HEADS, POSITIONS, mode=v), "mode", "normal", "neox"),
        (lambda v: ops.rope(HEADS, POSITIONS, n_dims=v), "n_dims", 16, 4),
    ],
)
def test_a_setting(make, name, old, new):
    change, place = only(make(old).named("n"), make(getattr(new, "expected", new)))
    assert place == ("parameter", "n")
    assert change.setting == (name, old, new)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [(ops.gelu, ops.gelu_erf), (ops.relu, ops.silu), (ops.sum_rows, ops.mean)],
)
def test_another_op(wrong, right):
    change, place = only(wrong(X).named("n"), right(X))
    assert place == ("op", "n")
    assert change.setting.new == right(X).op


def test_a_soft_cap_is_one_number():
    def capped(cap):
        return ops.scale(ops.tanh(ops.scale(X * Y, 1 / cap)), cap)

    change, _ = only(capped(2.0), capped(5.0))
    assert (change.kind, change.setting) == ("parameter", ("soft cap", 2, 5))


def test_swapped_operands():
    change, place = only(ops.swiglu(X, Y).named("n"), ops.swiglu(Y, X))
    assert (place, change.detail) == (("operands", "n"), (0, 1))


def test_a_missing_residual():
    change, place = only(ops.mul_mat(X, Y).named("n"), ops.mul_mat(X, Y) + Y)
    assert (place, change.detail) == (("missing-op", "n"), (None, "", "y"))


def test_a_broadcast_along_the_wrong_axis():
    gain = normal(8, seed=2)
    change, place = only((X * ops.tensor(gain)).named("n"), X * ops.tensor(gain[:, None]))
    assert (place, change.detail) == (("broadcast", "n"), (1, 0, 2, 3))


def test_a_step_too_many():
    _, place = only(ops.mul_mat(X, ops.cumsum(Y).named("n")), ops.mul_mat(X, Y))
    assert place == ("extra-op", "n")


@pytest.mark.parametrize(
    "pattern", [Pattern(Shape.SLIDING, 3), Pattern(Shape.CHUNKS, 4), Pattern(Shape.SYMMETRIC, 2)]
)
def test_another_mask(pattern):
    q, k = np.ogrid[:8, :8]
    seen = {
        Shape.SLIDING: (k <= q) & (k > q - 3),
        Shape.CHUNKS: (k <= q) & ((k >= 4) | (q < 4)),
        Shape.SYMMETRIC: abs(q - k) <= 1,
    }[pattern.shape]
    wrong, right = (ops.soft_max(X, ops.tensor(np.where(m, 0, -np.inf))) for m in (k <= q, seen))
    change, place = only(wrong.named("n"), right)
    assert (place, change.detail) == (("mask", "n"), (Pattern(Shape.CAUSAL), pattern))


def test_positions_that_are_off_by_one():
    later = ops.tensor(np.arange(6) + 1, type="i32")
    change, place = only(ops.rope(HEADS, POSITIONS), ops.rope(HEADS, later))
    assert (place, change.detail) == (("input", "positions"), 1)


def test_frequency_factors_that_the_reference_holds():
    factors = np.array([1, 1, 2, 3, 8, 8, 8, 8], np.float32)
    held = {"inv_freq": (1e4 ** -(np.arange(8) / 8) / factors).astype(np.float32)}
    right = ops.rope(HEADS, POSITIONS, ops.tensor(factors))
    change, place = only(ops.rope(HEADS, POSITIONS).named("n"), right, held, ["inv_freq"])
    assert (place, change.detail) == (("rope-factors", "n"), ("inv_freq", "1", "8", 1))


def test_a_missing_factor():
    change, place = only(ops.mul_mat(X, Y).named("n"), ops.mul_mat(X, Y) * 12.0)
    assert (place, change.factor) == (("missing-scale", "n"), 12)


def test_a_weight_that_should_be_stored_plus_one():
    gain = normal(8, seed=2)
    wrong, right = X * ops.tensor(gain, name="gain"), X * ops.tensor(gain + 1)
    change, place = only(wrong, right, {"gain": gain})
    assert (place, change.detail.offset) == (("weight-offset", "gain"), 1)
    np.testing.assert_array_equal(change.right().ravel(), gain + 1)


def test_a_bias_that_the_graph_does_not_use():
    bias = normal(8, seed=2)
    right = ops.mul_mat(X, Y) + ops.tensor(bias)
    change, place = only(ops.mul_mat(X, Y).named("n"), right, {"bias": bias})
    assert (place, change.detail) == (("missing-bias", "n"), (None, "", "bias", 0))


def test_a_missing_activation():
    change, place = only(ops.mul_mat(X, Y).named("n"), ops.silu(ops.mul_mat(X, Y)))
    assert (place, change.detail[-1]) == (("missing-op", "n"), "SILU")


def test_heads_and_tokens_in_the_wrong_order():
    right = ops.cont(ops.permute(HEADS, 0, 2, 1, 3), ne=(32, 6))
    change, place = only(ops.cont(HEADS, ne=(32, 6)).named("n"), right)
    assert (place, change.detail[-1]) == (("axes", "n"), (0, 2, 1, 3))


def test_rows_that_were_not_interleaved():
    w = normal(32, 32)

    def graph(rows):
        product = ops.mul_mat(ops.tensor(rows, name="w"), ops.tensor(normal(6, 32, seed=1)))
        # A second RoPE in the other mode keeps "another mode" from being the plainer answer.
        turned = ops.rope(ops.reshape(product, (16, 2, 6)), POSITIONS)
        return ops.rope(turned, POSITIONS, mode="neox")

    change, place = only(graph(w), graph(w[interleaved(32, 16)]), {"w": w})
    assert place == ("weight-order", "w")
    np.testing.assert_array_equal(change.right(), w[interleaved(32, 16)])
