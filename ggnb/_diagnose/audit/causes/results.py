"""What may become of a right result: it is not stored, is added to the old one, or is scaled."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from ggnb._core import Array, Strided
from ggnb._diagnose.audit.arithmetic import Arithmetic
from ggnb._diagnose.audit.causes.narrowing import shortened
from ggnb._diagnose.audit.causes.suspect import Mistake, Suspect
from ggnb._diagnose.kinds import AuditKind as Kind
from ggnb._diagnose.wording import DIGITS, number

UNWRITTEN = "unwritten"  # the rule of every part that was not written
_ROUND = 4  # digits
BOUNDS = "Check the loop's bounds, and how the work is divided among threads."


def stale(suspect: Suspect) -> Iterator[Mistake]:
    if before := suspect.before():
        old = suspect.cut(Strided(before.buffer, suspect.result.layout).numpy()).astype(np.float64)
        make = functools.partial(Mistake, reads_outside=not before.is_whole)
        text = f"was never written: it still holds what {before.whose} left in that memory"
        gives = _changed(suspect, functools.partial(_instead, old))
        # In place, that is its operand, of which more is said below.
        if not any(np.array_equal(old, same) for _, same in _like_the_result(suspect)):
            yield make(Kind.NOT_WRITTEN, text, BOUNDS, rules=[UNWRITTEN], gives=gives)
        text = f"adds its result to what {before.whose} left in that memory"
        gives = _changed(suspect, functools.partial(np.add, old))
        fix = "Zero the destination first, or store instead of adding."
        yield make(Kind.TERMS_ADDED, text, fix, rules=["accumulates"], gives=gives)
    for slot, same in _like_the_result(suspect):
        text = f"is {suspect.names[slot]} unchanged"
        gives = _changed(suspect, functools.partial(_instead, same))
        yield Mistake(Kind.NOT_WRITTEN, text, BOUNDS, rules=[UNWRITTEN], gives=gives, is_vague=True)


def _like_the_result(suspect: Suspect) -> Iterator[tuple[int, Array]]:
    for slot, operand in enumerate(suspect.node.operands):
        if operand and operand.layout.ne == suspect.result.layout.ne:
            yield slot, suspect.cut(operand.numpy()).astype(np.float64)


def altered(suspect: Suspect) -> Iterator[Mistake]:
    """One factor, offset or bound for all the wrong elements."""
    seen = suspect.seen
    known = seen.wrong & np.isfinite(seen.actual) & np.isfinite(seen.expected)
    actual, expected = seen.actual[known], seen.expected[known]
    if not actual.any():
        return

    def described(kind: Kind, words: str, value: float, change: Callable[..., Array]) -> Mistake:
        # A number that is not round depends on the values, and is another in the next node.
        rule = words, value if value == float(f"{value:.{_ROUND}g}") else None
        gives = _changed(suspect, functools.partial(change, value))
        text = words.format(number(value, DIGITS))
        return Mistake(kind, text, rules=[rule], gives=gives, fitted=1, is_literal=True)

    for factor in shortened(actual @ expected / (expected @ expected)):
        yield described(Kind.SCALED_RESULT, "is {} times what its inputs give", factor, np.multiply)
    for offset in shortened(float(np.median(actual - expected))):
        yield described(Kind.WRONG_RESULT, "is what its inputs give, plus {}", offset, np.add)
    bound, words = float(np.abs(actual).max()), "is clamped at {} in magnitude"
    yield described(Kind.WRONG_RESULT, words, bound, lambda most, x: x.clip(-most, most))
    yield described(Kind.WRONG_RESULT, "has lost its sign", 0, lambda _, x: np.abs(x))


def _instead(values: Array, right: Array) -> Array:
    return values


def _changed(suspect: Suspect, change: Callable[[Array], Array]) -> Callable[[Arithmetic], Array]:
    return lambda arithmetic: change(suspect.measured(arithmetic).expected)
