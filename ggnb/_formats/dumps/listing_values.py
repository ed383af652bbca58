"""A key's value as each listing prints it. Every function gives None for one that is cut short."""

import ast
import json
import re
import warnings
from typing import Any

from ggnb._formats.dumps.listed import f32
from ggnb._formats.dumps.outline import NOT_FINITE, number

_DUMPED_LENGTH = 60  # characters of a string that gguf-dump prints
_INTEGER = re.compile(r"-?\d{1,20}")
_FLOAT = re.compile(rf"-?(?:\d++(?:\.\d++)?+(?:e[-+]\d++)?+|{NOT_FINITE})")
_SIX_DECIMALS = re.compile(rf"-?(?:\d++\.\d{{6}}|{NOT_FINITE})")
_CODE = re.compile(r"(`++)(.*?)\1(?!`)")  # in Markdown
_ELLIPSIS = "...", "…"


def of_loader(type: str, count: int | None, text: str) -> Any:
    """type: such as "u32", of the value or of each of its `count` items."""
    if text.endswith(_ELLIPSIS):
        return None
    if type == "str":
        return text.replace("\\n", "\n") if count is None else _counted(_parsed(text), count)
    cells = [text] if count is None else _cells(text)
    if type.startswith("f") and not all(map(_SIX_DECIMALS.fullmatch, cells)):
        return None
    return _numbers(type, count, cells)


def of_dump(type: str, count: int | None, text: str) -> Any:
    """type: such as "UINT32"."""
    if type != "STRING":
        return _numbers(type.lower(), count, [text] if count is None else _cells(text))
    spans = [_unpadded(found[2]) for found in _CODE.finditer(text)]
    if text.lstrip("[ ").startswith("`"):
        if any(ellipsis in _CODE.sub("", text) for ellipsis in _ELLIPSIS):
            return None
        return _counted(spans, count) if count is not None else next(iter(spans), None)
    value = "" if text == "``" else _parsed(text)
    if count is not None:
        return _counted(value, count)
    is_whole = isinstance(value, str) and len(value) < _DUMPED_LENGTH
    return value if is_whole and not value.endswith(_ELLIPSIS) else None


def scalar(type: str, text: str) -> Any:
    if type == "bool":
        return {"true": True, "false": False}.get(text.lower())
    if not type.startswith("f"):
        return int(text) if _INTEGER.fullmatch(text) else None
    if not _FLOAT.fullmatch(text):
        return None
    return number(text) if type.endswith("64") else f32(number(text))


def _numbers(type: str, count: int | None, cells: list[str]) -> Any:
    values = [scalar(type, cell) for cell in cells]
    if None in values:
        return None
    return values[0] if count is None else _counted(values, count)


def _cells(text: str) -> list[str]:
    if not (text.startswith("[") and text.endswith("]")):
        return [""]
    return text[1:-1].replace(",", " ").split()


def _counted(values: Any, count: int) -> list[Any] | None:
    is_plain = isinstance(values, list) and all(isinstance(x, int | float | str) for x in values)
    return values if is_plain and len(values) == count else None


def _unpadded(code: str) -> str:
    return code[1:-1] if code.startswith(" `") or code.endswith("` ") else code


def _parsed(text: str) -> Any:
    """A string or a list of them, quoted as JSON or as Python does."""
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
