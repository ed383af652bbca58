"""Live tensors that a node overwrote: who did it, to which elements, and who read them then."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._analysis.layers import unnumbered
from ggnb._analysis.topology import root
from ggnb._core import Array, Layout, Strided, Tensor, Trace, counted
from ggnb._core.memory import Author, Change, bytes_of
from ggnb._core.rerun import lay_over
from ggnb._diagnose.wording import number, place
from ggnb._formats.ggtrace.sparse import zeros
from ggnb.ops._op import OPS

_NEAR = 256  # bytes between two tensors that may be mere padding
_NO_WRITER = (
    "To learn which, record more evaluations or a smaller batch: the recorder watches more "
    "closely once a tensor has been overwritten."
)

Role = tuple[object, ...]  # what a node shares with its like in other layers and evaluations


class Overwrite(NamedTuple):
    culprit: Tensor  # the writer, or the victim if that is not known
    text: str
    fix: str
    readers: list[Tensor]
    is_certain: bool  # False if the program's eval callback may have done it

    @property
    def has_writer(self) -> bool:
        return self.fix != _NO_WRITER

    @property
    def likeness(self) -> tuple[object, ...]:
        return "overwritten", self.culprit.op, self.culprit.backend, self.has_writer


def caught_writers(trace: Trace) -> set[Role]:
    changes = (c for c in trace.store.stray_writes() if c.author is Author.NODE)
    writers = [change.suspects[0] for change in changes if len(change.suspects) == 1]
    return {_role(writer, name) for writer in writers for name in _names(writer)}


def with_own_strays(trace: Trace, node: Tensor, result: Strided) -> Strided | None:
    """A wrong node's result with what else it wrote in that buffer; None if there is nothing."""
    changes = (c for c in trace.store.stray_writes() if c.author is not Author.PROGRAM)
    if not (own := [c for c in changes if node in c.suspects and _is_own(node, c)]):
        return None
    buffer = result.buffer.copy()
    for change in own:
        lay_over(buffer, change.excerpt)
    return Strided(buffer, result.layout)


def _is_own(node: Tensor, change: Change) -> bool:
    return root(node) is root(change.victim)


def overwrites(
    trace: Trace, wrong: Collection[Tensor] = (), caught: Iterable[Role] = ()
) -> Iterator[Overwrite]:
    """A node that is `wrong` answers for all of the buffer that it writes, in its own finding.

    `caught` are the writers of other evaluations.
    """
    changes, known = trace.store.stray_writes(), caught_writers(trace).union(caught)
    for count, change in enumerate(changes):
        if change.author is Author.PROGRAM or not change.suspects:
            continue
        if any(node in wrong and _is_own(node, change) for node in change.suspects):
            continue
        if not (damage := _damage(trace, change, changes[:count])):
            continue
        writer = _writer(trace, change, known)
        if writer in trace.store.illegal_views():
            continue  # that is the finding
        # Memory that nothing reads again may be reused, and a custom op may have side effects.
        is_reuse = writer and (_lies_on(trace, writer, damage.victim) or writer.op not in OPS)
        if damage.readers or (change.outlives and not is_reuse):
            yield _told(trace, change, damage, writer)


class _Damage(NamedTuple):
    victim: Tensor  # the buffer's first owner, or a copy
    blocks: Array  # the numbers of the changed ones, counted through the buffer
    before: Array  # their values
    after: Array
    readers: list[Tensor]


