"""`gguf-dump --json`. It is read entry by entry, so that one which is cut off still opens."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ggnb._core import Trace
from ggnb._formats.dumps.lines import Lines
from ggnb._formats.dumps.listed import Model, traces_of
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
    model = Model()
    for name, entry in _entries(json_text(lines), lines):
        lines.found_tensor()
        shape, value = entry.get("shape"), entry.get("value")
        if shape is None:
            items = value if isinstance(value, list) else [value]
            model.put(name, value if all(isinstance(x, int | float | str) for x in items) else None)
        elif isinstance(shape, list) and len(shape) <= 4 and all(type(n) is int for n in shape):
            model.add_tensor(
                name, str(entry.get("type"))[:32], str(shape)[1:-1], lines, lines.number
            )
        else:
            lines.note(f"the shape of {name} is not one of ggml's, so it is left out")
    return traces_of([model], lines)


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
            yield name, entry
