"""A whole trace as the text of an eval-callback log, or of another of ggml's debug prints."""

from collections.abc import Iterable, Iterator
from typing import Any

from ggnb._core import Error, Graph, Value, printable, suggestion
from ggnb._core.coerce import trace_of
from ggnb._core.text import STYLES, checked_options
from ggnb.ops._op import OPS


def to_log(
    trace: Any, *, names: str | Iterable[str] | None = None, style: str = "llama", **options: Any
) -> str:
    """Every node of a Trace, Recording or Graph as text.

    `names` is a glob or several, and may choose leaves too. `style` is "llama" (llama.cpp's eval
    callback), "ollama" (its `ggml_debug`), "ggnb", or "graph" (`ggml_graph_print`'s table).
    `options` are those of `Value.format`.
    """
    names = () if names is None else names
    several = isinstance(names, Iterable) and not isinstance(names, str)
    patterns: Any = names if several else [names]
    return "".join(log_lines(trace, *patterns, style=style, **options))


def log_lines(obj: Any, *names: str, style: str = "llama", **options: Any) -> Iterator[str]:
    """`to_log` piece by piece. Each piece ends a line, and bad arguments fail before the first."""
    trace = trace_of(obj, "to_log")
    graph = trace.graph
    chosen = _chosen(graph, names)
    if isinstance(obj, Value) and not names:
        chosen = [obj.index]
    if style == "graph":
        if options:
            raise Error(f"The style 'graph' has no options, but got {', '.join(options)}.")
        return _table(graph, chosen or range(len(graph)))
    if style not in list(STYLES):
        raise Error(f"There is no style {style!r}; the styles are {', '.join(STYLES)} and graph.")
    options, end = checked_options(style, options), "\n\n" if style == "ggnb" else "\n"
    indices = chosen or range(len(graph.nodes) or len(trace))
    return (trace[index].format(style=style, **options) + end for index in indices)


def _chosen(graph: Graph, patterns: Iterable[str]) -> list[int]:
    indices = set()
    for pattern in patterns:
        if not (found := graph.index.matching(pattern)):
            raise Error(f"No tensor matches {pattern!r}.{suggestion(pattern, graph.index.by_name)}")
        indices.update(found)
    return sorted(indices)


def _table(graph: Graph, indices: Iterable[int]) -> Iterator[str]:
    nodes, leaves, count = [], [], len(graph.nodes)
    for index in indices:
        tensor = graph[index]
        a, b, c, _ = tensor.ne
        # It gives an op's family, such as UNARY, where `ggml_op_desc` gives the member.
        variant = OPS[tensor.op].variant if tensor.op in OPS else None
        op = printable(variant[0] if variant else tensor.op)
        if index < count:
            mark = (
                "x" if "param" in tensor.flags else "g" if index in graph.index.gradients else " "
            )
            nodes.append(f" - {index:3}: [ {a:5}, {b:5}, {c:5}] {op:>16} {mark}\n")
        else:
            name = printable(graph.index.names[index])
            leaves.append(f" - {index - count:3}: [ {a:5}, {b:5}] {op:>8} {name:>16}\n")
    yield f"=== GRAPH ===\nn_nodes = {count}\n"
    yield from nodes
    yield f"n_leafs = {len(graph.leaves)}\n"
    yield from leaves
    yield "=" * 40 + "\n"
