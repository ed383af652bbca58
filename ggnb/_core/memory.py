"""Where a recorded program kept its tensors, and what befell them there."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from ggnb._core.layout import Layout
from ggnb._core.rerun import Excerpt
from ggnb._core.tensor import Tensor
from ggnb._core.types import Array, Bytes


class Place(NamedTuple):
    buffer: int  # its number within the evaluation
    name: str  # of that buffer; empty for the memory of ggml's contexts
    address: int


class Author(StrEnum):
    """Who made a change. Files hold these spellings."""

    NODE = "node"
    PROGRAM = "program"  # its eval callback, or its cache of weights
    EITHER = "either"


class Change(NamedTuple):
    victim: Tensor  # an owner, or a scheduler's copy
    excerpt: Excerpt  # parts of its buffer afterwards, which hold all that changed
    author: Author
    suspects: Sequence[Tensor]  # the nodes that ran since the victim was last seen intact
    readers: Sequence[tuple[Tensor, int]]  # the nodes that meet these parts, each with its slot
    outlives: bool  # whether the program goes on with the victim after the evaluation


def bytes_of(buffer: Bytes, layout: Layout) -> Array:
    """A view of each element's bytes: (ne3, ne2, ne1, blocks, bytes). There must be some."""
    shape, strides = (*layout.blocks[::-1], layout.type.size), (*layout.nb[::-1], 1)
    return np.ndarray(shape, np.uint8, buffer, layout.offset, strides)
