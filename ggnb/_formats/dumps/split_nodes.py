"""Joins the nodes that the scheduler printed, whose names are cut short and whose views are not."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from string import digits
from typing import NamedTuple

from ggnb._analysis.layers import layer_in
from ggnb._core import Tensor
from ggnb._formats.dumps.outline import SHAPELESS, Outline, own_name, padded
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

_NAME, _OP = 20, 10  # the characters that are printed of each
_REACH = 32  # nodes; a view of an earlier one than this is taken for a leaf
_COPY = re.compile(r"([^#]++)#([^#]*+)(#\d*+)?")  # "CUDA0#name#0", as far as it is printed
_LEAF = re.compile(
    r"leaf_\d|inp_|_inp$|s_copy|out_ids|mask|cache|\.|^rope_|_embd$"
)  # as llama.cpp names them
_VIEWED = re.compile(r"\s\(")  # what ggml appends to the name of a view's source


class Named(NamedTuple):
    name: str
    size: str  # such as "16K", rounded down


class Split(NamedTuple):
    number: int
    backend: str
    inputs: list[Named]  # with their whole names
    stated: int  # how many it has, though its line may be cut


class Node(NamedTuple):
    number: int  # in ggml's graph, where the views count too
    op: str
    own: Named
    backend: str  # its first five characters
    uses: int | None  # not printed before July 2025
    sources: list[Named]
    split: Split | None


@dataclass(eq=False)
class _Joined:
    node: Node
    op: str
    sources: list[Named]  # originals, in the place of copies
    unused: int  # how many of its users are not accounted for
    src: list["_Joined | None"] = field(default_factory=list)
    doubtful: set[int] = field(default_factory=set)  # slots with only a used-up namesake
    views: set[Named] = field(default_factory=set)  # each takes one use, however often it is read


def add_nodes(outline: Outline, splits: Sequence[Split], nodes: Sequence[Node]) -> None:
    joined = list(_with_originals(nodes))
    _join_by_name(joined)
    _join_through_views(joined)
    backends = list(dict.fromkeys(split.backend for split in splits))
    made: dict[_Joined, Tensor] = {}
    leaves: dict[Named, Tensor] = {}

    def leaf(source: Named) -> Tensor:
        stem = _stems(source.name)[-1] or source.name
        # Only a weight's size tells it from another whose name starts alike. A view has its own.
        key = Named(_printed(stem), source.size if "." in stem else "")
        if key not in leaves:
            leaves[key] = outline.leaf(_whole_name(stem), SHAPELESS)
            outline.reasons[leaves[key]] = f"the scheduler prints only its size, {source.size}"
        return leaves[key]

    for it in joined:
        node, both = it.node, zip(it.src, it.sources, strict=True)
        src = padded(it.op, [made[found] if found else leaf(source) for found, source in both])
        params = {"node": node.number, "size": node.own.size}
        params |= {"split": node.split.number} if node.split else {}
        backend = _backend(node, backends)
        made[it] = outline.node(
            node.own.name, it.op, SHAPELESS, src, backend=backend, params=params
        )


def _with_originals(nodes: Sequence[Node]) -> Iterator[_Joined]:
    """A copy counts as its original. A split lists its inputs in the order of their first use."""
    copies: dict[Named, Named] = {}
    due: dict[Named, list[Named]] = {}  # by what is printed of their copies
    split = None

    def original(source: Named) -> Named:
        if not (copy := _COPY.fullmatch(source.name)):
            return source
        printed = source._replace(name=source.name.rstrip(digits) if copy[3] else source.name)
        if due.get(printed):
            copies[printed] = due[printed].pop()
        return copies.get(printed, Named(own_name(copy[2]), source.size))

    for node in nodes:
        if node.split and node.split is not split:
            split, due = node.split, {}
            for given in reversed(split.inputs):
                printed = given._replace(name=_printed(f"{split.backend}#{given.name}#"))
                due.setdefault(printed, []).append(given)
        op, sources = _whole_op(node.op), node.sources
        if op in traits.COPY and sources[1:] == [node.own]:
            sources = sources[:1]  # a cast, which is its own destination
        is_write = op in traits.SCATTER or (op in traits.COPY and len(sources) > 1)
        uses = int(not is_write) if node.uses is None else node.uses
        yield _Joined(node, op, list(map(original, sources)), uses)


def _join_by_name(joined: Sequence[_Joined]) -> None:
    """A source is the latest node of its name, or of the name that its own is made from."""
    latest: dict[str, _Joined] = {}
    for it in joined:
        for slot, source in enumerate(it.sources):
            stem = next((s for s in _stems(source.name) if s and _printed(s) in latest), None)
            found = None if stem is None else latest[_printed(stem)]
            it.src.append(found)
            if found is None or source in found.views:
                continue
            if found.unused <= 0 and found.node.uses is not None and not _LEAF.search(source.name):
                it.doubtful.add(slot)
            found.unused -= 1
            if stem != source.name:
                found.views.add(source)
        latest[it.node.own.name] = it


def _join_through_views(joined: Sequence[_Joined]) -> None:
    """A view that was renamed, or never named, is of the last node that still lacks a user."""
    known: dict[str, tuple[int, _Joined]] = {}
    for place, it in enumerate(joined):
        for slot, source in reversed(list(enumerate(it.sources))):
            stem = _stems(source.name)[-1]
            if (it.src[slot] and slot not in it.doubtful) or _LEAF.search(stem):
                continue
            if stem in known and place - known[stem][0] < _REACH and not it.src[slot]:
                it.src[slot] = known[stem][1]
            elif found := _viewed(source, it, joined[max(place - _REACH, 0) : place]):
                it.src[slot], found.unused = found, found.unused - 1
                known |= {stem: (place, found)} if 0 < len(stem) < _NAME else {}
            elif not stem:
                it.src[slot] = None


def _viewed(source: Named, user: _Joined, recent: Sequence[_Joined]) -> _Joined | None:
    """A view is no larger than its source, and has a number of its own, which is skipped."""
    spare = [
        it
        for back, it in enumerate(reversed(recent), 1)
        if it.unused > 0 and user.node.number - it.node.number > back
    ]
    layer, size = layer_in(source.name), _bytes(source.size)
    spare = [it for it in spare if layer is None or layer_in(it.node.own.name) in (None, layer)]
    equal = (it for it in spare if _bytes(it.node.own.size) == size)
    return next(equal, None) or next((it for it in spare if _bytes(it.node.own.size) > size), None)


def _backend(node: Node, backends: Sequence[str]) -> str:
    if node.split and node.split.backend.startswith(node.backend):
        return node.split.backend
    fitting = [name for name in backends if name.startswith(node.backend)]
    return fitting[0] if len(fitting) == 1 else node.backend


def _printed(name: str) -> str:
    return name[:_NAME].rstrip()


def _stems(name: str) -> list[str]:
    """The name, and those of what it is a view of."""
    return [name, *(name[: view.start()] for view in list(_VIEWED.finditer(name))[::-1])]


def _whole_name(name: str) -> str:
    """A weight's name that was cut in its last word."""
    stem, dot, end = name.rpartition(".")
    if len(name) == _NAME and dot and end and "." in stem:
        return next((f"{stem}.{w}" for w in ("weight", "bias") if w.startswith(end)), name)
    return name


@functools.lru_cache(256)
def _whole_op(op: str) -> str:
    """The one op that starts so. A model that runs has no gradients' ops."""
    if len(op) != _OP or op in OPS:
        return op
    fitting = [name for name in OPS if name.startswith(op)]
    fitting = [name for name in fitting if not name.endswith("_BACK")] or fitting
    return fitting[0] if len(fitting) == 1 else op


def _bytes(size: str) -> int:
    return int(size.rstrip("KM")) * (2**10 if size.endswith("K") else 2**20)
