"""Runs a graph's formulas in another arithmetic, which decides how each step and each sum errs."""

import numpy as np
import pytest

import ggnb as gg
from ggnb._backends import reference


class Arithmetic(reference.NumPy):
    """Plain f64. A subclass overrides `rounded` and `add_up`, and may override `matmul`."""

    def __init__(self, rounding="ggml"):
        super().__init__(rounding)
        self.array = type("Array", (_Array,), {"arithmetic": self})
        self.node = None  # the one being computed
        self.codes = []  # all that was rounded to a short float or to blocks

    def rounded(self, result, function, operands):
        """What one step gives, where the NumPy `function` gives `result`."""
        return result

    def add_up(self, terms):
        """The sums along the last axis."""
        return terms.sum(-1)

    def run(self, tensor, graph=None, inputs=None):
        """The elements of `tensor`, flat and in f64."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reference, "NumPy", lambda rounding: self)
            trace = gg.run(graph or gg.Graph(tensor), inputs, backend="reference")
        return trace[tensor].numpy().astype(np.float64).ravel()

    def wrap(self, value):
        if getattr(value, "dtype", None) != np.float64:
            return value
        return np.asarray(value).view(self.array)

    def __getattr__(self, name):
        function = getattr(np, name)
        return lambda *arguments, **options: self.wrap(function(*arguments, **options))

    def evaluate(self, node, operands):
        self.node = node
        return super().evaluate(node, operands)

    def decode(self, packed):
        return self.wrap(super().decode(packed))

    def encode(self, values, type):
        packed = super().encode(np.asarray(values), type)
        if type.quantised or type.size < 4:
            self.codes.append(packed.data.tobytes())
        return packed

    def round_to(self, values, type):
        rounded = super().round_to(np.asarray(values), type)
        if self.rounding == "ggml" and type != "f32":
            self.codes.append(rounded.tobytes())
        return self.wrap(rounded)

    def scan(self, step, carry, xs):
        carry, outputs = super().scan(step, carry, xs)
        return carry, self.wrap(outputs)

    def project(self, x, weights):
        return self.wrap(super().project(x, weights))

    def matmul(self, a, b):
        a, b = np.asarray(a), np.asarray(b)
        return self.wrap(self.add_up(a[..., None, :] * b.mT[..., None, :, :]))

    def cumsum(self, a, axis=None):
        if a.dtype != np.float64:
            return np.cumsum(a, axis)
        assert axis == -1
        return self.wrap(self.running_sums(np.asarray(a)))

    def running_sums(self, terms):
        return self.add_up(terms[..., None, :] * np.tri(terms.shape[-1]))

    def scatter_rows(self, into, index, rows, add=False):
        if not add:
            return self.wrap(super().scatter_rows(into, index, rows))
        places, rows = np.broadcast_arrays(np.arange(into.size).reshape(into.shape)[index], rows)
        order = np.argsort(places, axis=None, stable=True)
        places, rows = places.ravel()[order], rows.ravel()[order]
        turns = 1 + np.arange(places.size) - np.searchsorted(places, places)
        terms = np.zeros((into.size, 1 + turns.max(initial=0)))
        terms[:, 0], terms[places, turns] = into.ravel(), rows
        return self.wrap(self.add_up(terms).reshape(into.shape))


class _Array(np.ndarray):
    """Hands each step and each sum to its arithmetic."""

    def __array_ufunc__(self, function, method, *operands, **options):
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        plain = [np.asarray(x) if isinstance(x, _Array) else x for x in operands]
        result = getattr(function, method)(*plain, **options)
        if method == "__call__" and result.dtype == np.float64:
            result = self.arithmetic.rounded(result, function, plain)
        return self.arithmetic.wrap(result)

    def sum(self, axis=None, keepdims=False):
        plain = np.asarray(self)
        total = plain.sum(axis, keepdims=keepdims)
        if self.dtype != np.float64 or not self.size:
            return self.arithmetic.wrap(total)
        axes = np.arange(self.ndim) if axis is None else np.atleast_1d(axis)
        terms = np.moveaxis(plain, axes, range(-len(axes), 0)).reshape(*total.shape, -1)
        return self.arithmetic.wrap(self.arithmetic.add_up(terms))

    def mean(self, axis=None, keepdims=False):
        total = self.sum(axis, keepdims)
        return total / (self.size // max(total.size, 1))
