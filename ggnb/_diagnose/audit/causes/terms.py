"""A sum that leaves terms out, takes some twice, or runs past the end of its row."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ggnb._base.words import plural, ranges, runs
from ggnb._core import Array, counted, listed
from ggnb._diagnose.audit.causes.formula import Over, Slips, Sum
from ggnb._diagnose.audit.causes.narrowing import narrowed
from ggnb._diagnose.audit.causes.suspect import Mistake, Suspect
from ggnb._diagnose.kinds import AuditKind as Kind
from ggnb.ops import _traits as traits

_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)  # of vectors, blocks, warps and tiles
_WARP = 32
_GRID = 16  # lengths that are tried first
_LANES = 8  # up to this width, each lane is tried
_SOLVED = 2**21  # terms in all, of the elements from which the counts are solved
_MOST_UNKNOWNS = 1024
_SPARE = 1.25  # equations to each unknown
_DOUBT = 0.25  # how far a solved count may be from a whole number
_VERBS = {0: "drops", 2: "adds twice", -1: "subtracts"}


def ends(suspect: Suspect) -> Iterator[Mistake]:
    """The tail or the head of a loop."""
    for sums in _groups(suspect):
        length = sums[0].length
        block = _block(suspect, sums)
        sizes = {1, block, length // 2, *(length % width for width in _WIDTHS), *_WIDTHS[:5]}
        sizes |= {length - width for width in _WIDTHS}
        sizes |= {n * block for n in range(2, _LANES) if block > 1}
        for count in (0, 2):
            for place in (_tail, _head):
                make = functools.partial(_end, suspect, sums, count, place)
                likely = sorted(sizes) if place is _tail else [1, block]
                yield from (make(n) for n in dict.fromkeys(likely) if 0 < n < length)
                if not count:
                    yield from _nearest(suspect, make, length, block)


def lanes(suspect: Suspect) -> Iterator[Mistake]:
    """One lane of a vector, or one half of it, or a partial sum that is never added in."""
    for sums in _groups(suspect):
        index = np.arange(sums[0].length)
        for period in (width for width in _WIDTHS if 2 * width <= len(index)):
            lane = index % period
            singles = range(period) if period <= _LANES else (0, period - 1)
            chosen = [lane == one for one in singles]
            chosen += [lane >= period // 2, lane < period // 2, lane > 0] * (period > 2)
            yield from (_counted(suspect, sums, np.where(lost, 0.0, 1.0)) for lost in chosen)


def overruns(suspect: Suspect) -> Iterator[Mistake]:
    """A loop whose end is rounded up, or is one too far."""
    for (found,) in (sums for sums in _groups(suspect) if len(sums) == 1):
        block, length = _block(suspect, [found]), found.length
        for extra in sorted({1, block, *(-length % width for width in _WIDTHS)} - {0}):
            if extra > length or found.what is Over.WEIGHTED:
                continue
            steps = [width for width in _WIDTHS if -length % width == extra]
            fix = "End the loop with the row."
            if steps:
                fix += f" A loop in steps of {steps[0]} terms would run just so far."
            yield Mistake(
                Kind.TERMS_ADDED,
                f"reads {counted(extra, 'term')} past the end of the {length:,} in {found.what}, "
                "and adds those of the next row",
                fix,
                rules=[("overrun", extra), *(("overrun to", step) for step in steps)],
                slips=Slips(overruns={found: extra}),
                reads_outside=True,
            )


def solved(suspect: Suspect) -> Iterator[Mistake]:
    """A product's error is linear in how often each term was taken, so that can be solved for."""
    if suspect.node.op not in traits.PRODUCT or not (found := suspect.steps.sums):
        return
    terms, error = _terms(suspect)
    if not (np.isfinite(terms).all() and np.isfinite(error).all()):
        return
    length = terms.shape[1]
    index = np.arange(length)
    groupings = [index // _WARP, index % _WARP, index % _WIDTHS[-3], index]
    for group in groupings:
        unknowns = int(group.max()) + 1
        if _SPARE * unknowns + 2 > len(error) or unknowns > _MOST_UNKNOWNS:
            continue
        summed = np.zeros((unknowns, len(error)))
        np.add.at(summed, group, terms.T)
        change = np.linalg.lstsq(summed.T, error)[0]
        whole = np.rint(change)
        if whole.any() and np.abs(change - whole).max() < _DOUBT:
            yield from _if_nameable(suspect, found[:1], 1 + whole[group])
    for sign in (-1, 1):  # one term is found with far fewer elements than there are terms
        misses = np.square(sign * terms - error[:, None]).sum(0)
        yield _counted(suspect, found[:1], 1.0 + sign * (index == misses.argmin()), fitted=1)


def _terms(suspect: Suspect) -> tuple[Array, Array]:
    """The terms of some wrong elements of a product, a row for each, and their errors."""
    node, seen = suspect.sample.node, suspect.seen
    weights, activations = node[0], node[1]
    places = np.argwhere(seen.wrong)
    most = min(max(_SOLVED // weights.layout.ne[0], _WARP), 2 * _MOST_UNKNOWNS)
    i3, i2, i1, i0 = np.random.default_rng(0).permutation(places)[:most].T
    if node.op in traits.ROUTING:
        planes = np.zeros_like(i3), node[2].numpy()[0, 0, i2, i1].clip(min=0)
    else:
        shares = (b // a for a, b in zip(weights.layout.ne, activations.layout.ne, strict=True))
        *_, share2, share3 = shares
        planes = i3 // share3, i2 // share2
    rows = weights.numpy()[*planes, i0].astype(np.float64)
    others = activations.numpy()[i3, i2, i1 % activations.layout.ne[1]]
    return rows * others, (seen.actual - seen.expected)[i3, i2, i1, i0]


def _groups(suspect: Suspect) -> Iterator[Sequence[Sum]]:
    """The sums that one loop may take together, and then each alone."""
    for length in dict.fromkeys(found.length for found in suspect.steps.sums):
        alike = [found for found in suspect.steps.sums if found.length == length]
        # Attention's dot products run over channels, and its other sums over cells.
        together = [found for found in alike if found.what is not Over.DOT]
        if len(together) > 1:
            yield together
        yield from ([found] for found in alike if found.what is not Over.MAXIMUM or len(alike) == 1)


def _block(suspect: Suspect, sums: Sequence[Sum]) -> int:
    """How many terms a kernel takes at a time at least."""
    types = (operand.layout.type for operand in suspect.node.operands if operand)
    block = max(type.block for type in types) if sums[0].what is Over.DOT else 1
    return math.gcd(block, sums[0].length)


def _tail(n: int) -> slice:
    return slice(-n, None)


def _head(n: int) -> slice:
    return slice(n)


def _end(
    suspect: Suspect, sums: Sequence[Sum], count: int, place: Callable[[int], slice], n: int
) -> Mistake:
    counts = np.ones(sums[0].length)
    counts[place(n)] = count
    return _counted(suspect, sums, counts)


def _nearest(
    suspect: Suspect, make: Callable[[int], Mistake], length: int, block: int
) -> Iterator[Mistake]:
    """Of any length. The error shrinks on the way to the right one."""

    def miss(n: int) -> float:
        return suspect.distance(make(n * block))

    if best := narrowed(miss, 1, max(length // block - 1, 1), _GRID):
        yield make(best * block)


def _if_nameable(suspect: Suspect, sums: Sequence[Sum], counts: Array) -> Iterator[Mistake]:
    changed = np.unique(counts[counts != 1])
    if len(changed) == 1 and changed[0] in _VERBS and (counts == 1).any():
        yield _counted(suspect, sums, counts, fitted=1)


def _counted(suspect: Suspect, sums: Sequence[Sum], counts: Array, fitted: float = 0) -> Mistake:
    at = np.flatnonzero(counts != 1)
    count = int(counts[at[0]])
    is_attention = suspect.node.op in traits.ATTENTION and sums[0].what is not Over.DOT
    name = "cell" if is_attention else "term"
    which, fix, rules = _described(at, len(counts), _block(suspect, sums), name)
    where = listed(dict.fromkeys(found.what for found in sums if found.what is not Over.MAXIMUM))
    if is_attention and len(sums) > 1:
        where = "each row"
    return Mistake(
        Kind.TERMS_ADDED if count else Kind.TERMS_DROPPED,
        f"{_VERBS[count]} {which} in {where or sums[0].what}",
        fix if not count else None,
        rules=[(count, sums[0].what, rule) for rule in rules],
        slips=Slips(dict.fromkeys(sums, counts)),
        fitted=fitted,
    )


def _described(
    at: Array, length: int, block: int, name: str
) -> tuple[str, str | None, list[Hashable]]:
    """Words for some of a sum's terms, what to look at, and the rules that would pick them."""
    n, all_terms = len(at), f"the {length:,} {name}s"
    blocks = ""
    if block > 1 and n % block == 0:
        blocks = f" ({n // block} of {counted(length // block, 'block')})"
    if at[0] == length - n:
        steps = [s for s in range(block, length, block) if length % s == n]
        steps.sort(key=lambda step: step not in _WIDTHS)
        fix = f"Check the loop's end: it stops after {length - n:,}."
        if steps and n > 1:
            sizes = " or ".join(map(str, steps[:1] if steps[0] in _WIDTHS else steps[:2]))
            fix += f" A loop in steps of {sizes} would leave just this remainder."
        rules: list[Hashable] = [("last", n), ("up to", length - n), ("share", n / length)]
        words = f"the tail, the last {n:,} of {all_terms}{blocks},"
        return words, fix, [*rules, *(("step", step) for step in steps)]
    if at[-1] == n - 1:
        words = f"the first {n:,} of {all_terms}{blocks}"
        return words, "Check the loop's start.", [("first", n), ("first share", n / length)]
    for period in range(2, length // 2 + 1):
        lost = np.unique(at % period)
        if len(lost) < period and np.isin(np.arange(length) % period, lost).sum() == n > len(lost):
            words = f"{plural('lane', len(lost))} {ranges(lost.tolist())} of every {period} {name}s"
            fix = "Check the loop's step, and that all the partial sums are added up."
            return words, fix, [("lanes", period, *lost.tolist())]
    words = f"{plural(name, n)} {ranges(at.tolist())} of {length:,}{blocks}"
    return words, None, [tuple(runs(at.tolist())), ("share", at[0] / length, n)]
