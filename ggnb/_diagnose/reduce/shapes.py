"""Shortens a case's axes. Which lengths must change together is asked of the ops' shape rules."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ggnb._core import Error, four
from ggnb._diagnose.reduce.case import Case, Part
from ggnb._diagnose.reduce.operand import Operand
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS
from ggnb.ops._params import Int, Ints

Shows = Callable[[Case], bool]

_MOST_GROUPS = 200  # that are tried against the shape rules, for one length


class Length(NamedTuple):
    """An axis of an input, or a whole number among a step's parameters."""

    place: int
    param: str | None
    item: int | None


def shorten(case: Case, shows: Shows) -> Case:
    """Each length once, the longest first."""
    lengths = _lengths(case)
    tried: set[tuple[frozenset[Length], int]] = set()
    for length in sorted(lengths, key=lambda length: -lengths[length]):
        part = case.parts[length.place]
        if isinstance(part, Operand) or part.op not in traits.VIEW:
            for group in _groups(case, length):
                if (key := (frozenset(group), _lengths(case)[length])) not in tried:
                    tried.add(key)
                    if (shorter := _shortest(case, length, group, shows)) is not case:
                        case = shorter
                        break
    return case


def _lengths(case: Case) -> dict[Length, int]:
    found = {
        Length(place, None, axis): n
        for place, operand in case.operands().items()
        for axis, n in enumerate(operand.ne)
    }
    for place, step in case.steps().items():
        for param in OPS[step.op].params:
            value = step.params.get(param.name)
            if value is not None and isinstance(param.kind, Int):
                found[Length(place, param.name, None)] = value
            elif value is not None and isinstance(param.kind, Ints):
                found |= {Length(place, param.name, item): n for item, n in enumerate(value)}
    return found


def _groups(case: Case, length: Length) -> Iterator[Sequence[Length]]:
    """Sets of lengths that may shrink in proportion to this one: its equals, it with its multiples
    (as heads do with groups of heads), and the fewest that the shape rules ask for."""
    lengths = _lengths(case)
    if (value := lengths[length]) < 2:
        return
    equal = [other for other, n in lengths.items() if n == value and other != length]
    multiples = [other for other, n in lengths.items() if n > value and n % value == 0]
    targets = _targets(case, length, [length, *equal])

    def fits(group: Sequence[Length]) -> bool:
        return any(_is_legal(case, _scaled(case, length, group, n)) for n in targets[-4:] + targets)

    if fits(group := [length, *equal]):
        yield group
    others = [*equal, *multiples]
    subsets = (c for size in range(len(others)) for c in itertools.combinations(others, size))
    # Most of the lengths that must follow allow the first target, or else the half.
    probes = list(dict.fromkeys([*targets[:1], *(n for n in targets if 2 * n == value)]))
    for subset in itertools.islice(subsets, _MOST_GROUPS):
        group = [length, *subset]
        alone = _targets(case, length, group) if not subset else probes
        if any(_is_legal(case, _scaled(case, length, group, n)) for n in alone):
            yield group
            break
    if multiples and fits(group := [length, *others]):
        yield group


def _targets(case: Case, length: Length, group: Sequence[Length]) -> list[int]:
    """Shorter lengths in whole blocks, in order: 1, 2, 3, 4, 6, 8, 12 and so on, and divisors."""
    unit = _unit(case, group)
    count = _lengths(case)[length] // unit
    steps = {n << shift for n in (1, 3) for shift in range(count.bit_length())}
    steps |= {count // n for n in (2, 3, 5, 7) if count % n == 0} | {count - 1}
    return [n * unit for n in sorted(steps) if 0 < n < count]


def _unit(case: Case, group: Sequence[Length]) -> int:
    rows = (case.parts[length.place] for length in group if length[1:] == (None, 0))
    return max((row.type.block for row in rows if isinstance(row, Operand)), default=1)


def _scaled(case: Case, length: Length, group: Sequence[Length], target: int) -> dict[Length, int]:
    lengths = _lengths(case)
    return {member: lengths[member] * target // lengths[length] for member in group}


def _shortest(case: Case, length: Length, group: Sequence[Length], shows: Shows) -> Case:
    """The first target that shows the fault, and then a search between it and the one before."""

    def attempt(target: int) -> Case | None:
        new = _scaled(case, length, group, target)
        if not _is_legal(case, new):
            return None
        is_real = any(case.operands()[n.place].pattern is None for n in new if n.param is None)
        for from_end in (False, True) if is_real else (False,):
            try:
                smaller = _with(case, new, lambda operand, ne: operand.cut(ne, from_end))  # noqa: B023
                smaller = smaller.with_indices_in_range(case)
            except Error:
                return None
            if shows(smaller):
                return smaller
        return None

    low, unit = 0, _unit(case, group)
    for high in _targets(case, length, group):
        if (best := attempt(high)) is not None:
            while high - low > unit:
                middle = (low + high) // (2 * unit) * unit
                if (found := attempt(middle)) is None:
                    low = middle
                else:
                    best, high = found, middle
            return best
        low = high
    return case


def _is_legal(case: Case, new: Mapping[Length, int]) -> bool:
    try:
        made = _with(case, new, lambda operand, ne: replace(operand, ne=ne)).tensors()
    except Error:
        return False
    return all(tensor.layout.size for tensor in made.values())


def _with(case: Case, new: Mapping[Length, int], cut: Callable[..., Operand]) -> Case:
    parts: dict[int, Part] = {}
    for place, operand in case.operands().items():
        ne = four([new.get(Length(place, None, axis), n) for axis, n in enumerate(operand.ne)])
        parts[place] = operand if ne == operand.ne else cut(operand, ne)
    for place, step in case.steps().items():
        params = {
            name: tuple(new.get(Length(place, name, item), n) for item, n in enumerate(value))
            if isinstance(value, tuple)
            else new.get(Length(place, name, None), value)
            for name, value in step.params.items()
        }
        parts[place] = replace(step, params=params)
    return case.with_parts(parts)
