"""The keys of `gg.to_jax`'s dicts. They are all strings, because JAX sorts them."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ggnb._core import Error, Graph, Tensor, printable, suggestion

_NAMESAKES_SHOWN = 12


def key_of(graph: Graph, tensor: Tensor) -> str:
    """Its name; with its index if the name repeats, as in a saved .npz: "Qcur-0#5"."""
    name = graph.index.name(tensor)
    return name if len(graph.index.by_name[name]) == 1 else f"{name}#{graph.index.of[tensor]}"


def key_of_stack(graph: Graph, rows: Sequence[Tensor]) -> str:
    """The rows' keys as a shell would expand them: "blk.{1..28}.attn_q.weight"."""
    keys = [key_of(graph, row) for row in rows]
    if len(keys) == 1:
        return keys[0]
    pieces = [re.split(r"(\d+)", key, flags=re.ASCII) for key in keys]
    columns = list(itertools.zip_longest(*pieces))
    if sum(len(set(column)) > 1 for column in columns) > 1:
        return _braced(keys)
    return "".join(_braced(column) if len(set(column)) > 1 else column[0] for column in columns)


def _braced(words: Sequence[str]) -> str:
    if len(words) > 2 and all(re.fullmatch(r"0|[1-9][0-9]{0,9}", word) for word in words):
        steps = {int(second) - int(first) for first, second in itertools.pairwise(words)}
        if len(steps) == 1:
            step = abs(steps.pop())
            return f"{{{words[0]}..{words[-1]}{f'..{step}' if step > 1 else ''}}}"
    return f"{{{','.join(words)}}}"


def find(graph: Graph, stacks: Mapping[str, tuple[Tensor, ...]], key: Any) -> tuple[Tensor, ...]:
    """The rows of a stack, or one tensor: by its key, or as `gg.run` takes it."""
    if not isinstance(key, str):
        return (graph[key],)
    if key in stacks:
        return stacks[key]
    found = [graph[index] for index in graph.index.by_name.get(key) or numbered(graph, key)]
    if not found:
        hint = suggestion(key, [*graph.index.by_name, *stacks])
        raise Error(f"no tensor is named {key!r}.{hint}")
    if len(found) > 1:
        shown = [f"{key_of(graph, t)!r} ({printable(t.op)})" for t in found[:_NAMESAKES_SHOWN]]
        raise Error(f"{len(found)} tensors are named {key!r}. Choose one: {', '.join(shown)}.")
    return (found[0],)


def numbered(graph: Graph, key: str) -> list[int]:
    """The index of the tensor that "name#index" stands for, if there is one."""
    name, _, number = key.rpartition("#")
    return [index for index in graph.index.by_name.get(name, ()) if str(index) == number]
