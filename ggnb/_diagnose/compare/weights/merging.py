"""A weight and its LoRAs, against a reference that has them merged: W + Σ s·B·A."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggnb._analysis import lora
from ggnb._analysis.measures import nmse
from ggnb._core import Array, Value
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.weights.rows import Catalogue, rounding_noise
from ggnb.ops import _traits as traits

Ratios = float | Sequence[float]  # to the scales in use: one for all adapters, or one for each

_ELEMENTS_FITTED = 2**20  # at most
_LIKELY = (1.0, 0.0, 1 / 4, 4.0, 1 / 16, 16.0)  # ratios


class Scale(NamedTuple):
    """By what an adapter's scale must be multiplied for a weight to agree with the reference."""

    weight: Value
    adapter: lora.Adapter
    ratio: float
    chance: float  # its standard deviation, which shrinks when many weights are taken together
    bias: float  # how far off it may be besides, in all of them alike

    @property
    def slack(self) -> float:
        return tol.SIGMAS * self.chance + self.bias


@dataclass(eq=False)
class Merge:
    weight: Value
    use: lora.Adapted

    @property
    def factors(self) -> list[Value]:
        """Each adapter's A and B."""
        trace = self.weight.trace
        return [trace[leaf] for adapter in self.use.adapters for leaf in (adapter.a, adapter.b)]

    @functools.cached_property
    def adapters(self) -> list[lora.Adapter]:
        """One that is applied several times comes once, with the sum of its scales."""
        found: dict[tuple[bytes, ...], lora.Adapter] = {}
        for adapter in self.use.adapters:
            factors = (self.weight.trace[leaf] for leaf in (adapter.a, adapter.b))
            key = tuple(values_of(factor).tobytes() for factor in factors)
            if first := found.get(key):
                found[key] = first._replace(
                    scale=first.scale + adapter.scale, times=first.times + 1
                )
            else:
                found[key] = adapter
        return list(found.values())

    @property
    def finite(self) -> bool:
        return all(np.isfinite(values_of(factor)).all() for factor in self.factors)

    def merged(self, ratios: Ratios) -> Array:
        return (values_of(self.weight) + self._change(ratios)).astype(np.float32)

    def flat(self) -> Array:
        """The one weight that does what this one and its adapters do, as a replay takes it."""
        return self.merged(1.0).reshape(-1)

    def guesses(self) -> Iterator[Array]:
        """Values that may be near enough to the reference's for their rows to be traced."""
        return (self.merged(ratio) for ratio in _LIKELY)

    def unmerged(self, reference: Array, ratios: Ratios = 1.0) -> Array:
        """What the weight must hold for the sum to be `reference`, in f64."""
        return reference - self._change(ratios).reshape(reference.shape)

    def fit(self, reference: Array) -> tuple[list[Scale], float]:
        """The scales by least squares, and the noise that merging adds to the weight's own."""
        step = 1 + reference.size // _ELEMENTS_FITTED

        def some(array: Array) -> Array:
            return array.reshape(reference.shape)[::step].reshape(-1).astype(float)

        base, merged = some(values_of(self.weight)), some(reference)
        # The weight is among the terms, since a quantiser may shrink it.
        terms = np.stack([*(some(self._term(adapter)) for adapter in self.adapters), base])
        scales = [Scale(self.weight, adapter, 1.0, math.inf, 0.0) for adapter in self.adapters]
        if not np.isfinite(terms).all() or not np.isfinite(merged).all() or not base.any():
            return scales, 0.0
        solver = np.linalg.pinv(terms @ terms.T) @ terms
        ratios = 1 + solver @ (merged - terms.sum(axis=0))
        chances = np.linalg.norm(solver * (merged - ratios @ terms), axis=1)
        rounding = rounding_noise(merged) * float(merged @ merged)
        noise = rounding + tol.COMPUTED * float(merged @ merged)
        for place, adapter in enumerate(self.adapters):
            if energy := float(terms[place] @ terms[place]):
                ratio, chance = float(ratios[place]), max(float(chances[place]), tol.F32_STEP)
                stored = sum(tol.type_noise(leaf.layout.type) for leaf in (adapter.a, adapter.b))
                noise += stored * energy * ratio**2
                swallowed = min(1.0, tol.SWALLOWED * rounding / energy)
                bias = swallowed + abs(ratio) * math.sqrt(stored) + tol.EXACT_FIT
                scales[place] = Scale(self.weight, adapter, ratio, chance, bias)
        return scales, noise / float(base @ base) + rounding_noise(base)

    def _change(self, ratios: Ratios) -> Array:
        each = np.broadcast_to(ratios, len(self.adapters))
        total = np.zeros(self.weight.shape)
        for ratio, adapter in zip(each, self.adapters, strict=True):
            total += ratio * self._term(adapter)
        return total

    def _term(self, adapter: lora.Adapter) -> Array:
        """s·B·A, in the weight's shape."""
        trace, leaves = self.weight.trace, (adapter.a, adapter.b)
        a, b = (values_of(trace[leaf]).reshape(leaf.ne[::-1]).astype(float) for leaf in leaves)
        b *= adapter.scale
        product: Array = a @ b.mT if self.use.base.op in traits.LOOKUP else b @ a
        return product.reshape(self.weight.shape)


def merges(weights: Sequence[Value], catalogue: Catalogue) -> dict[Value, Merge]:
    """The weights whose adapters the reference does not hold apart, as weights of their own."""
    found: dict[Value, Merge] = {}
    known = set(weights)
    for trace in {id(weight.trace): weight.trace for weight in weights}.values():
        for use in lora.adapted(trace.graph).values():
            merge = Merge(trace[use.weight], use)
            complete = known.issuperset([merge.weight, *merge.factors])
            if complete and not _is_held(merge.factors[0], catalogue):
                found.setdefault(merge.weight, merge)
    return found


def _is_held(factor: Value, catalogue: Catalogue) -> bool:
    """Whether the reference has a tensor of that name, or with those values."""
    if factor.name in catalogue.values:
        return True
    mine = np.squeeze(values_of(factor))
    for other in catalogue.values.values():
        if other.tensor.layout.size == mine.size:
            theirs = np.squeeze(values_of(other))
            ways = [way for way in (theirs, theirs.T) if way.shape == mine.shape]
            if any(nmse(mine, way) < tol.UNRELATED for way in ways):
                return True
    return False
