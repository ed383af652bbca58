"""An index that is mapped wrongly: the kernel reads another head, row or lane than it should."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from ggnb._core import Array, Strided, listed
from ggnb._diagnose.audit.axes import noun
from ggnb._diagnose.audit.causes.layouts import through
from ggnb._diagnose.audit.causes.suspect import Mistake, Suspect, tolerance_for
from ggnb._diagnose.audit.measured import agrees
from ggnb._diagnose.isolate import dense
from ggnb._diagnose.kinds import AuditKind as Kind
from ggnb.ops import _traits as traits

_POWERS = tuple(2**n for n in range(11))
_LARGEST = 2**25  # bytes of an operand that is worth rearranging
_LEARNED = 64  # places on an axis, each of which is tried
_KEY = 32  # leading values by which a table's row is known
_PROMISING = 0.1  # of an element's error, which the right place leaves at most


def sharing(suspect: Suspect) -> Iterator[Mistake]:
    """Where several heads or rows share one of an operand's, modulo and division are confused."""
    lengths = [x.layout.ne for x in (*suspect.node.operands, suspect.result) if x]
    for axis, slots, n in _axes(suspect):
        for total in sorted({ne[axis] for ne in lengths if ne[axis] > n and ne[axis] % n == 0}):
            if suspect.node[slots[0]].layout.type.quantised and not axis:
                continue
            index, share = np.arange(total), total // n
            maps = {f"i % {n}": index % n, f"i / {share}": index // share}
            name = noun(suspect.node.op, axis, slots[0])
            for (wrong, places), right in zip(maps.items(), reversed(maps), strict=True):
                way = "modulo" if "%" in wrong else "division"
                text = (
                    f"maps {name}s to groups by {way}: its {name} i reads {name} {wrong} "
                    f"of {suspect.named(slots)}, not {right}"
                )
                fix = f"Index the {n} shared {name}s with {right}."
                yield _taking(suspect, axis, slots, places, text, way, fix)
            if share != n:
                text = (
                    f"divides by the number of groups, not their size: its {name} i reads {name} "
                    f"i / {n} of {suspect.named(slots)}, not i / {share}"
                )
                places = np.minimum(index // n, n - 1)
                yield _taking(suspect, axis, slots, places, text, "divisor")


def stuck(suspect: Suspect) -> Iterator[Mistake]:
    for axis, slots, n in _axes(suspect):
        name = _noun(suspect, axis, slots)
        text = f"reads {name} 0 of {suspect.named(slots)} in place of the other {name}s"
        fix = f"Check that the stride of axis {axis} is applied."
        yield _taking(suspect, axis, slots, np.zeros(n, int), text, "first", fix)


def maps(suspect: Suspect) -> Iterator[Mistake]:
    """An index that is off by one, wraps around, or has a bit flipped."""
    for axis, slots, n in _axes(suspect):
        name, index = _noun(suspect, axis, slots), np.arange(n)
        whose = f"of {suspect.named(slots)}"
        for by, sign in ((1, "+"), (-1, "-")):
            text = f"is off by one: it reads {name} i {sign} 1 {whose} for {name} i"
            yield from _shifted(suspect, axis, slots, by, text)
            for places in ((index + by) % n, (index + by).clip(0, n - 1)):
                yield _taking(suspect, axis, slots, places, text, ("shift", by))
        named = {f"i % {p}": index % p for p in _POWERS[1:] if p < n}
        named |= {f"i ^ {p}": index ^ p for p in _POWERS if n % (2 * p) == 0}
        named |= {"i & ~1": index & ~1, "i / 2": index // 2}
        for formula, places in named.items():
            text = f"reads {name} {formula} {whose} for {name} i"
            yield _taking(suspect, axis, slots, places, text, formula)
        worded = {"in reverse order": index[::-1], "as the last one": 0 * index + n - 1}
        if n % 2 == 0:
            worded["with the two halves exchanged"] = np.roll(index, n // 2)
            worded["with the even ones first"] = index.reshape(-1, 2).T.reshape(-1)
            worded["from the two halves by turns"] = index.reshape(2, -1).T.reshape(-1)
        for words, places in worded.items():
            yield _taking(suspect, axis, slots, places, f"reads the {name}s {whose} {words}", words)


def learned(suspect: Suspect) -> Iterator[Mistake]:
    """Any other map, found by trying each place of the operand for each one of the result."""
    seen, whole = suspect.seen, suspect.result.layout.ne
    for axis, slots, n in _axes(suspect):
        if n > _LEARNED or not axis:
            continue
        each = [_taking(suspect, axis, slots, np.full(n, j), "", j) for j in range(n)]
        nearest = np.min([np.abs(suspect.errors(mistake)) for mistake in each], axis=0)
        if (
            not nearest.size
            or not np.quantile(nearest, 1 - _PROMISING, method="lower") < _PROMISING
        ):
            continue
        tried = [values for values in map(suspect.values, each) if values is not None]
        fits = np.array([agrees(seen.actual, x, tolerance_for(x, seen)) for x in tried])
        for along in (a for a in range(1, 4) if whole[a] % n == 0 and len(tried) == n):
            others = tuple(4 - a for a in range(4) if a != along)
            chosen = fits.all(axis=others)  # by the operand's place and the result's
            if chosen.shape[1] == whole[along] and chosen.any(axis=0).all():
                wrong = np.asarray(seen.wrong.any(axis=tuple(a - 1 for a in others)))
                yield _listing(suspect, axis, slots, chosen.argmax(axis=0), wrong)


def looked_up(suspect: Suspect) -> Iterator[Mistake]:
    """A lookup's wrong rows are other rows of its table."""
    node, seen = suspect.node, suspect.seen
    if node.op not in traits.LOOKUP or node[0].layout.ne[2:] != (1, 1):
        return
    length, rows = node[0].layout.ne[:2]
    zero, columns = np.zeros(1, int), np.arange(min(length, _KEY))
    keys = node[0].take([zero, zero, np.arange(rows), columns])[0, 0]
    indices, pairs = node[1].numpy().copy(), dict[str, None]()
    for row in np.flatnonzero(seen.wrong[0, 0].any(-1))[:_LEARNED]:
        place = 0, 0, 0, suspect.sample.start[1] + row
        for other in np.flatnonzero((keys == seen.actual[0, 0, row, columns]).all(-1))[:1]:
            pairs[f"{other} for {indices[place]}"], indices[place] = None, other
    text = f"reads other rows of {suspect.names[0]} than it should: {listed(pairs)}"
    changed = node.with_operands({1: indices})
    yield Mistake(Kind.WRONG_INDEX, text, rules=["other rows"], node=changed, fitted=len(pairs))


def _listing(
    suspect: Suspect, axis: int, slots: Sequence[int], places: Array, wrong: Array
) -> Mistake:
    name = _noun(suspect, axis, slots)
    pairs = listed((f"{places[i]} for {i}" for i in np.flatnonzero(wrong)), _LEARNED // 8)
    text = f"reads other {name}s of {suspect.named(slots)} than it should: {pairs}"
    return _taking(suspect, axis, slots, places, text, "other", fitted=int(wrong.sum()))


def _axes(suspect: Suspect) -> Iterator[tuple[int, Sequence[int], int]]:
    """Each axis and length, with the operands that one index may serve: all, and then each."""
    layouts = {slot: x.layout for slot, x in enumerate(suspect.node.operands) if x}
    small = {s: x for s, x in layouts.items() if x.size * x.type.bits <= 8 * _LARGEST}
    for axis in (2, 1, 3, 0):
        for n in dict.fromkeys(layout.blocks[axis] for layout in small.values()):
            slots = [slot for slot, layout in small.items() if layout.blocks[axis] == n]
            # Such as keys and values, whose rows may differ in length.
            twins = [tuple(s for s in slots if small[s].ne[1:] == small[o].ne[1:]) for o in slots]
            groups = dict.fromkeys([tuple(slots), *twins, *((slot,) for slot in slots)])
            yield from ((axis, group, n) for group in groups if n > 1)


def _noun(suspect: Suspect, axis: int, slots: Sequence[int]) -> str:
    is_block = not axis and suspect.node[slots[0]].layout.type.quantised
    return "block" if is_block else noun(suspect.node.op, axis, slots[0])


def _taking(
    suspect: Suspect,
    axis: int,
    slots: Sequence[int],
    places: Array,
    text: str,
    rule: Hashable,
    fix: str | None = None,
    fitted: int = 0,
) -> Mistake:
    def taken(operand: Strided) -> Strided:
        return dense(operand.elements().take(places, 3 - axis), operand.layout.type)

    node = suspect.node.with_operands({slot: taken(suspect.node[slot]) for slot in slots})
    return Mistake(Kind.WRONG_INDEX, text, fix, rules=[(rule, axis)], node=node, fitted=fitted)


def _shifted(
    suspect: Suspect, axis: int, slots: Sequence[int], by: int, text: str
) -> Iterator[Mistake]:
    """At the edge it reads whatever lies next in memory."""
    operands = {}
    for slot in slots:
        layout = suspect.node[slot].layout
        moved = layout._replace(offset=layout.offset + by * layout.nb[axis])
        if (operand := through(suspect.node[slot], moved)) is None:
            return
        operands[slot] = operand
    node, rules = suspect.node.with_operands(operands), [(("shift", by), axis)]
    yield Mistake(Kind.WRONG_INDEX, text, rules=rules, node=node, reads_outside=True)
