"""Pairs a graph's or a file's weights with the reference's: by values, then by name or place."""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._core.progress import progress
from ggnb._core.types import Array
from ggnb._core.value import Value
from ggnb._diagnose.compare.rows import Catalogue, Rows, Source, row_sums, trace_rows, values_of
from ggnb._diagnose.compare.weights import Deviation, Fit, deviation, type_lean, type_noise
from ggnb._diagnose.compare.wording import listed, rounded

_LAYER = re.compile(r"(?:^|(?<=\.))\d{1,9}(?=\.)")
_NUMBERED = re.compile(r"leaf_\d+")  # ggml's name for a tensor without one
_NARROW = 8  # shorter rows, such as a convolution's, do not tell where they came from


@dataclass
class Pair:
    weight: Value
    rows: Rows  # what it should hold
    by: str
    fit: Fit
    deviation: Deviation | None = None
    holds: Rows | None = None  # the other reference weight that it holds in place of its own

    @property
    def partner(self) -> str:
        return listed(self.rows.names)

    @property
    def called(self) -> str:
        """The partner as messages name it."""
        return "the reference's " * (self.partner == self.weight.name) + self.partner

    def describe(self, catalogue: Catalogue) -> dict[str, Any]:
        """A row for the table of weights."""
        rows = self.rows
        ways = {
            "fused": len(rows.names) > 1,
            "split": sum(map(catalogue.size, rows.names)) > self.weight.tensor.layout.size,
            "padded": bool((rows.origin < 0).any()),
            "transposed": any(source.transposed for source in rows.sources),
            "rows permuted": rows.permuted,
        }
        return {
            "index": self.weight.index,
            "weight": self.weight.name,
            "type": self.weight.type,
            "reference": self.partner,
            "paired by": self.by,
            "arrangement": ", ".join(way for way, holds in ways.items() if holds),
            "nmse": rounded(self.fit.error),
            "slope": round(self.fit.slope, 3),
        }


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
        *,
        given: Mapping[str, str | None],
        biased: Mapping[Value, Value],
        optional: Sequence[str] = (),
    ) -> None:
        self.catalogue, self.given = catalogue, given
        self.pairs: dict[Value, Pair] = {}
        self.weights = [weight for weight in weights if given.get(weight.name, True)]
        self.named = _named_partners(self.weights, catalogue) | dict(given)
        matrices = [weight for weight in self.weights if _is_matrix(weight)]
        vectors = [weight for weight in self.weights if not _is_matrix(weight)]
        for weight in progress(matrices, "pairing weights"):
            self._by_rows(weight)
        self._correct(matrices)
        weighted = {w.name.removesuffix("weight") + "bias": w for w in self.weights}
        owners = {v: biased.get(v) or weighted.get(v.name) for v in vectors}
        claims = self._claims()
        for weight in sorted(vectors, key=lambda vector: owners[vector] is not None):
            owner = owners[weight]
            self._by_elements(weight, self.pairs.get(owner) if owner else None, claims)
        self._correct(vectors)
        self._by_elimination(set(optional))

    def unused(self) -> list[str]:
        """The reference's weights that have no partner."""
        claims = self._claims()
        return [name for name in self.catalogue.values if name not in claims]

    def siblings(self, pair: Pair) -> list[Pair]:
        """The same weight in the other layers."""
        return [p for p in self._families[_family(pair.weight.name)] if p is not pair]

    @functools.cached_property
    def _families(self) -> dict[str, list[Pair]]:
        families: dict[str, list[Pair]] = {}
        for weight, pair in self.pairs.items():
            families.setdefault(_family(weight.name), []).append(pair)
        return families

    def _claims(self) -> Counter[str]:
        return Counter(name for pair in self.pairs.values() for name in pair.rows.names)

    def _noise(self, weight: Value, names: Sequence[str]) -> float:
        theirs = (type_noise(self.catalogue.values[name].tensor.layout.type) for name in names)
        return type_noise(weight.tensor.layout.type) + max(theirs, default=0.0)

    def _judged(self, weight: Value, rows: Rows, by: str, sums: Array | None = None) -> Pair:
        def sides() -> tuple[Array, Array]:
            return values_of(weight).reshape(-1, rows.width), self.catalogue.gather(rows)

        sums = row_sums(*sides()) if sums is None else sums
        theirs = self.catalogue.values[rows.names[0]].tensor.layout.type
        lean = type_lean(weight.tensor.layout.type) + type_lean(theirs) + type_noise(theirs) / 3
        fit = Fit.of(sums, rows.width, self._noise(weight, rows.names), lean)
        pair = Pair(weight, rows, "user" if weight.name in self.given else by, fit)
        if not fit.healthy:
            pair.deviation = deviation(*sides(), fit, weight.type, pair.called)
        return pair

    def _by_rows(self, weight: Value) -> None:
        array = np.squeeze(values_of(weight))
        matrix = array.reshape(-1, array.shape[-1] if array.shape[-1] >= _NARROW else array.size)
        hints = list(filter(None, [self.named.get(weight.name)]))
        only = weight.name in self.given
        if found := trace_rows(matrix, self._noise(weight, hints), self.catalogue, hints, only):
            self.pairs[weight] = self._judged(weight, found[0], "values", found[1])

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
            return error <= 8 * self._noise(weight, option[0].names)

        for name in sorted(names, key=lambda name: claims[name]) if not placed else ():
            if abs(self._first[name] - values[0]) <= 0.02 * abs(values[0]) + 1e-6:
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
        for name in names if values.size > 4 else ():
            other = values_of(self.catalogue.values[name]).reshape(-1)
            if abs(np.corrcoef(values, other)[0, 1]) > 1 - 1e-5:
                return name
        return None

    def _bias_rows(self, owner: Pair, size: int) -> Rows | None:
        """A bias is fused, split and permuted along with its weight."""
        names = [source.name.removesuffix("weight") + "bias" for source in owner.rows.sources]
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
            if (pair := self.pairs.get(weight)) and (layer := _layer(weight.name)) is not None:
                shape = *(_moved(name, -layer) for name in pair.rows.names), pair.rows.content[1]
                votes.setdefault(_family(weight.name), {}).setdefault(shape, []).append(pair)
        holders = {pair.rows.names: pair for pair in self.pairs.values()}
        found = dict(self.pairs)
        for weight in weights:
            pair, named = found.get(weight), self.named.get(weight.name)
            peers = max(votes.get(_family(weight.name), {}).values(), key=len, default=[])
            rows = self._by_analogy(weight, peers[0]) if peers else None
            if named and not (rows and rows.names == (named,)):
                holder = holders.get((named,))
                mutual = (
                    pair and holder and (self.named.get(holder.weight.name),) == pair.rows.names
                )
                if (
                    mutual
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
                text = f"holds {pair.partner} where {right.called} belongs"
                if pair.rows.names == rows.names:
                    parts = (f"rows from {some.row.min()}" for some in (pair.rows, rows))
                    text = f"holds the wrong part of {pair.partner}: {' for '.join(parts)}"
                right.deviation = Deviation("weight-swap", text, "Check the converter's name map.")
                right.holds = pair.rows

    def _by_analogy(self, weight: Value, peer: Pair) -> Rows | None:
        step = (_layer(weight.name) or 0) - (_layer(peer.weight.name) or 0)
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

    def _by_elimination(self, optional: set[str]) -> None:
        """Pair what is left, where a shape occurs once on each side."""
        mine: dict[tuple[int, ...], list[Value]] = {}
        theirs: dict[tuple[int, ...], list[str]] = {}
        for weight in self.weights:
            if weight not in self.pairs:
                mine.setdefault(_extent(weight), []).append(weight)
        for name in self.unused():
            if name not in optional:
                theirs.setdefault(_extent(self.catalogue.values[name]), []).append(name)
        for extent, (weight, *others) in mine.items():
            names = theirs.get(extent, [])
            if not others and len(names) == 1 and (rows := self._as_named(weight, names[0], None)):
                self.pairs[weight] = self._judged(weight, rows, "shape")


def _named_partners(weights: Sequence[Value], catalogue: Catalogue) -> dict[str, str | None]:
    """Partners of the same name, or of the name that gguf's tables give. Only ever a hint."""
    found: dict[str, str | None] = {
        w.name: w.name
        for w in weights
        if w.tensor.name and w.name in catalogue.values and not _NUMBERED.fullmatch(w.name)
    }
    mine = [weight.name for weight in weights if weight.name not in found]
    theirs = [name for name in catalogue.values if name not in found]
    if not mine or not theirs:
        return found
    metadata = {**_architecture(weights[0]), **_architecture(catalogue.values[theirs[0]])}
    translate = _name_map(metadata.get("name", "llama"))
    meanings: dict[str, list[str]] = {}
    for name in theirs:
        meanings.setdefault(translate(name), []).append(name)
    for name in mine:
        if len(options := meanings.get(translate(name), [])) == 1:
            found[name] = options[0]
    return found


def _architecture(weight: Value) -> dict[str, str]:
    name = weight.trace.metadata.get("general.architecture")
    return {"name": name} if isinstance(name, str) else {}


@functools.cache
def _name_map(architecture: str) -> Any:
    import gguf

    known = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(known.get(architecture, gguf.MODEL_ARCH.LLAMA), 1)

    def translate(name: str) -> str:
        layer = _layer(name) or 0
        first = _LAYER.sub("0", name, count=1)
        for spelling in (first, f"model.{first}", first.partition(".")[2]):
            if found := table.get_name(spelling, try_suffixes=(".weight", ".bias")):
                return _LAYER.sub(str(layer), found, count=1)
        return name

    return translate


def _is_matrix(weight: Value) -> bool:
    return len(_extent(weight)) > 1


def _extent(weight: Value) -> tuple[int, ...]:
    return tuple(sorted(n for n in weight.shape if n > 1))


def _layer(name: str) -> int | None:
    return int(found[0]) if (found := _LAYER.search(name)) else None


def _family(name: str) -> str:
    return _LAYER.sub("#", name, count=1)


def _moved(name: str, step: int) -> str:
    return _LAYER.sub(lambda found: str(int(found[0]) + step), name, count=1)
