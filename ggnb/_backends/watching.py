"""Tells displays of each plain `gg.run` of the graph that they show."""

from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakSet

from ggnb._core import Graph, Trace

Watcher = Callable[[Trace], None]

# By the Graph itself: a trace's graph shares its tensors, but a run of that is a what-if.
_WATCHERS: WeakKeyDictionary[Graph, WeakSet[Watcher]] = WeakKeyDictionary()


def watchers(graph: Graph) -> WeakSet[Watcher]:
    return _WATCHERS.setdefault(graph, WeakSet())


def announce(graph: Graph, trace: Trace) -> None:
    for watcher in list(_WATCHERS.get(graph, ())):
        watcher(trace)
