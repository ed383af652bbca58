"""A node with a wrong result, on which mistakes are tried."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import numpy as np

from ggnb._core import Array, Error, Layout, Strided, listed
from ggnb._diagnose.audit.arithmetic import F32, Arithmetic
from ggnb._diagnose.audit.causes.formula import Slips, Steps, computed, steps_of
from ggnb._diagnose.audit.causes.leftovers import UNKNOWN, Leftovers
from ggnb._diagnose.audit.measured import Measured, agrees, measured
from ggnb._diagnose.isolate import Isolated
from ggnb._diagnose.kinds import AuditKind
from ggnb._diagnose.pieces import Piece, pieces, within
from ggnb.ops import _traits as traits

_PROBE = 2**13  # elements in the largest array of the piece that each mistake meets first
_PROMISING = 0.5  # of the error, which such a mistake leaves at most, in any arithmetic
_LEFT = 0.1  # of the error's energy, which a cause leaves at most
_NOISE = 1 / 16  # of its limit: a healthy element's typical error
_MOST_NATS = 12.0  # that one value can speak for a cause: all the digits that an f32 shares
_INTEGER_NATS = 2.0
_TIES = 0.03  # of the wrong elements


@dataclass(frozen=True, eq=False)
class Mistake:
    """What a kernel may have done. It changes the `node`, the formula, or the right result."""

    kind: AuditKind
    text: str  # follows the node's name
    fix: str | None = None
    _: KW_ONLY
    # Two nodes show the same mistake if they have a rule in common. Sizes and names are in none.
    rules: Collection[Hashable]
    node: Isolated | None = None
    slips: Slips = field(default_factory=Slips)
    written: Layout | None = None  # the layout through which the result was stored
    gives: Callable[[Arithmetic], Array] | None = None  # the sample's values, in place of all those
    reads_outside: bool = False  # if so, a NaN in its result stands for any value
    fitted: float = 0.0  # how many of its numbers were chosen to fit
    is_rough: bool = False  # it rounds, and a few values may fall on the other side of a tie
    is_vague: bool = False  # other mistakes give the same, and one of those is named beside it
    is_literal: bool = False  # it only says what the values are, so each speaks for it


class Match(NamedTuple):
    is_complete: bool  # the mistake gives the right elements too, so it was made everywhere
    evidence: float  # the logarithm of the odds against so close a fit by chance


@dataclass(eq=False)
class Suspect:
    """Mistakes are made in the whole node, and judged on the sample around its worst element."""

    node: Isolated
    result: Strided
    names: Sequence[str]  # of the operands
    arithmetics: Sequence[Arithmetic]  # the nearest first
    backend: str
    worst: tuple[int, ...]
    budget: int
    before: Callable[[], Leftovers | None] = lambda: None
    work: float = 0  # elements that trying mistakes has gone through
    mishaps: list[Exception] = field(default_factory=list)  # of ggnb's own, in trying them
    _rows: Array | None = None  # of a cache, to which `result` and the destination are cut down
    _measured: dict[Arithmetic, Measured] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.node.op in traits.SCATTER:  # only the rows that it should have changed, or did
            (piece,) = pieces(self.node, self.result)
            if piece.rows is not None:
                row = int(np.searchsorted(piece.rows, self.worst[2]))
                self.worst = (*self.worst[:2], row, self.worst[3])
                self.node = piece.node.with_operands({1: self.node[1]})
                self.result, self.before, self._rows = piece.result, lambda: None, piece.rows
        self.sample = self._around(self.budget)
        self._probe = self._inside_the_sample(self._around(_PROBE))

    @property
    def seen(self) -> Measured:
        """The sample in the nearest arithmetic."""
        return self.measured(self.arithmetics[0])

    @functools.cached_property
    def steps(self) -> Steps:
        return steps_of(self._probe.node)

    def named(self, slots: Collection[int]) -> str:
        return listed(dict.fromkeys(self.names[slot] for slot in slots))

    def measured(self, arithmetic: Arithmetic) -> Measured:
        if arithmetic not in self._measured:
            found = measured(self.sample, arithmetic, self.backend)
            # A small error in very many elements is beyond no single one's limit.
            if not found.wrong.any():
                found = found._replace(wrong=found.actual != found.expected)
            self._measured[arithmetic] = found
        return self._measured[arithmetic]

    def cut(self, whole: Array) -> Array:
        """The sample's part of an array that is shaped like the result."""
        return whole[_box(self.sample)]

    def values(self, mistake: Mistake, arithmetic: Arithmetic | None = None) -> Array | None:
        """What the mistake gives in the sample, or None if the op refuses it."""
        return self._values(mistake, arithmetic or self.arithmetics[0], self.sample)

    def errors(self, mistake: Mistake) -> Array:
        """At a few wrong elements, what the mistake leaves of each one's error, as a share."""
        piece, at = self._probe, _box(self._probe, self.sample)
        if mistake.gives or mistake.written:
            piece, at = self.sample, np.s_[:, :, :, :]
        values = self._values(mistake, self.arithmetics[0], piece)
        actual, expected, _, wrong = (array[at] for array in self.seen)
        if values is None:
            return np.full(int(wrong.sum()), np.inf)
        actual, expected, values = actual[wrong], expected[wrong], values[wrong]
        left = (values - actual) / (expected - actual)
        left = np.where(np.isfinite(left) & np.isfinite(expected), left, np.inf)
        errors: Array = np.where(agrees(values, actual, np.abs(actual) * F32), 0, left)
        if mistake.reads_outside:
            errors[np.isnan(values)] = np.nan
        return errors

    def distance(self, mistake: Mistake) -> float:
        """1 for a mistake that changes nothing, and 0 for the one that was made."""
        errors = np.abs(self.errors(mistake))
        errors = errors[~np.isnan(errors)]
        return float(np.quantile(errors, 1 / 2, method="higher")) if errors.size else math.inf

    def match(self, mistake: Mistake) -> Match | None:
        """Whether, in some legitimate arithmetic, the mistake gives every wrong element."""
        distance = self.distance(mistake)
        is_unknown = mistake.reads_outside and np.isnan(self.errors(mistake)).all()
        if distance > _PROMISING and not is_unknown:
            return None
        for arithmetic in self.arithmetics:
            values = self.values(mistake, arithmetic)
            if values is not None and (found := self._match(mistake, values, arithmetic)):
                return found
        return None

    def _match(self, mistake: Mistake, values: Array, arithmetic: Arithmetic) -> Match | None:
        actual, expected, _, wrong = seen = self.measured(arithmetic)
        tolerance = tolerance_for(values, seen)
        unknown = np.isnan(values) & mistake.reads_outside
        fits = agrees(actual, values, tolerance) | unknown
        if mistake.is_rough and (~fits).sum() <= _TIES * wrong.sum():
            unknown, fits = unknown | ~fits, np.ones_like(fits)
        judged = wrong & ~unknown
        if not fits[wrong].all() or 2 * judged.sum() < wrong.sum() or not judged.any():
            return None
        finite = judged & np.isfinite(actual) & np.isfinite(expected)
        before, after = (((actual - x) / tolerance)[finite] for x in (expected, values))
        if finite.any() and not after @ after <= _LEFT * (before @ before):
            return None
        noise = max(math.sqrt(after @ after / max(after.size, 1)), _NOISE)
        nats = np.log(np.abs(before) / noise).clip(0, _MOST_NATS).mean() if finite.any() else 0
        if self.result.layout.type.integer:
            nats = _INTEGER_NATS
        count = finite.sum() if mistake.is_literal else _independent(*seen[:3], finite)
        is_complete = bool(fits.all())
        evidence = float(nats) * (count - mistake.fitted)
        if is_complete and (judged & ~finite).any():  # it has each NaN and Inf in its place
            evidence += _MOST_NATS
        return Match(is_complete, evidence)

    def _values(self, mistake: Mistake, arithmetic: Arithmetic, piece: Piece) -> Array | None:
        if mistake.gives:
            return mistake.gives(arithmetic)
        try:
            node = self._renumbered(mistake.node or self.node)
            if node.graph()[-1].ne != self.result.layout.ne:
                return None
            if mistake.written:
                values = computed(arithmetic.prepare(node), arithmetic.rounding, mistake.slips)
                return self._stored(values, mistake.written)[_box(piece)]
            part = within(node, self.result, piece.start, piece.result.layout.ne)
            self.work += _work(part)
            values = computed(arithmetic.prepare(part.node), arithmetic.rounding, mistake.slips)
        except Error:  # such as a misread index that is out of range
            return None
        return values[_box(piece, part)]

    def _renumbered(self, node: Isolated) -> Isolated:
        if self._rows is None:
            return node
        indices = node[1].elements()
        if not np.isin(indices, self._rows).all():
            raise Error("It would have changed other rows.")
        return node.with_operands({1: np.searchsorted(self._rows, indices).astype(indices.dtype)})

    def _stored(self, values: Array, written: Layout) -> Array:
        """The result as it reads after `values` went through another layout."""
        layout, before = self.result.layout, self.before()
        buffer = np.full(max(written.end, layout.end), UNKNOWN, np.uint8)
        if before:
            buffer[: len(before.buffer)] = before.buffer[: len(buffer)]
        Strided(buffer, written).elements()[...] = values
        return Strided(buffer, layout).numpy().astype(np.float64)

    def _around(self, budget: int) -> Piece:
        def has_worst(piece: Piece) -> bool:
            return all(s.start <= i < s.stop for s, i in zip(_box(piece), self.worst, strict=True))

        return next(filter(has_worst, pieces(self._renumbered(self.node), self.result, budget)))

    def _inside_the_sample(self, piece: Piece) -> Piece:
        spans = zip(_box(piece), _box(self.sample), strict=True)
        box = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in spans][::-1]
        starts, ne = [a for a, _ in box], [b - a for a, b in box]
        return within(self._renumbered(self.node), self.result, starts, ne)


