"""One tensor of a Trace."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ggnb._base.calls import explained
from ggnb._base.errors import Error
from ggnb._base.mistakes import lacks, refusing
from ggnb._core import absent
from ggnb._core.arithmetic import Arithmetic, is_operand
from ggnb._core.layout import Four
from ggnb._core.stats import Stats
from ggnb._core.strided import Strided
from ggnb._core.tensor import Tensor
from ggnb._core.types import Array

if TYPE_CHECKING:
    from ggnb._core.trace import Trace


class Value(Arithmetic):
    """A tensor and what is known of its values. Nothing is read until it is asked for.

    In arithmetic and comparisons it stands for its values, and the result is a NumPy array. Only
    `==` between two Values asks whether they are the same tensor; `np.equal` compares their values.
    """

    __slots__ = ("index", "tensor", "trace")

    def __init__(self, trace: "Trace", index: int) -> None:
        self.trace = trace
        self.index = index
        self.tensor: Tensor = trace.graph.index.tensors[index]

    @property
    def name(self) -> str:
        return self.trace.graph.index.names[self.index]

    @property
    def op(self) -> str:
        return self.tensor.op

    @property
    def type(self) -> str:
        return self.tensor.type

    @property
    def ne(self) -> Four:
        """The length of each axis in ggml's order, fastest first."""
        return self.tensor.ne

    @property
    def shape(self) -> tuple[int, ...]:
        """NumPy's shape: `ne` reversed, without leading ones."""
        return self.tensor.shape

    @property
    def params(self) -> Mapping[str, Any]:
        return self.tensor.params

    @property
    def src(self) -> tuple["Value | None", ...]:
        """The sources, by ggml's slot numbers."""
        return tuple(self.trace[source] if source else None for source in self.tensor.src)

    @property
    def grad(self) -> "Value":
        """The gradient of the loss with respect to this tensor, after `gg.backward`."""
        if (index := self.trace.graph.index.gradients.get(self.index)) is None:
            raise Error(f"{label_of(self)} has no gradient in this graph. gg.backward adds them.")
        return self.trace[index]

    @property
    def complete(self) -> bool:
        """Whether every element is known, so that `numpy()` answers."""
        return self.trace.store.has(self.tensor.owner)

    @property
    def stats(self) -> Stats:
        if (stats := stats_of(self)) is None:
            raise missing(self)
        return stats

    def numpy(self) -> Array:
        """All the values as a new array of shape `shape`; quantised types decode to f32."""
        array = strided_of(self).numpy()
        # A copy is the caller's to change, and outlives the file that it was mapped from.
        return (array if self.tensor.layout.type.quantised else array.copy()).reshape(self.shape)

    @explained
    def format(self, *, style: str = "ggnb", **options: Any) -> str:
        """The value as text, in ggnb's own style or that of "llama" or "ollama"."""
        from ggnb._core.text import format_value

        return format_value(self, style, **options)

    def __getitem__(self, key: Any) -> Any:
        """Like `numpy()[key]`. With integers and slices, only the chosen part is decoded."""
        parts = key if isinstance(key, tuple) else (key,)
        try:
            if not all(type(part) in (int, slice) for part in parts):
                return self.numpy()[key]
            if len(parts) > len(self.shape):
                raise IndexError(f"{len(parts)} indices are too many")
            if not self.complete:
                raise missing(self)
            lead = (0,) * (4 - len(self.shape))
            full = (*lead, *parts, *(slice(None),) * (len(self.shape) - len(parts)))
            chosen = [range(n)[part] for n, part in zip(self.ne[::-1], full, strict=True)]
        except (IndexError, TypeError, ValueError) as error:
            raise Error(
                f"{label_of(self)} has shape {self.shape}; [{key}] fails: {error}."
            ) from None
        indices = [
            np.array([c]) if isinstance(c, int) else np.arange(c.start, c.stop, c.step)
            for c in chosen
        ]
        grid = self.trace.store.take(self.tensor, indices)
        return grid[tuple(0 if isinstance(c, int) else slice(None) for c in chosen)]

    def __iter__(self) -> Any:
        return iter(self.numpy())

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        """Whatever its length and its values."""
        return True

    def __contains__(self, number: Any) -> bool:
        return number in self.numpy()

    __setitem__ = refusing("A Value cannot be written to. gg.run's patch= gives it new values.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Value):
            return (self.trace, self.index) == (other.trace, other.index)
        return np.equal(self, other) if is_operand(other) else False

    def __ne__(self, other: Any) -> Any:
        same = self == other
        return not same if isinstance(same, bool) else ~same

    def __hash__(self) -> int:
        return hash((self.trace, self.index))

    def __repr__(self) -> str:
        return self.format()


lacks(Value, absent.OF_VALUE)


def label_of(value: Value) -> str:
    return value.trace.graph.index.label(value.tensor)


def stats_of(value: Value) -> Stats | None:
    return value.trace.store.cached_stats(value.tensor)


def strided_of(value: Value) -> Strided:
    if not value.complete:
        raise missing(value)
    return value.trace.store.strided(value.tensor)


def missing(value: Value) -> Error:
    """The error for asking after values that are not known."""
    return Error(f"{label_of(value)} has no values: {value.trace.store.why_missing(value.tensor)}.")
