"""Building graphs: leaves, operators, names and refusals."""

import inspect
import re

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core.store import Store
from support import oracle, rounding

X = np.arange(1.0, 7.0).reshape(2, 3)


def values(tensor, backend="reference"):
    return gg.run(tensor, backend=backend)[tensor].numpy()


def test_only_constructors_are_public():
    assert sorted(name for name in vars(ops) if name[0] != "_") == sorted(ops.__all__)
    assert all(inspect.getdoc(getattr(ops, name)) for name in ops.__all__)


def test_constructors_have_the_names_of_ggml():
    header = oracle.ggml().header + oracle.ggml("b9222").header
    theirs = set(re.findall(r"\* *ggml_(\w+)\(", header))
    folded = {"view", "soft_max_back", "rope_back", "input", "tensor"}
    assert set(ops.__all__) - theirs == folded


def test_a_tensor_copies_its_array():
    array = X.astype(np.float32)
    leaf = ops.tensor(array, name="w")
    array[:] = 0
    assert (leaf.ne, leaf.shape, leaf.type, leaf.name) == ((3, 2, 1, 1), (2, 3), "f32", "w")
    np.testing.assert_array_equal(values(ops.dup(leaf)), X)


def test_a_value_is_adopted_without_being_read(monkeypatch):
    leaf = oracle.quantised(np.random.default_rng(0).standard_normal((2, 256)), "q4_K").named("w")
    leaf.flags = frozenset({"weight"})
    value = gg.Trace(gg.Graph(leaf), Store(), title="")["w"]
    with monkeypatch.context() as patch:
        patch.setattr(leaf, "data", pytest.fail)
        adopted = ops.tensor(value, type="Q4_K")
    assert (adopted.name, adopted.type, adopted.flags) == ("w", "q4_K", {"weight"})
    assert np.shares_memory(adopted.data(), leaf.data())
    np.testing.assert_array_equal(values(ops.dup(ops.tensor(value, type="f32"))), value.numpy())


def test_a_strided_value_is_adopted_in_order():
    value = gg.run(ops.transpose(ops.tensor(X)), backend="reference")[-1]
    np.testing.assert_array_equal(values(ops.dup(ops.tensor(value))), X.T)


@pytest.mark.parametrize("symbol", "+-*/")
@pytest.mark.parametrize("other", [2, 0.3, np.float32(1.5), X[0], X[:, :1], X * 2, "tensor"])
def test_operators_take_either_order(symbol, other):
    plain, other = (X[1], ops.tensor(X[1])) if isinstance(other, str) else (other, other)
    for expression in (f"x {symbol} y", f"y {symbol} x", f"-x {symbol} y"):
        actual = values(eval(expression, {"x": ops.tensor(X), "y": other}))
        expected = eval(expression, {"x": X, "y": plain})
        # The number is rounded to f32, and so is each side's result. It may be inverted too.
        np.testing.assert_allclose(actual, expected, rounding.steps_limit(4))


def test_nodes_remember_the_line_that_made_them():
    x = ops.input("x", ne=(4, 4, 1))
    line = inspect.currentframe().f_lineno + 1
    made = [x + 1, 2 / x, ops.silu(x), ops.conv_2d(x, x), ops.tensor(X), ops.view(x, 2)]
    assert {t.origin for t in gg.Graph(*made) if t is not x} == {(__file__, line)}


def test_views_and_copies_get_the_names_of_ggml():
    x, cache = ops.input("x", ne=(4, 2)), ops.input("cache", ne=(4, 2), type="f16")
    made = {
        "x (view)": ops.view(x, 4),
        "x (reshaped)": ops.reshape(x, 8),
        "x (permuted)": ops.permute(x, 0, 2, 1, 3),
        "x (transposed) (cont)": ops.cont(ops.transpose(x)),
        "x (copy)": ops.cast(x, "f16"),
        "cache (copy of x)": ops.cpy(x, cache),
        "cache (view)": ops.set_rows(cache, x, ops.tensor([1, 0])),
        "": ops.view(ops.silu(x), 4),
    }
    assert [node.name for node in made.values()] == list(made)


def test_sources_are_in_the_slots_of_ggml():
    q, sinks, ids = ops.input("q", ne=(4, 2)), ops.tensor([0.0]), ops.tensor([1, 0])
    assert ops.flash_attn_ext(q, q, q, scale=1, sinks=sinks).src == (q, q, q, None, sinks)
    write, cast = ops.set_rows(cache := ops.dup(q), q, ids), ops.cast(q, "f16")
    assert (write.src, write.over) == ((q, ids, cache), cache)
    assert (cast.op, cast.src, cast.over) == ("CPY", (q,), None)


def test_parameters_read_well_and_act_as_f32():
    x = ops.tensor([3.0], type="f64")
    assert repr(ops.rms_norm(x, eps=np.float32(1e-5)).params) == "{'eps': 1e-05}"
    assert values(ops.scale(x, 0.1)) == [3 * float(np.float32(0.1))]
    assert ops.rope(ops.input("q", ne=8), ops.tensor([0]), mode=2).params["mode"] == "neox"


@pytest.mark.parametrize("nb", [12, (12,), (4, 12), (4, 12, 24, 24)])
def test_strides_may_leave_out_the_first(nb):
    np.testing.assert_array_equal(
        values(ops.view(ops.tensor(X), (2, 2), nb=nb, offset=4)), X[:, 1:]
    )


