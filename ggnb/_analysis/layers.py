"""Which layer each tensor belongs to."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ggnb._analysis.topology import consumer_indices, source_indices
from ggnb._core import Array, Graph, per_graph

_LAYER = re.compile(
    r"(?:^|[.#\s])(?:blk|blocks?|layers?|h)\.(\d{1,6})(?=\.|$)"  # weights and modules
    r"|(?:_l|(?<=\w)-)(\d{1,6})(?= \(|#|$)"  # caches and nodes, with " (view)" or "#0" after them
)
_LISTED = re.compile(r"(?:^|\.)(\d{1,6})(?=\.)")  # in any other list of modules: "net.2.bias"
_ANY_NUMBER = re.compile(r"(?:(?<=[a-z]\.)|(?<=[A-Za-z_]{2}-)|(?<=_l)|(?<=node_)|(?<=leaf_))\d+")
_PERIODS_TRIED = 24
_CUTS_TRIED = 8


@per_graph
def layers(graph: Graph) -> Sequence[int | None]:
    """Each tensor's layer, by index; None for what lies before, after or beside the layers.

    Names give the numbers where they carry one, and the graph's structure places all other
    tensors. Without such names, the layers are the repeats of the longest repeating run of nodes.
    """
    sources, count = source_indices(graph), len(graph.nodes)
    found = [_number(_LAYER.search(name)) for name in graph.index.names]
    if any(layer is not None for layer in found):
        _spread(found, sources, count)
    else:
        found[:count] = _repeats(graph, sources)
    for index, users in enumerate(consumer_indices(graph)[count:], count):
        if found[index] is None and len(shared := {found[user] for user in users}) == 1:
            found[index] = shared.pop()
    return found


def layer_in(name: str) -> int | None:
    """The layer that a weight's name states. A checkpoint has no structure to go by."""
    return _number(_LAYER.search(name) or _LISTED.search(name))


def in_layer(name: str, layer: int) -> str:
    """What the same weight is called in another layer."""
    if (match := _LAYER.search(name) or _LISTED.search(name)) is None:
        return name
    start, end = match.span(match.lastindex or 0)
    return f"{name[:start]}{layer}{name[end:]}"


def unnumbered(name: str, blank: str = "#") -> str:
    """What a name has in common with its like in every layer and expert."""
    return _ANY_NUMBER.sub(blank, name)


def _number(match: re.Match[str] | None) -> int | None:
    return int(match[match.lastindex or 0]) if match else None


def _spread(found: list[int | None], sources: Sequence[Sequence[int]], count: int) -> None:
    """Give a layer to the nodes whose names have none."""
    for index in range(count):
        if found[index] is None:
            weights = (found[s] for s in sources[index] if s >= count)
            found[index] = next((layer for layer in weights if layer is not None), None)

    anchors = [index for index in range(count) if found[index] is not None]
    if not anchors:
        return

    feeds = _layers_fed(found, sources, count)
    for start, stop, layer in _gaps(found, anchors, _alive(sources, count)):
        for index in range(start, stop):
            # What is made from inputs alone and feeds several layers, such as a mask, is in none.
            if len(feeds[index]) < 2 or any(found[s] is not None for s in sources[index]):
                found[index] = layer


def _layers_fed(
    found: Sequence[int | None], sources: Sequence[Sequence[int]], count: int
) -> list[tuple[int, ...]]:
    """The layers that each tensor feeds, as far as needed to tell one from several."""
    feeds: list[tuple[int, ...]] = [()] * len(found)
    for index in reversed(range(count)):
        own = feeds[index] if (layer := found[index]) is None else (layer,)
        for source in sources[index]:
            if len(feeds[source]) < 2:
                feeds[source] = tuple({*own, *feeds[source]})
    return feeds


