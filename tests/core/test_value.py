import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.measures import nmse

KEYS = [
    1,
    -1,
    (0, 2),
    (1, 2, 63),
    (slice(None), 1, slice(30, 40)),
    (slice(None, None, -1), slice(1, None), slice(None, None, -7)),
    (0, slice(2, 2)),
    (..., 3),
    ([0, 1], [2, 0]),
]


def value_of(array, **options):
    return gg.run(ops.tensor(array, **options))[0]


@pytest.mark.parametrize("type", ["f32", "bf16", "q8_0", "q4_0"])
@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing_agrees_with_numpy(type, key):
    value = value_of(np.random.default_rng(0).normal(size=(2, 3, 64)), type=type)
    np.testing.assert_array_equal(value[key], value.numpy()[key], strict=True)


@pytest.mark.parametrize("key", [2, (0, 0, 0), "a", slice(0, 1, 0)], ids=str)
def test_bad_indices_name_the_shape(key):
    with pytest.raises(gg.Error, match=r"has shape \(2, 3\)"):
        value_of(np.ones((2, 3)))[key]


def test_arrays_are_copied_in_and_out():
    array = np.ones(3, np.float32)
    value = value_of(array)
    array[0] = value.numpy()[1] = 5
    assert np.asarray(value).tolist() == [1, 1, 1]


def test_statistics_cover_the_finite_values_and_count_the_rest():
    stats = value_of([1.0, 0.0, 5.0, np.nan, np.inf, -np.inf]).stats
    assert (stats.min, stats.max, stats.mean, stats.sum) == (0, 5, 2, 6)
    assert stats.std == pytest.approx(np.std([1, 0, 5]))
    assert (stats.count, stats.nan, stats.inf, stats.zero) == (6, 1, 2, 1)


@pytest.mark.parametrize(
    ("array", "type", "message"),
    [
        ([1.5], "i32", "cannot hold the value 1.5"),
        ([300], "i8", "cannot hold the value 300"),
        (["a"], None, "real numbers"),
        ([[1], [1, 2]], None, "not an array"),
        (np.ones((1,) * 5), None, "at most four axes"),
        (np.ones(33), "q8_0", "blocks of 32"),
        (np.ones(2), "f17", "not a ggml element type"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(array, type, message):
    with pytest.raises(gg.Error, match=message):
        ops.tensor(array, type=type)


@pytest.mark.parametrize(
    ("actual", "reference", "expected"),
    [
        ([1, 3], [1, 2], 0.2),
        ([0, 0], [0, 0], 0),
        ([1e-9, 0], [0, 0], np.inf),
        ([np.nan, -np.inf, 3], [np.nan, -np.inf, 2], 0.25),
        ([np.inf, 2], [-np.inf, 2], np.inf),
        ([np.nan, 2], [1, 2], np.inf),
        ([], [], 0),
    ],
)
def test_nmse(actual, reference, expected):
    assert nmse(actual, reference) == expected