def test_the_graph_is_pure(backend):
    cache = ops.tensor(X, name="cache")
    written = ops.cpy(ops.tensor([8.0, 9.0]), ops.view(cache, (1, 2), nb=12))
    whole, before = ops.dup(ops.view(written, (3, 2))), ops.dup(cache)
    trace = gg.run(gg.Graph(whole, before), backend=backend)
    np.testing.assert_array_equal(trace[whole].numpy(), [[8, 2, 3], [9, 5, 6]])
    np.testing.assert_array_equal(trace[before].numpy(), X)


def test_an_error_in_the_house_style():
    weights = ops.input("blk.0.attn_q.weight", ne=(576, 576))
    with pytest.raises(gg.Error) as error:
        ops.mul_mat(weights, ops.input("x", ne=(5, 576)))
    assert str(error.value) == (
        "mul_mat: rows must be equally long, but blk.0.attn_q.weight has ne (576, 576) and x has "
        "ne (5, 576).\nne lists the fastest axis first, the reverse of NumPy's shape. "
        "Did you mean ne=(576, 5)?"
    )


REFUSALS = {
    "ops.add(x, X)": "add: operands are tensors, but got ndarray. Wrap",
    "ops.add(x, None)": "add: its operand b (slot 1) is missing",
    "ops.add(ops.view(x, 4), x)": "Only the second operand is repeated",
    "x + ops.input('y', ne=(2, 4))": "Did you mean ne=(4, 2)?",
    "x + 'one'": "tensor: expected an array of real numbers",
    "x * 10**400": "is a number, but got 1000",
    "ops.silu(ids)": "silu: ids must be f32, f16, bf16 or f64, but is i32",
    "ops.get_rows(x, x)": "get_rows: x must be i32, but is f32",
    "ops.reshape(x, (3, 3))": "ne (3, 3) holds 9 elements and the operand must hold as many",
    "ops.reshape(x, (-1, 2))": "reshape: ne is up to 4 whole numbers from 0",
    "ops.reshape(ops.transpose(x), 8)": "must be contiguous",
    "ops.view(x, 8, offset=4)": "view: out of range for x: ne (8,)",
    "ops.view(x, 2, offset=2)": "must be multiples of f32's 4",
    "ops.view(x, 2, offset=-4)": "view: offset is a whole number from 0",
    "ops.view(x, (2, 2, 2), nb=8)": "view: ne has 3 axes, so nb needs 2 or 3",
    "ops.view(X, 2)": "view: operands are tensors",
    "ops.permute(x, 0, 0, 1, 2)": "each of 0, 1, 2 and 3 must occur once",
    "ops.transpose(ops.input('q', ne=(32, 32), type='q8_0'))": "blocks must stay along axis 0",
    "ops.set(x, x, offset=4)": "set: the place of x in x",
    "ops.cast(x, 'q8_0')": "q8_0 stores blocks of 32 values, so rows cannot be 4 long",
    "ops.cast(x, 'f61')": "'f61' is not a ggml element type",
    "ops.tensor(np.ones(256), type='q4_K')": "decodes q4_K but cannot quantise to it",
    "ops.tensor([1], param=True)": "tensor: an unnamed leaf must be f32",
    "ops.tensor(x)": "is a tensor already",
    "ops.input('x', ne=(2**30, 2**30))": "past the limit of 2^40 elements",
    "ops.input('x', ne=(1, 2, 3, 4, 5))": "input: ne is up to 4 whole numbers",
    "ops.input((4, 2), ne=3)": "input: its first argument is a name",
    "ops.rms_norm(x, eps='small')": "rms_norm: eps is a number, but got 'small'",
    "ops.rope(x, ids)": "each token needs one position",
    "ops.rope(x, ops.view(ids, 1), mode='gptj')": "rope: mode is one of 'normal', 'neox'",
    "ops.rope(x, ops.view(ids, 1), n_dims=8)": "rows must hold the 8 rotated channels",
    "ops.rope_back(x, ids, base=2)": "rope_back: there is no parameter 'base'",
    "ops.soft_max(x, max_bias=8)": "max_bias scales the mask, so it needs one",
    "ops.soft_max(x, ops.view(x, 4))": "the mask needs ne (4, 2 or more)",
    "ops.conv_2d(x, ops.view(x, 3))": "conv_2d: im2col: the window must fit",
    "ops.arange(0, 1, 0)": "steps of 0.0 do not lead from 0.0 to 1.0",
}


@pytest.mark.parametrize("source", REFUSALS)
def test_refusals_name_the_cause(source):
    names = {"x": ops.input("x", ne=(4, 2)), "ids": ops.input("ids", ne=2, type="i32")}
    with pytest.raises(gg.Error, match=re.escape(REFUSALS[source])):
        eval(source, {**globals(), **names})


@pytest.mark.parametrize("name", ops.__all__)
def test_no_argument_gets_a_foreign_exception(name):
    """Each constructor, with every argument in turn replaced by something unfit."""
    function, x = getattr(ops, name), ops.input("x", ne=(4, 4))
    parameters = [p for p in inspect.signature(function).parameters.values() if p.kind < 4]
    usual = {
        p.name: x if p.annotation is gg.Tensor else 1 for p in parameters if p.default is p.empty
    }
    for parameter in parameters:
        for unfit in (None, "?", -1, 0, 2**70, 0.5, np.nan, [], (1, "a"), {}, X, x):
            try:
                assert isinstance(function(**{**usual, parameter.name: unfit}), gg.Tensor)
            except gg.Error as error:
                assert str(error).startswith((name[:3], "cpy", "upscale"))  # noqa: PT017
