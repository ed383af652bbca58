"""How far rounding alone can move a result, in whatever order a CPU adds.

One step. A result r is rounded to within u·|r|, where u is the unit roundoff. Take the errors as
independent and uniform: each has a variance of at most u²r²/3.

One sum, of n terms with total S and root sum of squares R. Rounding the terms adds R²·u²/3, or
nothing under FMA. Each addition rounds a partial sum, and in an order that does not follow the
values, a partial sum of k terms has a mean square of at most (k/n)²·S² + k(n−k)/(n(n−1))·R².
Lanes and trees have shorter partial sums than k = 2…n, so one by one is the worst order:

    variance ≤ u²/3 · ((n+1)/3 · S² + (n+7)/6 · R²)

R stays large where the terms cancel, which is why no limit relative to S can be right.

A graph. Its formulas are run in f64, SAMPLES times, with random errors of those variances at each
step and each sum (Monte Carlo arithmetic). That carries them through norms, recurrences and later
nodes. The summed squared error is then close to a χ², whose mean and degrees of freedom the
samples give. The limit is SAFETY² times the value that it exceeds with probability FALSE_ALARM.

Outside the model: terms that are sorted or all equal, whose errors are not independent.
ggnb's audit has a model of its own. It is under test, so nothing here comes from it.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

import ggnb as gg
from ggnb import ops
from ggnb.ops._op import OPS
from support.arithmetic import Arithmetic

F64, F32, F16 = 2.0**-53, 2.0**-24, 2.0**-11  # unit roundoffs
FALSE_ALARM = 1e-9  # for one comparison, by the model; the suite makes about 10⁴
SAFETY = 1.5  # on the error's size: the variance is estimated, and the tails are not quite normal
SAMPLES = 24
DEVIATIONS = math.sqrt(special.chdtri(1, FALSE_ALARM))  # 6.1, for a single normal error
FUNCTION_STEPS = 4  # exp, tanh and the like are good to 2 ulp, where one rounding is to half

# The samples' errors are magnified, so that storing each node in f32 does not hide them. The
# largest of them is also the limit for each single element. A healthy error is beyond it with a
# probability of about 10⁻²⁰, or 10⁻⁷ where it has crossed a tie that no sample did.
_MAGNIFIED = 16
_FEW = 3  # samples give a quick limit with no room for bad luck, which most results meet
_FLUSHED = 2.0**-126  # XLA and vectorised exponentials give 0 for what is subnormal

# The errors of other steps, as multiples of one rounding's.
_FUNCTION = math.sqrt(FUNCTION_STEPS)
_CUBIC = 6  # ggml's polynomial for a bicubic weight passes through values up to 6
_ROUNDED = (np.add, np.subtract, np.multiply, np.divide, np.square, np.sqrt)
_FUNCTIONS = (np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sin, np.cos, np.power, special.erf)

# Products are summed in chunks, and then the chunks are. See docs/native.md.
_NATIVE_CHUNK = 256
_NATIVE_CHUNKED = ("MUL_MAT", "MUL_MAT_ID")
_NATIVE_F64_SUMS = ("NORM", "RMS_NORM", "SOFT_MAX")


def sum_variance(count, total, squares):
    """The variance of a sum's error, in units of u²/3. `squares` is R²."""
    return (count + 1) / 3 * total**2 + (count + 7) / 6 * squares


def sum_limit(terms, unit=F32):
    """The most by which the sums along the last axis may be off."""
    terms = np.asarray(terms, np.longdouble)  # whose range holds the square of any f64
    variance = sum_variance(terms.shape[-1], terms.sum(-1), np.square(terms).sum(-1))
    return SAFETY * DEVIATIONS * unit * np.sqrt(variance / 3)


def steps_limit(count, unit=F32):
    """The most relative error that `count` roundings leave, where nothing cancels."""
    return count * unit / (1 - count * unit)


class Limit(NamedTuple):
    each: np.ndarray  # for each element's error
    total: float  # for the root of the sum of their squares

    def used(self, actual, expected):
        """The error as a share of the limit. What is not finite must be equal."""
        actual, expected = (np.ravel(x).astype(np.float64) for x in (actual, expected))
        finite = np.isfinite(actual) & np.isfinite(expected)
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        error = np.abs(actual[finite] - expected[finite])
        with np.errstate(over="ignore"):
            worst = (error / self.each[finite]).max(initial=0)
            return max(worst, np.linalg.norm(error) / self.total)

    def check(self, actual, expected, what="the result"):
        used = self.used(actual, expected)
        assert used <= 1, f"{what} is off by {used:.3g} times what rounding explains"


def limit(
    tensor, graph=None, inputs=None, *, rounding="ggml", sides=2, native=False, samples=SAMPLES
):
    """The limit on the difference between two results for `tensor`.

    `sides` is how many of the two were computed in f32: 1 against the reference backend. `native`
    holds the native kernels to their own orders of summation, which are better than the worst.
    """
    plain = _Noisy(rounding, 0)
    centre = plain.run(tensor, graph, inputs)
    errors, tie = [], False
    for seed in range(samples):
        noisy = _Noisy(rounding, _MAGNIFIED * F32 * math.sqrt(sides / 3), seed, native)
        with np.errstate(invalid="ignore"):
            errors.append(noisy.run(tensor, graph, inputs) - centre)
        tie = tie or noisy.codes != plain.codes
    errors = np.nan_to_num(errors, posinf=0, neginf=0)
    each = SAFETY * np.abs(errors).max(axis=0) + _FLUSHED
    # Next to a tie, a short float, an entry of an f16 table or a quantised activation may go
    # either way. That is a whole step, of the size that the samples show, and is no χ².
    if tie:
        return Limit(each, math.inf)
    return Limit(each, SAFETY * _quantile(errors / _MAGNIFIED) + _FLUSHED * centre.size + _FLUSHED)


