"""`gguf-dump --json`. It is read entry by entry, so that one which is cut off still opens."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ggnb._core import Trace
from ggnb._formats.dumps.lines import Lines
from ggnb._formats.dumps.listed import Model, traces_of
from ggnb._formats.dumps.listing_values import scalar
from ggnb._formats.safetensors import MAX_JSON

_FIELD = r'"(?:index|type|offset|array_types|shape|value)"'
_ENTRY = re.compile(rf'("(?:[^"\\]|\\.){{0,256}}+")\s*+:\s*+(?=\{{\s*+{_FIELD})')
_START = re.compile(
    r'"GGUF\.\w++"\s*+:|"index":\s*+\d++,\s*+"(?:type":\s*+"[A-Z]\w++",\s*+"offset"|shape")'
)
_QUOTED = re.compile(r"^[>\s]*>")
_MAX_DAMAGED = 8  # entries; each may take a pass over the text


def starts(line: str) -> bool:
    return '"' in line and _START.search(line) is not None


def read(lines: Lines) -> Sequence[Trace]:
    model, entries = Model(), list(_entries(json_text(lines), lines))
    for name, entry in sorted(entries, key=lambda it: _number("i", it[1].get("index")) or 0):
        shape = entry.get("shape")
        ne = [_number("i", n) for n in shape] if isinstance(shape, list) else [None]
        if shape is None:
            model.put(name, _value(entry))
        elif len(ne) <= 4 and None not in ne:
            model.add_tensor(name, str(entry.get("type"))[:32], str(ne)[1:-1], lines, lines.number)
        else:
            lines.note(f"the shape of {name} is not one of ggml's, so it is left out")
    return traces_of([model], lines)


def _value(entry: dict[str, Any]) -> Any:
    """As its stated type: a tool that rewrites JSON may add a point to a number, or drop one."""
    value, types = entry.get("value"), entry.get("array_types")
    type = str(types[-1] if isinstance(types, list) and types else entry.get("type")).lower()
    items = value if isinstance(value, list) else [value]
    if type != "string":
        items = [_number(type, item) for item in items]
    if not all(isinstance(item, int | float | str) for item in items):
        return None
    return items if isinstance(value, list) else items[0]


def _number(type: str, given: object) -> Any:
    return (
        scalar(type, str(given).removesuffix(".0"))
        if isinstance(given, int | float | str)
        else None
    )


def json_text(lines: Lines) -> str:
    """Without the marks of a quotation, and within the limits on any JSON."""
    parts, size, items = list[str](), 0, 0
    for line in lines:
        lines.keep_going()
        size, items = size + len(line), items + sum(map(line.count, "[{,"))
        if size > MAX_JSON or items > MAX_JSON // 16:
            raise lines.error(f"past the limit of {MAX_JSON} bytes or {MAX_JSON // 16} JSON items")
        is_piece = parts and not parts[-1].endswith("\n")
        parts.append((line if is_piece else _QUOTED.sub("", line)).replace("\xa0", " "))
    return "".join(parts)


def _entries(text: str, lines: Lines) -> Iterator[tuple[str, dict[str, Any]]]:
    decoder, at, damaged = json.JSONDecoder(), 0, 0
    while damaged < _MAX_DAMAGED and (found := _ENTRY.search(text, at)):
        try:
            name, (entry, at) = json.loads(found[1]), decoder.raw_decode(text, found.end())
        except (ValueError, RecursionError):
            at, damaged = found.end(), damaged + 1
            lines.note(f"the entry {found[1]} is cut off or damaged", text.count("\n", 0, at) + 1)
        else:
            lines.found_tensor()
            yield name, entry
