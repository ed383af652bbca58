"""Values side by side, where nothing can be replayed: whole, or as a log's corners and sums."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._analysis.topology import computed
from ggnb._core import Array, Corners, Table, Trace, Value, label_of
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import error_text, rounded
from ggnb._diagnose.compare.sides import Shown, row
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops import _traits as traits


class Match(NamedTuple):
    mine: Value
    theirs: Value
    error: float
    detail: str = ""  # the largest difference, in words

    def parting(self, more: str) -> Mismatch:
        name = "" if self.theirs.name == self.mine.name else f"'s {self.theirs.name}"
        size = f"NMSE {error_text(self.error)}{self.detail}"
        text = f"this is where it parts from the reference{name} ({size}){more}"
        fix = "To find out why, record both runs with gg.record, or use gg.from_torch."
        return Mismatch(self.mine.trace, Kind.DIFFERENCE, [self.mine.tensor], text, fix)


def matched(mine: Value, theirs: Value) -> Match | None:
    if not (is_known(mine) and is_known(theirs) and fits(mine, theirs)):
        return None
    if mine.complete and theirs.complete:
        return Match(mine, theirs, nmse(mine.numpy(), _as_shape(theirs, mine)))
    found = list(_logged(mine, theirs)) if mine.ne == theirs.ne else []
    return Match(mine, theirs, *max(found)) if found else None


def is_known(value: Value) -> bool:
    readable = value.complete and value.tensor.layout.type.id >= 0
    return bool(value.tensor.layout.size) and (readable or _printed(value) is not None)


def fits(mine: Value, theirs: Value) -> bool:
    """Whether they are of a size, or the reference has all the rows and the run only the last."""
    size = mine.tensor.layout.size
    return size == theirs.tensor.layout.size or (size == mine.ne[0] == theirs.ne[0])


def count(
    ledger: Ledger,
    trace: Trace,
    matches: Sequence[Match],
    asked: Iterable[Value],
    *,
    everything: bool,
) -> None:
    """Enter what was compared and, if `everything` is to be accounted for, what was not.

    asked: the values, of either side, that should have been compared. Only they can be missed.
    """
    compared = {match.mine.tensor for match in matches}
    ledger.checked += len(compared)
    for tensor in computed(trace.graph) or trace.graph.leaves:
        if tensor in compared:
            continue
        if tensor.op in traits.VIEW and tensor.src and tensor.src[0] in compared:
            compared.add(tensor)
            ledger.trivial += 1
        elif everything:
            ledger.skip(
                trace, tensor, "the two sides do not both have values for it", by_choice=True
            )
    found = {value for match in matches for value in (match.mine, match.theirs)}
    for value in asked:
        if value not in found:
            ledger.miss(
                value.trace, value.tensor, "it has no partner with values on the other side"
            )


def conclude(ledger: Ledger, trace: Trace, matches: Sequence[Match], source: str) -> Shown:
    ledger.notes.insert(
        0,
        f"Only a coarse comparison is possible with {source}: it shows where values part, "
        "but cannot tell a small fault from rounding, nor name the cause.",
    )
    if not ledger.faults and (first := next((m for m in matches if m.error > tol.FLOOR), None)):
        worst = max(match.error for match in matches)
        ledger.notes.append(
            f"They first differ at {label_of(first.mine)}, by NMSE {error_text(first.error)}, "
            f"and by {error_text(worst)} at most. Rounding could explain that."
        )
    rows = [row(m.mine, m.theirs.name, rounded(m.error)) for m in matches]
    ledger.tables["nodes"] = Table("The values that both sides have", rows)
    partners = {match.mine.index: match for match in matches}

    def other_side(index: int) -> Array | None:
        match = partners.get(index)
        return _as_shape(match.theirs, match.mine) if match and match.theirs.complete else None

    # Corners that agree as printed do not show that two tensors are equal.
    known = (m for m in matches if m.error or (m.mine.complete and m.theirs.complete))
    return Shown(trace, {match.mine.index: match.error for match in known}, other_side)


def _printed(value: Value) -> Corners | None:
    return None if value.complete else value.trace.store.corners(value.tensor)


def _as_shape(value: Value, like: Value) -> Array:
    return value.numpy().reshape(-1)[-like.tensor.layout.size :].reshape(like.shape)


def _logged(mine: Value, theirs: Value) -> Iterator[tuple[float, str]]:
    """The errors that corners and sums show, beyond the digits that printing loses."""
    shown = list(filter(None, map(_printed, (mine, theirs))))
    axes = zip(shown[0].indices, shown[-1].indices, strict=True)
    common = [np.intersect1d(*axis) for axis in axes]
    (a, sum_a), (b, sum_b) = _sample(mine, common), _sample(theirs, common)
    if a.size:
        same = np.isclose(a, b, rtol=tol.PRINTED_RELATIVE, atol=tol.PRINTED, equal_nan=True)
        at = np.argmax(np.where(same, 0, np.nan_to_num(abs(a - b), nan=np.inf)))
        yield nmse(np.where(same, b, a), b), f": {a[at]:.4f} for {b[at]:.4f}"
    if sum_a is None or sum_b is None:
        return
    detail = f": the sum is {sum_a:.6g} for {sum_b:.6g}"
    if not (math.isfinite(sum_a) and math.isfinite(sum_b)):
        yield nmse([sum_a], [sum_b]), detail
        return
    # Errors of NMSE e move a sum by about √e times `reach`, and f32 summation adds its own.
    size, finite = mine.tensor.layout.size, b[np.isfinite(b)]
    spread = math.sqrt(size * np.mean(finite**2) if finite.size else size)
    reach = abs(sum_b) + tol.SUM_SIGMAS * spread + tol.LEAST_SUM
    beyond = (abs(sum_a - sum_b) - tol.PRINTED_SUM) / reach - tol.SUM_ROUNDING * math.sqrt(size)
    yield max(beyond, 0) ** 2, detail


def _sample(value: Value, indices: Sequence[Array]) -> tuple[Array, float | None]:
    """The values at these indices, flat, and the sum of all values if that is known."""
    if (corners := _printed(value)) is None:
        values = value.trace.store.take(value.tensor, indices)
        return values.astype(float).reshape(-1), float(value.numpy().sum(dtype=float))
    values = corners.values[np.ix_(*map(np.searchsorted, corners.indices, indices))]
    return values.astype(float).reshape(-1), corners.sum if corners.sum_is_whole else None
