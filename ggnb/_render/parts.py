"""A layer's parts, such as norm, attention and feed-forward, by the functions that built them.

Programs leave some of a part to the layer's own function or to small helpers: llama.cpp's RoPE and
the norms of Q and K lie outside `build_attn`. Such nodes join the one part that they serve.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from ggnb._analysis.topology import consumer_indices, is_projection, source_indices
from ggnb._core import Graph, Tensor, printable
from ggnb._render.acyclic import connected, in_pieces
from ggnb.ops import _traits as traits

_NORM, _FEED_FORWARD, _EXPERTS = "norm", "feed-forward", "experts"
# By the words in the name of a function or weight. The first that fits counts.
_TITLES = {
    "linear attention": r"kda|gdn|delta_?net|attn_linear|linear_att[a-z]+|time_mix",
    "SSM": r"mamba|ssm",
    "convolution": r"shortconv",
    _EXPERTS: r"moe|experts?|exps|gate_inp",
    "attention": r"attn|attention|qkv|mha|mla|dsa",
    _FEED_FORWARD: r"ffn|mlp|feed_?forward|channel_mix",
    _NORM: r"(?:rms|layer)?norm",
}
_MIXERS = {"linear attention", "SSM", "convolution", "attention"}
_MODULE = re.compile(r"(?<![^.])(?:(?:self_|cross_)?attn|ssm|ffn|mlp)(?![a-z])\w*")  # of a weight


class Part(NamedTuple):
    title: str
    function: str  # which built most of it
    nodes: list[int]


class _Built(NamedTuple):
    function: str  # the one that the layer's own code called; "" if that made the node itself
    title: str  # "" unless the name of a function says what it is for


def parts(graph: Graph, members: Sequence[int]) -> list[Part]:
    """The parts among a layer's tensors. Folding any of them leaves the graph without a cycle."""
    nodes = [index for index in members if index < len(graph.nodes)]
    built = _builders(graph, nodes)
    if not any(function for function, _ in built.values()):
        return []
    titles = _titles(graph, built)
    keys = {index: titles.get(index) or own.title or own.function for index, own in built.items()}
    sources = {index: [s for s in source_indices(graph)[index] if s in built] for index in nodes}
    found = []
    for piece in in_pieces(connected(keys, sources), sources):
        title = keys[piece[0]]
        if 1 < len(piece) < len(nodes):
            functions = Counter(filter(None, (built[index].function for index in piece)))
            function = max(functions, key=lambda f: (_title(f) == title, functions[f]), default="")
            if title == _FEED_FORWARD and any(graph.nodes[i].op in traits.ROUTING for i in piece):
                title = _EXPERTS
            title = title.removeprefix("build_").strip("_") or title
            found.append(Part(printable(title), printable(function), piece))
    return found


def _builders(graph: Graph, nodes: Sequence[int]) -> dict[int, _Built]:
    origins = [graph.nodes[index].origin for index in nodes]
    stacks = [_stack(origin.function, origin.callers) if origin else () for origin in origins]
    sizes = Counter(filter(None, stacks))
    if len(sizes) < 2:
        return {}
    shares: Counter[str] = Counter()
    for stack, size in sizes.items():
        shares.update(dict.fromkeys(stack, size))
    # The layer's own code built all of it, or most of it under a name that says nothing else.
    total = sizes.total()
    own = {f for f, n in shares.items() if n == total or (2 * n > total and not _title(f))}
    if len(stacks[-1]) == 1 and not _title(stacks[-1][0]):  # the DSL knows no callers
        own.add(stacks[-1][0])
    known: dict[tuple[str, ...], _Built] = {(): _Built("", "")}
    for stack in sizes:
        called = list(takewhile(lambda function: function not in own, stack))[::-1]
        title = next(filter(None, map(_title, called)), "")
        known[stack] = _Built(called[0] if called else "", title)
    return {index: known[stack] for index, stack in zip(nodes, stacks, strict=True)}


@functools.lru_cache(maxsize=4096)
def _stack(function: str, callers: tuple[str, ...]) -> tuple[str, ...]:
    """From the innermost that is no mere wrapper, and without their classes."""
    names = callers[callers.index(function) :] if function in callers else (function,)
    return tuple(name.rpartition("::")[2] for name in names if name)


@functools.lru_cache(maxsize=4096)
def _title(name: str) -> str:
    for title, words in _TITLES.items():
        if re.search(rf"(?<![a-z])(?:{words})(?![a-z])", name.lower()):
            return title
    return ""


def _titles(graph: Graph, built: Mapping[int, _Built]) -> dict[int, str]:
    """The nodes of the main parts, and of the norms between them."""
    # Weights are named alike for every way of mixing tokens, so the functions have the last word.
    mixers = {own.title for own in built.values()} & _MIXERS
    titles: dict[int, str] = {}
    for index, own in built.items():
        sources = source_indices(graph)[index]
        after_norm = bool(sources) and titles.get(sources[0]) == _NORM
        if title := _own_title(graph.nodes[index], own, after_norm):
            titles[index] = min(mixers) if title in _MIXERS and len(mixers) == 1 else title
    _join_consumers(graph, built, titles)
    _join_sources(graph, built, titles)
    _join_consumers(graph, built, titles)
    return titles


def _join_consumers(graph: Graph, built: Mapping[int, _Built], titles: dict[int, str]) -> None:
    """A node joins the part that alone goes on with its result. Storing it does not count."""
    consumers, stored = consumer_indices(graph), set[int]()
    for index in reversed(list(built)):
        if index in titles:
            continue
        users = [user for user in consumers[index] if user in built]
        if stored.issuperset(users) and (graph.nodes[index].over or users):
            stored.add(index)
        else:
            _join(titles, index, (user for user in users if user not in stored))


def _join_sources(graph: Graph, built: Mapping[int, _Built], titles: dict[int, str]) -> None:
    """A node joins the part that it is computed from, leaves and their views aside."""
    sources, count, given = source_indices(graph), len(graph.nodes), set[int]()
    for index, own in built.items():
        if index in titles or own.title == _NORM:
            continue
        if computed := [s for s in sources[index] if s < count and s not in given]:
            _join(titles, index, computed)
        else:
            given.add(index)


def _join(titles: dict[int, str], index: int, neighbours: Iterable[int]) -> None:
    around = {titles.get(other) for other in neighbours}
    if len(around) == 1 and (title := around.pop()) and title != _NORM:
        titles[index] = title


def _own_title(node: Tensor, built: _Built, after_norm: bool) -> str:
    if built.title not in ("", _NORM):
        return built.title
    if is_projection(node) and (weight := node.reads[0]) and weight.is_leaf:
        module = _MODULE.search(weight.name)
        return _title(module[0]) if module else ""
    if built.title == _NORM or not built.function:
        begins = node.op in traits.NORM and not _follows_product(node)
        if begins or (after_norm and (built.title or _applies_weight(node))):
            return _NORM
    return ""


def _applies_weight(node: Tensor) -> bool:
    return node.op in traits.BINARY and any(owner and owner.is_leaf for owner in node.reads[1:])


def _follows_product(norm: Tensor) -> bool:
    """Whether a norm is of one product's result, as Q's is, and not of the residual stream."""
    node = next(iter(norm.reads), None)
    while node and node.reads and (_applies_weight(node) or _keeps_rows(node)):
        node = node.reads[0]
    return node is not None and (node.op in traits.PRODUCT or node.op in traits.CONVOLUTION)


def _keeps_rows(node: Tensor) -> bool:
    return any(node.op in trait for trait in (traits.COPY, traits.ACTIVATION, traits.ROTATION))
