"""Arrays in temporary mapped files."""

import tempfile

import numpy as np
import pytest

import ggnb as gg
from ggnb._core import spool


def test_copies_outlive_their_spool_and_do_not_overlap(monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 0)
    monkeypatch.setattr(spool, "_FILE", 2**17)
    monkeypatch.setattr(spool, "_PIECE", 1000)
    keeper, random = spool.Spool(), np.random.default_rng(0)
    arrays = [random.normal(size=(n, 3)).T for n in (3001, 5000, 20001, 4000)]
    copies = [keeper.copy(array, np.float32) for array in arrays]
    view = copies[0][1:]
    assert keeper.keep(view) is view
    del keeper
    for array, copy in zip(arrays, copies, strict=True):
        assert spool.is_mapped(copy)
        assert np.array_equal(copy, array.astype(np.float32))


def test_a_small_spool_needs_no_file_and_a_large_one_says_where(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert spool.Spool().copy(np.ones(10000)).sum() == 10000
    with pytest.raises(gg.Error, match=r"absent: No such file.*TMPDIR"):
        spool.Spool().copy(np.zeros(spool.IN_MEMORY + 1, np.uint8))