def _work(piece: Piece) -> int:
    sizes = {slot: x.layout.size for slot, x in enumerate(piece.node.operands) if x}
    if piece.node.op in traits.LOOKUP:
        del sizes[0]
    if piece.node.op in traits.RECURRENCE:  # each token goes through the state
        return piece.result.layout.size * max(x.layout.ne[2] for x in piece.node.operands[1:2] if x)
    return piece.result.layout.size + sum(sizes.values())


def tolerance_for(values: Array, seen: Measured) -> Array:
    """Other values than the right ones round by their own size."""

    def scale(x: Array) -> Array:
        size = np.where(np.isfinite(x), np.abs(x), 0)
        scaled: Array = size + size.mean(-1, keepdims=True)
        return scaled

    right = scale(seen.expected)
    shares = (seen.limit / right)[right > 0]
    relative = float(np.median(shares)) if shares.size else 0.0
    tolerance: Array = 2 * seen.limit + max(2 * relative, 8 * F32) * scale(values)
    return tolerance


def _independent(actual: Array, expected: Array, limit: Array, chosen: Array) -> int:
    """How many numbers it takes to describe the errors. One factor may do for a whole row."""
    rows = chosen.any(-1)
    actual, expected, limit, chosen = (x[rows] for x in (actual, expected, limit, chosen))
    a, b = np.where(chosen, actual, 0), np.where(chosen, expected, 0)
    factors = (a * b).sum(-1, keepdims=True) / (b * b).sum(-1, keepdims=True)
    is_scaled = (np.abs(a - factors * b) <= limit * (1 + np.abs(factors))).all(-1)
    others = actual[~is_scaled][chosen[~is_scaled]]
    return len(np.unique(others)) + len(np.unique(factors[is_scaled].astype(np.float32)))


def _box(piece: Piece, outer: Piece | None = None) -> tuple[slice, ...]:
    """Where a piece lies in the whole result, or in another piece."""
    origins = outer.start if outer else (0, 0, 0, 0)
    spans = zip(piece.start, origins, piece.result.layout.ne, strict=True)
    return tuple(slice(at - origin, at - origin + n) for at, origin, n in spans)[::-1]
