import numpy as np
import pytest

import ggnb as gg
from ggnb import ops

X = np.linspace(1, 2, 200).reshape(2, 100)


def trace(x=X, name="half", backend="native"):
    scaled = ops.scale(ops.tensor(x), 2).named("y")
    half = ops.cast(ops.rms_norm(scaled, eps=1e-5).named("y"), "bf16").named(name)
    return gg.run(gg.Graph(half, ops.argmax(scaled).named("best")), backend=backend)


@pytest.fixture
def pinned(tmp_path, monkeypatch):
    monkeypatch.delenv("GGNB_UPDATE_SNAPSHOTS", raising=False)
    gg.assert_snapshot(trace(), tmp_path / "pin.npz", update=True)
    return tmp_path / "pin.npz"


def test_one_changed_element_is_named_unless_within_the_tolerance(pinned):
    gg.assert_snapshot(trace(backend="reference"), pinned)
    changed = X.copy()
    changed[1, 50] += 0.01
    with pytest.raises(AssertionError, match=r"y \(node 0, SCALE\) has NMSE .* at \[1, 50\]"):
        gg.assert_snapshot(trace(changed), pinned)
    gg.assert_snapshot(trace(changed), pinned, tolerance=1e-4)


def test_integers_and_nans_are_exact_at_any_tolerance(pinned):
    changed = X.copy()
    changed[1, 98] = 2.001
    with pytest.raises(gg.Error, match="it is 98, not 99"):
        gg.assert_snapshot(trace(changed), pinned, tolerance=1)
    changed[0, 7] = np.nan
    with pytest.raises(gg.Error, match=r"at \[0, 7\] it is nan"):
        gg.assert_snapshot(trace(changed), pinned, tolerance=1)


def test_a_changed_structure_fails(pinned):
    with pytest.raises(gg.Error, match=r"(?s)is not in the snapshot.*half#0 is only in"):
        gg.assert_snapshot(trace(name="other"), pinned)
    with pytest.raises(gg.Error, match=r"has shape \(2, 50\), not \(2, 100\)"):
        gg.assert_snapshot(trace(X[:, :50]), pinned)


def test_a_missing_snapshot_fails_until_the_switch_writes_it(pinned, monkeypatch):
    path, value = pinned.with_name("new.npz"), trace()["half"]
    with pytest.raises(AssertionError, match="GGNB_UPDATE_SNAPSHOTS=1"):
        gg.assert_snapshot(value, path)
    monkeypatch.setenv("GGNB_UPDATE_SNAPSHOTS", "1")
    gg.assert_snapshot(value, path)
    np.testing.assert_array_equal(np.load(path)["0:half#0"], value.numpy().astype(np.float32))
