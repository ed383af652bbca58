"""A Trace from `gg.from_torch`, read as the calls of its modules."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._core.errors import Error
from ggnb._core.provenance import Provenance, without_provenance
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._diagnose.compare.rows import Catalogue, values_of


class Call(NamedTuple):
    module: str
    kind: str
    inputs: list[str]
    outputs: list[str]
    weights: list[str]
    innermost: bool


class Reference:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._activations: dict[str, Array] = {}
        try:
            self.calls = [Call(**call) for call in Provenance.of(trace.metadata).calls or ()]
            self.whole = self.calls[-1]
            self.buffers = list(Provenance.of(trace.metadata).buffers or ())
            self.users: dict[str, list[Call]] = {}
            for call in self.calls:
                for name in call.weights:
                    self.users.setdefault(name, []).append(call)
        except (TypeError, KeyError, IndexError):
            raise Error("compare: the reference's list of module calls is damaged.") from None
        weights = [value.name for value in trace if "weight" in value.tensor.flags]
        names = dict.fromkeys([*self.users, *weights])
        self.catalogue = Catalogue(trace[name] for name in names if trace[name].tensor.layout.size)

    def __getitem__(self, name: str) -> Array:
        if name in self.catalogue.values:
            return values_of(self.trace[name])
        if name not in self._activations:
            self._activations[name] = values_of(self.trace[name])
        return self._activations[name]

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
        settings = dict(self.settings()).values()
        found = (float(v) for v in settings if type(v) in (int, float) and math.isfinite(v))
        return list(dict.fromkeys(found))

    def settings(self) -> Iterator[tuple[str, Any]]:
        return flattened(without_provenance(self.trace.metadata))

    def product(self, call: Call, weight: str) -> tuple[str, str] | None:
        """The input and the output of a call that multiplies by `weight` and adds any bias."""
        matrix = self[weight]
        for given in self.floats(call.inputs) if matrix.ndim == 2 else ():
            for made in self.floats(call.outputs):
                x, y = _last_row(self[given]), _last_row(self[made])
                biases = [self[n][:32] for n in call.weights if self[n].shape == y.shape]
                for rows in (m[:32] for m in (matrix, matrix.T) if m.shape == (len(y), len(x))):
                    if any(nmse(rows @ x + bias, y[:32]) < 1e-6 for bias in (0, *biases)):
                        return given, made
        return None

    def scaling(self, call: Call, weight: str) -> tuple[str, str] | None:
        """The input and the output of a call that normalises rows and scales them by `weight`."""
        given, made = self.floats(call.inputs), self.floats(call.outputs)
        if not call.innermost or len(given) != 1 or len(made) != 1:
            return None
        x, y, gain = _last_row(self[given[0]]), _last_row(self[made[0]]), self[weight].reshape(-1)
        if not len(x) == len(y) == len(gain):
            return None
        biases = [self[name] for name in call.weights if self[name].shape == y.shape]
        for factor in (gain, gain + 1) if np.isfinite([x, y, gain]).all() else ():
            basis = np.stack([factor * x, factor], axis=1).astype(float)
            for rest in (y - bias for bias in (0, *biases)):
                if nmse(basis @ np.linalg.lstsq(basis, rest)[0], rest) < 1e-8:
                    return given[0], made[0]
        return None

    def lookup(self, values: Array, limit: float) -> str | None:
        """The activation that holds these very values, if one does."""
        flat = values.reshape(-1)
        if flat.size < 4 or flat.size not in self._by_size or not np.ptp(flat):
            return None
        names, ends = self._by_size[flat.size]
        near = np.flatnonzero(np.isclose(ends, flat[-4:], 1e-2, 1e-3 * np.ptp(flat)).all(axis=1))
        return next((names[i] for i in near if nmse(flat, self[names[i]]) <= limit), None)

    @functools.cached_property
    def _by_size(self) -> dict[int, tuple[list[str], Array]]:
        """The activations of each size, and their last values."""
        sizes: dict[int, list[str]] = {}
        for value in self.trace:
            if not value.tensor.is_leaf and value.tensor.layout.size >= 4:
                sizes.setdefault(value.tensor.layout.size, []).append(value.name)
        return {
            size: (names, np.array([self[name].reshape(-1)[-4:] for name in names]))
            for size, names in sizes.items()
        }


def flattened(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The entries of nested settings, each under its own key."""
    stack = [settings]
    while stack:
        for key, value in stack.pop().items():
            if isinstance(value, Mapping):
                stack.append(value)
            else:
                yield str(key), value


def _last_row(array: Array) -> Array:
    return array.reshape(-1)[-array.shape[-1] :]
