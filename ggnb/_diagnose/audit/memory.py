"""Faults in where tensors lie: overwritten ones, overlapping ones, and illegal views."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ggnb._analysis.topology import read_slots, working
from ggnb._core import Array, Error, Layout, Tensor, Trace
from ggnb._core.memory import Author, bytes_of
from ggnb._diagnose.findings import Fault, Ledger
from ggnb._diagnose.isolate import isolate
from ggnb._diagnose.kinds import AuditKind, CheckKind
from ggnb._diagnose.overwrites import Overwrite, Role, caught_writers, overwrites
from ggnb._diagnose.views import illegal_views
from ggnb._formats.ggtrace.sparse import zeros
from ggnb.ops import _traits as traits
from ggnb.ops._in_place import runs_in_place
from ggnb.ops._op import OPS

_LARGEST_SPAN = 2**28  # bytes in which two strided layouts are compared one by one
_ROWS_FITTED = 16
_DEGREE = 2  # a kernel that takes its own partial result for an operand may square it
_FITS = 1e-9  # NMSE that f32 rounding stays far below, and an unrelated row far above
_SEPARATE = "Give the result memory of its own, or make the kernel read before it writes."


class Overlap(NamedTuple):
    kind: AuditKind
    text: str  # follows the node's label
    fix: str


class Memory:
    """Follows an audit from evaluation to evaluation, and enters what it finds in the ledger."""

    def __init__(self, ledger: Ledger, focus: Tensor | None = None) -> None:
        self.ledger, self.focus = ledger, focus
        self._caught: set[Role] = set()
        # The overwritten tensors whose writer is not known yet, by likeness.
        self._unsolved: dict[Hashable, tuple[Trace, Collection[Tensor]]] = {}

    def visit(self, trace: Trace, wrong: Collection[Tensor] = ()) -> None:
        """`wrong` are the nodes whose result is, for which `overlap` speaks."""
        for view in illegal_views(trace):
            if self.focus in (None, view.view, *view.users):
                fault = Fault(trace, CheckKind.ILLEGAL_VIEW, [view.view], view.text, view.fix)
                fault.rank = (-1, *_rank(trace, view.view))
                self.ledger.add(view.likeness, fault)
        self._visit_overwrites(trace, wrong)
        for node in working(trace.graph):
            if node not in wrong and self.focus in (None, node):
                self._visit_overlaps(trace, node)

    def _visit_overwrites(self, trace: Trace, wrong: Collection[Tensor]) -> None:
        try:
            changes = (c for c in trace.store.stray_writes() if c.author is Author.PROGRAM)
            if any(change.readers and not change.victim.is_leaf for change in changes):
                missing = "the program's eval callback changed a tensor that was still needed"
                self.ledger.incomplete(missing, "Run without that callback.")
            if new := caught_writers(trace) - self._caught:
                self._caught |= new
                self._solve_earlier()
            self._enter(trace, wrong, overwrites(trace, wrong, self._caught))
        except Error as error:
            self.ledger.incomplete("changes to live tensors could not be read", str(error))

    def _solve_earlier(self) -> None:
        for likeness, (trace, wrong) in list(self._unsolved.items()):
            found = list(overwrites(trace, wrong, self._caught))
            if all(it.likeness != likeness for it in found):
                del self._unsolved[likeness], self.ledger.faults[likeness]
                self._enter(trace, wrong, found)

    def _enter(self, trace: Trace, wrong: Collection[Tensor], found: Iterable[Overwrite]) -> None:
        for it in found:
            if self.focus not in (None, it.culprit, *it.readers):
                continue
            if not it.is_certain:
                missing = "a live tensor changed, by a kernel or by the program's eval callback"
                self.ledger.incomplete(missing, "Record with fused=True, which tells them apart.")
                continue
            fault = Fault(trace, AuditKind.OVERWRITTEN, [it.culprit], it.text, it.fix)
            fault.rank = _rank(trace, it.culprit)
            if self.ledger.add(it.likeness, fault) is fault and not it.has_writer:
                self._unsolved[it.likeness] = trace, wrong

    def _visit_overlaps(self, trace: Trace, node: Tensor) -> None:
        for slot, source, shift in _overlaps(trace, node):
            is_read_whole = slot not in OPS[node.op].partly_read and node.op not in traits.SCATTER
            if is_read_whole and not _coincide(node, source, shift):
                text = (
                    f"{trace.graph.index.label(node)} {_placing(trace, node, source, shift)}, so "
                    "its result depends on the order in which the kernel works."
                )
                fault = Fault(trace, AuditKind.OVERLAP, [node], text, _SEPARATE)
                fault.rank = _rank(trace, node)
                self.ledger.add(("overlap", node.op, node.backend, slot), fault)
                return


def overlap(trace: Trace, node: Tensor) -> Overlap | None:
    """The cause of a wrong result, if that is the memory which it shares with a source."""
    for slot, source, shift in _overlaps(trace, node):
        if node.op in traits.SCATTER:
            return None
        if not _coincide(node, source, shift):
            why = "so the kernel reads what it has just written"
        elif not runs_in_place(node.op):
            why = f"and {node.op} cannot run in place"
        elif _is_lost(trace, node, slot):
            why = "and the kernel overwrites that before it has read it"
        else:
            continue
        text = f"gives a wrong result: it {_placing(trace, node, source, shift)}, {why}."
        return Overlap(AuditKind.OVERLAP, text, _SEPARATE)
    return None


def _rank(trace: Trace, node: Tensor) -> tuple[int, int]:
    return trace.evaluation or 0, 0 if node.is_leaf else trace.graph.index.of[node]


def _overlaps(trace: Trace, node: Tensor) -> Iterator[tuple[int, Tensor, int]]:
    """The sources that share bytes with the result, each with its slot and its later start."""
    if node.opaque or not node.layout.size or not (own := trace.store.place(node)):
        return
    for slot in read_slots(node):
        source = node.src[slot]
        if not source or source.opaque or not source.layout.size:
            continue
        place = trace.store.place(source)
        if place and place.buffer == own.buffer:
            shift = place.address - own.address
            if _share_bytes(node.layout, source.layout, shift):
                yield slot, source, shift


def _share_bytes(result: Layout, source: Layout, shift: int) -> bool:
    if shift >= result.end - result.offset or -shift >= source.end - source.offset:
        return False
    if not shift or (result.contiguous and source.contiguous):
        return True
    result, source = result._replace(offset=max(-shift, 0)), source._replace(offset=max(shift, 0))
    if (span := max(result.end, source.end)) > _LARGEST_SPAN:
        return False
    marks = zeros(span)
    bytes_of(marks, result)[...] = 1
    return bool(bytes_of(marks, source).any())


def _coincide(node: Tensor, source: Tensor, shift: int) -> bool:
    """Whether each element of the result lies on the source's of the same number."""
    a, b = node.layout, source.layout
    if shift or (a.type.size, a.type.block, a.size) != (b.type.size, b.type.block, b.size):
        return False
    steps = zip(a.blocks, a.nb, b.nb, strict=True)
    same_steps = a.ne == b.ne and all(n == 1 or x == y for n, x, y in steps)
    return same_steps or (a.contiguous and b.contiguous)


