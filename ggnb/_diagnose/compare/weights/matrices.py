"""Finds the partner of a weight by its rows, or failing that by its columns."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ggnb._analysis.layers import layer_in
from ggnb._core import Array, Value
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.weights import experts
from ggnb._diagnose.compare.weights.deviations import TRANSPOSED
from ggnb._diagnose.compare.weights.judging import Judge, Pair
from ggnb._diagnose.compare.weights.names import moved
from ggnb._diagnose.compare.weights.rows import Rows, Source
from ggnb._diagnose.compare.weights.tracing import trace_rows
from ggnb._diagnose.compare.weights.vectors import Vectors

_NARROW = 8  # shorter rows, such as a convolution's, do not tell where they came from
_EXPERTS_TRACED = 4  # at most; the others lie alike


class Matrices:
    """named: each weight's partner by name. given: the weights that may have no other."""

    def __init__(
        self,
        judge: Judge,
        vectors: Vectors,
        named: Mapping[str, str | None],
        given: Collection[str],
    ) -> None:
        self.judge, self.catalogue, self.merges = judge, judge.catalogue, judge.merges
        self._vectors, self.named, self.given = vectors, named, given

    def pair(self, weight: Value, peer: Pair | None) -> Pair | None:
        """peer: the same weight in an earlier layer, whose rows may have been hard to trace."""
        hard = peer and (peer.rows.turned or experts.count_of(weight))
        rows = self.by_analogy(weight, peer) if hard and peer else None
        if rows and _is_explained(pair := self.judge.pair(weight, rows, "values")):
            return pair
        fruitless = self.catalogue.fruitless
        traced = self._by_merged_rows(weight) if weight in self.merges else self._as_it_is(weight)
        if (traced and _is_explained(traced)) or weight.name in self.given:
            return traced
        spent = self.catalogue.fruitless
        found = self._vectors.related(weight) or self._turned(weight) or self._untransposed(weight)
        self.catalogue.fruitless = fruitless if found else spent  # the weight counts once at most
        return found or traced

    def _as_it_is(self, weight: Value) -> Pair | None:
        if (found := self._traced(weight, values_of(weight))) is None:
            return None
        whole = found[0].width == weight.tensor.layout.size
        if whole and found[0].transposed and self._has_shape(weight, found[0].names[0]):
            return self.judge.pair(
                weight, Rows.whole(Source(found[0].names[0]), 1, found[0].width), "values"
            )
        return self.judge.pair(weight, found[0], "values", found[1])

    def _has_shape(self, weight: Value, name: str) -> bool:
        """Whether they are oblong alike, so that a transpose would not fit."""
        mine, theirs = (
            [n for n in v.shape if n > 1] for v in (weight, self.catalogue.values[name])
        )
        return mine == theirs and mine[-1] != mine[-2]

    def _untransposed(self, weight: Value) -> Pair | None:
        """By the rows that it had before it was transposed, and given its old shape again."""
        array = np.squeeze(values_of(weight))
        *stack, rows, columns = array.shape
        for way in (array.reshape(*stack, columns, rows).mT, array.mT.reshape(array.shape)):
            if found := self._traced(weight, way):
                pair = self.judge.pair(weight, found[0], "values")
                if pair.deviation and pair.deviation.detail == TRANSPOSED:
                    return pair
        return None

    def _by_merged_rows(self, weight: Value) -> Pair | None:
        merge = self.merges[weight]
        found = next(filter(None, (self._traced(weight, v) for v in merge.guesses())), None)
        if found is None:
            return None
        pair = self.judge.pair(weight, found[0], "values")
        fitted = [scale.ratio for scale in pair.scales]
        # A poor guess at the scale may have misplaced some rows.
        if pair.deviation and (found := self._traced(weight, merge.merged(fitted))):
            return self.judge.pair(weight, found[0], "values")
        return pair

    def _traced(self, weight: Value, values: Array) -> tuple[Rows, Array | None] | None:
        """The rows, and their sums if those are known. Experts are given in their right order."""
        if not (count := experts.count_of(weight)):
            return self._search(weight, values)
        parts = values.reshape(count, -1, values.shape[-1])
        some = (self._search(weight, part) for part in parts[:_EXPERTS_TRACED])
        rows = experts.stacked((found[0] for found in some if found), count, self.catalogue)
        return None if rows is None else (rows, None)

    def _search(self, weight: Value, values: Array) -> tuple[Rows, Array] | None:
        array = np.atleast_2d(np.squeeze(values))
        matrix = array.reshape(-1, array.shape[-1] if array.shape[-1] >= _NARROW else array.size)
        hints = list(filter(None, [self.named.get(weight.name)]))
        only = weight.name in self.given
        return trace_rows(matrix, self.judge.noise(weight, hints), self.catalogue, hints, only)

    def _turned(self, weight: Value) -> Pair | None:
        """By its columns: they were reordered, or each head's part was transposed."""
        layer, array = layer_in(weight.name), np.squeeze(values_of(weight)).mT
        sizes = {n: self.catalogue.size(n) for n in self.catalogue.values if layer_in(n) == layer}
        hints = [name for name, size in sizes.items() if size >= array.size]
        if layer is None or array.shape[-1] < _NARROW or not hints or experts.count_of(weight):
            return None
        matrix, noise = array.reshape(-1, array.shape[-1]), self.judge.noise(weight, hints)
        if (found := trace_rows(matrix, noise, self.catalogue, hints, only=True)) is None:
            return None
        rows = replace(found[0], turned=array.shape[-2])
        pair = self.judge.pair(weight, rows, "values")
        return pair if pair.form else None

    def by_analogy(self, weight: Value, peer: Pair) -> Rows | None:
        step = (layer_in(weight.name) or 0) - (layer_in(peer.weight.name) or 0)
        rows = peer.rows.renamed(moved(source.name, step) for source in peer.rows.sources)
        return rows if weight.shape == peer.weight.shape and self.catalogue.holds(rows) else None


def _is_explained(pair: Pair) -> bool:
    """Whether the weight holds its partner's values, in whatever form and order."""
    return bool(pair.form or (pair.deviation and pair.deviation.order))
