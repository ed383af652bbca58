"""`gg.to_jax`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ggnb._analysis.topology import caches
from ggnb._analysis.weights import is_weight
from ggnb._core import Error, Graph, Tensor, Trace
from ggnb._core.coerce import trace_of

if TYPE_CHECKING:
    from ggnb._backends.jax.function import JaxFunction


def to_jax(
    graph: Graph | Tensor | Trace,
    *,
    rounding: str | None = None,
    keep: str | Iterable[str] | None = None,
) -> "JaxFunction":
    """A graph as a pure function, `f(inputs, weights=None)`, for JAX's transformations.

    `f` gives a dict of the outputs by name. `inputs` may name any tensor, a computed one too; what
    it leaves out has the values of the graph or its trace. A name that repeats is "name#index".
    `f.weights` is a dict of arrays, in which repeated layers are stacked and quantised weights are
    their blocks. Pass it under `jax.jit`, or the weights become constants of the program.

    rounding: by default no activation is rounded, not even in an f16 or quantised cache, so that
        gradients are exact. "none" and "ggml" are as in `gg.run`.
    keep: globs for more outputs. A leaf that the graph writes to, such as a cache, is given as the
        graph leaves it.
    """
    from ggnb._backends.jax.function import JaxFunction

    if not (rounding is None or (isinstance(rounding, str) and rounding in ("ggml", "none"))):
        raise Error(f"to_jax: rounding is None, 'ggml' or 'none', but got {rounding!r}.")
    graph = trace_of(graph, "to_jax").graph
    written = caches(graph)

    def counts_as_weight(leaf: Tensor) -> bool:
        return "param" in leaf.flags or (is_weight(leaf) and leaf not in written)

    return JaxFunction(graph, rounding, keep, counts_as_weight)
