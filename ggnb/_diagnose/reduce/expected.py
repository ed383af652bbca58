"""What a healthy ggml gives for a small graph: audit's recomputation, and its limits.

The reducer and the C++ program judge by these alike, so what one finds the other does.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggnb._analysis.topology import working
from ggnb._core import Array, Bytes, ElementType, Graph, Layout, Provenance, Strided, Tensor
from ggnb._core.encode import stored
from ggnb._core.tensor import buffers_used
from ggnb._diagnose.audit import limits, terms
from ggnb._diagnose.audit.arithmetic import Arithmetic, Setting, legitimate
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS
from ggnb.ops._sorting import TOP_K

_LARGE = 2**18  # elements in an operand, from which the native kernels recompute: they are faster
# Intermediate results are moved by their limits so often, and the largest effect counts twice.
_PROBES, _MARGIN, _SEED = 4, 2, 0
_NUDGE = 2.0**-20  # more than quantisers' own rounding errors
_OTHER_BUILDS = [
    Provenance(machine=machine, ggml_version=version)
    for machine in ("x86_64", "aarch64")
    for version in ("0.9", "1.0")
]


class Band(NamedTuple):
    """For each element of a result's buffer. An infinite tolerance lets anything pass."""

    values: Array
    tolerance: Array

    def excess(self, actual: Array) -> Array:
        """How many times its tolerance each element is off."""
        is_free = (actual == self.values) | np.isinf(self.tolerance)
        ratios = np.abs(actual - self.values) / self.tolerance
        return np.where(is_free, 0, np.nan_to_num(ratios, nan=math.inf, posinf=math.inf))


class Reading(NamedTuple):
    """The results in one arithmetic, or in any of several."""

    name: str
    bands: Mapping[Tensor, Band]

    def excess(self, actual: Mapping[Tensor, Array]) -> float:
        return max(float(band.excess(actual[n]).max(initial=0)) for n, band in self.bands.items())


def results_of(graph: Graph) -> list[Tensor]:
    """The nodes whose buffers are still there at the end, and that a fused kernel must write."""
    nodes, outputs = working(graph), {output.owner for output in graph.outputs}
    read = {owner for node in nodes for owner in buffers_used(node)}
    overwritten = {node.over for node in nodes}
    return [n for n in nodes if n not in overwritten and (n in outputs or n not in read)]


def numbers_in(node: Tensor, buffer: Bytes) -> Array:
    """A result's whole buffer, flat and in f64, as the C++ program reads it."""
    values = Strided(buffer, _whole(node)).numpy().astype(np.float64).ravel()
    return np.sort(values.reshape(-1, node.ne[0])).ravel() if is_unordered(node) else values


def is_unordered(node: Tensor) -> bool:
    return node.op == TOP_K.name


