"""Pairs a graph's or a file's weights with the reference's: by values, then by name or place."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ggnb._analysis.layers import in_layer, layer_in
from ggnb._analysis.measures import nmse
from ggnb._core import Array, Value
from ggnb._core.progress import progress
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.numbers import rounded
from ggnb._diagnose.compare.weights.judging import Deviation, Fit, Pair, deviation, low_rank
from ggnb._diagnose.compare.weights.low_rank import CORNER
from ggnb._diagnose.compare.weights.merging import Scale, merges
from ggnb._diagnose.compare.weights.names import bias_of, family, named_partners
from ggnb._diagnose.compare.weights.rows import Catalogue, Rows, Source, row_sums
from ggnb._diagnose.compare.weights.tracing import trace_rows
from ggnb._diagnose.kinds import CompareKind as Kind

_NARROW = 8  # shorter rows, such as a convolution's, do not tell where they came from


class Pairing:
    """`pairs` by weight. `weights` come in the order of their use, as do the catalogue's.

    given: the user's choices; None leaves a weight unpaired.
    biased: for a bias, the weight whose product it is added to.
    optional: reference tensors, such as buffers, that are paired only if their values match.
    """

    def __init__(
        self,
        weights: Sequence[Value],
        catalogue: Catalogue,
        given: Mapping[str, str | None],
        biased: Mapping[Value, Value],
        optional: Collection[str] = (),
    ) -> None:
        self.catalogue, self.given, self._optional = catalogue, given, set(optional)
        self.pairs: dict[Value, Pair] = {}
        self.merges = merges(weights, catalogue)
        # A merged LoRA's matrices have no partners: they are judged with their weight.
        self.factors = {factor for merge in self.merges.values() for factor in merge.factors}
        self.weights = [w for w in weights if given.get(w.name, True) and w not in self.factors]
        self.named = named_partners(self.weights, list(catalogue.values.values())) | dict(given)
        matrices = [weight for weight in self.weights if _is_matrix(weight)]
        vectors = [weight for weight in self.weights if not _is_matrix(weight)]
        for weight in progress(matrices, "pairing weights"):
            self._by_rows(weight)
        self._correct(matrices)
        weighted = {bias_of(w.name): w for w in self.weights}
        owners = {v: biased.get(v) or weighted.get(v.name) for v in vectors}
        claims = self._claims()
        for weight in sorted(vectors, key=lambda vector: owners[vector] is not None):
            owner = owners[weight]
            self._by_elements(weight, self.pairs.get(owner) if owner else None, claims)
        self._correct(vectors)
        self._by_elimination()

    def unused(self) -> list[str]:
        """The reference's weights that should have a partner, and have none."""
        claims = self._claims()
        return [n for n in self.catalogue.values if n not in claims and n not in self._optional]

    def usual_order(self, pair: Pair) -> Array | None:
        """The order of rows that most of the other layers have, if this one has another."""
        own = pair.rows.order
        orders = [p.rows.order for p in self.siblings(pair) if len(p.rows.row) == len(own)]
        others = [order for order in orders if not np.array_equal(order, own)]
        alike = [order for order in others if np.array_equal(order, others[len(others) // 2])]
        return alike[0] if len(alike) > len(orders) / 2 else None

    def worst_first(self) -> list[Pair]:
        return sorted(self.pairs.values(), key=lambda pair: -pair.fit.error)

    def describe(self, weight: Value) -> dict[str, Any]:
        """A row for the table of weights."""
        row = {"index": weight.index, "weight": weight.name, "type": weight.type, "reference": None}
        if (pair := self.pairs.get(weight)) is None:
            return row
        ways = {
            "fused": len(pair.rows.names) > 1,
            "split": sum(map(self.catalogue.size, pair.rows.names)) > weight.tensor.layout.size,
            "padded": bool((pair.rows.origin < 0).any()),
            "transposed": pair.rows.transposed,
            "rows permuted": pair.rows.permuted,
            "LoRA merged": pair.merge is not None,
        }
        return row | {
            "reference": pair.partner,
            "paired by": pair.by,
            "arrangement": ", ".join(way for way, holds in ways.items() if holds),
            "nmse": rounded(pair.fit.error),
            "slope": round(pair.fit.slope, 3),
        }

    def siblings(self, pair: Pair) -> list[Pair]:
        """The same weight in the other layers."""
        return [p for p in self._families[family(pair.weight.name)] if p is not pair]

    @functools.cached_property
    def _families(self) -> dict[str, list[Pair]]:
        families: dict[str, list[Pair]] = {}
        for weight, pair in self.pairs.items():
            families.setdefault(family(weight.name), []).append(pair)
        return families

    def _claims(self) -> Counter[str]:
        return Counter(name for pair in self.pairs.values() for name in pair.rows.names)

    def _noise(self, weight: Value, names: Sequence[str]) -> float:
        theirs = (self.catalogue.values[name].tensor.layout.type for name in names)
        own = tol.type_noise(weight.tensor.layout.type)
        return own + max(map(tol.type_noise, theirs), default=0.0)

    def _judged(self, weight: Value, rows: Rows, by: str, sums: Array | None = None) -> Pair:
        merge, scales, noise = self.merges.get(weight), list[Scale](), 0.0
        if merge:
            scales, noise = merge.fit(self.catalogue.gather(rows))

        def sides() -> tuple[Array, Array]:
            right = self.catalogue.gather(rows)
            if merge:
                right = merge.unmerged(right, [scale.ratio for scale in scales])
            return values_of(weight).reshape(-1, rows.width), right

        sums = row_sums(*sides()) if sums is None else sums
        theirs = self.catalogue.values[rows.names[0]].tensor.layout.type
        lean = tol.type_lean(weight.tensor.layout.type) + tol.type_lean(theirs)
        lean += tol.NOISY_REFERENCE * tol.type_noise(theirs)
        fit = Fit.of(sums, rows.width, self._noise(weight, rows.names) + noise, lean)
        pair = Pair(weight, rows, "user" if weight.name in self.given else by, fit)
        pair.merge, pair.scales = merge, scales
        if merge and not merge.finite:
            text, fix = "has a LoRA that holds NaN or Inf", "Convert the adapter again."
            pair.deviation = Deviation(Kind.WEIGHT, text, fix, "LoRA not finite")
        elif not fit.healthy:
            pair.deviation = deviation(*sides(), fit, weight.type, pair.called)
        elif tol.SHORT_FLOAT < fit.noise < tol.EVEN_NOISE and _is_in_layer(weight, rows):
            corners = sides() if merge else self._first_rows(weight, rows)
            pair.deviation = low_rank(*corners, fit, pair.called)
        return pair

    def _first_rows(self, weight: Value, rows: Rows) -> tuple[Array, Array]:
        mine = np.asarray(weight[(0,) * (len(weight.shape) - 2) + (slice(CORNER),)], np.float32)
        first = replace(rows, origin=rows.origin[: len(mine)], row=rows.row[: len(mine)])
        return mine, self.catalogue.gather(first)

    def _by_rows(self, weight: Value) -> None:
        if (merge := self.merges.get(weight)) is None:
            if found := self._traced(weight, values_of(weight)):
                self.pairs[weight] = self._judged(weight, found[0], "values", found[1])
            return
        if found := next(filter(None, (self._traced(weight, v) for v in merge.guesses())), None):
            pair = self._judged(weight, found[0], "values")
            fitted = [scale.ratio for scale in pair.scales]
            # A poor guess at the scale may have misplaced some rows.
            if pair.deviation and (found := self._traced(weight, merge.merged(fitted))):
                pair = self._judged(weight, found[0], "values")
            self.pairs[weight] = pair

    def _traced(self, weight: Value, values: Array) -> tuple[Rows, Array] | None:
        array = np.squeeze(values)
        matrix = array.reshape(-1, array.shape[-1] if array.shape[-1] >= _NARROW else array.size)
        hints = list(filter(None, [self.named.get(weight.name)]))
        only = weight.name in self.given
        return trace_rows(matrix, self._noise(weight, hints), self.catalogue, hints, only)

    def _by_elements(self, weight: Value, owner: Pair | None, claims: Counter[str]) -> None:
        """Pair a vector. Equal ones, such as fresh norms, go by place, name and then order."""
        values, size = values_of(weight).reshape(-1), weight.tensor.layout.size
        named = self.named.get(weight.name)
        placed = self._bias_rows(owner, size) if owner and weight.name not in self.given else None
        names = [] if weight.name in self.given else self._vectors.get(size, [])
        options = [(placed, "place")] if placed else []
        if named and self.catalogue.size(named) == size:
            options.append((Rows.whole(Source(named), 1, size), "name"))
        preferred = options[0] if options else None

        def fits(option: tuple[Rows, str]) -> bool:
            error = nmse(values, self.catalogue.gather(option[0]))
            return error <= tol.WEIGHT_MARGIN * self._noise(weight, option[0].names)

        reach = tol.SAME_ELEMENT * abs(values[0]) + tol.ZERO_ELEMENT
        for name in sorted(names, key=lambda name: claims[name]):
            if not placed and abs(self._first[name] - values[0]) <= reach:
                options.append((Rows.whole(Source(name), 1, size), "values"))
        chosen = next(filter(fits, options[:1] if placed else options), preferred)
        if not chosen and (like := self._correlated(values, [n for n in names if not claims[n]])):
            chosen = Rows.whole(Source(like), 1, size), "values"
        if chosen:
            self.pairs[weight] = self._judged(weight, *chosen)
            claims.update(chosen[0].names)

    @functools.cached_property
    def _vectors(self) -> dict[int, list[str]]:
        by_size: dict[int, list[str]] = {}
        for name, value in self.catalogue.values.items():
            if not _is_matrix(value):
                by_size.setdefault(self.catalogue.size(name), []).append(name)
        return by_size

    @functools.cached_property
    def _first(self) -> dict[str, float]:
        names = (name for some in self._vectors.values() for name in some)
        return {name: float(values_of(self.catalogue.values[name]).flat[0]) for name in names}

    def _correlated(self, values: Array, names: list[str]) -> str | None:
        """The vector of which `values` are an exact linear function."""
        for name in names:
            other = values_of(self.catalogue.values[name]).reshape(-1)
            if values.size > 4 and abs(np.corrcoef(values, other)[0, 1]) > 1 - tol.EXACT_FIT:
                return name
        return None

    def _bias_rows(self, owner: Pair, size: int) -> Rows | None:
        """A bias is fused, split and permuted along with its weight."""
        names = [bias_of(source.name) for source in owner.rows.sources]
        sources = tuple(Source(name) for name in names)
        rows = replace(owner.rows, sources=sources, width=1)
        if len(rows.row) != size:
            rows = Rows.whole(sources[0], 1, size)
            return rows if names[0] in self._vectors.get(size, ()) else None
        return rows if self.catalogue.holds(rows) else None

    def _correct(self, weights: Sequence[Value]) -> None:
        """Find what a weight should hold where its values are no guide, or lead elsewhere."""
        votes: dict[str, dict[Any, list[Pair]]] = {}
        for weight in weights:
            if (pair := self.pairs.get(weight)) and (layer := layer_in(weight.name)) is not None:
                shape = *(_moved(name, -layer) for name in pair.rows.names), pair.rows.content[1]
                votes.setdefault(family(weight.name), {}).setdefault(shape, []).append(pair)
        holders = {pair.rows.names: pair for pair in self.pairs.values()}
        found = dict(self.pairs)
        for weight in weights:
            pair, named = found.get(weight), self.named.get(weight.name)
            peers = max(votes.get(family(weight.name), {}).values(), key=len, default=[])
            rows = self._by_analogy(weight, peers[0]) if peers else None
            if named and not (rows and rows.names == (named,)):
                holder = holders.get((named,))
                swapped = (
                    pair and holder and pair.rows.names == (self.named.get(holder.weight.name),)
                )
                if (
                    swapped
                    or named == weight.name
                    or weight.name in self.given
                    or not (pair or rows)
                ):
                    rows, peers = self._as_named(weight, named, holder) or rows, []
            if rows is None or (pair and (pair.rows.content == rows.content or len(peers) == 1)):
                continue
            if pair and len(peers) == 2 and rows.names != (named,):
                continue
            right = self.pairs[weight] = self._judged(weight, rows, "place" if peers else "name")
            if pair and right.deviation and not pair.deviation:
                right.deviation, right.holds = _swap(right, pair), pair.rows

    def _by_analogy(self, weight: Value, peer: Pair) -> Rows | None:
        step = (layer_in(weight.name) or 0) - (layer_in(peer.weight.name) or 0)
        rows = peer.rows.renamed(_moved(source.name, step) for source in peer.rows.sources)
        return rows if weight.shape == peer.weight.shape and self.catalogue.holds(rows) else None

    def _as_named(self, weight: Value, name: str, holder: Pair | None) -> Rows | None:
        size, width = weight.tensor.layout.size, weight.ne[0]
        if self.catalogue.size(name) != size:
            return None
        if holder and holder.weight.shape == weight.shape:
            return holder.rows
        source = next(self.catalogue.orientations(name, size, width), Source(name))
        return Rows.whole(source, size // width, width)

    def _by_elimination(self) -> None:
        """Pair what is left, where a shape occurs once on each side."""
        mine: dict[tuple[int, ...], list[Value]] = {}
        theirs: dict[tuple[int, ...], list[str]] = {}
        for weight in self.weights:
            if weight not in self.pairs:
                mine.setdefault(_extent(weight), []).append(weight)
        for name in self.unused():
            theirs.setdefault(_extent(self.catalogue.values[name]), []).append(name)
        for extent, (weight, *others) in mine.items():
            names = theirs.get(extent, [])
            if not others and len(names) == 1 and (rows := self._as_named(weight, names[0], None)):
                self.pairs[weight] = self._judged(weight, rows, "shape")


def _is_matrix(weight: Value) -> bool:
    return len(_extent(weight)) > 1


def _is_in_layer(weight: Value, rows: Rows) -> bool:
    """Whether it is a layer's matrix. Embeddings have many equal rows, which round alike."""
    return _is_matrix(weight) and rows.width == weight.ne[0] and layer_in(weight.name) is not None


def _extent(weight: Value) -> tuple[int, ...]:
    return tuple(sorted(n for n in weight.shape if n > 1))


def _moved(name: str, step: int) -> str:
    return in_layer(name, (layer_in(name) or 0) + step)


def _swap(right: Pair, held: Pair) -> Deviation:
    text = f"holds {held.partner} where {right.called} belongs"
    parts = held.rows.content[1], right.rows.content[1]
    if held.rows.names == right.rows.names:
        text = (
            f"holds the wrong part of {held.partner}: rows from {parts[0]} for rows from {parts[1]}"
        )
    detail = *map(family, held.rows.names), parts
    return Deviation(Kind.WEIGHT_SWAP, text, "Check the converter's name map.", detail)
