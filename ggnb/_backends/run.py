"""Decides what to compute, and hands it to one of ggnb's own backends."""

import functools
import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from ggnb._backends.changes import Changes, apply_changes
from ggnb._backends.plan import Options, Plan
from ggnb._core import Array, Bytes, Error, Stats, Store, Tensor, Trace, per_graph, suggestion
from ggnb._core.graph import Graph, detached
from ggnb._core.store import Mapped

_PLANS_KEPT = 8
_NO_GRAPHS: list[tuple[Any, str]] = [
    (Trace, " Pass its .graph."),
    (str | os.PathLike, " gg.load(path).graph is a recording's; gg.record runs a program."),
    (list | tuple, " gg.Graph(*tensors) has several outputs."),
    (Sequence, " Pass its .first().graph."),
]


def run(
    graph: Graph | Tensor,
    inputs: Mapping[Any, Any] | None = None,
    *,
    backend: str = "native",
    rounding: str = "ggml",
    keep: str | Iterable[str] | None = None,
    until: int | str | None = None,
    patch: Mapping[Any, Any] | None = None,
    threads: int | None = None,
    device: Any = None,
) -> Trace:
    """`gg.run` on one of these backends."""
    graph = graph_to_run(graph)
    options = Options(rounding, threads, device)
    check_options(backend, options)
    run_until = functools.partial(run, graph, inputs, backend=backend, **options._asdict())
    changes = apply_changes(graph, inputs, patch, run_until)
    return carry_out(changes, backend, options, patterns(keep), last_node(changes.graph, until))


def carry_out(
    changes: Changes, backend: str, options: Options, keep: tuple[str, ...] | None, last: int
) -> Trace:
    graph = changes.graph
    plan = _planner(graph)(keep, last, changes.known)
    computed = execute(backend, plan, changes.all_buffers(plan.given), options)
    results = _Results(changes, computed, last)
    return Trace(graph, results, title=backend, notes=changes.notes, backend=backend)


def execute(backend: str, plan: Plan, buffers: Sequence[Bytes], options: Options) -> Store:
    """Carry out `plan`, where `buffers` are those of `plan.given`."""
    try:
        store: Store = _module(backend).execute(plan, buffers, options)
    except MemoryError:
        largest = max(plan.steps, key=lambda node: node.capacity)
        raise Error(
            f"run: out of memory. The largest node, {plan.graph.index.label(largest)}, takes "
            f"{largest.capacity:,} bytes. Keep fewer nodes with keep=."
        ) from None
    return store


@functools.cache
def _module(backend: str) -> ModuleType:
    return importlib.import_module(f"ggnb._backends.{backend}")


def graph_to_run(graph: Any) -> Graph:
    if isinstance(graph, Tensor):
        return Graph(graph)
    if not isinstance(graph, Graph):
        hint = next((text for kind, text in _NO_GRAPHS if isinstance(graph, kind)), "")
        raise Error(f"run takes a Graph, but got {type(graph).__name__}.{hint}")
    return graph


def last_node(graph: Graph, until: int | str | None) -> int:
    last = len(graph.nodes) - 1 if until is None else graph.index.find(until)
    if last >= len(graph.nodes):
        raise Error(f"run: until={until!r} is a leaf, not a node.")
    return last


def check_options(backend: str, options: Options) -> None:
    if options.rounding not in ("ggml", "none"):
        raise Error(f"run: rounding is 'ggml' or 'none', but got {options.rounding!r}.")
    if options.device is not None and backend not in ("jax", "ggml"):
        raise Error(f"run: device= is for backend='jax' or 'ggml', but the backend is {backend!r}.")
    threads = options.threads
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise Error(f"run: threads is a whole number from 1 to 1024, but got {threads!r}.")


def patterns(keep: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if keep is None:
        return None
    globs = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
    if not all(isinstance(glob, str) for glob in globs):
        raise Error(f"run: keep is a glob such as 'l_out-*', or several, but got {keep!r}.")
    return globs


@per_graph
def _planner(graph: Graph) -> Callable[..., Plan]:
    return functools.lru_cache(_PLANS_KEPT)(functools.partial(_plan, detached(graph)))


def _plan(graph: Graph, keep: tuple[str, ...] | None, last: int, known: frozenset[Tensor]) -> Plan:
    return computable(Plan.of(graph, wanted(graph, keep, last), known))


def computable(plan: Plan) -> Plan:
    for node in plan.steps:
        if node.opaque:
            raise Error(f"run: {plan.graph.index.label(node)} cannot be computed: {node.opaque}.")
    return plan


def wanted(graph: Graph, keep: tuple[str, ...] | None, last: int) -> set[Tensor]:
    """The owners whose values are asked for."""
    indices: Iterable[int] = range(last + 1)
    if keep is not None:
        indices = [last, *map(graph.index.find, graph.outputs)]
        for pattern in keep:
            if not (found := graph.index.matching(pattern)):
                hint = suggestion(pattern, graph.index.by_name)
                raise Error(f"run: keep={pattern!r} matches no tensor.{hint}")
            indices += found
    nodes = (graph.nodes[index] for index in indices if 0 <= index <= last)
    return {node.owner for node in nodes if "skipped" not in node.flags}


class _Results(Store):
    """What a run computed, over what it was given."""

    def __init__(self, changes: Changes, computed: Store, last: int) -> None:
        super().__init__()
        self.changes, self.computed, self.last = changes, computed, last

    def _is_new(self, owner: Tensor) -> bool:
        return not owner.is_leaf and self.computed.has(owner)

    def has(self, owner: Tensor) -> bool:
        if not owner.is_leaf and self.changes.graph.index.of[owner] > self.last:
            return False
        return self._is_new(owner) or self.changes.has(owner)

    def buffer(self, owner: Tensor) -> Bytes:
        return (self.computed if self._is_new(owner) else self.changes).buffer(owner)

    def mapped(self, owners: Sequence[Tensor]) -> list[Mapped | None]:
        return self.changes.mapped(owners)

    def take(self, tensor: Tensor, indices: Sequence[Array]) -> Array:
        return (self.computed if self._is_new(tensor.owner) else self.changes).take(tensor, indices)

    def stats(self, tensor: Tensor) -> Stats | None:
        return self.computed.stats(tensor) if self._is_new(tensor.owner) else super().stats(tensor)

    def seconds(self, node: Tensor) -> float | None:
        return self.computed.seconds(node)

    def why_missing(self, tensor: Tensor) -> str:
        if tensor.owner.is_leaf:
            return "no array was given for it"
        if "skipped" in tensor.flags:
            return "ggml was told to skip it"
        if self.changes.graph.index.of[tensor.owner] > self.last:
            return f"the run stopped after node {self.last}"
        return "keep= left it out of the run"

    def is_left_out(self, tensor: Tensor) -> bool:
        return not tensor.owner.is_leaf
