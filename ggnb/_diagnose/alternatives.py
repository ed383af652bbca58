"""The values that a discrete parameter may be mistaken for, in a model or in a kernel."""

from typing import Any

from ggnb.ops._params import Bool, Enum, Int, Kind

_SHARES = (1, 1 / 2, 1 / 4, 3 / 4, 1 / 8)  # of a row, which a count such as n_dims may be


def alternatives(kind: Kind, old: Any, row_length: int) -> list[Any]:
    if isinstance(kind, Enum):
        return list(kind.numbers)
    if isinstance(kind, Bool):
        return [not old]
    if isinstance(kind, Int) and old is not None:
        shares = (int(row_length * share) for share in _SHARES)
        return list(dict.fromkeys((*shares, 2 * old, old // 2, old + 1, old - 1, -old, 0)))
    return []
