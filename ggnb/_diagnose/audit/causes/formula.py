"""An op's own formula, run with a slip in it.

Every sum that a formula takes passes through here, so terms can be dropped from any op's.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from ggnb._backends.reference import NumPy, evaluate
from ggnb._core import TYPES, Array, ElementType, Tensor, blocks
from ggnb._diagnose.isolate import Isolated
from ggnb.ops._namespace import Packed


class Over(StrEnum):
    """What a formula does with some terms, in a message's words."""

    DOT = "each dot product"
    WEIGHTED = "each weighted sum"
    SUM = "each row's sum"
    MEAN = "each row's mean"
    MAXIMUM = "each row's maximum"


class Sum(NamedTuple):
    what: Over
    length: int
    line: Hashable = None  # tells a formula's sums apart


@dataclass(frozen=True)
class Slips:
    counts: Mapping[Sum, Array] = field(default_factory=dict)  # how often each term is taken
    overruns: Mapping[Sum, int] = field(default_factory=dict)  # terms taken from the next row
    decode: Callable[[Packed], Array] | None = None  # of quantised blocks
    minima: float = 1  # how often the term of q8_1's block sums is taken
    quantise: Callable[[Array, ElementType], Array] | None = None  # rounds the activations
    divisors: Mapping[Sum, float] = field(default_factory=dict)  # of a mean
    functions: Mapping[str, Callable[..., Array]] = field(default_factory=dict)  # for NumPy's
    no_maximum: bool = False  # every row's maximum is taken for 0
    float: Any = np.float64


def computed(node: Isolated, rounding: str, slips: Slips) -> Array:
    """The result as its type holds it, in f64."""
    tensor, xp = node.graph()[-1], _Slipping(rounding, slips)
    return _stored(tensor, np.asarray(evaluate(tensor, node.operands, xp)))


class Steps(NamedTuple):
    """What a formula does, in its order."""

    sums: list[Sum]  # of more than one term
    functions: list[str]


def steps_of(node: Isolated) -> Steps:
    xp = _Slipping("none", Slips())
    evaluate(node.graph()[-1], node.operands, xp)
    return Steps([found for found in xp.seen if found.length > 1], list(xp.called))


def _stored(tensor: Tensor, values: Array) -> Array:
    type, xp = tensor.layout.type, NumPy()
    if not type.integer and blocks.can_encode(type):
        values = xp.decode(xp.encode(values, type))
    return values.astype(np.float64)


class _Slipping(NumPy):
    def __init__(self, rounding: str, slips: Slips) -> None:
        super().__init__(rounding, slips.float)
        self.slips, self.plain = slips, NumPy(rounding, slips.float)
        self.seen: dict[Sum, None] = {}
        self.called: dict[str, None] = {}  # NumPy's functions
        methods = {name: functools.partialmethod(_reduced, name) for name in ("sum", "mean", "max")}
        self.array_type = type("Watched", (np.ndarray,), {**methods, "xp": self})

    def __getattr__(self, name: str) -> Any:
        self.called[name] = None
        member = self.slips.functions.get(name) or getattr(np, name)
        if not callable(member) or isinstance(member, type):
            return member
        return lambda *arguments, **options: self.watched(member(*arguments, **options))

    def watched(self, values: Any) -> Any:
        return values.view(self.array_type) if isinstance(values, np.ndarray) else values

    def meet(self, what: Over, length: int, line: Hashable = None) -> tuple[Array | None, int]:
        """The counts and the overrun of a sum."""
        found = Sum(what, length, line)
        self.seen[found] = None
        return self.slips.counts.get(found), self.slips.overruns.get(found, 0)

    def decode(self, packed: Packed) -> Any:
        packed = Packed(packed.type, np.asarray(packed.data))
        if self.slips.decode and packed.type.quantised:
            return self.watched(self.slips.decode(packed).astype(self.float))
        return self.watched(self.plain.decode(packed))

    def encode(self, values: Any, type: Any) -> Packed:
        return self.plain.encode(np.asarray(values), type)

    def round_to(self, values: Any, type: str) -> Any:
        return self.watched(self.plain.round_to(np.asarray(values), type))

    def matmul(self, a: Any, b: Any) -> Any:
        counts, _ = self.meet(Over.WEIGHTED, a.shape[-1])
        return (a if counts is None else a * counts) @ b

    def weigh(self, x: Any, weights: Packed) -> Any:
        x, weights = np.asarray(x), Packed(weights.type, np.asarray(weights.data))
        counts, overrun = self.meet(Over.DOT, x.shape[-1])
        block = TYPES[weights.type.dot].block
        if counts is not None and (counts == counts[::block].repeat(block)).all():
            x, counts = x * counts, None  # so that q8_1's block sums go with their blocks
        if self.slips.quantise and weights.type.quantised:
            coded = self.slips.quantise(x, TYPES[weights.type.dot])
            return self.watched(self.plain.project(coded, weights))
        product = self.plain.weigh(x, weights)
        if counts is None and not overrun and not self.slips.decode:
            return self.watched(product)
        rounded, right = self.plain.round_to(x, weights.type.dot), self.plain.decode(weights)
        if overrun:
            product = product + _following(rounded, overrun) @ _following(right, overrun).mT
        elif counts is None:
            of_block_sums = product - rounded @ right.mT
            product = (
                rounded @ np.asarray(self.decode(weights)).mT + self.slips.minima * of_block_sums
            )
        else:
            product = product + (rounded * (counts - 1)) @ right.mT
        return self.watched(product)


def _reduced(watched: Any, method: str, axis: Any = None, *more: Any, **options: Any) -> Any:
    xp, terms = watched.xp, np.asarray(watched)
    if axis is None and not more and not options:
        terms, axis = terms.reshape(-1), -1
    if axis not in (-1, terms.ndim - 1) or terms.dtype.kind != "f":
        return xp.watched(getattr(terms, method)(axis, *more, **options))
    frame, length = inspect.currentframe(), terms.shape[-1]
    line = (frame.f_back.f_code, frame.f_back.f_lineno) if frame and frame.f_back else None
    what = {"max": Over.MAXIMUM, "mean": Over.MEAN, "sum": Over.SUM}[method]
    counts, overrun = xp.meet(what, length, line)
    if overrun:
        terms = np.concatenate([terms, _following(terms, overrun)], -1)
    if method == "max":
        terms = terms if counts is None else np.where(counts == 0, -np.inf, terms)
        return xp.watched(terms.max(-1, *more, **options) * (not xp.slips.no_maximum))
    total = (terms if counts is None else terms * counts).sum(-1, *more, **options)
    divisor = xp.slips.divisors.get(Sum(what, length, line), length) if method == "mean" else 1
    return xp.watched(total / divisor)


def _following(rows: Array, count: int) -> Array:
    """For each row, the start of the next. What follows the last is not known, and so NaN."""
    starts = rows[..., :count].reshape(-1, count)
    following = np.concatenate([starts[1:], np.full((1, count), np.nan)])
    return following.reshape(*rows.shape[:-1], count)
