"""An accelerator's store, on whichever device is the default, against the host's answers."""

import jax
import numpy as np
import pytest

from ggnb import ops
from ggnb._backends.jax.settings import exact
from ggnb._backends.jax.stacks import Home
from ggnb._backends.jax.store import DeviceStore
from ggnb._core.store import Store
from ggnb._core.types import TYPES
from support.statistics import assert_describes


def on_device(leaf, monkeypatch):
    rows = np.stack([np.zeros_like(leaf.data()), leaf.data()]).view(leaf.layout.type.dtype)
    with exact("testing"):
        store = DeviceStore({leaf: Home(jax.device_put(rows), 1)})
    monkeypatch.setattr(store, "buffer", lambda owner: pytest.fail("fetched a whole buffer"))
    return store


def assert_same_stats(store, tensor):
    for either in (store, Store()):
        assert_describes(either.stats(tensor), Store().strided(tensor).numpy())


@pytest.mark.slow
@pytest.mark.parametrize("type", ["f32", "bf16", "f8_e4m3", "f64", "i8", "i64", "q4_1"])
def test_statistics_and_slices_match_the_hosts(type, monkeypatch):
    values = np.random.default_rng(0).normal(5, 20, (2, 3, 5, 96))
    if TYPES[type].integer:
        values = values.round()
    else:
        values[0, 0, :4, 0] = np.nan, np.inf, -np.inf, 0
    leaf = ops.tensor(values, type=type)
    store, view = on_device(leaf, monkeypatch), ops.permute(leaf, 0, 2, 1, 3)
    assert_same_stats(store, view)
    for columns in ([95, 0, 1, 33, 0], []):
        indices = [np.array(i, np.int64) for i in ([1, 0], [0, 2, 4], [0], columns)]
        ours, hosts = store.take(view, indices), Store().take(view, indices)
        assert (ours.dtype, ours.shape) == (hosts.dtype, hosts.shape)
        np.testing.assert_array_equal(ours.astype(np.float64), hosts.astype(np.float64))


@pytest.mark.parametrize("values", [[], [np.nan, np.inf], [3e38, 3e38], [1e6 + 1, 1e6 - 1]])
def test_statistics_of_awkward_values(values, monkeypatch):
    leaf = ops.tensor(values, type="f32")
    assert_same_stats(on_device(leaf, monkeypatch), leaf)
