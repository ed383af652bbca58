"""The C++ side. Every entry point checks its input, and raises ValueError for what it refuses."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8] | bytes | memoryview  # contiguous; any alignment
_Four: TypeAlias = tuple[int, int, int, int]
# A buffer's number, then a layout in it: type, ne, nb and offset.
_Operand: TypeAlias = tuple[int, str, _Four, _Four, int]
_Values: TypeAlias = tuple[_Bytes, str, _Four, _Four, int]
# The op, its op_params, its sources, its result, the size of its buffer, and whether that is kept.
# The result's number is of the buffer that it is written over, or -1.
_Step: TypeAlias = tuple[str, bytes, Sequence[_Operand | None], _Operand, int, bool]

class StepError(ValueError):
    """The step's number, the reason, and for an index out of range its slot, value and bound."""

    args: tuple[int, str, tuple[int, int, int] | None]

class Results:
    def buffer(self, step: int, /) -> NDArray[np.uint8]: ...
    def seconds(self, step: int, /) -> float: ...

class Program:
    """Buffers are numbered: those whose sizes are `given` first, then one for each step."""

    def __init__(self, given: Sequence[int], steps: Sequence[_Step], /) -> None: ...
    def run(self, given: Sequence[_Bytes], rounding: bool, threads: int, /) -> Results:
        """Zero threads means one for each core."""

def decode(type: str, blocks: _Bytes, /) -> NDArray[np.float32]: ...
def stats(
    type: str, buffer: _Bytes, ne: _Four, nb: _Four, offset: int, /
) -> tuple[float, float, float, float, float, int, int, int, int]:
    """min, max, mean, std and sum of the finite values; counts of NaN, +inf, -inf and zero."""

def agreement(
    actual: _Values, expected: _Values, bound: Sequence[float], /
) -> tuple[float, float, float, float, float, bool]:
    """The fields of core/agreement.h's `Agreement`, given those of its `Bound`."""

def crc32(data: _Bytes, /) -> int:
    """zlib's, but several times as fast."""

def kernels() -> list[str]: ...
def targets() -> list[str]:
    """The instruction sets that were compiled and that this processor has, best last."""

def use_target(name: str, /) -> None:
    """Switch instruction sets, for tests. Not while another thread is in native code."""
