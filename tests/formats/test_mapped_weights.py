"""A run checks each mapped file once, and never reads one that has changed."""

import os

import numpy as np
import pytest
from formats.building import write_gguf

import ggnb as gg
from ggnb import ops
from ggnb._core import Store
from ggnb._formats.mapped import MappedFile

ARRAYS = {f"w{number}": np.full(4096, number, np.float32) for number in range(6)}


@pytest.fixture
def files(tmp_path):
    return [write_gguf(tmp_path / name, ARRAYS) for name in ("a.gguf", "b.gguf")]


def sum_of(paths, *more):
    first, *rest = (ops.tensor(value) for path in paths for value in gg.load(path))
    return gg.Graph(sum([*rest, *more], first).named("sum"))


def test_each_file_is_checked_once_in_each_run(files, monkeypatch):
    checked, check = [], MappedFile.bytes
    monkeypatch.setattr(MappedFile, "bytes", lambda file: checked.append(file.path) or check(file))
    graph = sum_of(files)
    for _ in range(2):  # the second is the graph of a trace
        checked.clear()
        trace = gg.run(graph)
        assert checked == files
        assert trace["sum"][0] == 30
        graph = trace.graph


@pytest.mark.parametrize("which", [0, 1])
def test_a_file_that_shrinks_between_runs_is_an_error(files, which):
    graph = sum_of(files)
    trace = gg.run(graph)
    os.truncate(files[which], 10)
    for again in (graph, trace.graph):
        with pytest.raises(gg.Error, match=f"{files[which].name} has changed since it was opened"):
            gg.run(again)


def test_a_file_that_shrinks_while_other_leaves_are_read_is_an_error(files):
    last = ops.tensor(np.ones(4096))
    data = last.data
    last.data = lambda: os.truncate(files[0], 10) or data()
    with pytest.raises(gg.Error, match="has changed since it was opened"):
        gg.run(sum_of(files, last))


def test_an_input_replaces_a_mapped_weight(files):
    assert gg.run(sum_of(files[:1]), {"w5": np.zeros(4096)})["sum"][0] == 10


def test_a_store_with_other_bytes_for_a_mapped_weight_is_heeded(files):
    class Zeros(Store):
        def buffer(self, owner):
            return np.zeros(owner.capacity, np.uint8)

    graph = sum_of(files)
    given = Store({leaf: Zeros().buffer(leaf) for leaf in graph.leaves})
    for store in (Zeros(), given):
        assert gg.run(gg.Trace(graph, store, title="").graph)["sum"][0] == 0
