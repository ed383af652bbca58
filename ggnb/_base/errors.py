"""The one exception type, and helpers for its messages."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class Error(Exception):
    """Raised for every failure that ggnb foresees. The message names the cause."""

    __module__ = "ggnb"


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def suggestion(word: str, known: Iterable[str], meant: Sequence[str] = ()) -> str:
    """A closing " Did you mean …?" sentence, or nothing when no known word is near.

    meant: the words to offer instead, if the caller knows better than their spelling does.
    """
    near = meant or difflib.get_close_matches(word, list(dict.fromkeys(known)), n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def require(module: str, purpose: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say what it was needed for and how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"{purpose} needs {module}, which could not be imported ({error}). Install it with "
            f"`pip install {module}`, or install ggnb with its [{extra}] extra."
        ) from error
