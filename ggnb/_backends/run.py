"""`gg.run`: decides what to compute, and hands it to a backend."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ggnb._backends.changes import Changes, apply_changes
from ggnb._backends.plan import Options, Plan
from ggnb._backends.watching import announce
from ggnb._core import Array, Bytes, Error, Stats, Store, Tensor, Trace, per_graph, suggestion
from ggnb._core.graph import Graph, detached

BACKENDS = ("native", "jax", "reference")
_PLANS_KEPT = 8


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
    """Compute a graph.

    inputs: arrays for leaves, by name. The graph of a Trace remembers that trace's inputs.
    backend: "native" (C++), "jax" (one XLA program) or "reference" (NumPy in f64).
    rounding: "ggml" rounds where ggml's CPU backend does, such as activations to 8 bits before a
        quantised matmul; "none" multiplies the decoded weights.
    keep: globs for the nodes whose values are kept besides the outputs; None keeps all.
    until: the last node to compute.
    patch: maps tensors (by index, name or glob) to new values, or to a dict of new parameters
        (which may hold a new "op"). Given the graph of a Trace, only what depends on them is
        computed again.
    threads: for "native"; one for each core by default.
    device: for "jax"; a device, a platform's name, or a mesh to shard the weights over.
    """
    if isinstance(graph, Tensor):
        graph = Graph(graph)
    if not isinstance(graph, Graph):
        hint = " Pass its .graph." if isinstance(graph, Trace) else ""
        raise Error(f"run takes a Graph, but got {type(graph).__name__}.{hint}")
    options = Options(rounding, threads, device)
    _check(backend, options)
    run_until = functools.partial(run, graph, inputs, backend=backend, **options._asdict())
    changes = apply_changes(graph, inputs, patch, run_until)
    given, graph = graph, changes.graph
    last = len(graph.nodes) - 1 if until is None else graph.index.find(until)
    if last >= len(graph.nodes):
        raise Error(f"run: until={until!r} is a leaf, not a node.")
    plan = _planner(graph)(_patterns(keep), last, changes.known)
    computed = execute(backend, plan, [changes.buffer(owner) for owner in plan.given], options)
    results = _Results(changes, computed, last)
    trace = Trace(graph, results, title=backend, notes=changes.notes, backend=backend)
    announce(given, trace)
    return trace


def execute(backend: str, plan: Plan, buffers: Sequence[Bytes], options: Options) -> Store:
    """Carry out `plan`, where `buffers` are those of `plan.given`."""
    module = importlib.import_module(f"ggnb._backends.{backend}")
    try:
        store: Store = module.execute(plan, buffers, options)
    except MemoryError:
        largest = max(plan.steps, key=lambda node: node.capacity)
        raise Error(
            f"run: out of memory. The largest node, {plan.graph.index.label(largest)}, takes "
            f"{largest.capacity:,} bytes. Keep fewer nodes with keep=."
        ) from None
    return store


def _check(backend: str, options: Options) -> None:
    if backend not in BACKENDS:
        raise Error(f"run: backend is 'native', 'jax' or 'reference', but got {backend!r}.")
    if options.rounding not in ("ggml", "none"):
        raise Error(f"run: rounding is 'ggml' or 'none', but got {options.rounding!r}.")
    if options.device is not None and backend != "jax":
        raise Error(f"run: device= is for backend='jax', but the backend is {backend!r}.")
    threads = options.threads
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise Error(f"run: threads is a whole number from 1 to 1024, but got {threads!r}.")


def _patterns(keep: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if keep is None:
        return None
    patterns = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise Error(f"run: keep is a glob such as 'l_out-*', or several, but got {keep!r}.")
    return patterns


@per_graph
def _planner(graph: Graph) -> Callable[..., Plan]:
    return functools.lru_cache(_PLANS_KEPT)(functools.partial(_plan, detached(graph)))


def _plan(graph: Graph, keep: tuple[str, ...] | None, last: int, known: frozenset[Tensor]) -> Plan:
    plan = Plan.of(graph, _wanted(graph, keep, last), known)
    for node in plan.steps:
        if node.opaque:
            raise Error(f"run: {graph.index.label(node)} cannot be computed: {node.opaque}.")
    return plan


def _wanted(graph: Graph, keep: tuple[str, ...] | None, last: int) -> set[Tensor]:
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
