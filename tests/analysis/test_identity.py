import ggnb as gg
from ggnb import ops
from ggnb._analysis.identity import counterpart, index_in, keys, occurrences


def twice(x):
    return gg.Graph(ops.sqr(ops.sqr(ops.exp(x).named("a")).named("a")).named("a"))


def test_namesakes_are_counted_in_order():
    assert list(occurrences("abaab")) == [0, 0, 1, 2, 1]
    found = [key[:3] for key in keys(twice(ops.input("x", ne=2))).values()]
    assert found == [("a", "EXP", 0), ("a", "SQR", 0), ("a", "SQR", 1), ("x", "NONE", 0)]


def test_a_tensor_is_found_when_indices_and_shapes_shift():
    one, other = twice(ops.input("x", ne=2)), twice(ops.neg(ops.input("x", ne=5)))
    assert counterpart(one[2], one, other) is other[3]
    assert [index_in(one, other, index) for index in range(5)] == [None, 0, 1, 2, 3]


def test_a_tensor_is_found_after_a_patch_of_its_op():
    graph = twice(ops.tensor([1.0], name="x"))
    patched = gg.run(graph, patch={1: {"op": "SQRT"}}).graph
    assert [index_in(patched, graph, index) for index in range(4)] == [0, 1, 2, 3]


def test_the_widget_selects_the_same_tensor_of_another_run():
    x = ops.tensor([1.0], name="x")
    view = gg.show(gg.run(twice(ops.neg(x))))
    view.selection = gg.run(twice(x))[2]
    assert view.selection.index == 3