def assert_close(actual, expected, tensor, *arguments, exact=False, **options):
    """Two results for `tensor` differ by rounding alone. The rest is passed to `limit`."""
    actual, expected = (np.ravel(x).astype(np.longdouble) for x in (actual, expected))
    if exact or tensor.layout.type.integer:
        np.testing.assert_array_equal(actual, expected)
        return
    if np.array_equal(actual, expected, equal_nan=True):
        return
    if limit(tensor, *arguments, **options, samples=_FEW).used(actual, expected) > 1:
        limit(tensor, *arguments, **options).check(actual, expected, tensor)


def assert_replays(value, backend="native"):
    """Running a stored Value's graph again gives that Value."""
    graph = value.trace.graph
    again = gg.run(graph, backend=backend)[value.index].numpy()
    assert_close(
        again, value.numpy(), value.tensor, graph, sides=1 if backend == "reference" else 2
    )


def alone(value):
    """A Value's node, on leaves that hold its operands: only its own rounding is left."""
    sources = (None if source is None else ops.tensor(source) for source in value.src)
    return OPS[value.op](*sources, **value.params)


def _quantile(errors):
    """Satterthwaite's χ² for covariance C has the mean tr C and (tr C)² / tr C² degrees."""
    products = errors @ errors.T
    mean = products.diagonal().mean()
    if not mean or len(errors) <= _FEW:
        return math.sqrt(mean)
    overlap = np.square(products[np.triu_indices(len(errors), 1)] / mean).mean()
    degrees = max(1 / max(overlap, 1 / errors.shape[1]), 1)
    return math.sqrt(mean * special.chdtri(degrees, FALSE_ALARM) / degrees)


class _Noisy(Arithmetic):
    """f64, with a random error at each step, whose deviation is `unit` times the step's size."""

    def __init__(self, rounding, unit, seed=0, native=False):
        super().__init__(rounding)
        self.unit, self.native, self.random = unit, native, np.random.default_rng(seed)

    def moved(self, values, size, draws=None):
        if draws is None:
            draws = self.random.standard_normal(np.shape(values))
        error = self.unit * size * draws
        return values + np.where(np.isfinite(error), error, 0)

    def rounded(self, result, function, operands):
        size = np.abs(result)
        if function in (np.add, np.subtract):  # a + (b + c) may be done as (a + b) + c
            size = np.maximum(size, np.hypot(*operands))
        if function in (np.add, np.subtract, np.multiply):  # Indices are worked out in f32 too.
            whole = (operands[0] == np.rint(operands[0])) & (operands[1] == np.rint(operands[1]))
            size = np.where(whole & (size < 1 / F32), 0, size)
        if function in (np.expm1, np.log1p):
            size = size + 1  # ggml has exp(x) − 1 and log(1 + x)
        if function in _FUNCTIONS:
            size = _FUNCTION * size
        elif function not in _ROUNDED:
            return result
        distinct, which = np.unique(result, return_inverse=True)  # equal values round alike
        return self.moved(result, size, self.random.standard_normal(distinct.size)[which])

    def erf(self, x):
        return special.erf(self.wrap(x))

    def summed(self, count, total, squares, draws=None):
        if self.native and self.node.op in _NATIVE_F64_SUMS:
            count = 1
        elif self.native and self.node.op in _NATIVE_CHUNKED:
            count = np.minimum(count, _NATIVE_CHUNK + count // _NATIVE_CHUNK)
        return self.moved(total, np.sqrt(sum_variance(count, total, squares)), draws)

    def add_up(self, terms):
        return self.summed(np.count_nonzero(terms, -1), terms.sum(-1), np.square(terms).sum(-1))

    def matmul(self, a, b):
        a, b = np.asarray(a), np.asarray(b)
        return self.wrap(self.summed(a.shape[-1], a @ b, np.square(a) @ np.square(b)))

    def running_sums(self, terms):
        counts = np.arange(1, terms.shape[-1] + 1)
        # One draw for a row, because each sum inherits the errors of those before it.
        shared = self.random.standard_normal((*terms.shape[:-1], 1))
        return self.summed(counts, terms.cumsum(-1), np.square(terms).cumsum(-1), shared)

    def asarray(self, values, dtype):
        """Constants that a formula works out in f64, and ggml in f32."""
        values = np.asarray(values, dtype)
        if self.node.op in ("ROPE", "ROPE_BACK"):
            return self.speeds(values)
        size = np.abs(values)
        if self.node.op == "TIMESTEP_EMBEDDING":  # exp(x) magnifies x's three roundings by |x|
            size = size * (_FUNCTION + math.sqrt(3) * np.abs(np.log(size)))
        elif self.node.op == "UPSCALE" and values.shape[1] > 1:  # differences of numbers near 1
            size = _CUBIC if self.node.params["mode"] == "bicubic" else 1
        return self.wrap(self.moved(values, size))

    def speeds(self, values):
        """ggml reaches RoPE's speed ratioⁱ by i multiplications, and takes up to six more steps
        for YaRN. The ratio is a power, whose one error counts i times."""
        if self.native:
            return values  # a plain array, on which no step errs: its angles are f64
        exponent = 2 * math.log(self.node.params["freq_base"]) / self.node.params["n_dims"]
        steps = np.minimum(np.abs(np.log(values) / exponent), np.arange(values.size))
        drift = steps * math.hypot(1, exponent) * values
        drifted = self.moved(values, drift, self.random.standard_normal())
        return self.wrap(self.moved(drifted, np.sqrt(steps + 6) * values))
