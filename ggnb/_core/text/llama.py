"""The text of llama.cpp's eval callback, as it has been since February 2026."""

from collections.abc import Iterator

import numpy as np

from ggnb._base.errors import printable
from ggnb._core.strided import Strided, decode
from ggnb._core.text.grid import MAX_PRINTED, Grid, grid_of, like_printf, numbers, with_gaps
from ggnb._core.types import Array
from ggnb._core.value import Value, strided_of

_PIECE = 2**18  # elements summed at a time


def text(value: Value, *, edge: int = 3, precision: int = 4) -> str:
    # The original prints no quantised node's values. It never prints a leaf at all.
    if value.tensor.layout.type.quantised and not value.tensor.is_leaf:
        return _header(value)
    grid = grid_of(value, (MAX_PRINTED, edge, edge, edge))
    corners = value.trace.store.corners(value.tensor)
    total = corners.sum if corners else None
    if grid and value.complete:
        total = _sequential_sum(strided_of(value))
    footer = [] if total is None else [f"    sum = {like_printf(total, 6)}"]
    if grid is None:
        return "\n".join([_header(value), *footer])
    blocks = _blocks(value, grid, precision)
    return "\n".join([_header(value), *(line for block in blocks for line in (block, *footer))])


def _header(value: Value) -> str:
    first, second = (*value.src, None, None)[:2]
    if value.op == "CPY" and first is not None and second is None:  # a log has no parameters
        second = value  # in ggml, a cast is its own destination
    name = printable(value.name)
    padding = " " * (24 - len(name.encode()))
    sources = ", ".join("" if s is None else printable(s.name) + _ne(s) for s in (first, second))
    return (
        f"common_debug_cb_eval: {padding}{name} = ({printable(value.type)}) "
        f"{printable(value.op):>10}({sources}}}) = {_ne(value)}"
    )


def _ne(value: Value) -> str:
    return f"{{{', '.join(map(str, value.ne))}}}"


def _blocks(value: Value, grid: Grid, precision: int) -> Iterator[str]:
    """One text for each index of axis 3."""

    def joined(separator: str, items: list[str], axis: int, gap: str) -> str:
        return separator.join(
            with_gaps(items, grid.indices[3 - axis], value.ne[axis], lambda _: gap)
        )

    def row(values: Array) -> str:
        cells = [like_printf(number, precision).rjust(12) for number in numbers(values)]
        return f"            [{joined(', ', cells, 0, '   ...')}  ],\n"

    def matrix(rows: Array) -> str:
        lines = joined("", list(map(row, rows)), 1, "            ..., \n")
        return f"        [\n{lines}        ],\n"

    values = _as_f32(grid.values) if value.complete else grid.values
    for block in values:
        matrices = joined("", list(map(matrix, block)), 2, "        ..., \n")
        yield f"    [\n{matrices}    ]"


def _as_f32(values: Array) -> Array:
    with np.errstate(all="ignore"):
        return values.astype(np.float32)


def _sequential_sum(strided: Strided) -> float:
    """Adds one value at a time in f32, so that it rounds as the original's loop does."""
    if not strided.layout.size:
        return 0.0
    total = np.zeros(1, np.float32)
    for piece in np.lib.Arrayterator(strided.elements(), _PIECE):
        if piece.view(f"u{piece.itemsize}").any():  # most of a cache is zero
            values = _as_f32(decode(strided.layout.type, piece)).reshape(-1)
            with np.errstate(all="ignore"):
                total = np.cumsum(np.concatenate([total, values]), dtype=np.float32)[-1:]
    return float(total[0])
