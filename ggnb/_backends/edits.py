"""The patches that change a graph's tensors, not just their values."""

from collections.abc import Mapping
from typing import Any

from ggnb._core import TYPES, Error, Graph, Layout, Tensor, Value, blocks, suggestion
from ggnb.ops._op import OPS

Edits = dict[Tensor, dict[str, Any]]  # new field values, for `edited`


def edit_parameters(edits: Edits, graph: Graph, key: Any, change: Mapping[str, Any]) -> None:
    """Give new parameters, or a new "op", to those nodes under `key` that can take them."""
    indices = graph.index.matching(key) if isinstance(key, str) else [graph.index.find(key)]
    if not indices:
        raise Error(f"run: patch={key!r} matches no tensor.{suggestion(key, graph.index.by_name)}")
    chosen = [graph[index] for index in indices]
    if "op" in change and change["op"] not in [name for name, op in OPS.items() if op.formula]:
        raise Error(f"run: patch: no op {change['op']!r}.{suggestion(str(change['op']), OPS)}")
    nodes = [node for node in chosen if not node.opaque and _takes(node, change)]
    if not nodes:
        have = ", ".join(dict.fromkeys(name for node in chosen for name in node.params)) or "none"
        raise Error(f"run: patch: {key!r} cannot take {dict(change)}. Its parameters: {have}.")
    for node in nodes:
        now = {"op": node.op, "params": node.params, **edits.get(node, {})}
        op = OPS[change.get("op", now["op"])]
        given = {p.name: now["params"][p.name] for p in op.params if p.name in now["params"]}
        given |= {name: value for name, value in change.items() if name != "op"}
        try:
            params = op.checked(given)
            layout = op.shape(*node.src, **params)
        except (Error, TypeError) as error:  # TypeError: the new op takes other operands
            raise Error(f"run: patch of {graph.index.label(node)}: {error}") from None
        if layout[:2] != node.layout[:2] or (node.alias and layout != node.layout):
            raise Error(f"run: patch of {graph.index.label(node)} would change its type or layout.")
        edits[node] = {"op": op.name, "params": params}


def _takes(node: Tensor, change: Mapping[str, Any]) -> bool:
    if "op" in change:
        return not node.is_leaf and node.alias is None
    return not node.is_leaf and change.keys() <= node.params.keys()


def widen_if_needed(edits: Edits, graph: Graph, leaf: Tensor, source: Any) -> None:
    """A leaf whose type has no encoder takes its new values as f32."""
    type = leaf.layout.type
    same_blocks = isinstance(source, Value) and source.type == type.name
    if not type.quantised or blocks.can_encode(type) or same_blocks:
        return
    shared = leaf.alias or any(leaf in (node.alias, node.over) for node in graph)
    if leaf.is_leaf and not shared:
        edits[leaf] = {"layout": Layout.dense(TYPES["f32"], leaf.ne), "data": None}
