"""What shape rules are made of."""

from collections.abc import Sequence
from typing import Any

from ggnb._base.mistakes import AXIS_ORDER
from ggnb._core import TYPES, ElementType, Error, Tensor, blocks, printable
from ggnb._core.layout import Layout, four, trimmed

FLOATS = ("f32", "f16", "bf16", "f64")


def label(tensor: Tensor) -> str:
    unnamed = "an unnamed leaf" if tensor.is_leaf else f"an unnamed {tensor.op}"
    return printable(tensor.name or unnamed)


def need(holds: object, rule: str, *tensors: Tensor | None, hint: str = "") -> None:
    """Unless it `holds`, raise an Error that gives the rule and the tensors' shapes."""
    if not holds:
        facts = " and ".join(f"{label(t)} has ne {trimmed(t.ne)}" for t in tensors if t)
        raise Error(f"{rule}, but {facts}.{hint}" if facts else f"{rule}.{hint}")


def axis_hint(tensor: Tensor) -> str:
    return f"\n{AXIS_ORDER} Did you mean ne={tensor.shape}?"


def has_ne(tensor: Tensor | None, role: str, *ne: int) -> None:
    if tensor and tensor.ne != four(ne):
        hint = axis_hint(tensor) if four(tensor.shape) == four(ne) else ""
        need(False, f"{role} must have ne {trimmed(ne)}", tensor, hint=hint)


def same_ne(a: Tensor, *others: Tensor | None) -> None:
    for other in others:
        need(other is None or other.ne == a.ne, "the operands must have the same ne", a, other)


def divides(part: Sequence[int], whole: Sequence[int]) -> bool:
    """Whether whole copies of `part` fill `whole` along every axis."""
    return all(w % p == 0 if p else w == 0 for p, w in zip(part, whole, strict=True))


def typed(names: Sequence[str], *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor and tensor.type not in names:
            choice = " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
            raise Error(
                f"{label(tensor)} must be {choice}, but is {tensor.type}. "
                f"Convert it with ops.cast(…, {names[0]!r})."
            )


def floats(*tensors: Tensor | None) -> None:
    typed(FLOATS, *tensors)


def indices(*tensors: Tensor | None) -> None:
    typed(("i32",), *tensors)


def weights(*tensors: Tensor) -> None:
    """Real numbers of any type, quantised ones too."""
    floats(*(tensor for tensor in tensors if tensor.layout.type.integer))


def plain(*tensors: Tensor) -> None:
    """Single elements of any type, but no blocks."""
    floats(*(tensor for tensor in tensors if tensor.layout.type.quantised))


def encodable(type: ElementType) -> None:
    if not blocks.can_encode(type):
        raise Error(no_quantiser(type))


def no_quantiser(type: ElementType) -> str:
    return (
        f"ggnb decodes {type.name} but cannot quantise to it. "
        "ops.tensor adopts such blocks from a loaded file."
    )


def result(type: str, *ne: int) -> Layout:
    return Layout.dense(TYPES[type], ne)


def like(tensor: Tensor) -> Layout:
    """A new tensor with the type and `ne` of another."""
    return Layout.dense(tensor.layout.type, tensor.ne)


def elementwise(a: Tensor, **_: Any) -> Layout:
    """The shape rule of an op that maps floats to floats of the same shape."""
    floats(a)
    return like(a)


def pairwise(a: Tensor, b: Tensor, **_: Any) -> Layout:
    floats(a, b)
    same_ne(a, b)
    return like(a)
