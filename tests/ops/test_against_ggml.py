"""Every op on every backend, against real ggml."""

import pytest

import ggnb as gg
from ggnb.ops._op import OPAQUE, OPS
from support import oracle, rounding
from support.op_table import CASES, examples


@pytest.mark.parametrize("name", CASES)
def test_op_agrees_with_ggml(name, backend, exhaustive):
    _, exact, release = CASES[name]
    count = (1 if backend == "jax" else 10) * (5 if exhaustive else 1)
    for node, call in examples(name, count):
        oracle.agrees(node, backend, exact=exact, release=release, call=call)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_empty_operands_work_where_ggml_may_abort(name, exhaustive):
    nodes = [node for node, _ in examples(name, 40 if exhaustive else 12, empty=0.25)]
    nodes = [node for node in nodes if any(0 in t.ne for t in gg.Graph(node))]
    compiled = 0 if any(t.layout.type.quantised for node in nodes for t in gg.Graph(node)) else 1
    for number, node in enumerate(nodes):
        expected = gg.run(node, backend="reference")[node].numpy()
        assert expected.shape == node.shape
        for backend in ("native", "jax") if number < compiled + 2 * exhaustive else ("native",):
            actual = gg.run(node, backend=backend)[node].numpy()
            rounding.assert_close(actual, expected, node, exact=CASES[name].exact, sides=1)


@pytest.mark.parametrize("release", ["1.0", "b9222"])
def test_every_op_of_ggml_is_implemented_or_listed_as_opaque(release):
    assert oracle.ggml(release).ops - OPS.keys() - OPAQUE.keys() == set()


def test_no_op_is_invented():
    assert OPS.keys() | OPAQUE.keys() == oracle.ggml("1.0").ops | oracle.ggml("b9222").ops


def test_the_table_covers_every_op():
    nodes = (node for name in CASES for node, _ in examples(name, 4))
    assert OPS.keys() - {t.op for t in gg.Graph(*nodes)} == set()


def test_the_oracle_notices_an_error_of_one_part_in_a_million():
    node, _ = next(examples("mul_mat-f32", 1))
    expected = oracle.computed_by_ggml(node)
    with pytest.raises(AssertionError, match="what rounding explains"):
        rounding.assert_close(expected * (1 + 1e-6), expected, node, sides=1)
