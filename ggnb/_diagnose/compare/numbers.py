"""Numbers as messages print them: the same on every machine."""

import math
import re

from ggnb._diagnose.compare.tolerances import FLOOR
from ggnb._diagnose.wording import DIGITS, roundings

_PLAIN = 0.1, 1e10  # the range that is printed without an exponent


def error_text(error: float, floor: float = FLOOR) -> str:
    """An NMSE to one digit, or as a bound if it is no more than the noise `floor`."""
    if error <= floor:
        return f"< 1e{math.ceil(round(math.log10(floor), DIGITS))}"
    return literal(float(f"{error:.0e}")) if error >= _PLAIN[0] else _short(f"{error:.0e}")


def rounded(error: float) -> float:
    """An NMSE for a table: two digits, and 0 for f32 rounding."""
    return float(f"{error:.1e}") if error > FLOOR else 0.0


def literal(value: object) -> str:
    """A parameter's value, in a form that both Python and llama.cpp read."""
    if not isinstance(value, float):
        return repr(value)
    text = f"{value:.{DIGITS}g}"
    return str(int(float(text))) if 1 <= abs(value) < _PLAIN[1] and "e" in text else _short(text)


def term(value: float) -> str:
    """As in "+ 1" and "- 0.5"."""
    return f"{'-' if value < 0 else '+'} {literal(abs(value))}"


def simplest(value: float, margin: float) -> float:
    """The number with the fewest digits within `margin` of `value`."""
    return next((short for short in roundings(value) if abs(short - value) <= margin), value)


def _short(text: str) -> str:
    return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", text)
