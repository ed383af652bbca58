"""Statistics against NumPy in extended precision."""

import numpy as np

from support.rounding import F64, steps_limit, sum_limit

_CHUNK = 4096  # values whose squares native/core/stats.cpp takes about the first of them


def assert_describes(stats, values):
    """The counts and extremes are exact, and the rest is as good as sums in f64 are."""
    with np.errstate(invalid="ignore"):
        values = np.asarray(values).astype(np.float64).astype(np.longdouble)
    counts = [np.isnan(values), values == np.inf, values == -np.inf, values == 0]
    assert [stats.nan, stats.pos_inf, stats.neg_inf, stats.zero] == [c.sum() for c in counts]
    assert stats.count == values.size
    finite = values[np.isfinite(values)]
    if not finite.size:
        assert np.isnan([stats.min, stats.max, stats.mean, stats.std]).all()
        assert stats.sum == 0
        return
    assert (stats.min, stats.max) == (finite.min(), finite.max())
    limit = sum_limit(finite, F64)
    assert abs(stats.mean - finite.mean()) <= limit / finite.size
    assert abs(stats.sum - finite.sum()) <= limit or np.isinf(float(finite.sum()))
    assert abs(stats.std - finite.std()) <= _deviation_limit(finite)


def _deviation_limit(finite):
    """Squares taken about one of the values x sum to 1 + ((x − mean)/std)² times the answer, which
    is at most their number. They can all be equal, so this is the worst case. The root halves it.
    """
    std, count = finite.std(), min(finite.size, _CHUNK)
    if not std:
        return 0
    cancellation = min(1 + np.square((finite - finite.mean()) / std).max(), count)
    return std * cancellation * steps_limit(count + 4, F64) / 2
