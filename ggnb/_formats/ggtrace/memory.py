"""Addresses, and changes to live tensors, to and from their records."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ggnb._core import Bytes, Graph, Store, Tensor
from ggnb._core.memory import Author, Change, Place
from ggnb._core.rerun import Excerpt, lay_over
from ggnb._formats.ggtrace.plain import natural, text

_ADDRESSES = 2**64


def read_places(content: Mapping[str, Any]) -> dict[int, Place]:
    """By index, with addresses that count from each buffer's base."""
    names = [text(name) for name in content.get("buffers", ())]
    found = ((i, entry["at"]) for i, entry in enumerate(content["tensors"]) if "at" in entry)
    return {i: Place(n, names[natural(n)], natural(at, _ADDRESSES)) for i, (n, at) in found}


def read_bases(details: Mapping[str, Any]) -> list[int]:
    return [natural(base, _ADDRESSES) for base in details.get("bases", ())]


def add_places(content: dict[str, Any], graph: Graph, store: Store) -> None:
    """To a graph that is being saved. Its bases are all 0."""
    names: dict[int, str] = {}
    for tensor, entry in zip(graph, content["tensors"], strict=True):
        if place := store.place(tensor):
            entry["at"], names[place.buffer] = [place.buffer, place.address], place.name
    if names:
        content["buffers"] = [names.get(number, "") for number in range(max(names) + 1)]


def read_change(about: Mapping[str, Any], victim: Tensor, excerpt: Excerpt, graph: Graph) -> Change:
    """For use within `Reader.parsing`."""

    def node(index: Any) -> Tensor:
        return graph.nodes[natural(index, len(graph.nodes))]

    readers = [(node(i), natural(slot, len(node(i).src))) for i, slot in about["readers"]]
    owners = [reader.reads[slot] for reader, slot in readers]
    # A node whose layout is illegal reads a stand-in.
    fits = [owner is not None and owner.capacity == victim.capacity for owner in owners]
    readers = [reader for reader, ok in zip(readers, fits, strict=True) if ok]
    suspects = [node(index) for index in about["suspects"]]
    return Change(victim, excerpt, Author(about["by"]), suspects, readers, bool(about["outlives"]))


def describe_change(change: Change, graph: Graph) -> dict[str, Any]:
    index = graph.index.of
    return {
        "by": change.author.value,
        "outlives": change.outlives,
        "suspects": [index[node] for node in change.suspects],
        "readers": [[index[node], slot] for node, slot in change.readers],
    }


class Changed:
    """The buffers that nodes really read. The last is kept, since neighbours share it."""

    def __init__(self, changes: Sequence[Change], buffer_of: Callable[[Tensor], Bytes]) -> None:
        self.changes, self._buffer_of = changes, buffer_of
        self._met: dict[tuple[Tensor, int], list[int]] = {}
        for number, change in enumerate(changes):
            for reader in change.readers:
                self._met.setdefault(reader, []).append(number)
        self._last: tuple[Any, Bytes] | None = None

    def buffer(self, node: Tensor, slot: int) -> Bytes | None:
        """None if it is simply its owner's."""
        if not (numbers := self._met.get((node, slot))) or not (owner := node.reads[slot]):
            return None
        if self._last is None or self._last[0] != (owner, numbers):
            buffer = self._buffer_of(owner).copy()
            for number in numbers:
                lay_over(buffer, self.changes[number].excerpt)
            self._last = (owner, numbers), buffer
        return self._last[1]
