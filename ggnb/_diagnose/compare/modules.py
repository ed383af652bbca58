"""A Trace from `gg.from_torch`, read as the calls of its modules."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._core import Array, Error, Provenance, Trace
from ggnb._core.provenance import is_a
from ggnb._core.spool import Spool
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.config.stated import entries
from ggnb._diagnose.compare.weights.generated import generated
from ggnb._diagnose.compare.weights.rows import Catalogue

Ends = tuple[str, str]  # the names of a call's input and output

_FEATURES = 32  # that are recomputed to recognise a product
_TAIL = 4  # the last values, by which activations are looked up


class Call(NamedTuple):
    module: str
    kind: str
    inputs: list[str]
    outputs: list[str]
    weights: list[str]
    innermost: bool


def _is_call(call: Mapping[str, Any]) -> bool:
    kinds = Call.__annotations__
    return call.keys() == kinds.keys() and all(is_a(call[key], kinds[key]) for key in kinds)


class Reference:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.provenance = trace, Provenance.of(trace.metadata)
        self._activations: dict[str, Array] = {}
        self._other: Mapping[str, Array] | None = None
        self.spool = Spool()  # for what is derived from the activations, and kept
        calls = self.provenance.calls
        if not calls or not all(map(_is_call, calls)):
            raise Error("compare: the reference's list of module calls is damaged.")
        self.calls = [Call(**call) for call in calls]
        self.whole = self.calls[-1]
        self.buffers = list(self.provenance.buffers or ())
        self.users: dict[str, list[Call]] = {}  # of each weight
        for call in self.calls:
            for name in call.weights:
                self.users.setdefault(name, []).append(call)
        weights = [value.name for value in trace if "weight" in value.tensor.flags]
        names = dict.fromkeys([*self.users, *weights])
        own = [trace[name] for name in names if trace[name].tensor.layout.size]
        made = [value for value in generated(trace.metadata) if value.name not in names]
        self.catalogue = Catalogue([*own, *made])
        self.optional = [*self.buffers, *(value.name for value in made)]  # a graph may lack these
        self.products = functools.cache(self._products)
        self.scalings = functools.cache(self._scalings)

    def __getitem__(self, name: str) -> Array:
        if name in self.catalogue.values:
            return values_of(self.catalogue.values[name])
        if self._other is not None:
            return self._other[name]
        if name not in self._activations:
            self._activations[name] = values_of(self.trace[name])
        return self._activations[name]

    def with_rows(self, activations: Mapping[str, Array]) -> "Reference":
        """The same module on other tokens, which lie along the first axis of each activation."""
        other = copy.copy(self)
        vars(other).update(_other=activations, _by_size={}, tokens=None)
        return other

    def part(self, calls: list[Call], outputs: list[str], tokens: list[int] | None) -> "Reference":
        """Some of the calls, as a module that is given only these tokens and returns `outputs`."""
        other, whole = copy.copy(self), self.whole._replace(inputs=[], outputs=outputs)
        vars(other).update(calls=[*calls, whole], whole=whole, tokens=tokens)
        return other

    def has(self, name: str) -> bool:
        return self._other is None or name in self._other or name in self.catalogue.values

    def by_token(self, array: Array) -> list[Array]:
        """An activation with each axis first that may be the tokens'."""
        if self._other is not None:
            return [array]
        total = len(self.tokens or ())
        array = array[None] if total == 1 else array
        return [np.moveaxis(array, axis, 0) for axis, n in enumerate(array.shape) if n == total]

    def floats(self, names: list[str]) -> list[str]:
        values = (self.trace[name] for name in names)
        return [v.name for v in values if v.tensor.layout.size and not v.tensor.layout.type.integer]

    @functools.cached_property
    def tokens(self) -> list[int] | None:
        """The one sequence of ids that the module was given, if it was."""
        names = [name for name in self.whole.inputs if name not in self.floats(self.whole.inputs)]
        names = ["input_ids"] if "input_ids" in names else names
        if len(names) != 1 or self[names[0]].ndim != 1:
            return None
        return list(self[names[0]].tolist())

    @functools.cached_property
    def numbers(self) -> list[float]:
        """The numbers in the configuration: likely values for a parameter."""
        settings = dict(entries(self.trace.metadata)).values()
        found = (float(v) for v in settings if type(v) in (int, float) and math.isfinite(v))
        return list(dict.fromkeys(found))

    def lookup(self, values: Array, limit: float) -> str | None:
        """The activation that holds these very values, if one does."""
        flat = values.reshape(-1)
        if flat.size not in self._by_size or not np.ptp(flat):
            return None
        names, tails = self._by_size[flat.size]
        near = np.isclose(tails, flat[-_TAIL:], tol.ALIKE_ELEMENT, tol.ALIKE_RANGE * np.ptp(flat))
        found = (names[i] for i in np.flatnonzero(near.all(axis=1)))
        return next((name for name in found if nmse(flat, self[name]) <= limit), None)

    @functools.cached_property
    def _by_size(self) -> dict[int, tuple[list[str], Array]]:
        sizes: dict[int, list[str]] = {}
        for value in self.trace:
            if not value.tensor.is_leaf and value.tensor.layout.size >= _TAIL:
                sizes.setdefault(value.tensor.layout.size, []).append(value.name)
        return {
            size: (names, np.array([self[name].reshape(-1)[-_TAIL:] for name in names]))
            for size, names in sizes.items()
        }

    def _products(self, weight: str) -> list[Ends]:
        """The calls that multiply by `weight` and add any bias."""
        return [e for call in self.users.get(weight, ()) if (e := self._product(call, weight))]

    def _scalings(self, weight: str) -> list[Ends]:
        """The calls that normalise rows and scale them by `weight`."""
        return [e for call in self.users.get(weight, ()) if (e := self._scaling(call, weight))]

    def _product(self, call: Call, weight: str) -> Ends | None:
        matrix, some = self[weight], slice(_FEATURES)
        if matrix.ndim != 2:
            return None
        for given in self.floats(call.inputs):
            for made in self.floats(call.outputs):
                x, y = _last_row(self[given]), _last_row(self[made])
                biases = [self[n][some] for n in call.weights if self[n].shape == y.shape]
                for rows in (m[some] for m in (matrix, matrix.T) if m.shape == (len(y), len(x))):
                    if any(nmse(rows @ x + b, y[some]) < tol.SAME_PRODUCT for b in (0, *biases)):
                        return given, made
        return None

    def _scaling(self, call: Call, weight: str) -> Ends | None:
        given, made = self.floats(call.inputs), self.floats(call.outputs)
        if not call.innermost or len(given) != 1 or len(made) != 1:
            return None
        x, y, gain = _last_row(self[given[0]]), _last_row(self[made[0]]), self[weight].reshape(-1)
        if not len(x) == len(y) == len(gain) or not np.isfinite([x, y, gain]).all():
            return None
        biases = [self[name] for name in call.weights if self[name].shape == y.shape]
        for factor in (gain, gain + 1):
            basis = np.stack([factor * x, factor], axis=1).astype(float)
            for rest in (y - bias for bias in (0, *biases)):
                if nmse(basis @ np.linalg.lstsq(basis, rest)[0], rest) < tol.SAME_SCALING:
                    return given[0], made[0]
        return None


def _last_row(array: Array) -> Array:
    return array.reshape(-1)[-array.shape[-1] :]
