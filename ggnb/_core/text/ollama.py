"""The look of ollama's `ggml_debug`: a tensor, then its sources."""

from collections.abc import Sequence

from ggnb._base.errors import printable
from ggnb._core.text.grid import grid_of, like_printf, nested, numbers
from ggnb._core.types import Array
from ggnb._core.value import Value


def text(value: Value, *, verbose: bool = True, edge: int = 3, precision: int = 6) -> str:
    lines = []
    for mark, shown in ((">>>", value), *((" ??", s) for s in value.src if s is not None)):
        ne = " ".join(map(str, shown.ne))
        lines.append(printable(f"{mark} {shown.name} {shown.op} ({shown.type}): [{ne}]"))
        if verbose:
            lines.append(_values(shown, edge, precision))
    return "\n".join(lines)


def body(cells: Sequence[str], indices: Sequence[Array], shape: Sequence[int]) -> str:
    return nested(cells, indices, shape, lambda n: f"... ({n} more)", comma=", ", indent=4)


def _values(value: Value, edge: int, precision: int) -> str:
    if 0 in value.ne:
        return "    []"
    grid = grid_of(value, (edge,) * 4)
    if grid is None:
        return "    <no values>"
    decimals = 0 if value.tensor.layout.type.integer else precision
    cells = [
        str(n) if isinstance(n, int) else like_printf(n, decimals) for n in numbers(grid.values)
    ]
    return body(cells, grid.indices, value.shape)
