"""Which panel a display has open. Its layer and head outlast a change of panel or evaluation."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Choice:
    name: str | None = None
    layer: int | None = None  # None is the output, or else the first layer that the panel has
    head: int = 0
    part: int = 0  # among a layer's attentions or routers
    kept: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # by panel: a key, and its work
