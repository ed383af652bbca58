"""Which layer each tensor belongs to."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ggnb._core.graph import Graph

_NUMBERED = re.compile(
    r"(?:^|[.#\s])(?:blk|blocks?|layers?|h)\.(\d{1,6})(?:\.|$)"  # weights and modules
    r"|(?:_l|(?<=\w)-)(\d{1,6})(?= \(|#|$)"  # caches and nodes, with " (view)" or "#0" after them
)
_PERIODS_TRIED = 24


def layers(graph: Graph) -> list[int | None]:
    """Each tensor's layer, by index; None for what lies before, after or beside the layers.

    Names decide where they carry a number, and other tensors follow their neighbours. Without
    such names, the layers are the repeats of the longest repeating stretch of nodes.
    """
    if "layers" not in graph._cache:
        sources = source_indices(graph)
        count = len(graph.nodes)
        found = [_named(name) for name in graph._names]
        if any(layer is not None for layer in found):
            _spread(found, sources, count)
        else:
            found[:count] = _repeats(graph, sources)
        for index, users in enumerate(consumer_indices(sources)[count:], count):
            if found[index] is None and len(shared := {found[user] for user in users}) == 1:
                found[index] = shared.pop()
        graph._cache["layers"] = found
    return list(graph._cache["layers"])


def source_indices(graph: Graph) -> list[list[int]]:
    """For each tensor, its sources and the writes whose result it reads through them."""
    indices = graph._indices
    found = []
    for tensor in graph:
        sources = [source for source in tensor.src if source]
        pairs = zip(tensor.src, tensor.reads, strict=False)
        sources += [owner for source, owner in pairs if source and owner and owner != source.owner]
        found.append([indices[source] for source in dict.fromkeys(sources)])
    return found


def consumer_indices(sources: Sequence[Sequence[int]]) -> list[list[int]]:
    consumers: list[list[int]] = [[] for _ in sources]
    for index, own in enumerate(sources):
        for source in own:
            consumers[source].append(index)
    return consumers


def _named(name: str) -> int | None:
    match = _NUMBERED.search(name)
    return int(match[1] or match[2]) if match else None


def _spread(found: list[int | None], sources: Sequence[Sequence[int]], count: int) -> None:
    """Give a layer to the nodes whose names have none."""
    for index in range(count):
        if found[index] is None:
            weights = (found[s] for s in sources[index] if s >= count)
            found[index] = next((layer for layer in weights if layer is not None), None)

    # The layers that each node feeds; two are enough to tell that it is shared.
    feeds: list[list[int]] = [[] for _ in found]
    following: list[int | None] = [None] * (count + 1)
    for index in reversed(range(count)):
        layer = found[index]
        following[index] = following[index + 1] if layer is None else layer
        for source in sources[index]:
            own = feeds[index] if layer is None else [layer]
            feeds[source] = list(dict.fromkeys(own + feeds[source]))[:2]

    current = None
    for index in range(count):
        if found[index] is None and current is not None:
            fed_by = [found[source] for source in sources[index] if found[source] is not None]
            if not fed_by:
                found[index] = feeds[index][0] if len(feeds[index]) == 1 else None
            elif following[index] == current or fed_by.count(current) > 1:
                found[index] = current  # amid the layer, or the residual sum that closes it
            elif feeds[index]:
                found[index] = feeds[index][0]
        current = current if found[index] is None else found[index]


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
    last_use = {source: index for index in range(count) for source in sources[index]}
    change = np.zeros(count + 1, int)
    for source, user in last_use.items():
        if source < count:
            change[source + 1] += 1
            change[user + 1] -= 1
    alive = np.cumsum(change)[start + period : start + 2 * period]
    start += int(alive.argmin())

    # The first and last layers often differ a little from the rest.
    typical = Counter(kinds[start : start + period])

    def is_layer(at: int) -> bool:
        shared = Counter(kinds[max(at, 0) : max(at + period, 0)]) & typical
        return shared.total() >= 0.8 * period

    while is_layer(start - period):
        start -= period
    for layer, at in enumerate(range(start, count, period)):
        if not is_layer(at):
            break
        for index in range(max(at, 0), min(at + period, count)):
            found[index] = layer
    return found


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
