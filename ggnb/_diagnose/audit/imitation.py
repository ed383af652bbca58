"""Sums in a short float, rounding for rounding as a kernel takes them. Only for small nodes."""

from typing import Any, NamedTuple

import numpy as np

from ggnb._backends.reference import NumPy, evaluate
from ggnb._core import Array
from ggnb._diagnose.audit.arithmetic.operands import shortened
from ggnb._diagnose.audit.terms import Attention, finite
from ggnb._diagnose.isolate import Isolated
from ggnb.ops._namespace import Packed

_LONGEST = 2**16  # a longer sum takes seconds, one step at a time
_MOST_TERMS = 2**23


class Order(NamedTuple):
    """Groups of `step` terms are dealt to `lanes` running sums, which are added at the end."""

    type: str
    lanes: int = 1
    step: int = 1
    short_terms: bool = False  # each group is rounded before it is added
    short_end: bool = False  # the lanes are added in pairs in `type`, and not in f32


class Online(NamedTuple):
    """Attention that adds one cell at a time, and rescales its sum at each new largest score."""

    type: str
    parts: int = 1  # of the cache, each summed by one thread
    short_shares: bool = False  # the factors are rounded too, as f16 instructions need them
    rescales: bool = True  # if not, the largest score is found first


def summed(terms: Array, order: Order) -> Array:
    """The sums along the last axis."""
    type, lanes, step, short_terms, short_end = order
    padding = [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % (lanes * step))]
    groups = np.pad(terms, padding).reshape(*terms.shape[:-1], -1, lanes, step).sum(axis=-1)
    if short_terms:
        groups = shortened(groups, type)
    total = np.zeros((*terms.shape[:-1], lanes))
    for group in np.ascontiguousarray(np.moveaxis(groups, -2, 0)):
        total = shortened(total + group, type)
    while short_end and total.shape[-1] > 1:
        total = shortened(np.add(*np.split(total, 2, axis=-1)), type)
    sums: Array = total.sum(axis=-1, dtype=np.float64)
    return sums


def with_short_sums(node: Isolated, rounding: str, order: Order) -> tuple[Array, int]:
    """Any op's formula with its sums taken so, and the length of the longest; 0 if it has none."""
    xp = _Summing(rounding, order)
    return np.asarray(evaluate(node.graph()[-1], node.operands, xp)), xp.longest


def attention(node: Isolated, rounding: str, online: Online) -> tuple[Array, int]:
    """Flash attention as the CPU has it before 1.0, and the most cells that a query sees."""
    _, scores, values, sinks = Attention.of(node, rounding)
    for axis in (0, 1):
        values = values.repeat(scores.shape[axis] // values.shape[axis], axis)
    top = finite(np.maximum(scores.max(axis=-1, keepdims=True), sinks))
    mixed, length = np.zeros(()), -(-scores.shape[-1] // online.parts)
    for start in range(0, scores.shape[-1], length):
        cells = slice(start, start + length)
        part, level = _mixed(scores[..., cells], values[:, :, cells], online)
        mixed = mixed + part * np.exp(level - top)
    total = np.exp(scores - top).sum(axis=-1, keepdims=True) + np.exp(sinks - top)
    result = mixed / np.where(total > 0, total, 1)
    return result.swapaxes(1, 2), int((scores > -np.inf).sum(axis=-1).max())


def _mixed(scores: Array, values: Array, online: Online) -> tuple[Array, Array]:
    """Σ exp(score - level) · value, and that level."""
    levels = np.maximum.accumulate(scores, axis=-1)
    if not online.rescales:
        levels = np.broadcast_to(levels[..., -1:], levels.shape)
    shares = finite(np.exp(scores - levels))
    factors = np.nan_to_num(np.exp(-np.diff(levels, prepend=-np.inf)), nan=1)
    if online.short_shares:
        shares, factors = shortened(shares, online.type), shortened(factors, online.type)
    rescaled = (factors != 1).any(axis=(0, 1, 2))
    total = np.zeros((*scores.shape[:3], values.shape[-1]))
    for cell in np.flatnonzero(shares.any(axis=(0, 1, 2))):
        if rescaled[cell]:
            total = shortened(total * factors[..., cell, None], online.type)
        total = shortened(total + shares[..., cell, None] * values[:, :, None, cell], online.type)
    return total, levels[..., -1:]


class _Summing(NumPy):
    def __init__(self, rounding: str, order: Order) -> None:
        super().__init__(rounding)
        self.order, self.longest = order, 0
        self.array_type = type("Terms", (_Terms,), {"xp": self})

    def add_up(self, terms: Array) -> Array:
        length = terms.shape[-1]
        if not 1 < length <= _LONGEST or terms.size > _MOST_TERMS:
            return np.asarray(terms.sum(axis=-1))
        self.longest = max(self.longest, length)
        return summed(terms, self.order)

    def decode(self, packed: Packed) -> Any:
        return super().decode(packed).view(self.array_type)

    def round_to(self, values: Any, type: str) -> Any:
        return super().round_to(np.asarray(values), type)

    def matmul(self, a: Any, b: Any) -> Any:
        a, b = np.asarray(a), np.asarray(b)
        if a.size * b.shape[-1] > _MOST_TERMS:
            return a @ b
        return self.add_up(a[..., None, :] * b.mT[..., None, :, :])


class _Terms(np.ndarray[Any, Any]):
    """Hands the sums of its rows, or of all its elements, to its namespace."""

    xp: _Summing

    def sum(self, axis: Any = None, *more: Any, **options: Any) -> Any:
        terms = np.asarray(self)
        exact = terms.sum(axis, *more, **options)
        if terms.dtype.kind != "f" or axis not in (None, -1, terms.ndim - 1):
            return exact
        sums = self.xp.add_up(terms.reshape(-1) if axis is None else terms)
        return np.asarray(sums).reshape(np.shape(exact)).view(type(self))

    def mean(self, axis: Any = None, *more: Any, **options: Any) -> Any:
        total = self.sum(axis, *more, **options)
        return total / (self.size // max(total.size, 1))
