"""Layouts over JAX arrays, against NumPy's strides."""

import jax
import numpy as np
import pytest

from ggnb._backends.jax import views
from ggnb._backends.jax.settings import exact
from ggnb._core.layout import Layout
from ggnb._core.strided import Strided
from ggnb._core.types import TYPES


def random_layout(rng):
    """A permuted, cropped window of a dense array; or, one time in four, any strides at all."""
    type = TYPES[rng.choice(["i32", "i16", "i64", "q4_0"])]
    whole = rng.integers(1, 5, 4)
    counts = rng.integers(1, whole + 1)
    steps = np.cumprod([1, *whole[:3]])
    offset, capacity = (rng.integers(0, whole - counts + 1) * steps).sum(), whole.prod()
    if rng.random() < 0.25:
        steps, capacity = rng.integers(0, 7, 4), 0
    order = rng.permutation(4)
    ne = (counts[order] * [type.block, 1, 1, 1]).tolist()
    nb = (steps[order] * type.size).tolist()
    layout = Layout(type, tuple(ne), tuple(nb), int(offset) * type.size)
    return layout, max(layout.end, int(capacity) * type.size)


@pytest.mark.slow
@pytest.mark.parametrize("held_as_bytes", [False, True])
def test_reads_and_writes_as_strides_do(held_as_bytes, exhaustive):
    rng = np.random.default_rng(held_as_bytes)
    for _ in range(1000 if exhaustive else 30):
        layout, capacity = random_layout(rng)
        buffer = rng.integers(0, 256, capacity, np.uint8)
        old = Strided(buffer, layout).elements()
        new = rng.integers(0, 100, old.shape).astype(old.dtype)
        expected = buffer.copy()
        target = Strided(expected, layout).elements()
        for place in np.ndindex(new.shape):
            target[place] = new[place]

        def both(array, new, layout=layout):
            return views.read(array, layout), views.write(array, layout, new)

        with exact("testing"):
            read, written = jax.jit(both)(buffer if held_as_bytes else buffer.view(old.dtype), new)
        np.testing.assert_array_equal(read, old, err_msg=str(layout))
        assert np.asarray(written).tobytes() == expected.tobytes(), layout


@pytest.mark.parametrize(
    ("ne", "steps", "offset", "gathers"),
    [
        ((4, 5, 3, 1), (1, 12, 4, 0), 0, False),  # heads and tokens swapped
        ((4, 5, 1, 1), (1, 12, 0, 0), 8, False),  # the V of a fused QKV
        ((5, 12, 1, 1), (12, 1, 0, 0), 0, False),  # a transpose
        ((4, 5, 1, 1), (1, 12, 0, 0), 3, False),
        ((4, 5, 1, 1), (1, 2, 0, 0), 0, True),  # sliding windows
    ],
)
def test_gathers_only_where_elements_interleave(ne, steps, offset, gathers):
    layout = Layout(TYPES["f32"], ne, tuple(4 * step for step in steps), 4 * offset)
    buffer = np.zeros(60, np.float32)
    with exact("testing"):
        text = str(jax.make_jaxpr(lambda b: views.write(b, layout, views.read(b, layout)))(buffer))
    assert ("gather" in text, "scatter" in text) == (gathers, gathers)