def _whole(node: Tensor) -> Layout:
    type = node.layout.type
    return Layout.dense(type, [node.capacity // type.size * type.block])


class Expected:
    """`build` and `device` say where the graph ran. Raises an Error if it cannot be computed."""

    def __init__(self, graph: Graph, build: Provenance, device: str | None) -> None:
        self.graph, self.results = graph, results_of(graph)
        self.nodes = working(graph)
        is_large = any(tensor.layout.size > _LARGE for tensor in graph)
        self._backend = "native" if is_large else "reference"
        self._settings = [Setting.of(build, replace(self.nodes[0], backend=device))]
        on_cpu = replace(self.nodes[0], backend="CPU")
        self._settings += [Setting.of(other, on_cpu) for other in _OTHER_BUILDS]
        self._readings: dict[tuple[str, ...], Reading] = {}
        self._choices = list(self._arithmetics())
        self.first = self._reading(self._choices[0][1])

    def anywhere(self) -> list[Reading]:
        """One reading, wide enough for every healthy build."""
        readings = [self._reading(chosen) for _, chosen in self._choices]
        bands = {}
        for node, (values, tolerance) in self.first.bands.items():
            for other in (reading.bands[node] for reading in readings):
                apart = np.where(other.values == values, 0, np.abs(other.values - values))
                reach = np.nan_to_num(apart, nan=math.inf, posinf=math.inf) + other.tolerance
                tolerance = np.maximum(tolerance, reach)
            bands[node] = Band(values, tolerance)
        return [Reading("any", bands)]

    def here(self) -> list[Reading]:
        """The distinct readings of this build's arithmetics, and of other builds' tight ones."""
        found: list[Reading] = []
        for is_own, chosen in self._choices:
            if is_own or all(arithmetic.tight for arithmetic in chosen):
                reading = self._reading(chosen)
                if not any(_covers(earlier, reading) for earlier in found):
                    found.append(reading)
        return found

    def _arithmetics(self) -> Iterator[tuple[bool, Sequence[Arithmetic]]]:
        """One for each node: their first, their second and so on, in each setting."""
        blank = {node: np.zeros(node.capacity, np.uint8) for node in self.nodes}
        alone = [self._isolated(node, blank) for node in self.nodes]
        for setting in dict.fromkeys(self._settings):
            each = [legitimate(node, setting) for node in alone]
            for level in range(max(map(len, each)) if all(each) else 0):
                chosen = [some[min(level, len(some) - 1)] for some in each]
                yield setting == self._settings[0], chosen

    def _isolated(self, node: Tensor, memory: Mapping[Tensor, Bytes]) -> Isolated:
        operands = (
            Strided(self._buffer(owner, memory), source.layout) if source and owner else None
            for source, owner in zip(node.src, node.reads, strict=True)
        )
        return Isolated(node.op, node.params, tuple(operands))

    def _buffer(self, owner: Tensor, memory: Mapping[Tensor, Bytes]) -> Bytes:
        return memory[owner] if owner in memory else self.graph.store.buffer(owner)

    def _reading(self, chosen: Sequence[Arithmetic]) -> Reading:
        if (key := tuple(map(repr, chosen))) not in self._readings:
            name = ", ".join(dict.fromkeys(arithmetic.name for arithmetic in chosen))
            self._readings[key] = Reading(name, self._bands(chosen))
        return self._readings[key]

    def _bands(self, chosen: Sequence[Arithmetic]) -> dict[Tensor, Band]:
        memory = self._computed(chosen, {})
        own = {
            node: self._limit(node, arithmetic, memory)
            for node, arithmetic in zip(self.nodes, chosen, strict=True)
        }
        bands = {n: Band(numbers_in(n, memory[n]), _spread(n, own[n])) for n in self.results}
        read = {owner for node in self.nodes for owner in buffers_used(node)}
        loose = [n for n in self.nodes if n in read and not n.layout.type.integer]
        slack = {node: np.zeros_like(band.values) for node, band in bands.items()}
        random = np.random.default_rng(_SEED)
        for _ in range(_PROBES if loose else 0):
            moves = {
                n: terms.finite(own[n]) * random.choice((-1.0, 1.0), own[n].shape) for n in loose
            }
            for way in (1, -1):
                moved = self._computed(chosen, {n: way * move for n, move in moves.items()})
                for node, old in slack.items():
                    change = np.abs(numbers_in(node, moved[node]) - bands[node].values)
                    np.fmax(old, _MARGIN * change, out=old)
        return {
            node: Band(values, np.where(np.isnan(values), math.inf, tolerance + slack[node]))
            for node, (values, tolerance) in bands.items()
        }

    def _computed(
        self, chosen: Sequence[Arithmetic], moves: Mapping[Tensor, Array]
    ) -> dict[Tensor, Bytes]:
        memory: dict[Tensor, Bytes] = {}
        for node, arithmetic in zip(self.nodes, chosen, strict=True):
            alone = arithmetic.prepare(self._isolated(node, memory))
            result = alone.compute(self._backend, arithmetic.rounding)
            if node in moves:
                result = stored(node.op, result.numpy() + moves[node], node.layout.type)
            old = self._buffer(node.over, memory) if node.over else None
            memory[node] = np.zeros(node.capacity, np.uint8) if old is None else old.copy()
            Strided(memory[node], node.layout).elements()[...] = result.elements()
        return memory

    def _limit(self, node: Tensor, arithmetic: Arithmetic, memory: Mapping[Tensor, Bytes]) -> Array:
        alone = arithmetic.prepare(self._isolated(node, memory))
        values = Strided(memory[node], node.layout).numpy()
        if node.op in traits.SELECTION:
            return _ties(node, alone, values)
        finite, type = terms.finite(values), node.layout.type
        case = limits.Case(alone, arithmetic, self._backend, type, finite, finite)
        limit: Array = np.maximum.reduce(np.broadcast_arrays(finite * 0, *limits.limits(case)))
        if not type.integer and len(self.nodes) > 1:  # it was rounded from other values than ours
            limit = limit + limits.last_place(type, np.abs(finite))
        elif type.quantised:
            limit = limit + _next_to_ties(alone, values, type)
        if unwritten := OPS[node.op].unwritten:
            limit.reshape(-1)[unwritten(node)] = math.inf
        return limit


def _spread(node: Tensor, limit: Array) -> Array:
    """The limits of a node's elements, at their places in its buffer. The rest must not change."""
    type, _, nb, offset = node.layout
    whole = np.zeros((node.capacity // type.size, type.block))
    steps = zip(node.layout.blocks[::-1], nb[::-1], strict=True)
    places = sum(np.ix_(*(np.arange(n) * step for n, step in steps)), offset) // type.size
    whole[places] = limit.reshape(*np.shape(places), type.block)
    return whole.ravel()


def _next_to_ties(alone: Isolated, values: Array, type: ElementType) -> Array:
    """Quantisers break ties differently: how far a result moves when one value moves a little."""
    if alone[0].layout.type.quantised:
        return np.zeros(values.shape) + limits.last_place(type, np.abs(values))
    source, moved = alone[0].numpy().astype(np.float32), np.zeros(values.shape)
    signs = np.random.default_rng(_SEED).choice((-1, 1), (_PROBES, *source.shape))
    for sign in (*signs, *-signs):
        nudged = alone.with_operands({0: (source * (1 + _NUDGE * sign)).astype(np.float32)})
        moved = np.fmax(moved, np.abs(nudged.compute().numpy() - values))
    return _MARGIN * moved


def _ties(node: Tensor, alone: Isolated, indices: Array) -> Array:
    """A selection is exact, except among equal values."""
    rows = alone[0].numpy().reshape(-1, alone[0].layout.ne[0])
    picks = indices.reshape(len(rows), -1)
    tied = np.empty(picks.shape, bool)
    for row, chosen, out in zip(rows, picks, tied, strict=True):
        _, inverse, counts = np.unique(row, return_inverse=True, return_counts=True)
        out[:] = (counts[inverse[chosen]] > 1) | np.isnan(row).any()
        out |= out.any() and is_unordered(node)
    return np.where(tied, math.inf, 0).reshape(indices.shape)


def _covers(wide: Reading, narrow: Reading) -> bool:
    """Whether it is the same but for a small part of its tolerance, which audit has to spare."""
    return all(
        wide.bands[node].excess(values).max(initial=0) <= 1 / 16
        and (tolerance <= wide.bands[node].tolerance * (1 + 1 / 16)).all()
        for node, (values, tolerance) in narrow.bands.items()
    )
