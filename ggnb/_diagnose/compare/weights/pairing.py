"""Pairs a graph's or a file's weights with the reference's: by values, then by name or place."""

import functools
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ggnb._analysis.layers import in_layer, layer_in
from ggnb._core import Array, Value
from ggnb._core.progress import progress
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.config.keys import folded_scales
from ggnb._diagnose.compare.numbers import rounded
from ggnb._diagnose.compare.weights import experts, heads
from ggnb._diagnose.compare.weights.deviations import Deviation
from ggnb._diagnose.compare.weights.forms import PLAIN, Form
from ggnb._diagnose.compare.weights.judging import Judge, Pair
from ggnb._diagnose.compare.weights.matrices import Matrices
from ggnb._diagnose.compare.weights.merging import merges
from ggnb._diagnose.compare.weights.names import bias_of, family, moved, named_partners
from ggnb._diagnose.compare.weights.rows import Catalogue, Rows, Source, is_matrix
from ggnb._diagnose.compare.weights.vectors import Vectors, held_in_place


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
        self.renumbered: list[Value] = []
        self.merges = merges(weights, catalogue)
        # A merged LoRA's matrices have no partners: they are judged with their weight.
        self.factors = {factor for merge in self.merges.values() for factor in merge.factors}
        self.weights = [w for w in weights if given.get(w.name, True) and w not in self.factors]
        others = list(catalogue.values.values())
        self.named = named_partners(self.weights, others) | dict(given)
        sides = [some[0].trace.metadata if some else {} for some in (weights, others)]
        self.folded = folded_scales(*sides)
        self.judge = Judge(catalogue, self.merges, self.folded)
        self._vectors = Vectors(self.judge)
        self._matrices = Matrices(self.judge, self._vectors, self.named, given)
        weighted = {bias_of(w.name): w for w in self.weights}
        owners = {
            w: owner for w in self.weights if (owner := biased.get(w) or weighted.get(w.name))
        }
        vectors = [w for w in self.weights if not is_matrix(w) or _is_stacked_bias(w, owners)]
        self._pair_matrices([weight for weight in self.weights if weight not in vectors])
        self._pair_vectors(vectors, owners)
        self._by_elimination()
        self._find_copies()
        self._find_strays()
        self._follow_heads()
        self._excuse_renumbered_experts()
        for weight in (weight for weight in self.pairs if weight.name in given):
            self.pairs[weight].by = "user"

    def expect(self, pair: Pair, form: Form) -> Deviation | None:
        """How a weight deviates, given that this form is the right one."""
        return self.judge.expect(pair, form)

    def usual_form(self, pair: Pair) -> Form:
        """The form that a weight has in most layers; in a tie, a customary one."""
        forms = [form for p in (pair, *self.siblings(pair)) if (form := p.form or p.held_form)]

        def support(form: Form) -> tuple[int, bool]:
            return sum(map(form.near, forms)), form.is_customary(self.folded)

        return max(dict.fromkeys(forms), key=support, default=PLAIN)

    def unpaired(self) -> list[Value]:
        return [weight for weight in self.weights if weight not in self.pairs]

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
        row: dict[str, Any] = {"index": weight.index, "evaluation": weight.trace.evaluation}
        row |= {"weight": weight.name, "type": weight.type, "reference": None}
        if (pair := self.pairs.get(weight)) is None:
            return row
        ways = {
            "fused": len(pair.rows.names) > 1,
            "split": sum(map(self.catalogue.size, pair.rows.names)) > weight.tensor.layout.size,
            "padded": bool((pair.rows.origin < 0).any()),
            "transposed": pair.rows.transposed,
            "rows permuted": pair.rows.permuted,
            "LoRA merged": pair.merge is not None,
            pair.needed.text("x"): pair.needed != PLAIN,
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

    def _pair_matrices(self, matrices: Sequence[Value]) -> None:
        peers: dict[str, Pair] = {}
        for weight in progress(matrices, "pairing weights"):
            if pair := self._matrices.pair(weight, peers.get(family(weight.name))):
                self.pairs[weight] = peers[family(weight.name)] = pair
        self._correct(matrices)

    def _pair_vectors(self, vectors: Sequence[Value], owners: Mapping[Value, Value]) -> None:
        claims = self._claims()
        gains = [weight for weight in vectors if weight not in owners]
        for some in (gains, vectors):  # a bias goes by its weight, so that must be put right first
            for weight in (w for w in some if some is gains or w in owners):
                free, named = weight.name not in self.given, self.named.get(weight.name)
                owner = self.pairs.get(owners[weight]) if free and weight in owners else None
                if pair := self._vectors.pair(weight, named, owner, claims if free else None):
                    self.pairs[weight] = pair
                    claims.update(pair.rows.names)
            self._correct(
                [
                    weight
                    for weight in some
                    if weight not in self.pairs or not self.pairs[weight].holds
                ]
            )

    def _find_copies(self) -> None:
        """Where two weights hold one tensor, and one of them has another that nothing holds."""
        held = Counter((p.rows.content, p.weight.tensor.layout.size) for p in self.pairs.values())
        spare = set(self.catalogue.values) - self._claims().keys()
        for weight, pair in list(self.pairs.items()):
            twice = held[pair.rows.content, weight.tensor.layout.size] > 1
            if twice and not pair.deviation and weight.name not in self.given:
                own = in_layer(pair.rows.names[0], layer_in(weight.name) or 0)
                name = next((n for n in (self.named.get(weight.name), own) if n in spare), None)
                if name and (rows := self._as_named(weight, name, None)):
                    self._put_right(pair, rows)

    def _find_strays(self) -> None:
        """Where both sides number their layers alike, a weight must come from its own."""
        steps = {
            weight: own - theirs
            for weight, pair in self.pairs.items()
            if (own := layer_in(weight.name)) is not None
            and (theirs := layer_in(pair.rows.names[0])) is not None
        }
        strays = [weight for weight, step in steps.items() if step]
        for weight in strays if 2 * len(strays) < len(steps) else ():
            pair = self.pairs[weight]
            rows = pair.rows.renamed(moved(name, steps[weight]) for name, _ in pair.rows.sources)
            if pair.form and weight.name not in self.given and self.catalogue.holds(rows):
                self._put_right(pair, rows)

    def _put_right(self, pair: Pair, rows: Rows) -> None:
        right = self.pairs[pair.weight] = self.judge.pair(pair.weight, rows, "place")
        if not right.form:
            held_in_place(right, pair)

    def _follow_heads(self) -> None:
        by_layer: dict[int | None, list[Pair]] = {}
        for weight, pair in self.pairs.items():
            by_layer.setdefault(layer_in(weight.name), []).append(pair)
        for pairs in by_layer.values():
            small = (p for p in pairs if p.weight.tensor.layout.size <= tol.SMALL_WEIGHT)
            for pair in [p for p in small if not p.form and not p.holds and not p.follows_weight]:
                found = heads.reordered_alike(pair, heads.shuffles_in(pairs), self.judge)
                self.pairs[pair.weight] = found or pair

    def _excuse_renumbered_experts(self) -> None:
        """Experts may stand in any order, if their router and all their weights have the same."""
        by_layer: dict[int | None, list[Pair]] = {}
        for weight in (weight for weight in self.pairs if experts.count_of(weight)):
            by_layer.setdefault(layer_in(weight.name), []).append(self.pairs[weight])
        for layer, pairs in by_layer.items():
            (order, *others) = {pair.deviation.order if pair.deviation else () for pair in pairs}
            routed = any(len(pair.weight.shape) == 2 for pair in pairs)
            lost = any(layer_in(w.name) == layer and experts.count_of(w) for w in self.unpaired())
            if order and len(set(order)) == len(order) and routed and not others and not lost:
                for pair in pairs:
                    pair.deviation, pair.form = None, PLAIN
                    self.renumbered.append(pair.weight)

    def _correct(self, weights: Sequence[Value]) -> None:
        """Find what a weight should hold where its values are no guide, or lead elsewhere."""
        votes: dict[str, dict[Any, list[Pair]]] = {}
        for weight in weights:
            if (pair := self.pairs.get(weight)) and (layer := layer_in(weight.name)) is not None:
                shape = *(moved(name, -layer) for name in pair.rows.names), pair.rows.content[1]
                votes.setdefault(family(weight.name), {}).setdefault(shape, []).append(pair)
        holders = {(pair.holds or pair.rows).names: pair for pair in self.pairs.values()}
        found = dict(self.pairs)
        for weight in weights:
            pair, named = found.get(weight), self.named.get(weight.name)
            peers = max(votes.get(family(weight.name), {}).values(), key=len, default=[])
            rows = self._matrices.by_analogy(weight, peers[0]) if peers else None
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
            if rows is None or (pair and pair.rows.content == rows.content):
                continue
            if pair and len(peers) in (1, 2) and rows.names != (named,):
                continue
            right = self.pairs[weight] = self.judge.pair(weight, rows, "place" if peers else "name")
            if pair and pair.form and not right.form:
                held_in_place(right, pair)

    def _as_named(self, weight: Value, name: str, holder: Pair | None) -> Rows | None:
        size, width = weight.tensor.layout.size, weight.ne[0]
        if self.catalogue.size(name) != size:
            return None
        if holder and holder.weight.shape == weight.shape:
            return holder.holds or holder.rows
        source = next(self.catalogue.orientations(name, size, width), Source(name))
        return Rows.whole(source, size // width, width)

    def _by_elimination(self) -> None:
        """Pair what is left, where a shape occurs once on each side: in a layer, or at all."""
        for layer_of in (layer_in, lambda _: None):
            mine: dict[Hashable, list[Value]] = {}
            theirs: dict[Hashable, list[str]] = {}
            for weight in self.unpaired():
                mine.setdefault((layer_of(weight.name), _extent(weight)), []).append(weight)
            for name in self.unused():
                extent = _extent(self.catalogue.values[name])
                theirs.setdefault((layer_of(name), extent), []).append(name)
            for place, (weight, *others) in mine.items():
                names = theirs.get(place, [])
                rows = self._as_named(weight, names[0], None) if len(names) == 1 else None
                if rows and not others:
                    self.pairs[weight] = self.judge.pair(weight, rows, "shape")


def _is_stacked_bias(weight: Value, owners: Mapping[Value, Value]) -> bool:
    return weight in owners and owners[weight].shape[:-1] == weight.shape


def _extent(weight: Value) -> tuple[int, ...]:
    return tuple(sorted(n for n in weight.shape if n > 1))