def _gaps(
    found: Sequence[int | None], anchors: Sequence[int], alive: Array
) -> list[tuple[int, int, int | None]]:
    """The start, stop and layer of the runs between anchors, divided where least is alive."""
    count, first = len(alive) - 1, anchors[0]
    gaps = [(first - int(alive[first:0:-1].argmin()) if first else 0, first, found[first])]
    for before, after in pairwise([*anchors, count]):
        if after > before + 1:
            cut = before + 1 + int(alive[before + 1 : min(after + 1, count)].argmin())
            gaps.append((before + 1, cut, found[before]))
            if after < count:
                gaps.append((cut, after, found[after]))
    return gaps


def _alive(sources: Sequence[Sequence[int]], count: int) -> Array:
    """Before each node, how many earlier nodes' results are still to be used."""
    last_use = {source: index for index in range(count) for source in sources[index]}
    pairs = np.array([pair for pair in last_use.items() if pair[0] < count], int).reshape(-1, 2)
    born, dead = (np.bincount(column + 1, minlength=count + 1) for column in pairs.T)
    return np.cumsum(born - dead)


def _repeats(graph: Graph, sources: Sequence[Sequence[int]]) -> list[int | None]:
    """Number the repeats in a graph that has no numbered names."""
    count = len(graph.nodes)
    found: list[int | None] = [None] * count
    for keys in ([(n.op, n.ne) for n in graph.nodes], [(n.op, ()) for n in graph.nodes]):
        codes = {key: code for code, key in enumerate(dict.fromkeys(keys))}
        kinds = [codes[key] for key in keys]
        start, stop, period = _longest_repeat(kinds)
        if period > 1 and stop - start >= count / 2:
            break
    else:
        return found

    # Cut where the fewest values are alive, which is between layers.
    alive = _alive(sources, count)[start + period : start + 2 * period]
    cuts = start + np.flatnonzero(alive == alive.min())[:_CUTS_TRIED]
    _, starts = max((_layer_starts(kinds, int(cut), period) for cut in cuts), key=lambda s: s[0])
    for layer, at in enumerate(starts):
        for index in range(max(at, 0), min(at + period, count)):
            found[index] = layer
    return found


def _layer_starts(kinds: Sequence[int], cut: int, period: int) -> tuple[int, range]:
    """How many nodes fit if a layer starts at `cut`, and where the layers then start.

    The first and last layers often differ a little from the rest, so a close match will do.
    """
    typical = Counter(kinds[cut : cut + period])
    fitting, ends = 0, []
    for at, step in ((cut - period, -period), (cut, period)):
        while True:
            shared = (Counter(kinds[max(at, 0) : max(at + period, 0)]) & typical).total()
            if shared < 0.7 * period:
                break
            fitting, at = fitting + shared, at + step
        ends.append(at)
    return fitting, range(ends[0] + period, ends[1], period)


def _longest_repeat(kinds: Sequence[int]) -> tuple[int, int, int]:
    """The start, end and period of the longest stretch that repeats at least twice."""
    best = (0, 0, 0)
    if len(kinds) < 4:
        return best
    codes = np.array(kinds)
    # With each kind as its own unit vector, the autocorrelation peaks at the periods.
    spectrum = np.fft.fft(np.exp(2.399963j * codes), 2 * len(codes))
    agreement = np.fft.ifft(np.abs(spectrum) ** 2).real[1 : len(codes) // 2 + 1].round(3)
    for period in sorted(np.argsort(-agreement, kind="stable")[:_PERIODS_TRIED] + 1):
        breaks = np.flatnonzero(np.r_[True, codes[period:] != codes[:-period], True])
        longest = int(np.diff(breaks).argmax())
        start, stop = int(breaks[longest]), int(breaks[longest + 1] - 1 + period)
        # A multiple of the period covers the same stretch, so a longer one must do clearly better.
        if stop - start >= 2 * period and stop - start > 1.2 * (best[1] - best[0]):
            best = (start, stop, int(period))
    return best
