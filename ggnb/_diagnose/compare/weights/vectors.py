"""Finds the partner of a weight that has no rows to go by, from its values one by one."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ggnb._analysis.measures import nmse
from ggnb._core import Array, Value
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.weights.deviations import swap
from ggnb._diagnose.compare.weights.fit import is_related
from ggnb._diagnose.compare.weights.judging import Judge, Pair
from ggnb._diagnose.compare.weights.names import bias_of
from ggnb._diagnose.compare.weights.rows import SKETCH, Rows, Source, is_matrix

Option = tuple[Rows, str]  # with how it was found


class Vectors:
    def __init__(self, judge: Judge) -> None:
        self.judge, self.catalogue = judge, judge.catalogue
        self._head = functools.cache(self._first_values)
        self._by_size: dict[int, list[str]] = {}
        for name in self.catalogue.values:
            self._by_size.setdefault(self.catalogue.size(name), []).append(name)

    def pair(
        self, weight: Value, named: str | None, owner: Pair | None, claims: Counter[str] | None
    ) -> Pair | None:
        """Equal vectors, such as fresh norms, go by place, name and then order.

        owner: the weight whose bias it is.
        claims: how often each of the reference's weights is taken; None to look no further.
        """
        values, size = values_of(weight).reshape(-1), weight.tensor.layout.size
        placed = self._bias_rows(owner, size) if owner else None
        options: list[Option] = [(placed, "place")] if placed else []
        if named and self.catalogue.size(named) == size:
            options.append((Rows.whole(Source(named), 1, size), "name"))
        preferred = options[:1]
        names = [] if claims is None else sorted(self._vectors(size), key=claims.__getitem__)
        reach = tol.SAME_ELEMENT * abs(values[0]) + tol.ZERO_ELEMENT
        near = (name for name in names if abs(self._head(name)[0] - values[0]) <= reach)
        options += [(Rows.whole(Source(name), 1, size), "values") for name in near]

        def fits(option: Option) -> bool:
            error = nmse(values, self.catalogue.gather(option[0]))
            return error <= tol.WEIGHT_MARGIN * self.judge.noise(weight, option[0].names)

        if fitting := next(filter(fits, options[:1] if placed else options), None):
            return self.judge.pair(weight, *fitting)
        pair = self.judge.pair(weight, *preferred[0]) if preferred else None
        if pair and pair.form:
            return pair
        other = self.related(weight, [n for n in names if not pair or n not in pair.rows.names])
        return held_in_place(pair, other) if pair and other and placed else other or pair

    def related(self, weight: Value, names: Iterable[str] | None = None) -> Pair | None:
        """With a tensor of which it holds a function, or a multiple."""
        size = weight.tensor.layout.size
        if size > tol.SMALL_WEIGHT:
            return None
        head, width = values_of(weight).reshape(-1)[:SKETCH], weight.ne[0]
        for name in self._by_size.get(size, ()) if names is None else names:
            if is_related(head, self._head(name), self.judge.noise(weight, [name])):
                width = width if is_matrix(weight) else size
                pair = self.judge.pair(
                    weight, Rows.whole(Source(name), size // width, width), "values"
                )
                if pair.form and (
                    pair.form.function or not is_matrix(weight) or self._lies_alike(weight, name)
                ):
                    return pair
        return None

    def _lies_alike(self, weight: Value, name: str) -> bool:
        """Not if the reference's values are only in the same order, and stand for the transpose."""
        return self.catalogue.values[name].shape[-2:] != weight.shape[:-3:-1]

    def _vectors(self, size: int) -> list[str]:
        return [n for n in self._by_size.get(size, ()) if not is_matrix(self.catalogue.values[n])]

    def _first_values(self, name: str) -> Array:
        return values_of(self.catalogue.values[name]).reshape(-1)[:SKETCH].copy()

    def _bias_rows(self, owner: Pair, size: int) -> Rows | None:
        """A bias is fused, split and permuted along with its weight."""
        sources = tuple(Source(bias_of(source.name)) for source in owner.rows.sources)
        rows = replace(owner.rows, sources=sources, width=1)
        if len(rows.row) != size or rows.turned:
            rows = Rows.whole(sources[0], 1, size)
            return rows if sources[0].name in self._vectors(size) else None
        return rows if self.catalogue.holds(rows) else None


def held_in_place(right: Pair, held: Pair) -> Pair:
    """`right`, of a weight that turns out to hold what `held` pairs it with."""
    right.deviation = swap(right.called, right.rows, held.partner, held.rows)
    right.form, right.holds, right.held_form = None, held.rows, held.form
    return right