def _damage(trace: Trace, change: Change, earlier: Sequence[Change]) -> _Damage | None:
    victim, before = root(change.victim), trace.store.buffer(change.victim.owner)
    readers = set(change.readers)
    if same := [c for c in earlier if c.victim is change.victim or readers & set(c.readers)]:
        before = before.copy()
        for other in same:
            lay_over(before, other.excerpt)
    marks, after = zeros(len(before)), zeros(len(before))
    found = [np.empty(0, np.int64)]
    for start, part in change.excerpt():
        at = start + np.flatnonzero(before[start : start + len(part)] != part)
        marks[at], after[start : start + len(part)] = 1, part
        found.append(at)
    type = victim.layout.type
    blocks = np.unique(np.concatenate(found) // type.size)
    if not (blocks := blocks[blocks < len(before) // type.size]).size:
        return None
    where = (blocks[:, None] * type.size + np.arange(type.size)).reshape(-1)
    layout = Layout.dense(type, [len(blocks) * type.block])
    old, new = (
        Strided(buffer[where], layout).numpy().reshape(-1) if type.id >= 0 else np.empty(0)
        for buffer in (before, after)
    )
    views = ((node, node.src[slot]) for node, slot in change.readers)
    met = [n for n, x in views if x and x.layout.size and bytes_of(marks, x.layout).any()]
    return _Damage(victim, blocks, old, new, list(dict.fromkeys(met)))


def _names(node: Tensor) -> tuple[str, str]:
    """Which it has in other evaluations, and in other layers too."""
    return node.name, unnumbered(node.name)


def _role(node: Tensor, name: str) -> Role:
    return node.op, node.backend, name, node.origin


def _writer(trace: Trace, change: Change, known: set[Role]) -> Tensor | None:
    """Of several suspects: the one whose like was caught, or whose result lies on the victim."""
    same, alike = ([n for n in change.suspects if _role(n, _names(n)[i]) in known] for i in (0, 1))
    placed = [node for node in change.suspects if _lies_on(trace, node, root(change.victim))]
    choices = (change.suspects, same, alike, placed)
    return next((some[0] for some in choices if len(some) == 1), None)


def _gap(trace: Trace, node: Tensor, victim: Tensor) -> int | None:
    """From the end of the node's result to the victim's start; None if the victim lies before."""
    mine, theirs = trace.store.place(node), trace.store.place(victim)
    if not mine or not theirs or mine.buffer != theirs.buffer or root(node) is victim:
        return None
    if theirs.address + victim.layout.end - victim.layout.offset <= mine.address:
        return None
    return theirs.address - (mine.address + node.layout.end - node.layout.offset)


def _lies_on(trace: Trace, node: Tensor, victim: Tensor) -> bool:
    return (_gap(trace, node, victim) or 0) < 0


def _told(trace: Trace, change: Change, damage: _Damage, writer: Tensor | None) -> Overwrite:
    label, victim = trace.graph.index.label, damage.victim
    what = f"{_extent(damage)} of {label(victim)}{_where(damage)}{_values(damage)}"
    if damage.readers:
        sequel = f"{label(damage.readers[0])} reads the changed values."
    else:
        sequel = "The program goes on with the changed values."
    is_certain = change.author is Author.NODE
    if writer is None:
        first, last = map(label, (change.suspects[0], change.suspects[-1]))
        text = f"One of the nodes from {first} to {last} overwrites {what}. {sequel}"
        return Overwrite(victim, text, _NO_WRITER, damage.readers, is_certain)
    backend = f" on {writer.backend}" if writer.backend else ""
    why, fix = _cause(trace, writer, damage)
    text = f"{label(writer)}{backend} overwrites {what}. {why}{sequel}"
    return Overwrite(writer, text, fix, damage.readers, is_certain)


def _cause(trace: Trace, writer: Tensor, damage: _Damage) -> tuple[str, str]:
    victim, gap = damage.victim, _gap(trace, writer, damage.victim)
    kernel = f"the {writer.op} kernel"
    if gap is not None and gap < 0:
        fix = "Give the two tensors separate memory: one was placed or freed wrongly."
        return "Its own result was placed in that memory. ", fix
    if root(writer) is victim:
        return "They lie outside the part that it is to write. ", f"Check the offsets in {kernel}."
    if any(owner and root(owner) is victim.owner for owner in writer.reads):
        return "That is one of its sources. ", f"Keep {kernel} from writing to its sources."
    if gap is not None and gap + damage.blocks[0] * victim.layout.type.size < _NEAR:
        return "They lie just past the end of its result. ", f"Check the bounds in {kernel}."
    return "", f"Check every address that {kernel} writes to."


def _extent(damage: _Damage) -> str:
    noun = "block" if damage.victim.layout.type.quantised else "element"
    return counted(len(damage.blocks), noun)


def _where(damage: _Damage) -> str:
    layout = damage.victim.layout
    ends = (damage.blocks[[0, -1]] - layout.offset // layout.type.size) * layout.type.block
    if not layout.contiguous or ends.min() < 0 or ends.max() >= layout.size:
        return ""
    first, last = (place(np.unravel_index(at, layout.ne[::-1]), layout.ne) for at in ends)
    return f", at {first}" if first == last else f", from {first} to {last}"


def _values(damage: _Damage) -> str:
    before, after = damage.before.astype(np.float64), damage.after.astype(np.float64)
    if not after.size:
        return ""
    if after.size > 1 and np.array_equal(after, np.full_like(after, after[0]), equal_nan=True):
        return ", with zeros" if after[0] == 0 else f", with {number(after[0])}"
    at = int((before != after).argmax())
    return f" ({number(before[at])} becomes {number(after[at])})"
