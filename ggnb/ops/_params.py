"""An op's parameters: by name in ggnb, by position in ggml's `op_params`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Param:
    name: str
    slot: int | None  # in `op_params`; None if ggml keeps it only in the result's type or shape
    kind: Any
    default: Any = None

    def checked(self, value: Any) -> Any:
        return value
