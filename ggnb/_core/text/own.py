"""ggnb's own style: a header, one line of statistics and the ellipsized values.

Notebook tests compare this text across machines, whose floating-point results differ in their last
bits. So numbers are rounded to a step that follows the tensor's magnitude, not each number's own.
"""

import contextlib
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np

from ggnb._base.errors import printable
from ggnb._core.layout import trimmed
from ggnb._core.stats import Stats
from ggnb._core.text.grid import Grid, grid_of, like_printf, nested, numbers
from ggnb._core.value import Value, label_of, stats_of

_FULL_AXIS, _FULL_SIZE = 8, 128  # a tensor within both is printed in full
_LOG_DECIMALS = 4


def text(value: Value, *, edge: int | None = None, precision: int | None = None) -> str:
    layout = value.tensor.layout
    header = f"{label_of(value)} {printable(value.type)} ne={trimmed(value.ne)}"
    if not layout.size:
        return f"{header}\nempty"
    if value.complete and layout.type.id < 0:
        return f"{header}\nno values: this ggnb cannot decode the element type"
    small = max(value.ne) <= _FULL_AXIS and layout.size <= _FULL_SIZE
    edges = (edge,) * 4 if edge else (_FULL_AXIS,) * 4 if small else (1, 1, 3, 3)
    grid, stats = grid_of(value, edges), stats_of(value)
    shown = numbers(grid.values) if grid else []
    step = _grid_step(stats, shown) if stats else -_LOG_DECIMALS
    lines = [header]
    if stats:
        lines.append(_statistics(value, stats, shown, step, precision))
    if not value.complete:
        lines.append(_what_is_known(value, grid, stats))
    if grid:
        if layout.type.integer:
            cells = [str(n) if isinstance(n, int) else f"{n:.0f}" for n in shown]
        else:
            cells = [_number(number, step, precision) for number in shown]
        width = max(map(len, cells), default=0)
        cells = [cell.rjust(width) for cell in cells]
        lines.append(nested(cells, grid.indices, value.shape, lambda _: "...", comma=","))
    return "\n".join(lines)


def _what_is_known(value: Value, grid: Grid | None, stats: Stats | None) -> str:
    store = value.trace.store
    corners = store.corners(value.tensor)
    total = ""
    if corners and corners.sum is not None:
        over = {True: "", False: " of the printed values", None: " (perhaps of those alone)"}
        total = f"; sum{over[corners.sum_is_whole]} {like_printf(corners.sum, 6)}"
    if not grid:
        known = "statistics only" if stats else "no values"
        return f"{known}: {printable(store.why_missing(value.tensor))}{total}"
    assert corners
    hidden = int((~np.isfinite(corners.values)).sum() - (~np.isfinite(grid.values)).sum())
    warning = f"; {hidden} hidden here are not finite" if hidden else ""
    return f"corners only, as a log printed them{total}{warning}"


def _statistics(
    value: Value, stats: Stats, shown: list[float], step: int, precision: int | None
) -> str:
    parts = []
    if stats.count > stats.nan + stats.inf:
        integer = value.tensor.layout.type.integer
        for name in ("min", "max", "mean", "std"):
            number = getattr(stats, name)
            own_step = max(step, _step(abs(number) / 10)) if number else step
            whole = integer and name in ("min", "max")
            parts.append(f"{name} {int(number) if whole else _number(number, own_step, precision)}")
        parts.append(f"sum {_sum(value, stats, shown, precision)}")
    visible = [str(number) for number in shown if not math.isfinite(number)]
    counts = {"NaN": stats.nan, "+Inf": stats.pos_inf, "-Inf": stats.neg_inf}
    for name, count in counts.items():
        if count:
            hidden = count - visible.count(str(float(name))) if shown else 0
            parts.append(f"{name} {count} ({hidden} hidden)" if hidden > 0 else f"{name} {count}")
    if precision is not None:  # noise decides whether a cancelled value is exactly zero
        parts.append(f"zeros {stats.zero}")
    return "  ".join(parts)


def _sum(value: Value, stats: Stats, shown: list[float], precision: int | None) -> str:
    """Has more digits than the other figures, since it alone notices every hidden element."""
    full = len(shown) == stats.count
    if value.tensor.layout.type.integer:
        return str(sum(shown) if full else int(stats.sum))
    total = stats.sum
    if full:
        with contextlib.suppress(OverflowError):
            total = math.fsum(filter(math.isfinite, shown))
    if precision is not None or (full and value.tensor.data):  # stored data has no noise
        return repr(total + 0.0)
    # Independent errors in n values add up as √n; an error that they share grows with the sum.
    scale = max(_rms(stats) * math.sqrt(stats.count - stats.nan - stats.inf), abs(total))
    rounded = _number(total, _step(scale / (100 if full or value.tensor.data else 10)), None)
    return rounded.rstrip("0").rstrip(".") if "." in rounded and "e" not in rounded else rounded


def _rms(stats: Stats) -> float:
    rms = math.hypot(stats.mean, stats.std)
    return rms if math.isfinite(rms) else max(abs(stats.min), abs(stats.max))


def _grid_step(stats: Stats, shown: list[float]) -> int:
    """Follows the printed values where a few hidden outliers would drown them."""
    sizes = [abs(float(number)) for number in shown if math.isfinite(number)] or [0.0]
    rms, local = _rms(stats), math.hypot(*sizes) / math.sqrt(len(sizes))
    step = _step(max(min(rms, local) if shown else rms, rms / 10, max(sizes) / 10))
    return 0 if step in (1, 2) else step  # whole numbers read better than 1.23e+4


def _step(scale: float) -> int:
    """The power of ten that leaves three or four digits of `scale`.

    It changes at 1.7, not at 1, which is where normalised tensors lie, give or take noise.
    """
    if not 0 < scale < math.inf:
        return 0
    return math.floor(math.log10(scale) - math.log10(1.7)) - 2


def _number(number: float, step: int, precision: int | None) -> str:
    """`precision` decimals if that is given, or else a multiple of 10^step that is never -0."""
    if not math.isfinite(number):
        return str(number)
    if precision is not None:
        return f"{number:.{precision}{'f' if abs(number) < 1e16 else 'e'}}"
    # Ties such as 0.0625 are common, so the point where rounding turns is moved just off them.
    steps = int(abs(Fraction(number)) / Fraction(10) ** step + Fraction(501, 1000))
    rounded = Decimal((number < 0 and steps > 0, tuple(map(int, str(steps))), step))
    return f"{rounded:f}" if -8 <= step <= 0 else f"{rounded:e}" if steps else "0"
