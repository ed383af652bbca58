import numpy as np
import pytest
from hypothesis import given, strategies as st

import ggnb as gg
from ggnb import ops
from ggnb._render import field as module
from ggnb._render.field import EVERY, Field, Plane


def extreme(numbers):
    if np.isnan(numbers).any():
        return np.nan
    return numbers.min() if -numbers.min() > numbers.max() else numbers.max()


@given(st.data())
def test_a_tile_holds_the_most_extreme_element_of_each_cell(data):
    shape = data.draw(st.tuples(*[st.integers(1, n) for n in (2, 3, 20, 20)]))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    array = rng.normal(size=shape).astype(np.float32)
    array.flat[rng.integers(array.size, size=3)] = [np.nan, np.inf, -np.inf]
    y, x, *_ = data.draw(st.permutations(range(4)))
    fixed = [0 if a in (y, x) else data.draw(st.integers(EVERY, shape[a] - 1)) for a in range(4)]
    spans = []
    for axis in (y, x):
        start = data.draw(st.integers(0, shape[axis] - 1))
        spans.append(range(start, shape[axis], data.draw(st.sampled_from([1, 2, 3, 4, 8]))))

    with pytest.MonkeyPatch.context() as patch:  # small enough to need pieces and an overview
        patch.setattr(module, "_PIECE", data.draw(st.sampled_from([7, 64, 2**20])))
        patch.setattr(module, "_OVERVIEW", 100)
        tile = Field.of_array(array).tile(Plane(y, x, tuple(fixed)), *spans)

    key = [slice(None) if at == EVERY else at for at in fixed]
    for (i, j), shown in np.ndenumerate(tile):
        key[y] = slice(spans[0][i], spans[0][i] + spans[0].step)
        key[x] = slice(spans[1][j], spans[1][j] + spans[1].step)
        np.testing.assert_equal(shown, extreme(array[tuple(key)]))


@pytest.mark.parametrize("type", ["f32", "f16", "bf16", "f64", "i32", "q8_0", "q4_0"])
def test_any_box_of_any_type_reads_as_numpy_does(type):
    array = np.random.default_rng(0).normal(size=(3, 5, 96)).round(0 if type == "i32" else 5)
    value = gg.run(ops.permute(ops.tensor(array, type=type), 0, 2, 1, 3))[-1]
    read = Field.of_value(value).read((range(1), range(1, 4), range(2), range(30, 70)))
    np.testing.assert_array_equal(read[0], value.numpy()[1:4, :2, 30:70])


def test_locate(monkeypatch):
    monkeypatch.setattr(module, "_PIECE", 4)
    field = Field.of_array(
        np.array([[1, -np.inf, 7, 2], [-9, np.inf, 0, 0], [3, 3, np.nan, np.nan]])
    )
    assert field.locate("max") == (0, 0, 0, 2)
    assert field.locate("min") == (0, 0, 1, 0)
    assert field.locate("nonfinite") == (0, 0, 2, 2)
    assert field.locate("largest", (range(1), range(1), range(3), range(1))) == (0, 0, 1, 0)
    assert Field.of_array(np.ones(3)).locate("nonfinite") is None


def test_histogram_agrees_with_numpy():
    array = np.random.default_rng(0).normal(size=5000)
    low, high, counts = Field.of_array(np.r_[array, np.nan, np.inf]).histogram()
    assert (low, high) == (array.min(), array.max())
    assert counts == np.histogram(array, 64)[0].tolist()
    assert Field.of_array(np.array([-1e308, 1e308])).histogram()[2][::63] == [1, 1]
    assert Field.of_array(np.full(3, np.nan)).histogram() is None


def test_masks_that_agree_do_not_differ():
    a, b = np.array([-np.inf, np.nan, np.inf, 3]), np.array([-np.inf, np.nan, 1, 1])
    ((_, difference),) = Field.of_array(a).minus(Field.of_array(b)).pieces()
    assert difference.ravel().tolist() == [0, 0, np.inf, 2]
