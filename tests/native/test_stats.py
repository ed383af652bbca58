"""Statistics against NumPy in extended precision."""

import numpy as np
import pytest

from ggnb import _native
from ggnb._core.layout import Layout
from ggnb._core.strided import Strided, as_bytes
from ggnb._core.types import TYPES, type_of_dtype
from support.statistics import assert_describes


def dense(values):
    return Strided(as_bytes(values), Layout.dense(type_of_dtype(values.dtype), values.shape[::-1]))


def check(strided):
    with np.errstate(invalid="ignore"):
        assert_describes(strided.stats(), strided.numpy())


@pytest.mark.parametrize("name", TYPES)
def test_any_bytes_of_any_type_in_a_view_at_an_odd_address(name, target):
    type = TYPES[name]
    whole = Layout.dense(type, (1280, 6, 3, 2))
    buffer = np.random.default_rng(0).integers(0, 256, whole.end + 1, np.uint8)[1:]
    buffer.flags.writeable = False
    _, row, matrix, batch = whole.nb
    check(Strided(buffer, whole))
    view = Layout(type, (512, 3, 2, 3), (2 * type.size, matrix, batch, 2 * row), type.size)
    check(Strided(buffer, view))


@pytest.mark.parametrize("size", [1, 7, 8, 4097, 200_001])
def test_lengths_around_vectors_chunks_and_tasks(size, target):
    check(dense(np.random.default_rng(size).standard_normal(size, np.float32)))


def test_the_deviation_survives_a_large_mean_and_an_outlier(target):
    values = (1e7 + np.random.default_rng(0).integers(0, 2, 100_000)).astype(np.float32)
    check(dense(values))
    values[0] = -3e38
    check(dense(values))
    assert dense(np.full(100_001, 0.1, np.float32)).stats().std == 0


def test_transposed_and_repeated_elements():
    buffer, layout = dense(np.arange(35, dtype=np.float32))
    check(Strided(buffer, layout._replace(ne=(5, 7, 1, 1), nb=(28, 4, 0, 0))))
    check(Strided(buffer, layout._replace(ne=(9, 35, 4, 1), nb=(0, 4, 0, 0))))


@pytest.mark.parametrize("values", [[], [np.nan, np.inf, -np.inf, -np.inf]])
def test_without_a_finite_value(values):
    stats = dense(np.array(values, np.float32)).stats()
    assert np.isnan([stats.min, stats.max, stats.mean, stats.std]).all()
    assert (stats.sum, stats.nan + stats.inf) == (0, len(values))


@pytest.mark.parametrize(
    ("ne", "nb", "offset", "reason"),
    [
        ((5, 1, 1, 1), (4, 0, 0, 0), 0, "past the end"),
        ((4, 1, 1, 1), (4, 0, 0, 0), 1, "past the end"),
        ((2, 2**21, 1, 1), (4, 2**43, 0, 0), 0, "past the end"),
        ((2**32, 2**32, 1, 1), (0, 0, 0, 0), 0, "2\\^40"),
        ((2, 1, 1, 1), (-4, 0, 0, 0), 4, "negative"),
    ],
)
def test_a_layout_outside_its_buffer_is_refused(ne, nb, offset, reason):
    with pytest.raises(ValueError, match=reason):
        _native.stats("f32", bytes(16), ne, nb, offset)
