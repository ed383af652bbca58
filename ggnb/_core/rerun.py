"""What the recorder saw when it ran a stepped evaluation again, undisturbed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from ggnb._core.layout import Layout
from ggnb._core.strided import Strided
from ggnb._core.tensor import Tensor
from ggnb._core.types import Bytes

# Gives parts of a buffer, each with its first byte's place. They are read only then.
Excerpt = Callable[[], Iterable[tuple[int, Bytes]]]


class Outcome(StrEnum):
    """How the outputs, caches and states of the two runs compare. Files hold these spellings."""

    SAME = "same"  # bit for bit
    NARROWED = "narrowed"  # they differ, and fusing the groups accounts for every bit of that
    UNEXPLAINED = "unexplained"  # they differ, and the groups do not account for it
    RACE = "race"  # two undisturbed runs differ
    UNREPEATABLE = "unrepeatable"  # two stepped runs differ
    CALLBACK = "callback"  # the program's eval callback changed the undisturbed run
    UNFINISHED = "unfinished"  # the program, ggml or the recording ended on the way
    CUSTOM_OP = "custom op"  # not run again
    UNREADABLE = "unreadable"  # not run again


class Group(NamedTuple):
    """Nodes that ran in one go, with the values that they had in the undisturbed run."""

    nodes: Sequence[Tensor]
    operands: Sequence[tuple[Tensor, Excerpt]]  # but for weights; by their buffer's first owner
    results: Mapping[Tensor, Excerpt]  # of the nodes that something outside the group needs
    overwritten: Mapping[Tensor, tuple[Excerpt, Excerpt]]  # other tensors, before and after


class Rerun(NamedTuple):
    outcome: Outcome
    groups: Sequence[Group]
    left: Mapping[Tensor, Excerpt]  # by a buffer's last writer, where the two runs differ
    parted: Tensor | None  # the first output or write that differs
    seconds: float | None = None  # of the undisturbed run, if there was one
    unsteady: Sequence[Tensor] = ()  # nodes that, run alone, gave two results from the same inputs


def elements_of(tensor: Tensor, excerpt: Excerpt) -> Strided:
    """Those of an excerpt of its buffer, end to end."""
    type = tensor.layout.type
    packed = np.concatenate([np.empty(0, np.uint8), *(part for _, part in excerpt())])
    return Strided(packed, Layout.dense(type, [len(packed) // type.size * type.block]))


def lay_over(buffer: Bytes, excerpt: Excerpt) -> Bytes:
    for start, part in excerpt():
        buffer[start : start + len(part)] = part
    return buffer
