"""Words for the tensors whose names say nothing: "node_22", "leaf_7", " (view)"."""

import re
from collections.abc import Mapping, Sequence

from ggnb._analysis.masks import mask_leaves
from ggnb._analysis.tokens import position_leaf, token_leaf
from ggnb._analysis.topology import consumers
from ggnb._analysis.weights import is_weight
from ggnb._core import Graph, Tensor, per_graph
from ggnb.ops import _traits as traits
from ggnb.ops._arithmetic import ADD, DIV, MUL, SUB

# What ggml makes up, with what it appends for views and copies. Its scheduler adds "CUDA0#".
_MADE_UP = re.compile(r"(?:\w+#)?(?:(?:node|leaf)_\d+)?(?: \(.*|#\d+)?", re.DOTALL)
_AROUND_STEM = re.compile(r"^(?:.*\.)?(?:blk|blocks?|layers?|h)\.\d+\.|\.weight$| \(.*")
_COMPANION = re.compile(r"\.(?:bias|scale)$")
_SIGNS = {ADD.name: "+", SUB.name: "−", MUL.name: "×", DIV.name: "/"}


@per_graph
def labels(graph: Graph) -> Mapping[int, str]:
    """By index, for those tensors alone: from a leaf's role, or a node's op and operands."""
    names, count = graph.index.names, len(graph.nodes)
    unnamed = [index for index, name in enumerate(names) if _MADE_UP.fullmatch(name)]
    leaves = [index for index in unnamed if graph.index.tensors[index].is_leaf]
    roles = _roles(graph) if leaves and count else {}
    found = {index: _leaf(graph, graph[index], roles) for index in leaves if count}
    subjects = dict(found)  # what each is about, in a word or two, for its consumers' labels
    for index in unnamed:
        if index < count and index not in found:
            sources = [graph.index.of[source] for source in graph.nodes[index].src if source]
            operands = [subjects.get(s) or _AROUND_STEM.sub("", names[s]) for s in sources]
            given = zip(sources, operands, strict=True)
            weight = next((text for s, text in given if _is_named_weight(graph, s)), "")
            found[index], subjects[index] = _node(graph.nodes[index], operands, weight)
    return found


def _is_named_weight(graph: Graph, index: int) -> bool:
    tensor = graph.index.tensors[index]
    return is_weight(tensor) and not _MADE_UP.fullmatch(tensor.name)


def _roles(graph: Graph) -> dict[Tensor | None, str]:
    masks: dict[Tensor | None, str] = dict.fromkeys(mask_leaves(graph), "mask")
    return masks | {position_leaf(graph): "positions", token_leaf(graph): "tokens"}


def _leaf(graph: Graph, leaf: Tensor, roles: Mapping[Tensor | None, str]) -> str:
    if leaf in roles:
        return roles[leaf]
    if "param" in leaf.flags:
        return "parameter"
    reader = next(iter(consumers(graph).get(leaf, ())), None)
    if reader and leaf in reader.reads[1:2]:
        if reader.op in traits.SCATTER:
            return "rows to write"
        if reader.op in traits.LOOKUP:
            return "rows to read"
    kind = "constant" if is_weight(leaf) else "input"
    return f"{kind} of {reader.op.lower()}" if reader else kind


def _node(node: Tensor, operands: Sequence[str], weight: str) -> tuple[str, str]:
    """The label, and the subject: the node's weight if it has one, or else an operand's."""
    op = "copy" if node.op in traits.COPY else node.op.lower()
    if not operands:
        return op, op
    first, last = operands[0], operands[-1]
    subject = _COMPANION.sub("", weight) or first
    if node.op in traits.FLASH_ATTENTION:
        return "flash attention", "attention"
    if node.op in traits.RECURRENCE:
        return f"{op} of {first}", op
    if node.op in traits.PRODUCT and weight:
        return f"{weight} {'experts' if node.op in traits.ROUTING else 'projection'}", subject
    if node.op in traits.PRODUCT:
        return f"{first} · {last}", last
    if node.op in traits.LOOKUP:
        return f"rows of {first}", subject
    if node.op in _SIGNS and first != last:
        return f"{first} {_SIGNS[node.op]} {last.removeprefix(f'{first}.')}", subject
    return f"{op} of {first}", subject
