"""What the nodes that fail have in common, and those of the same op that pass lack."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ggnb._core import TYPES, Four, Layout, Tensor, counted, listed, printable
from ggnb.ops import _traits as traits
from ggnb.ops._params import HINTS

_STEPS = (2, 4, 8, 16, 32, 64, 128, 256)  # of which a length may have to be a multiple
_EXCEPTIONS = 0.1  # for each node that fails, those like it that may pass by luck
_MOST = 3  # properties that are named, where several would each do


class Operand(NamedTuple):
    type: str
    ne: Four
    nb: Four
    has_offset: bool


class Signature(NamedTuple):
    """All that a backend has to go by when it chooses a kernel."""

    op: str
    backend: str | None
    in_place: bool
    params: tuple[tuple[str, Any], ...]
    tensors: tuple[Operand | None, ...]  # the sources by slot, and then the result

    @staticmethod
    def of(node: Tensor) -> "Signature":
        layouts = (tensor.layout if tensor else None for tensor in (*node.src, node))
        tensors = tuple(x and Operand(x.type.name, x.ne, x.nb, x.offset > 0) for x in layouts)
        return Signature(node.op, node.backend, bool(node.over), (*node.params.items(),), tensors)

    @property
    def types(self) -> tuple[str | None, ...]:
        return tuple(tensor and tensor.type for tensor in self.tensors)

    def tensor(self, slot: int) -> Operand | None:
        """Slot -1 is the result."""
        return self.tensors[slot] if slot < len(self.tensors) - 1 else None


Test = Callable[[Signature], bool]


class Property(NamedTuple):
    words: str  # completes "they have"
    holds: Test
    is_size: bool = False  # one or two nodes have some size to themselves by chance


def contrast(failing: Mapping[Signature, int], passing: Mapping[Signature, int]) -> str:
    """A sentence, or nothing if there is nothing to say."""
    count, ops = sum(failing.values()), listed(dict.fromkeys(s.op for s in failing))
    twins = sum(n for signature, n in passing.items() if signature in failing)
    others = Counter({s: n for s, n in passing.items() if s not in failing})
    same = f"{counted(twins, f'{ops} node')} of the same types, shapes and strides"
    same += " passes" if twins == 1 else " pass"
    if not passing:
        return f"No {ops} node passes." if count > 1 else ""
    if (
        count == 1
        or twins > _EXCEPTIONS * count
        or not (found := _separating(failing, others, count))
    ):
        return f"{same}." if twins else ""
    lack = f"the {counted(others.total(), f'{ops} node')} that"
    lack += " passes does not" if others.total() == 1 else " pass do not"
    return f"Those that fail have {found}; {lack}." + (f" Yet {same}." if twins else "")


def _separating(failing: Mapping[Signature, int], others: Counter[Signature], count: int) -> str:
    shared = (p for p in _properties(list(failing)) if all(map(p.holds, failing)))
    # For each property, the passing nodes that have it too, as a bit each.
    having = {
        p: sum(p.holds(other) << bit for bit, other in enumerate(others))
        for p in shared
        if count > 2 or not p.is_size
    }
    if not others:
        return ""
    if alone := [p for p, bits in having.items() if not bits]:
        plain = [p for p in alone if not p.is_size]
        size = [p for p in alone if p.is_size][:1]
        return listed(p.words for p in (*plain[: _MOST - len(size)], *size))
    pairs = itertools.combinations(having, 2)
    return next(
        (f"both {a.words} and {b.words}" for a, b in pairs if not having[a] & having[b]), ""
    )


def _properties(failing: list[Signature]) -> Iterator[Property]:
    """Those of the first, the most telling first. Bounds are chosen to hold for all."""
    first = failing[0]
    backends = {s.backend for s in failing}
    names = printable(" or ".join(sorted(map(str, backends))))
    yield Property(f"the backend {names}", lambda s: s.backend in backends)
    yield Property("a result that is written in place", lambda s: s.in_place)
    slots = [*range(len(first.tensors) - 1), -1]
    for slot in slots:
        yield from _of_tensor(failing, slot)
    for pair in first.params:
        if pair[0] not in HINTS or pair[0] == "prec":
            yield Property("{} = {}".format(*pair), functools.partial(_has_param, pair))
    for axis in (2, 3) if first.op in traits.PRODUCT | traits.ATTENTION | traits.BINARY else ():
        words = f"sources of unequal ne[{axis}], so that one is shared"
        yield Property(words, functools.partial(_is_broadcast, axis))
    for slot, axis in itertools.product(slots, range(4)):
        yield from _of_length(failing, slot, axis)


def _of_tensor(failing: list[Signature], slot: int) -> Iterator[Property]:
    name, types = _name(slot), {x.type for s in failing if (x := s.tensor(slot))}
    yield Property(f"a {name}", lambda s: s.tensor(slot) is not None)
    kinds = " or ".join(sorted(types))
    yield Property(f"a {name} of type {kinds}", _with(slot, lambda x: x.type in types))
    yield Property(f"a {name} that is not contiguous", _with(slot, _is_strided))
    yield Property(f"a {name} that is a view at an offset", _with(slot, lambda x: x.has_offset))


def _of_length(failing: list[Signature], slot: int, axis: int) -> Iterator[Property]:
    lengths = [x.ne[axis] for s in failing if (x := s.tensor(slot))]
    if not lengths:
        return
    what, low, high = f"{_name(slot)}'s ne[{axis}]", min(lengths), max(lengths)

    def sized(words: str, holds: Callable[[int], bool]) -> Property:
        return Property(f"{what} {words}", _with(slot, lambda x: holds(x.ne[axis])), is_size=True)

    if low == high:
        yield sized(f"= {low}", low.__eq__)
        return
    yield sized(f"of {low} or more", low.__le__)
    yield sized(f"of {high} or less", high.__ge__)
    if step := next((s for s in _STEPS if all(n % s for n in lengths)), None):
        yield sized(f"that is no multiple of {step}", lambda n: n % step > 0)


def _with(slot: int, holds: Callable[[Operand], bool]) -> Test:
    return lambda signature: (tensor := signature.tensor(slot)) is not None and holds(tensor)


def _name(slot: int) -> str:
    return "result" if slot < 0 else f"src{slot}"


def _is_strided(operand: Operand) -> bool:
    return operand.type in TYPES and not Layout(TYPES[operand.type], *operand[1:3]).contiguous


def _has_param(pair: tuple[str, Any], signature: Signature) -> bool:
    return pair in signature.params


def _is_broadcast(axis: int, signature: Signature) -> bool:
    return len({tensor.ne[axis] for tensor in signature.tensors[:-1][:2] if tensor}) > 1
