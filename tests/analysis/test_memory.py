"""What is remembered of a graph must not keep it, its traces or their files alive."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._widgets.handlers import answer


def graph():
    rows = ops.get_rows(ops.tensor(np.eye(4), name="blk.0.w"), ops.tensor([1, 2], name="ids"))
    return gg.Graph(ops.soft_max(ops.scale(rows, 2.0).named("scaled-0")).named("out-0"))


def shown(obj):
    view = gg.show(obj)
    view._repr_mimebundle_()
    for method, args in (("view", {}), ("describe", {"index": 0}), ("tokens", {})):
        assert "result" in answer(view._session, {"method": method, "args": args})[0]
    view.close()  # ipywidgets holds every open widget


def survivors(make, use):
    obj = make()
    use(obj)
    graph = obj if isinstance(obj, gg.Graph) else getattr(obj, "graph", None) or obj.first().graph
    parts = [weakref.ref(part) for part in (obj, graph, graph.index, graph.store, *graph)]
    del obj, graph
    # What was remembered goes only once its key has, and may have cycles of its own.
    while gc.collect():
        pass
    return [part() for part in parts if part() is not None]


USES = {
    "run": gg.run,
    "reference": lambda graph: gg.run(graph, backend="reference"),
    "patch": lambda graph: gg.run(gg.run(graph).graph, patch={"scaled-0": {"s": 3.0}}),
    "check": lambda graph: gg.check(gg.run(graph)),
    "show": shown,
}


@pytest.mark.parametrize("use", USES)
def test_a_graph_is_freed(use):
    assert survivors(graph, USES[use]) == []


@pytest.mark.parametrize("use", [lambda trace: gg.run(trace.graph), gg.check, shown])
def test_a_trace_is_freed(use):
    assert survivors(lambda: gg.run(graph()), use) == []


@pytest.mark.parametrize("use", [lambda rec: gg.run(rec.first().graph), gg.check, shown])
def test_a_recording_is_freed(use):
    path = Path(__file__).parents[1] / "data/saved-v1.ggtrace"
    assert survivors(lambda: gg.Recording(path), use) == []
