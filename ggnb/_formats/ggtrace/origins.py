"""The code that built a tensor: from a graph's call stacks, and to and from a saved graph."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ggnb._core.tensor import Origin
from ggnb._formats.ggtrace.plain import expect, natural, text

_DEPTH = 16  # frames that are looked at, inlined ones included
_LONGEST = 2**12  # characters of a symbol
# They make the same node for every caller, so only the caller tells what it is for.
_WRAPPERS = {"build_lora_mm", "build_lora_mm_id", "build_mm", "ggml_mul_mat_aux"}
_LIBRARY_CODE = ("std::", "__gnu_cxx::", "__invoke", "_M_invoke", "_FUN")
_OUTSIDE_THE_PROGRAM = {"__libc_start_call_main", "__libc_start_main", "_start", "start_thread"}
_NOISE = re.compile(
    r"\(anonymous namespace\)::|\[abi:\w+\]|\.(isra|part|constprop|cold|llvm|lto).*"
)
_OPERATOR = re.compile(r"\boperator ?(\(\)|\[\]|[-+*/%^&|~!=<>,]+)")


class Frame(NamedTuple):
    function: str  # demangled, with its arguments
    file: str = ""
    line: int = 0


# By a module's path and an address in it: the functions inlined there, and last their host.
Lines = dict[tuple[str, int], list[Frame]]


def lines_in(notes: Iterable[Mapping[str, Any]]) -> Lines:
    return {
        (text(path), natural(address)): [Frame(text(f), text(n), natural(i)) for f, n, i in frames]
        for note in notes
        for path, address, frames in note.get("lines", ())
    }


def saved_lines(lines: Lines) -> list[Any]:
    return [[*place, frames] for place, frames in lines.items() if frames]


def recorded_origins(content: Mapping[str, Any], lines: Lines) -> list[Origin | None]:
    """One for each of a graph's stacks."""
    calls = [_inlined(entry, lines) for entry in content.get("frames", ())]
    return [
        _origin([frame for number in stack[:_DEPTH] for frame in calls[natural(number)]])
        for stack in content.get("stacks", ())
    ]


def read_origin(entry: Mapping[str, Any]) -> Origin | None:
    if "origin" not in entry:
        return None
    file, line = entry["origin"]
    callers = tuple(map(text, expect(entry.get("callers", []), list)))
    return Origin(text(file), natural(line), text(entry.get("function", "")), callers)


def saved_origin(origin: Origin | None) -> dict[str, Any]:
    if origin is None:
        return {}
    named = {"function": origin.function or None, "callers": origin.callers or None}
    return {"origin": tuple(origin), **named}


def _inlined(entry: Sequence[Any], lines: Lines) -> list[Frame]:
    symbol, *place = entry
    *inner, outer = lines.get(tuple(place)) or [Frame("")]
    # Debug information may lack a static function's class, which its symbol has.
    frames = [*inner[:_DEPTH], outer._replace(function=text(symbol) or outer.function)]
    return [frame._replace(function=plain_name(frame.function[:_LONGEST])) for frame in frames]


def _origin(frames: Sequence[Frame]) -> Origin | None:
    own: list[Frame] = []
    for frame in frames:
        if frame.function.removesuffix("_impl") in _OUTSIDE_THE_PROGRAM:
            break
        if not frame.function.startswith(_LIBRARY_CODE):
            own.append(frame)
    while own and not (own[-1].function or own[-1].file):
        own.pop()
    if not own or not (own[0].function or own[0].file):
        return None  # its caller may be far from the code in question
    at = 0
    while _is_wrapper(own[at]) and own[at + 1 :] and own[at + 1].function:
        at += 1
    function, file, line = own[at]
    return Origin(file, line, function, tuple(frame.function for frame in own[:_DEPTH]))


def _is_wrapper(frame: Frame) -> bool:
    return frame.function.rpartition("::")[2] in _WRAPPERS


@functools.lru_cache(maxsize=4096)
def plain_name(symbol: str) -> str:
    """Without return type, template arguments or parameters. A lambda has its function's name."""
    symbol = _NOISE.sub("", symbol)
    operator = _OPERATOR.search(symbol)
    name, depth = "", 0
    for character in _OPERATOR.sub("operator", symbol):
        if character in "({" and not depth:
            break
        depth += (character == "<") - (character == ">")
        name += "" if depth or character == ">" else character
    name = name.strip().rpartition(" ")[2].removesuffix("::")
    if name in ("operator", "decltype"):
        return ""  # a lambda of which debug information says no more, or a computed return type
    if operator and name.endswith("::operator"):
        return name + operator[1]
    *scopes, last = name.split("::")
    return "::".join(scopes) if scopes[-1:] == [last] else name  # a constructor is its class
