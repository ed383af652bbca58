"""Arrays of NumPy, torch and JAX go in, and a Value goes out as one."""

import operator
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._formats import in_memory
from support import needs

X = np.array([[1, -2, 3], [4, 0.5, -6]], np.float32)  # exact in every type of float


@pytest.fixture
def torch():
    return needs.module("torch")


def value_of(array, **options):
    return gg.run(ops.tensor(array, **options))[0]


def shown(obj, **options):
    view = gg.show(obj, **options)
    return view.selection or view.trace


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def taken_everywhere(array, expected, type):
    value = shown(array)
    assert value.type == type
    x = ops.input("x", ne=expected.shape[::-1] or 1)
    graph = gg.Graph(ops.scale(x, 1.0).named("y"))
    given = gg.run(graph, {"x": array})
    patched = gg.run(given.graph, patch={"y": array})
    for taken in (value, value_of(array), given["y"], patched["y"]):
        assert taken.numpy().astype(np.float32).tolist() == np.atleast_1d(expected).tolist()
    assert gg.check(array).ok
    assert gg.compare(given["y"], array).ok
    assert gg.compare(given, {"y": array}).ok
    assert gg.show(given["y"], reference=array).reference is array


@pytest.mark.parametrize(
    ("dtype", "type"),
    [
        ("float64", "f64"),
        ("float16", "f16"),
        ("bfloat16", "bf16"),
        ("float8_e4m3fn", "f8_e4m3"),
        ("float8_e5m2", "f32"),
    ],
)
def test_torch_floats_keep_their_values_even_if_transposed(torch, dtype, type):
    taken_everywhere(torch.tensor(X).to(getattr(torch, dtype)).T, X.T, type)


def test_every_other_kind_of_torch_tensor(torch):
    x = torch.tensor(X)
    taken_everywhere(torch.nn.Parameter(x.bfloat16()), X, "bf16")
    taken_everywhere(x.clone().requires_grad_() * 2, X * 2, "f32")
    taken_everywhere(x > 0, X > 0, "i8")
    taken_everywhere(x.bfloat16()[1, 1], X[1, 1], "bf16")
    taken_everywhere(x[0].expand(2, 3), X[[0, 0]], "f32")
    taken_everywhere(x.to_sparse(), X, "f32")
    with pytest.raises(gg.Error, match="meta device"):
        gg.show(x.to("meta"))


def test_jax_arrays():
    jnp = needs.module("jax.numpy")
    taken_everywhere(jnp.asarray(X, jnp.bfloat16), X, "bf16")
    assert (jnp.asarray(X) - value_of(X)).tolist() == np.zeros((2, 3)).tolist()
    assert jnp.from_dlpack(value_of(X, type="bf16")).tolist() == X.tolist()


def test_numpy_arrays_and_whatever_has_dlpack():
    taken_everywhere(X.astype(">f4")[:, ::-1], X[:, ::-1], "f32")
    taken_everywhere(np.float32(3), np.float32(3), "f32")
    taken_everywhere(OnlyDLPack(X), X, "f32")
    assert shown([[1, 2], [3, 4]]).numpy().tolist() == [[1, 2], [3, 4]]
    assert gg.check(np.array([1e300])).ok


def test_a_state_dict_is_checked_and_folds_into_layers(torch):
    model = torch.nn.ModuleDict({"layers": torch.nn.Sequential(torch.nn.BatchNorm1d(3))})
    model.layers[0].weight.data[2] = torch.nan
    assert [value.name for value in shown(model.state_dict())] == list(model.state_dict())
    assert [f.node for f in gg.check(model.state_dict()).findings] == ["layers.0.weight"]
    with pytest.raises(gg.Error, match=r"state_dict\(\)"):
        gg.check(model)


def test_nested_containers_give_dotted_names():
    pair = namedtuple("Pair", "k v")(X, X)
    quantised = value_of(np.ones(32), type="q8_0")
    trace = shown({"a": {"b": X, 3: [X, pair]}, "q": quantised, "step": 7, "note": "text"})
    assert [v.name for v in trace] == ["a.b", "a.3.0", "a.3.1.k", "a.3.1.v", "q", "step"]
    assert trace["q"].type == "q8_0"
    assert "holds no numbers: note" in repr(trace)


