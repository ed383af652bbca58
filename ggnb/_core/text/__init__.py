"""A tensor as text, in ggnb's style or that of a tool that it replaces."""

from typing import Any

from ggnb._base.errors import Error
from ggnb._base.mistakes import is_whole, keyword_hint
from ggnb._core.text import llama, ollama, own
from ggnb._core.value import Value

STYLES: dict[str, Any] = {"ggnb": own.text, "llama": llama.text, "ollama": ollama.text}

_RANGES = {"edge": range(1, 2**31), "precision": range(100)}


def format_value(value: Value, style: str, **options: Any) -> str:
    given = checked_options(style, options)
    return str(STYLES[style](value, **given))


def checked_options(style: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options that are set, or an Error if the style does not take them."""
    if not isinstance(style, str) or style not in STYLES:
        raise Error(f"There is no style {style!r}; the styles are {', '.join(map(repr, STYLES))}.")
    known = STYLES[style].__kwdefaults__
    given = {name: option for name, option in options.items() if option is not None}
    for name, option in given.items():
        if name not in known:
            hint = keyword_hint(name, known) or f" It has {', '.join(known)}."
            raise Error(f"The style {style!r} has no option {name!r}.{hint}")
        allowed = _RANGES.get(name)
        if allowed and not (is_whole(option) and int(option) in allowed):
            raise Error(
                f"{name} is a whole number from {allowed[0]} to {allowed[-1]}, but got {option!r}."
            )
    return given
