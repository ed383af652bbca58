"""A graph as a pure JAX function."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from ggnb._backends.jax import arguments, keys, views
from ggnb._backends.jax.call import Call, Output, Rows, Source, planned
from ggnb._backends.jax.holding import first_versions
from ggnb._backends.jax.settings import Mode, start
from ggnb._backends.jax.structure import lower
from ggnb._backends.run import patterns
from ggnb._core import Error, Graph, Store, Tensor, suggestion
from ggnb._core.graph import detached

_CALLS_KEPT = 16


class JaxFunction:
    """`f(inputs, weights=None)` gives a dict of a graph's outputs. See `gg.to_jax`."""

    weights: dict[str, Any]

    def __init__(
        self, graph: Graph, rounding: str | None, keep: Any, is_weight: Callable[[Tensor], bool]
    ) -> None:
        start()
        self.__name__ = "graph"  # for JAX's messages and profiles
        self._graph = detached(graph)
        with _naming_errors():
            outputs = _outputs(graph, patterns(keep) or ())
            weights, others = _leaves(graph, outputs, is_weight)
            self._stacks = {keys.key_of_stack(graph, rows): rows for rows in weights}
            self.weights = {
                key: arguments.recorded(graph.store, rows) for key, rows in self._stacks.items()
            }
            self._others = {rows: _unless_zero(graph.store, rows) for rows in others}
        make = functools.partial(Call, self._graph, outputs, rounding)
        self._call = functools.lru_cache(_CALLS_KEPT)(make)

    def __call__(
        self, inputs: Mapping[Any, Any] | None = None, weights: Mapping[Any, Any] | None = None
    ) -> dict[str, Any]:
        with _naming_errors():
            passed = self._arrays("weights", weights) | self._arrays("inputs", inputs)
            arrays = {
                rows: arguments.narrowed(self._graph.index.label(rows[0]), passed.get(rows, array))
                for rows, array in self._others.items()
            }
            arrays |= self._arrays("f.weights", self.weights) | passed
            sources = tuple(
                Source(rows, None if array is None else array.dtype, rows in passed)
                for rows, array in arrays.items()
            )
            return self._call(sources, jax.config.jax_enable_x64)(list(arrays.values()))

    def _arrays(self, argument: str, given: Mapping[Any, Any] | None) -> dict[Rows, Any]:
        if given is not None and not isinstance(given, Mapping):
            raise Error(f"{argument} is a dict by tensor name, but got {type(given).__name__}.")
        arrays = {}
        for key, source in (given or {}).items():
            rows = keys.find(self._graph, self._stacks, key)
            what = repr(key) if len(rows) > 1 else self._graph.index.label(rows[0])
            if rows in arrays:
                raise Error(f"{argument} has two values for {what}.")
            arrays[rows] = arguments.given(what, source, rows)
        return arrays

    def __repr__(self) -> str:
        return f"<JAX function of a graph of {len(self._graph.nodes)} nodes>"


@contextlib.contextmanager
def _naming_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        message = str(error).removeprefix("run: ").removeprefix("to_jax: ")
        raise Error(f"to_jax: {message}") from None


def _outputs(graph: Graph, keep: Sequence[str]) -> dict[str, Output]:
    """The graph's outputs and the kept tensors. A leaf is kept as the graph leaves it."""
    chosen = list(graph.outputs)
    for pattern in keep:
        if not (found := graph.index.matching(pattern) or keys.numbered(graph, pattern)):
            hint = suggestion(pattern, graph.index.by_name)
            raise Error(f"keep={pattern!r} matches no tensor.{hint}")
        chosen += [graph[index] for index in found]
    writes = first_versions(node for node in graph.nodes if "skipped" not in node.flags)
    last = {owner: node for node, owner in writes.items() if owner.is_leaf}
    outputs = {
        keys.key_of(graph, tensor): Output(tensor, last.get(tensor, tensor.owner))
        for tensor in chosen
        if "skipped" not in tensor.flags
    }
    if not outputs:
        raise Error("the graph computes nothing. gg.models.llama and gg.record give a model's.")
    return outputs


def _leaves(
    graph: Graph, outputs: Mapping[str, Output], is_weight: Callable[[Tensor], bool]
) -> tuple[list[Rows], list[Rows]]:
    """The weights, and the other leaves that have values, stacked as the loops read them."""
    plan = planned(graph, outputs, ())
    forms = [views.form_of(owner.layout, owner.capacity) for owner in plan.given]
    structure = lower(plan, forms, Mode(None)).structure
    known = {n: leaf for n, leaf in enumerate(plan.given) if graph.store.has(leaf)}
    weights = dict.fromkeys(n for n, t in known.items() if is_weight(t) and arguments.is_whole(t))
    first, second = (
        [tuple(known[number] for number in group) for group in structure.groups(among)]
        for among in (weights, [number for number in known if number not in weights])
    )
    return first, second


def _unless_zero(store: Store, rows: Rows) -> Any:
    """None for an empty cache, which is then no constant of the program."""
    return arguments.recorded(store, rows) if any(store.buffer(t).any() for t in rows) else None
