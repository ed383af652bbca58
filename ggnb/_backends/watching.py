"""Tells displays of each new run of the graph that they show."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from weakref import WeakKeyDictionary, WeakSet

from ggnb._core import Graph, Trace
from ggnb._core.index import Index

Watcher = Callable[[Trace], None]

_WATCHERS: WeakKeyDictionary[Index, WeakSet[Watcher]] = WeakKeyDictionary()
_QUIET = ContextVar("quiet", default=False)


def watchers(graph: Graph) -> WeakSet[Watcher]:
    return _WATCHERS.setdefault(graph.index, WeakSet())


def announce(graph: Graph, trace: Trace) -> None:
    """`trace` is a run of `graph`, or of a patched copy, which has the same watchers."""
    _WATCHERS[trace.graph.index] = watchers(graph)
    if not _QUIET.get():
        for watcher in list(watchers(graph)):
            watcher(trace)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The runs within this are not announced."""
    before = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(before)
