"""An op's parameters: by name in ggnb, by position in ggml's `op_params`."""

import numbers
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ggnb._core import Error, Layout, Tensor, four
from ggnb._core.types import element_type

if TYPE_CHECKING:
    from ggnb.ops._op import Op

OP_PARAMS_BYTES = 64
HINTS = ("prec", "src_prec", "hint", "type", "n_kv_max")  # parameters that change no formula


class Kind:
    """A set of values, and how one of them lies in `op_params`."""

    format = "i"  # for `struct`

    def checked(self, value: Any) -> Any:
        """`value` in its canonical form. A ValueError says what is expected instead."""
        raise NotImplementedError

    def to_raw(self, value: Any) -> tuple[Any, ...]:
        return (value,)

    def from_raw(self, *raw: Any) -> Any:
        return raw[0]


@dataclass(frozen=True)
class Int(Kind):
    low: int = -(2**31)
    high: int = 2**31 - 1
    format: str = "i"

    def checked(self, value: Any) -> int:
        whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if not whole or not self.low <= value <= self.high:
            raise ValueError(f"a whole number from {self.low} to {self.high}")
        return int(value)


class Float(Kind):
    """An f32, held as the shortest decimal that rounds to it."""

    format = "f"

    def checked(self, value: Any) -> float:
        if not isinstance(value, numbers.Real) or (isinstance(value, int) and abs(value) > 1e308):
            raise ValueError("a number")
        with np.errstate(over="ignore"):
            return float(str(np.float32(float(value))))


@dataclass(frozen=True)
class Bool(Kind):
    inverted: bool = False

    def checked(self, value: Any) -> bool:
        if not isinstance(value, int | np.bool_) or value not in (0, 1):
            raise ValueError("True or False")
        return bool(value)

    def to_raw(self, value: Any) -> tuple[Any, ...]:
        return (value != self.inverted,)

    def from_raw(self, *raw: Any) -> bool:
        return bool(raw[0]) != self.inverted


class Enum(Kind):
    """A C enum by lower-case name. Its numbers are accepted too."""

    def __init__(self, **numbers: int) -> None:
        self.numbers = numbers
        self.names = {number: name for name, number in numbers.items()}

    def checked(self, value: Any) -> str:
        name = self.names.get(value) if isinstance(value, int) else str(value).lower()
        if name is None or name not in self.numbers:
            raise ValueError(f"one of {', '.join(map(repr, self.numbers))}")
        return name

    def to_raw(self, value: Any) -> tuple[Any, ...]:
        return (self.numbers[value],)

    def from_raw(self, *raw: Any) -> Any:
        return self.names.get(raw[0], raw[0] or None)


class Ints(Kind):
    """Up to `count` whole numbers; those left out are `fill`."""

    def __init__(self, count: int, each: Int, fill: int | None = None) -> None:
        self.count, self.each, self.fill = count, each, fill
        self.format = each.format * count

    def checked(self, value: Any) -> tuple[int, ...]:
        try:
            items = [value] if isinstance(value, int | np.integer) else list(value)
            items += [self.fill] * (self.count - len(items))
            if len(items) == self.count:
                return tuple(map(self.each.checked, items))
        except (TypeError, ValueError):
            pass
        count = self.count if self.fill is None else f"up to {self.count}"
        raise ValueError(f"{count} whole numbers from {self.each.low} to {self.each.high}")

    def to_raw(self, value: Any) -> tuple[Any, ...]:
        return tuple(value)

    def from_raw(self, *raw: Any) -> Any:
        return raw


class Lengths(Ints):
    """An `ne`, or a tensor that has it."""

    def checked(self, value: Any) -> tuple[int, ...]:
        return four(super().checked(getattr(value, "ne", value)))


class TypeName(Kind):
    def checked(self, value: Any) -> str:
        return element_type(value).name


I32, COUNT, POSITIVE, SIZE = Int(), Int(0), Int(1), Int(0, 2**44, "q")
F32, BOOL = Float(), Bool()
LENGTHS = Lengths(4, Int(0, 2**40), fill=1)

REQUIRED: Any = object()


@dataclass(frozen=True)
class Param:
    """A parameter whose default is None is optional: a node has it only where it is set."""

    name: str
    slot: int | None  # in `op_params`; None if ggml keeps it only in the result's type or shape
    kind: Kind
    default: Any = REQUIRED
    _: KW_ONLY
    bits: range | None = None  # the part of the slot, where several parameters share one
    # For a parameter without a slot, `recover(layout, sources)` reads it off a recorded node.
    recover: Callable[[Layout, Sequence[Any]], Any] | None = None

    def checked(self, value: Any) -> Any:
        if value is REQUIRED:
            raise Error(f"{self.name} is missing.")
        if value is None and self.default is None:
            return None
        try:
            return self.kind.checked(value)
        except ValueError as expected:
            got = value if isinstance(value, Tensor) else repr(value)[:80]
            raise Error(f"{self.name} is {expected}, but got {got}.") from None

    def read(self, op_params: bytes) -> Any:
        assert self.slot is not None
        raw = struct.unpack_from("<" + self.kind.format, op_params, 4 * self.slot)
        if self.bits:
            raw = ((raw[0] >> self.bits.start) % 2 ** len(self.bits),)
        return self.kind.from_raw(*raw)

    def placed(self, value: Any) -> int:
        """All of `op_params` as one little-endian number, with only this parameter set."""
        if self.slot is None or value is None:
            return 0
        raw = struct.pack("<" + self.kind.format, *self.kind.to_raw(value))
        return int.from_bytes(raw, "little") << 32 * self.slot + (self.bits[0] if self.bits else 0)


RESULT_NE = Param("ne", None, LENGTHS, recover=lambda layout, _: layout.ne)
Ne = int | Sequence[int] | Tensor  # what constructors take for it


def encode(op: "Op", params: Mapping[str, Any]) -> bytes:
    """A node's parameters as ggml 1.0's `op_params`."""
    whole = op.variant[1] if op.variant else 0
    for param in op.params:
        whole |= param.placed(params.get(param.name))
    return whole.to_bytes(OP_PARAMS_BYTES, "little")
