"""A tensor as text."""

from typing import TYPE_CHECKING, Any

from ggnb._core.layout import trimmed

if TYPE_CHECKING:
    from ggnb._core.value import Value


def format_value(value: "Value", style: str, **options: Any) -> str:
    return f"{value._label} {value.type} ne={trimmed(value.ne)}"
