"""Pairing and judging weights."""

import numpy as np
import pytest

from ggnb._diagnose.compare.weights import orders
from support.segments import normal, paired, weights

A, B, C = (normal(64, 64, seed=seed) for seed in range(3))


def only_pair(mine, type="f32", **theirs):
    (pair,) = paired(weights(type, w=mine), weights(**theirs or {"a": A, "b": B})).pairs.values()
    return pair


@pytest.mark.parametrize("type", ["f32", "f16", "q8_0", "q4_0"])
@pytest.mark.parametrize(
    ("mine", "names", "rows", "transposed"),
    [
        (B, ("b",), np.arange(64), False),
        (B.T, ("b",), np.arange(64), True),
        (A[32:], ("a",), np.arange(32, 64), False),
        (np.vstack([B, A]), ("b", "a"), np.r_[:64, :64], False),
        (A[orders.interleaved(64, 16)], ("a",), orders.interleaved(64, 16), False),
        (A[::-1], ("a",), np.arange(64)[::-1], False),
    ],
)
def test_rows_are_traced_by_their_values(mine, names, rows, transposed, type):
    pair = only_pair(mine, type)
    assert (pair.rows.names, pair.rows.transposed, pair.deviation) == (names, transposed, None)
    np.testing.assert_array_equal(pair.rows.row, rows)


@pytest.mark.parametrize("type", ["f32", "q8_0"])
@pytest.mark.parametrize(
    ("mine", "manner"),
    [
        (A * 1.01, ("weight-scale", 1.01, 0)),
        (A * -8, ("weight-scale", -8, 0)),
        (A + 1, ("weight-offset", 1, 1)),
        (A * 0, ("weight", None, 0)),
    ],
)
def test_a_deviation_is_fitted(mine, manner, type):
    kind, form = only_pair(mine, type, w=A).deviation.manner
    assert (kind, *((form.scale, form.offset) if form else (None, 0))) == manner


@pytest.mark.parametrize(
    ("mine", "type", "text"),
    [
        (-np.exp(A), "f32", "-exp(w)"),
        (np.tanh(A) * 2, "f16", "tanh(w) × 2"),
        (np.vstack([A[:40] / 2, A[40:] * 3]), "q8_0", "w × 0.5 from row 0 and 3 from row 40"),
    ],
)
def test_a_converters_change_is_recognised(mine, type, text):
    assert only_pair(mine, type, a=B, w=A).form.text("w") == text


def test_a_part_of_each_head_is_traced_through_its_transpose():
    heads = A.reshape(2, 32, 64)[:, :16].mT
    pairs = paired(weights(blk_0_k=heads), weights(layers_0_kv=A, layers_0_o=B)).pairs
    (pair,) = pairs.values()
    assert (pair.rows.names, pair.deviation) == (("layers.0.kv",), None)
    np.testing.assert_array_equal(pair.rows.row, np.r_[:16, 32:48])


def test_damaged_rows_are_listed():
    mine = A.copy()
    mine[[3, 40]] *= 2
    pair = only_pair(mine, "q8_0")
    assert (pair.deviation.kind, pair.deviation.detail) == ("weight", ((3, 40), 2))


def test_swapped_weights_hold_each_other():
    pairs = paired(weights(a=B, b=A, c=C), weights(a=A, b=B, c=C)).pairs.values()
    held = {p.weight.name: p.deviation and (p.deviation.kind, p.holds.names) for p in pairs}
    assert held == {"a": ("weight-swap", ("b",)), "b": ("weight-swap", ("a",)), "c": None}


def test_a_weight_whose_values_lead_nowhere_is_paired_like_its_siblings():
    theirs = weights(net_0_w=A, net_1_w=B, net_2_w=C, spare=normal(64, 64, seed=5))
    pairing = paired(weights(blk_0_x=A, blk_1_x=B, blk_2_x=normal(64, 64, seed=9)), theirs)
    last = list(pairing.pairs.values())[-1]
    assert (last.rows.names, last.by, last.deviation.kind) == (("net.2.w",), "place", "weight")
    assert pairing.unused() == ["spare"]


def test_the_order_that_the_other_layers_have():
    order = orders.interleaved(64, 16)
    mine = weights(blk_0_q=A[order], blk_1_q=B, blk_2_q=C[order], blk_3_q=(A + B)[order])
    pairing = paired(mine, weights(h_0_q=A, h_1_q=B, h_2_q=C, h_3_q=A + B))
    usual = [pairing.usual_order(pair) for pair in pairing.pairs.values()]
    assert [order is None for order in usual] == [True, False, True, True]
    np.testing.assert_array_equal(usual[1], order)


@pytest.mark.parametrize(
    ("order", "words"),
    [
        (orders.interleaved(64, 16), "interleaved in heads of 16"),
        (np.argsort(orders.interleaved(64, 16)), "de-interleaved in heads of 16"),
        (np.r_[32:64, :32], "in blocks of 32, ordered [1, 0]"),
        (np.roll(np.arange(64), 1), "rotated by 1"),
    ],
)
def test_an_order_in_words_and_in_python(order, words):
    assert orders.described(order) == words
    np.testing.assert_array_equal(eval(orders.as_python("A", order, A.shape)), A[order])
