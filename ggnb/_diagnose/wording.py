"""Numbers and places as the diagnoses' messages give them."""

from collections.abc import Sequence

from ggnb._core import trimmed

DIGITS = 7  # of an f32


def place(index: Sequence[object], ne: Sequence[int]) -> str:
    """Four indices in NumPy's order, as they would subscript a Value: "[3, 17]"."""
    return f"[{', '.join(map(str, index[-len(trimmed(ne)) :]))}]"


def roundings(value: float) -> list[float]:
    """`value` to one digit, to two, and so on."""
    return [float(f"{value:.{digits}g}") for digits in range(1, DIGITS + 1)]


def number(value: float, digits: int = 5) -> str:
    text = f"{float(value):.{digits}g}"
    if "e" in text and 1 <= abs(value) < 1e7:
        text = f"{float(text):.0f}"
    return {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}.get(text, text)
