"""Which layer each tensor belongs to."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise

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

_Layers = list[int | None]
_Sources = Sequence[Sequence[int]]


@per_graph
def layers(graph: Graph) -> Sequence[int | None]:
    """Each tensor's layer, by index; None for what lies before, after or beside the layers.

    Names give the numbers where they carry one, and the graph's structure places all other
    tensors. Without such names, the layers are the repeats of the longest repeating run of nodes.
    """
    sources, count = source_indices(graph), len(graph.nodes)
    found = [_number(_LAYER.search(name)) for name in graph.index.names]
    if any(layer is not None for layer in found):
        # ggml names a view or copy after its source, which says nothing new.
        names = graph.index.names[: forward_nodes(graph)]
        named = [None if " (" in name else found[index] for index, name in enumerate(names)]
        _spread(found, named, sources, count)
    else:
        found[:count] = _repeats(graph, sources)
    for index, users in enumerate(consumer_indices(graph)[count:], count):
        if found[index] is None and len(shared := {found[user] for user in users}) == 1:
            found[index] = shared.pop()
    return found


def forward_nodes(graph: Graph) -> int:
    """How many nodes come before those of the gradients, which visit the layers in reverse."""
    if not graph.index.gradients:
        return len(graph.nodes)
    losses = (index + 1 for index, node in enumerate(graph.nodes) if "loss" in node.flags)
    return next(losses, len(graph.nodes))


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


def _spread(found: _Layers, named: _Layers, sources: _Sources, count: int) -> None:
    """Give a layer to the nodes whose names have none: by their weights, or else by their place."""
    for index in range(count):
        if found[index] is None:
            weights = (found[s] for s in sources[index] if s >= count)
            found[index] = next((layer for layer in weights if layer is not None), None)

    anchors = [index for index in range(count) if found[index] is not None]
    if not anchors:
        return
    _correct_dips(found, named, sources)
    _correct_anchors(found, named, sources)
    anchored = found[: len(named)]

    feeds = _layers_fed(found, sources, count)
    for start, stop, layer in _gaps(found, anchors, _alive(sources, count)):
        for index in range(start, stop):
            # What is made from inputs alone and feeds several layers, such as a mask, is in none.
            if len(feeds[index]) < 2 or any(found[s] is not None for s in sources[index]):
                found[index] = layer
    _follow_edges(found, anchored, sources)


def _correct_dips(found: _Layers, named: _Layers, sources: _Sources) -> None:
    """Where the names fall back and then leap on, as in 2, 0, 2, they count something else.

    A model that runs its layers twice names some nodes by the pass, or by the weights' layer.
    """
    indices = (index for index, layer in enumerate(named) if layer is not None)
    runs = [(layer or 0, list(run)) for layer, run in groupby(indices, named.__getitem__)]
    dips = [
        (before, own, run)
        for (before, _), (own, run), (after, _) in zip(runs, runs[1:], runs[2:], strict=False)
        if own < before <= after and own + 1 < after
    ]
    earliest = _latest_before(named, sources) if dips else []
    for before, own, run in dips:
        if (earliest[run[0]] or 0) > own:
            for index in run:
                found[index] = named[index] = before


def _correct_anchors(found: _Layers, named: _Layers, sources: _Sources) -> None:
    """Overrule a name or weight that the named nodes on both sides of it contradict.

    A layer may run on another layer's weights, or rename a result that it takes over.
    """
    count = len(named)
    earliest, latest = _latest_before(found[:count], sources), _earliest_after(named, sources)
    for index, (own, low, high) in enumerate(zip(named, earliest, latest, strict=True)):
        if own is None or low is None or high is None or low > high or low <= own <= high:
            continue
        if not any(found[s] == own for s in sources[index]):
            found[index] = named[index] = min(max(own, low), high)

    earliest, latest = _latest_before(named, sources), _earliest_after(named, sources)
    for index, (low, high) in enumerate(zip(earliest, latest, strict=True)):
        if named[index] is not None or (by_weight := found[index]) is None:
            continue
        if low is not None and high is not None and low <= high:
            found[index] = min(max(by_weight, low), high)


def _follow_edges(found: _Layers, anchored: _Layers, sources: _Sources) -> None:
    """Move each node that only its place speaks for to between its sources and its consumers.

    Place misleads where ggml runs a part of one layer in the midst of another.
    """
    count, ended = len(anchored), set[int]()  # `ended` has what comes after all layers
    for index, high in enumerate(_earliest_after(anchored, sources)):
        if anchored[index] is not None:
            continue
        layer = found[index]
        before = (found[s] for s in sources[index] if s < count)
        low = max((other for other in before if other is not None), default=None)
        if high is None and not ended.isdisjoint(sources[index]):
            ended.add(index)
            found[index] = None
        elif low is None:
            found[index] = None if layer is None else high
        elif high is None and layer is None:
            ended.add(index)
        elif high is None:
            found[index] = low
        elif low <= high:  # otherwise the numbers start again here, as a second stack's do
            found[index] = low if layer is None else min(max(layer, low), high)


def _latest_before(known: _Layers, sources: _Sources) -> _Layers:
    """For each node, the highest layer of the nearest known nodes that it is computed from."""
    found: _Layers = [None] * len(known)
    for index in range(len(known)):
        given = (found[s] if known[s] is None else known[s] for s in sources[index] if s < index)
        found[index] = max((layer for layer in given if layer is not None), default=None)
    return found


def _earliest_after(known: _Layers, sources: _Sources) -> _Layers:
    """For each node, the lowest layer of the nearest known nodes that are computed from it."""
    found: _Layers = [None] * len(known)
    for index in reversed(range(len(known))):
        if (layer := found[index] if known[index] is None else known[index]) is None:
            continue
        for source in sources[index]:
            if source < index and ((other := found[source]) is None or layer < other):
                found[source] = layer
    return found


def _layers_fed(
    found: Sequence[int | None], sources: _Sources, count: int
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


def _alive(sources: _Sources, count: int) -> Array:
    """Before each node, how many earlier nodes' results are still to be used."""
    last_use = {source: index for index in range(count) for source in sources[index]}
    pairs = np.array([pair for pair in last_use.items() if pair[0] < count], int).reshape(-1, 2)
    born, dead = (np.bincount(column + 1, minlength=count + 1) for column in pairs.T)
    return np.cumsum(born - dead)


def _repeats(graph: Graph, sources: _Sources) -> list[int | None]:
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