def _placing(trace: Trace, node: Tensor, source: Tensor, shift: int) -> str:
    name = trace.graph.index.label(source)
    if shift:
        way = "before" if shift > 0 else "after"
        return f"is written over its source {name}, starting {abs(shift):,} bytes {way} it"
    layout = "" if _coincide(node, source, shift) else ", in another layout"
    return f"is written over its source {name}{layout}"


def _is_lost(trace: Trace, node: Tensor, slot: int) -> bool:
    """Whether each row of the result is made of the other operand's alone, as it should not be.

    Most nodes that run in place do no harm, so the overlap by itself proves nothing.
    """
    others = [s for s in read_slots(node) if s != slot and (x := node.src[s]) and x.ne == node.ne]
    if node.op in traits.ELEMENTWISE or len(others) != 1 or node.ne[0] <= 2 * (_DEGREE + 1):
        return False
    try:
        alone = isolate(trace, node)
        arrays = alone[others[0]], trace.store.result(node), alone.compute()
    except Error:
        return False
    other, actual, expected = (x.numpy().reshape(-1, node.ne[0]).astype(float) for x in arrays)
    if not all(np.isfinite(x).all() for x in (other, actual, expected)):
        return False
    # A constant row follows from anything.
    rows = np.flatnonzero((np.ptp(actual, axis=1) > 0) & (np.ptp(other, axis=1) > 0))[:_ROWS_FITTED]
    lost = all(_follows_from(actual[row], other[row]) for row in rows)
    return lost and not all(_follows_from(expected[row], other[row]) for row in rows)


def _follows_from(row: Array, other: Array) -> bool:
    powers = np.vander(other / np.abs(other).max(), _DEGREE + 1)
    rest = row - powers @ np.linalg.lstsq(powers, row, rcond=None)[0]
    return bool(rest @ rest <= _FITS * (row @ row))