def test_more_axes_are_merged_and_complex_values_split():
    five = np.arange(48.0).reshape(2, 3, 2, 2, 2)
    assert np.array_equal(shown(five, reference=five + 1), five.reshape(6, 2, 2, 2))
    parts = {value.name: value.numpy().tolist() for value in shown(np.array([1 + 2j]))}
    assert parts == {"array.real": [1], "array.imag": [2]}
    assert gg.check(np.array([complex(0, np.nan)])).findings[0].node == "array.imag"


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ([1, np.nan], "findings"),
        ([1, np.inf], "findings"),
        ([1, -np.inf], "findings"),
        ([-np.inf, -np.inf], "findings"),
        ([0, -np.inf], "ok"),  # a mask
    ],
)
def test_check_finds_what_is_not_finite(values, verdict):
    array = np.array(values)
    assert gg.check(array).verdict == gg.check({"x": X, "y": array}).verdict == verdict


def test_what_cannot_be_read_is_never_ok():
    given = {"x": X, "cache": object()}
    assert gg.check(given).verdict == "incomplete"
    with pytest.raises(gg.Error, match="cache has no values"):
        gg.compare({"x": X}, given)
    endless = {}
    endless["self"] = endless
    for bad, cause in (({}, "no arrays"), (np.array(["a"]), "not numbers"), (endless, "nested")):
        with pytest.raises(gg.Error, match=cause):
            gg.check(bad)


def test_a_view_keeps_the_values_that_it_was_given_or_says_that_it_cannot(monkeypatch):
    monkeypatch.setattr(in_memory, "_COPIED", X.nbytes)
    arrays = {"first": X.copy(), "second": X.copy()}
    view = gg.show(arrays, reference={"first": X})
    arrays["first"][:] = 0
    assert np.array_equal(view.trace["first"], X)
    assert "changes will show: second" in repr(view.trace)
    view.trace = 2 * X
    assert np.array_equal(view.selection, 2 * X)


def test_arrays_are_recognised_without_torch_or_jax():
    code = "import ggnb, numpy, sys; ggnb.check({'x': numpy.ones(2)}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "jax"}.isdisjoint(loaded)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"]
)
def test_operators_agree_with_numpy_on_either_side(name):
    apply, a, b = getattr(operator, name), abs(X), abs(X[::-1])
    for other, plain in ((value_of(b), b), (b, b), (2, 2), (np.float32(2), 2), ([1, 2, 3],) * 2):
        np.testing.assert_array_equal(apply(value_of(a), other), apply(a, plain), strict=True)
        np.testing.assert_array_equal(apply(other, value_of(a)), apply(plain, a), strict=True)


def test_numpys_functions_take_a_value():
    value = value_of(X)
    assert (-value).tolist() == (-X).tolist()
    assert (value @ X.T).tolist() == (X @ X.T).tolist()
    assert np.concatenate([value, value]).shape == (4, 3)
    assert (np.max(value), np.mean(value), float(value_of([2.5]))) == (4, X.mean(), 2.5)
    assert np.sum(value_of(np.ones(1000), type="bf16")) == 1000  # in bf16 it would stop at 256
    with pytest.raises(gg.Error, match="cannot be written"):
        np.add(X, 1, out=value)


def test_a_value_equals_itself_and_is_compared_with_arrays_by_element():
    value, twin = value_of(X), value_of(X)
    assert (value == value.trace[0], value == twin, value != twin) == (True, False, True)
    assert value not in (None, "x", twin)
    assert len({value, value.trace[0], twin}) == 2
    assert value_of([0.0])
    assert (value == X).all()
    assert (value != 4).tolist() == (X != 4).tolist()


@pytest.mark.parametrize("type", ["f32", "f16", "bf16", "q8_0"])
def test_dlpack_hands_out_a_decoded_copy(torch, type):
    value = value_of(np.linspace(-1, 1, 64).reshape(2, 32), type=type)
    before = value.numpy().astype(np.float32).tolist()
    assert np.from_dlpack(value).tolist() == before
    assert not (torch.tensor(before) - value).any()
    torch.from_dlpack(value).zero_()
    assert torch.from_dlpack(value).tolist() == before
    with pytest.raises(BufferError):
        np.from_dlpack(value, copy=False)
