"""Python's operators, NumPy's ufuncs and DLPack, for what can give its values as an array."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from ggnb._base.errors import Error
from ggnb._base.mistakes import WrongCall
from ggnb._core.foreign import is_array, to_numpy, widened
from ggnb._core.types import Array

_DLPACK_CPU = (1, 0)  # the kind of device, and its number


def is_operand(other: Any) -> bool:
    return isinstance(other, numbers.Number) or is_array(other)


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> Any:
        if not (is_operand(other) or isinstance(other, list | tuple)):
            return NotImplemented
        return ufunc(*map(_operand, (other, self) if reflected else (self, other)))

    return apply


def _both(ufunc: np.ufunc) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _operator(ufunc), _operator(ufunc, reflected=True)


def _unary(ufunc: np.ufunc) -> Callable[[Any], Any]:
    return lambda self: ufunc(self)


def _operand(given: Any) -> Any:
    """Python's numbers stay as they are, so that they take the array's type."""
    if isinstance(given, np.ndarray):
        return widened(given)
    return widened(to_numpy("An operand", given)) if is_array(given) else given


class Arithmetic:
    """Results are NumPy arrays. bf16 and fp8 count as f32, as they do in ggml's kernels."""

    __slots__ = ()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A new array, which is the caller's to change."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, Arithmetic) for target in written):
            raise Error("A Value cannot be written to. Its .numpy() is a copy that can.")
        if "where" in options:
            options["where"] = _operand(options["where"])
        kept = inputs[:1] if method == "at" else ()
        return getattr(ufunc, method)(*kept, *map(_operand, inputs[len(kept) :]), **options)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Always a copy: few consumers respect a read-only flag."""
        if copy is False:
            raise BufferError("A Value's memory is not shared. Leave out copy=False.")
        return widened(self.__array__()).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __float__(self) -> float:
        if (array := self.__array__()).size != 1:
            raise WrongCall(f"Only a Value of one element is a number; this has {array.size}.")
        return float(array.item())

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else str(self)

    def __int__(self) -> int:
        float(self)  # which refuses several elements, but may round an i64
        return int(self.__array__().item())

    __add__, __radd__ = _both(np.add)
    __sub__, __rsub__ = _both(np.subtract)
    __mul__, __rmul__ = _both(np.multiply)
    __matmul__, __rmatmul__ = _both(np.matmul)
    __truediv__, __rtruediv__ = _both(np.true_divide)
    __floordiv__, __rfloordiv__ = _both(np.floor_divide)
    __mod__, __rmod__ = _both(np.remainder)
    __divmod__, __rdivmod__ = _both(np.divmod)
    __pow__, __rpow__ = _both(np.power)
    __and__, __rand__ = _both(np.bitwise_and)
    __or__, __ror__ = _both(np.bitwise_or)
    __xor__, __rxor__ = _both(np.bitwise_xor)
    __lshift__, __rlshift__ = _both(np.left_shift)
    __rshift__, __rrshift__ = _both(np.right_shift)
    __lt__, __gt__ = _both(np.less)
    __le__, __ge__ = _both(np.less_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
