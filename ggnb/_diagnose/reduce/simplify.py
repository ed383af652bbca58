"""Makes a case plainer, one change at a time, for as long as its fault shows."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ggnb._core import TYPES, Array, Error, blocks, four
from ggnb._diagnose.reduce.case import Case, Step
from ggnb._diagnose.reduce.operand import Operand
from ggnb._diagnose.reduce.shapes import Shows, shorten
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS, slot_of
from ggnb.ops._params import REQUIRED

# Each gives ways to make one part of a case plainer, the boldest first. They are built when tried.
Change = Callable[[], Case]
Changes = Callable[[Case, int], Iterator[Change]]

_PLAIN_TYPES = ("f32", "f16", "q8_0")
_TAKE_ANY_TYPE = traits.PRODUCT | traits.LOOKUP | traits.FLASH_ATTENTION
_FEW_BLOCKS = (1, 3)


def simplified(case: Case, shows: Shows) -> Case:
    while True:
        before = case
        case = _each_part(_each_part(case, _options, shows), _strides, shows)
        case = _each_part(shorten(case, shows), _types, shows)
        if (case := _each_part(case, _numbers, shows)) is before:
            return case


def _each_part(case: Case, changes: Changes, shows: Shows) -> Case:
    for place in range(len(case.parts)):
        while (plainer := _first(changes(case, place), shows)) is not None:
            case = plainer
    return case


def _first(changes: Iterator[Change], shows: Shows) -> Case | None:
    for change in changes:
        with contextlib.suppress(Error):
            (changed := change()).tensors()
            if shows(changed):
                return changed
    return None


def _setting(case: Case, place: int, make: Any, *args: Any, **fields: Any) -> Change:
    return lambda: case.with_parts({place: make(*args, **fields)})


def _options(case: Case, place: int) -> Iterator[Change]:
    """Not in place, without optional operands, and with the default parameters."""
    if not isinstance(step := case.parts[place], Step):
        return
    op, change = OPS[step.op], functools.partial(_setting, case, place, replace, step)
    if step.over is not None:
        yield change(over=None)
    for slot, (source, is_required) in enumerate(zip(step.src, op.slots.values(), strict=False)):
        if source is not None and not is_required:
            yield change(src=(*step.src[:slot], None, *step.src[slot + 1 :]))
    for param in op.params:
        default = param.default
        if default is not REQUIRED and step.params.get(param.name) != default:
            yield change(params={**step.params, param.name: default})


def _strides(case: Case, place: int) -> Iterator[Change]:
    """Contiguous; or else with fewer and smaller gaps, in order, or nearer the buffer's start."""
    if (operand := case.operands().get(place)) is None:
        return
    change = functools.partial(_setting, case, place, operand.laid_out)
    if operand.repacked:
        yield _setting(case, place, replace, operand, repacked=None)
    order, gaps, offset = operand.order, operand.gaps, operand.offset
    is_permuted = order != (0, 1, 2, 3)
    if is_permuted or any(gaps) or offset:
        yield change(order=(0, 1, 2, 3), gaps=(0, 0, 0, 0), offset=0)
    for level, gap in enumerate(gaps):
        yield from (change(gaps=four([*gaps[:level], n, *gaps[level + 1 :]])) for n in _below(gap))
    yield from (change(offset=n) for n in _below(offset))
    if is_permuted and any(gaps):
        yield change(order=(0, 1, 2, 3))


def _below(number: int) -> list[int]:
    return [n for n in (0, 1, 4, 16, 64, 256, 1024) if n < abs(number)]


def _types(case: Case, place: int) -> Iterator[Change]:
    """Only the weights and the caches, which every release takes in these types."""
    step, operands = case.parts[place], case.operands()
    if not isinstance(step, Step) or step.op not in _TAKE_ANY_TYPE:
        return
    places = [step.src[slot] for slot in OPS[step.op].packed]
    stored = {n: operand for n, operand in operands.items() if n in places}
    others = [operand for n, operand in operands.items() if n in step.src[:2] and n not in stored]
    types = {operand.type.name for operand in stored.values()}
    if not types or "i32" in types or any(o.type.name not in ("f32", "i32") for o in others):
        return
    for name in _PLAIN_TYPES:
        if name in types:
            return
        if name != "f32" or step.op not in traits.FLASH_ATTENTION:
            yield functools.partial(_converted, case, stored, name)


def _converted(case: Case, operands: dict[int, Operand], type: str) -> Case:
    return case.with_parts(
        {n: operand.holding(operand.values.numpy(), TYPES[type]) for n, operand in operands.items()}
    )


def _numbers(case: Case, place: int) -> Iterator[Change]:
    """A short list of short numbers, over and over; or else its own with fewer digits."""
    operand = case.operands().get(place)
    if operand is None or operand.pattern is not None or not operand.layout.size:
        return
    change, type = functools.partial(_setting, case, place), operand.type
    values = operand.values.numpy()
    if type.integer:
        ranks = np.where(values < 0, values, np.searchsorted(np.unique(values.clip(0)), values))
        smaller = (new for new in (ranks, ranks + (values >= 0)) if new.max() < values.max())
        yield from (change(operand.holding, new) for new in smaller)
    elif not blocks.can_encode(type):
        sizes = (n * type.size for n in _FEW_BLOCKS if n * type.size < len(operand.buffer))
        yield from (change(operand.repeating, operand.buffer[:size]) for size in sizes)
    else:
        is_mask = any(
            (slot := slot_of(step.op, "mask")) is not None and step.src[slot : slot + 1] == (place,)
            for step in case.steps().values()
        )
        patterns = [np.zeros(1)] if is_mask else _patterns(place)
        yield from (change(operand.repeating, pattern) for pattern in patterns)
        for digits in () if type.quantised else (0, 1, 2):
            rounded = values.astype(np.float64).round(digits)
            if np.array_equal(rounded.astype(values.dtype), values, equal_nan=True):
                return
            yield change(operand.holding, rounded)


def _patterns(seed: int) -> list[Array]:
    """Their lengths are primes, so that rows differ. None has a tie for an 8-bit quantiser."""
    random = np.random.default_rng(seed)
    return [
        random.permutation([-3.0, -2, -1, 1, 2, 3, 3]),
        random.permutation([1.0, 1, 2, 2, 3]),
        random.permutation(np.arange(-15.0, 16)) / 8,
        random.permutation(np.arange(1.0, 128)) / 64,
    ]
