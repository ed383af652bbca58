"""What a converter may make of a weight's values: a function of them, scaled and shifted."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ggnb._core import Array, listed
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.numbers import literal, term

# By name, each with its Python.
FUNCTIONS: dict[str, tuple[Callable[[Array], Array], str]] = {
    "exp": (np.exp, "np.exp({})"),
    "softplus": (lambda x: np.logaddexp(0, x), "np.logaddexp(0, {})"),
    "tanh": (np.tanh, "np.tanh({})"),
    "reciprocal": (np.reciprocal, "(1 / {})"),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), "(1 / (1 + np.exp(-{})))"),
}


@dataclass(frozen=True)
class Form:
    """scale · function(x) + offset, where each band of rows may have a scale of its own."""

    scales: tuple[float, ...] = (1.0,)
    offset: float = 0.0
    function: str | None = None
    starts: tuple[int, ...] = (0,)  # each band's first row
    slack: float = field(default=0.0, compare=False)  # relative; how well the scales are known

    def __call__(self, matrix: Array) -> Array:
        if self == PLAIN:
            return matrix
        values = FUNCTIONS[self.function][0](matrix.astype(float)) if self.function else matrix
        scales = np.repeat(self.scales, np.diff([*self.starts, len(matrix)]))
        return np.asarray(values * scales[:, None] + self.offset, np.float32)

    @property
    def scale(self) -> float | None:
        """If all rows have the same."""
        return None if self.scales[1:] else self.scales[0]

    def scaled(self, scales: Sequence[float]) -> "Form":
        return replace(self, scales=tuple(scales))

    def times(self, factor: float) -> "Form":
        return replace(self.scaled([s * factor for s in self.scales]), offset=self.offset * factor)

    def near(self, other: "Form") -> bool:
        """Whether they are the same, as far as a weight's noise lets one tell."""
        slack = self.slack + other.slack + tol.SAME_NUMBER
        pairs = zip((*self.scales, self.offset), (*other.scales, other.offset), strict=False)
        alike = (self.function, self.starts) == (other.function, other.starts)
        return alike and all(math.isclose(a, b, rel_tol=slack) for a, b in pairs)

    def is_customary(self, folded: Collection[float]) -> bool:
        """Whether converters do this. `folded` are the scales that the configuration states."""
        if self.function or self.offset:
            return any(map(self.near, CUSTOMS))
        known = (1.0, *folded)
        return all(any(Form((s,)).near(Form((k,))) for k in known) for s in self.scales)

    def text(self, name: str) -> str:
        """As in "-exp(A_log)" and "weight × 2 + 1"."""
        text = f"{self.function}({name})" if self.function else name
        if self.scale is None:
            firsts = zip(self.scales, self.starts, strict=True)
            text += " × " + listed(f"{literal(s)} from row {row}" for s, row in firsts)
        elif self.scale == -1:
            text = f"-{text}"
        elif self.scale != 1:
            text += f" × {literal(self.scale)}"
        return f"{text} {term(self.offset)}" if self.offset else text

    def python(self, array: str) -> str | None:
        if self.scale is None:
            return None
        text = FUNCTIONS[self.function][1].format(array) if self.function else array
        text += f" * {literal(self.scale)}" if self.scale != 1 else ""
        return f"{text} {term(self.offset)}" if self.offset else text


PLAIN = Form()
CUSTOMS = (Form(offset=1.0), Form((-1.0,), function="exp"))  # a norm's gain; a recurrence's decay
