"""Values that random shapes do not reach: non-finite ones, bad indices and large operands."""

import functools
import tracemalloc

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._backends import reference
from ggnb.ops import _attention, _matmul
from support import oracle, rounding
from support.draw import Draw

EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 21, -21]
EXACT = "abs sgn neg step relu floor ceil round trunc"
ROUNDED = "elu hardsigmoid hardswish softplus tanh log"


def values(tensor, backend, **options):
    return gg.run(tensor, backend=backend, **options)[tensor].numpy()


def stacked(rows):
    return functools.reduce(lambda a, b: ops.concat(a, b, 1), rows)


def test_edge_values_are_treated_as_in_ggml(backend):
    x = ops.tensor(EDGES)
    exact = [getattr(ops, name)(x) for name in EXACT.split()]
    exact += [ops.clamp(x, -1, 1), ops.leaky_relu(x, 0.5), ops.reglu(x, x)]
    oracle.agrees(stacked(exact), backend, exact=True)
    oracle.agrees(stacked([1 / x, *(getattr(ops, name)(x) for name in ROUNDED.split())]), backend)


@pytest.mark.parametrize("poisoned", "kv")
def test_flash_attention_skips_masked_cells(backend, poisoned):
    rng = np.random.default_rng(0)
    cache = {name: rng.standard_normal((5, 8)) for name in "kv"}
    cache[poisoned][2, 1], cache[poisoned][4] = np.nan, np.inf
    mask = np.triu(np.full((4, 5), -np.inf), 1)
    mask[0] = -np.inf
    k, v, mask = (ops.tensor(x, type="f16") for x in (*cache.values(), mask))
    node = ops.flash_attn_ext(ops.tensor(rng.standard_normal((4, 8))), k, v, mask, scale=0.3)
    oracle.agrees(node, backend)
    finite = np.isfinite(values(node, backend)).all((1, 2))
    assert finite.tolist() == [True, True, False, False]


def test_empty_operands_give_the_neutral_element(backend):
    none, x = ops.tensor(np.ones((2, 0))), ops.tensor(np.ones((2, 4)))
    no_rows = ops.tensor(np.ones((0, 4)))
    for node, expected in [
        (ops.sum(none), [0]),
        (ops.mean(none), [[np.nan], [np.nan]]),
        (ops.mul_mat(none, none), np.zeros((2, 2))),
        (ops.concat(none, x, 0), np.ones((2, 4))),
        (ops.set_rows(x, no_rows, ops.tensor([], type="i64")), np.ones((2, 4))),
        (ops.flash_attn_ext(x, no_rows, no_rows, scale=1), np.zeros((2, 1, 4))),
    ]:
        np.testing.assert_array_equal(values(node, backend), expected)


def indexed(op, ids):
    three = ops.tensor(np.ones((3, 4)))
    row, experts = ops.view(three, 4), ops.reshape(three, (4, 1, 3))
    one, states = ops.view(three, 1), ops.reshape(three, (4, 1, 1, 3))
    return {
        "GET_ROWS": lambda: ops.get_rows(three, ids),
        "GET_ROWS_BACK": lambda: ops.get_rows_back(row, ids, three),
        "SET_ROWS": lambda: ops.set_rows(three, row, ids),
        "ADD_ID": lambda: ops.add_id(row, three, ids),
        "MUL_MAT_ID": lambda: ops.mul_mat_id(experts, row, ids),
        "SSM_SCAN": lambda: ops.ssm_scan(states, one, one, one, row, row, ids),
        "FLASH_ATTN_EXT": lambda: ops.flash_attn_ext(row, three, three, one, scale=1, kv_rows=ids),
    }[op]()


@pytest.mark.parametrize(
    "op",
    ["GET_ROWS", "GET_ROWS_BACK", "SET_ROWS", "ADD_ID", "MUL_MAT_ID", "SSM_SCAN", "FLASH_ATTN_EXT"],
)
def test_an_index_out_of_range_names_the_node(backend, op):
    graph = gg.Graph(indexed(op, ops.input("ids", ne=1, type="i32")).named("out"))
    for index in (3, 2**31 - 1) if op == "FLASH_ATTN_EXT" else (3, -2):
        message = rf"^out \(node \d+, {op}\): ids holds the index {index}, .* below 3"
        with pytest.raises(gg.Error, match=message):
            gg.run(graph, {"ids": [index]}, backend=backend)
    assert gg.run(graph, {"ids": [2]}, backend=backend)["out"].complete


def test_rounding_is_part_of_the_meaning(backend):
    rng = np.random.default_rng(0)
    w, x = ops.tensor(rng.standard_normal((8, 64)), type="q8_0"), rng.standard_normal((3, 64))
    node = ops.mul_mat(w, ops.tensor(x))
    exact = x.astype(np.float32) @ values(ops.cast(w, "f64"), "reference").T
    limit = rounding.limit(node, rounding="none", sides=1)
    limit.check(values(node, backend, rounding="none"), exact)
    # Activations in 8 bits are off by 2¹⁶ times as much as f32's.
    assert limit.used(values(node, backend), exact) > 2**10


@pytest.mark.parametrize("formulas", ["reference", pytest.param("jax", marks=pytest.mark.slow)])
def test_work_in_panels_gives_the_same_values(formulas, monkeypatch):
    monkeypatch.setattr(_attention, "_SCORES", 400)
    monkeypatch.setattr(_matmul, "_PANEL", 400)
    monkeypatch.setattr(reference, "_PANEL", 400)
    d = Draw(1)
    k = d.normal([32, 11, 2, 2], "q8_0")
    q, mask = d.normal([32, 13, 4, 2]), d.mask([11, 16, 1, 2])
    oracle.agrees(ops.flash_attn_ext(q, k, k, mask, scale=0.2, max_bias=4), formulas)
    oracle.agrees(ops.out_prod(k, d.normal([5, 11, 2, 2])), formulas)
    oracle.agrees(ops.mul_mat(k, q), formulas)


def test_the_reference_holds_neither_whole_weights_nor_unwanted_nodes():
    weights = ops.tensor(np.ones((4096, 2048), np.float32), type="q8_0")
    y = ops.mul_mat(weights, ops.tensor(np.ones((32, 2048))))
    for _ in range(60):
        y = ops.neg(y)
    tracemalloc.start()
    trace = gg.run(y.named("y"), backend="reference", keep="y")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6  # The weights decode to 67 MB, and the nodes take 32 MB.
    assert trace.store.seconds(y) > 0


def test_the_reference_needs_no_native_code_and_warns_of_nothing(monkeypatch, recwarn):
    node = ops.mul_mat(Draw(0).normal([256, 2], "q6_K"), ops.tensor(np.full(256, np.inf)) * 0)
    with monkeypatch.context() as patch:
        patch.setattr("ggnb._native.decode", pytest.fail)
        trace = gg.run(ops.cast(ops.log(node - 1) / 0, "i32"), backend="reference")
    assert trace[-1].complete
    assert not recwarn


def test_a_formula_can_be_had_before_its_rounding():
    x = ops.tensor([1.0], type="f16")
    assert reference.evaluate(ops.exp(x), [np.ones((1, 1, 1, 1))]).item() == np.e
    with pytest.raises(gg.Error, match="index 7"):
        reference.evaluate(
            ops.get_rows(x, ops.tensor([0])), [np.ones((1,) * 4), np.int32([[[[7]]]])]
        )
