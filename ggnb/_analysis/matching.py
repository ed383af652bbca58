"""Pairs the nodes of two graphs by what they compute from what."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ggnb._analysis.token_rows import over_cells, token_rows
from ggnb._analysis.tokens import position_leaf, token_leaf
from ggnb._analysis.topology import origins, working
from ggnb._core import Graph, Tensor
from ggnb.ops import _traits as traits
from ggnb.ops._op import variants

_CROWD = 16  # a tensor with more consumers, such as a mask, says little about any of them


def own_name(tensor: Tensor) -> str:
    """A tensor's name, unless ggml made it up."""
    return "" if re.match(r"(?:node|leaf)_\d+|\s*\(", tensor.name) else tensor.name


def paired(
    mine: Graph, theirs: Graph, given: Mapping[Tensor, Tensor | None]
) -> dict[Tensor, Tensor]:
    """The partners of `mine`'s leaves and working nodes, starting from those that are `given`."""
    a, b = origins(mine), origins(theirs)
    taken = set(filter(None, given.values()))
    leaves = _paired_leaves(_leaf_keys(a, set(given)), _leaf_keys(b, taken))
    return _grown(mine, theirs, {**leaves, **given}, lambda node, other: node.ne == other.ne)


def paired_by_token(
    mine: Graph, theirs: Graph, given: Mapping[Tensor, Tensor | None]
) -> dict[Tensor, Tensor]:
    """The same for two batches of tokens, whose sizes and inputs' names may differ."""
    rows, cells = (token_rows(mine), token_rows(theirs)), (over_cells(mine), over_cells(theirs))

    def fits(node: Tensor, other: Tensor) -> bool:
        if node in rows[0] and other in rows[1]:
            return rows[0][node].shape == rows[1][other].shape
        return (node in cells[0]) == (other in cells[1])

    named = [{t: own_name(t) for t in graph.leaves if own_name(t)} for graph in (mine, theirs)]
    for graph, keys in zip((mine, theirs), named, strict=True):
        keys |= {leaf: f.__name__ for f in (token_leaf, position_leaf) if (leaf := f(graph))}
    taken = set(given.values())
    leaves = _paired_leaves(named[0], {t: key for t, key in named[1].items() if t not in taken})
    pairs = _grown(mine, theirs, {**leaves, **given}, fits)
    # Any other leaf goes by the first node that reads it.
    taken, a, b = set(pairs.values()), origins(mine), origins(theirs)
    for node in (node for node in working(mine) if node in pairs):
        for leaf, other in zip(a[node], b[pairs[node]], strict=False):
            free = leaf not in pairs and leaf not in given and other not in taken
            if free and leaf and other and leaf.is_leaf and other.is_leaf:
                pairs[leaf] = other
                taken.add(other)
    return pairs


def _grown(
    mine: Graph,
    theirs: Graph,
    given: Mapping[Tensor, Tensor | None],
    fits: Callable[[Tensor, Tensor], bool],
) -> dict[Tensor, Tensor]:
    """The `given` pairs, and those of the nodes that follow from them."""
    a, b = origins(mine), origins(theirs)
    pairs = {tensor: other for tensor, other in given.items() if other}
    taken = set(pairs.values())
    partnered = set(pairs.values())
    consumers, namesakes = _consumers(theirs), _namesakes(theirs)

    def likeness(node: Tensor, other: Tensor) -> float:
        wanted = [pairs.get(source) for source in a[node] if source]
        given = [source for source in b[other] if source]
        shared = sum(source in given for source in wanted)
        weights = [{s for s in some if s and "weight" in s.flags} for some in (wanted, given)]
        if other in taken or not fits(node, other) or weights[0] != weights[1] & partnered:
            return 0
        if other.op != node.op and not (other.op in variants(node.op) and shared == len(given)):
            return 0
        extra = len(weights[1] - partnered) != len([s for s in a[node] if _is_stray(s, pairs)])
        named = own_name(node) == own_name(other) != ""
        return 1 + 2 * shared + (node.op == other.op) + named - 2.5 * extra

    for node in (node for node in working(mine) if node not in given):
        near = (consumers.get(pairs.get(source), []) for source in a[node] if source in pairs)
        options = [other for some in near if len(some) <= _CROWD for other in some]
        same = namesakes.get((own_name(node), node.op), [])
        while same and same[-1] in taken:
            same.pop()
        if own_name(node) or _is_rootless(a[node], consumers, pairs):
            free = (other for other in reversed(same) if other not in taken and fits(node, other))
            options += itertools.islice(free, 1)
        scores = {other: likeness(node, other) for other in options}
        if max(scores.values(), default=0) > 0:
            pairs[node] = best = max(scores, key=scores.__getitem__)
            taken.add(best)
    return pairs


def _paired_leaves(
    mine: Mapping[Tensor, object], theirs: Mapping[Tensor, object]
) -> dict[Tensor, Tensor]:
    by_key = {key: leaf for leaf, key in theirs.items()}
    return {leaf: by_key[key] for leaf, key in mine.items() if key in by_key}


def _consumers(graph: Graph) -> dict[Tensor | None, list[Tensor]]:
    """Unlike `topology.consumers`, this looks through copies."""
    found: dict[Tensor | None, list[Tensor]] = {}
    for node in working(graph):
        for source in dict.fromkeys(origins(graph)[node]):
            found.setdefault(source, []).append(node)
    return found


def _namesakes(graph: Graph) -> dict[object, list[Tensor]]:
    """The nodes with each name and op, the earliest last."""
    found: dict[object, list[Tensor]] = {}
    for node in reversed(working(graph)):
        found.setdefault((own_name(node), node.op), []).append(node)
    return found


def _is_stray(source: Tensor | None, pairs: Mapping[Tensor, Tensor]) -> bool:
    return source is not None and "weight" in source.flags and source not in pairs


def _is_rootless(
    sources: Sequence[Tensor | None],
    consumers: Mapping[Tensor | None, list[Tensor]],
    pairs: Mapping[Tensor, Tensor],
) -> bool:
    """Whether a node has no operands, or only such as many nodes share."""
    shared = (len(consumers.get(pairs.get(s), ())) > _CROWD for s in sources if s)
    return all(shared)


def _leaf_keys(
    sources: Mapping[Tensor, Sequence[Tensor | None]], skip: set[Tensor]
) -> dict[Tensor, object]:
    """A leaf's name, or else how it is first used."""
    keys: dict[Tensor, object] = {}
    seen: Counter[object] = Counter()
    for node, given in sources.items():
        if node.op in traits.VIEW or node.op in traits.COPY or "skipped" in node.flags:
            continue
        for slot, leaf in enumerate(given):
            if leaf and leaf.is_leaf and leaf not in keys and leaf not in skip:
                key = (own_name(leaf) or slot, leaf.ne)
                keys[leaf] = (key, seen[key])
                seen[key] += 1
    return keys
