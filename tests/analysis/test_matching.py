import ggnb as gg
from ggnb import ops
from ggnb._analysis.matching import own_name, paired


def paired_ops(mine, theirs):
    pairs = paired(gg.Graph(mine), gg.Graph(theirs), {})
    return [(a.op, b.op) for a, b in pairs.items() if not a.is_leaf]


def test_made_up_names_are_no_names():
    names = ["node_3", "leaf_0 (view)", " (cont)", "Qcur-0 (view)"]
    assert [own_name(ops.tensor(0, name=name)) for name in names] == ["", "", "", "Qcur-0 (view)"]


def test_branches_pair_by_their_operands_in_any_order():
    a, b, c, d = (ops.exp(ops.input(name, ne=4)) for name in "xyxy")
    pairs = paired(gg.Graph(a + b), gg.Graph(d + c), {})
    assert (pairs[a], pairs[b], len(pairs)) == (c, d, 5)


def test_views_and_copies_are_looked_through():
    x, y = ops.input("x", ne=4), ops.input("x", ne=4)
    assert paired_ops(ops.exp(x), ops.exp(ops.cont(ops.reshape(y, 4)))) == [("EXP", "EXP")]


def test_an_op_pairs_with_one_that_can_be_mistaken_for_it():
    x, y = ops.input("x", ne=4), ops.input("x", ne=4)
    assert paired_ops(ops.sum(ops.silu(x)), ops.sum(ops.gelu(y))) == [
        ("SILU", "GELU"),
        ("SUM", "SUM"),
    ]
    assert paired_ops(ops.silu(x), ops.scale(y, 2.0)) == []


def test_given_pairs_hold_and_none_leaves_a_tensor_out():
    x, y = ops.input("x", ne=4), ops.input("other", ne=4)
    a, b = ops.exp(x), ops.exp(y)
    assert paired(gg.Graph(a), gg.Graph(b), {}) == {}
    assert paired(gg.Graph(a), gg.Graph(b), {x: y}) == {x: y, a: b}
    assert paired(gg.Graph(a), gg.Graph(b), {x: y, a: None}) == {x: y}
