"""A converter that reorders heads does so in all of a layer's weights that have a part for each."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.compare.weights.judging import Judge, Pair

Shuffles = dict[tuple[int, ...], set[int]]  # orders of heads, each with the heads' sizes

_MOST_HEADS = 256


def shuffles_in(pairs: Iterable[Pair]) -> Shuffles:
    """How these weights have equal blocks of their rows, or columns, out of order."""
    found: Shuffles = {}
    for order in (pair.rows.order for pair in pairs if pair.form and pair.rows.permuted):
        size = math.gcd(len(order), *(np.flatnonzero(np.diff(order) != 1) + 1))
        if len(order) <= _MOST_HEADS * size:
            found.setdefault(tuple((order[::size] // size).tolist()), set()).add(size)
    return found


def orders_for(count: int, shuffles: Shuffles) -> Iterator[Array]:
    """The same for `count` rows: for all of them, or for the last, as V is in a fused QKV."""
    for heads, sizes in shuffles.items():
        whole = {count // len(heads)} if count % len(heads) == 0 else set()
        for size in sorted(size for size in whole | sizes if size * len(heads) <= count):
            start = count - size * len(heads)
            moved = np.add.outer(np.multiply(heads, size), np.arange(size)).reshape(-1)
            yield np.r_[np.arange(start), start + moved]


def reordered_alike(pair: Pair, shuffles: Shuffles, judge: Judge) -> Pair | None:
    """A small weight, whose rows are too short to trace, in an order that its neighbours have."""
    weight, rows = pair.weight, pair.rows
    count = next((n for n in weight.shape if n > 1), 1)
    if len(rows.sources) > 1 or judge.catalogue.size(rows.names[0]) != weight.tensor.layout.size:
        return None
    plain = replace(rows, origin=np.zeros(count, int), width=weight.tensor.layout.size // count)
    others = (replace(plain, row=order) for order in orders_for(count, shuffles))
    return next((p for rows in others if (p := judge.pair(weight, rows, "place")).form), None)
