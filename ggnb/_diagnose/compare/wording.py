"""Numbers and lists as messages print them: the same on every machine."""

import math
import re
from collections.abc import Iterable, Sequence

FLOOR = 1e-12  # errors below this are f32 rounding, whose digits differ between machines


def error_text(error: float, floor: float = FLOOR) -> str:
    """An NMSE to one digit, or as a bound if it is no more than the noise `floor`."""
    if error <= floor:
        return f"< 1e{math.ceil(math.log10(floor) - 1e-9)}"
    return number(float(f"{error:.0e}")) if error >= 0.1 else _short(f"{error:.0e}")


def rounded(error: float) -> float:
    """An NMSE for a table: two digits, and 0 for f32 rounding."""
    return float(f"{error:.1e}") if error > FLOOR else 0.0


def number(value: object) -> str:
    """A parameter's value, in a form that both Python and llama.cpp read."""
    if not isinstance(value, float):
        return repr(value)
    text = f"{value:.7g}"
    return str(int(float(text))) if 1 <= abs(value) < 1e10 and "e" in text else _short(text)


def simplest(value: float, margin: float) -> float:
    """The number with the fewest digits within `margin` of `value`."""
    near = (float(f"{value:.{digits}g}") for digits in range(1, 8))
    return next((short for short in near if abs(short - value) <= margin), value)


def listed(items: Iterable[object], most: int = 3) -> str:
    """As in "a, b and c" or "a, b, c and 4 more"."""
    words = [str(item) for item in items]
    if len(words) > most + 1:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def ranges(numbers: Sequence[int]) -> str:
    """As in "0 to 3, 7 and 9"."""
    runs: list[list[int]] = []
    for n in sorted(set(numbers)):
        if runs and runs[-1][-1] == n - 1:
            runs[-1].append(n)
        else:
            runs.append([n])
    parts = ([f"{run[0]} to {run[-1]}"] if len(run) > 2 else run for run in runs)
    return listed((part for some in parts for part in some), 6)


def unlayered(text: str) -> str:
    """Text without the layer numbers in its names."""
    return re.sub(
        r"(?:(?<=[a-z]\.)|(?<=[A-Za-z_]{2}-)|(?<=_l)|(?<=node_)|(?<=leaf_))\d+", "#", text
    )


def _short(text: str) -> str:
    return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", text)
