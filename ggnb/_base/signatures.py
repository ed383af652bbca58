"""What is wrong with the arguments of a call, by the function's signature."""

import collections.abc
import inspect
import numbers
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ggnb._base.errors import Error
from ggnb._base.mistakes import WrongCall, WrongValue, keyword_hint
from ggnb._base.words import counted, listed

_LONGEST = 60  # characters of an argument that is quoted
_DUCKS: dict[type, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    bool: numbers.Integral | None,
}
_WORDS = {
    "int": "a whole number",
    "bool": "True or False",
    "float": "a number",
    "str": "a string",
    "PathLike": "a path",
    "NoneType": "None",
    "Mapping": "a dict",
    **dict.fromkeys(("Sequence", "Iterable"), "a list"),
}


def explanation(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    error: Exception,
) -> Error | None:
    """What to raise in place of `error`, if the arguments account for that."""
    why = _mistake(function, arguments, keywords) or _passed_on(function, keywords, error)
    name = function.__qualname__.removesuffix(".__init__")
    kind = WrongValue if isinstance(error, ValueError) else WrongCall
    return kind(f"{name}: {why}\nIt is {name}{_usage(function)}.") if why else None


def _usage(function: Callable[..., Any]) -> inspect.Signature:
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    )


def _mistake(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> str | None:
    """None if the arguments are as they should be, so that the fault lies elsewhere."""
    signature = inspect.signature(function)
    parameters = signature.parameters
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError as refusal:
        given = arguments[1:] if "self" in parameters else arguments
        return _unbound(_usage(function), given, keywords) or f"{refusal}."
    for name, value in bound.arguments.items():
        parameter = parameters[name]
        is_one = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_one and not _fits(value, parameter.annotation):
            kinds = dict.fromkeys(_words(kind) for kind in _choices(parameter.annotation))
            return f"{name} is {' or '.join(kinds)}, but got {_described(value)}."
    return None


def _passed_on(
    function: Callable[..., Any], keywords: Mapping[str, Any], error: Exception
) -> str | None:
    """A keyword that the function handed to another of its module, which does not have it."""
    match = re.match(r"(\w+)\(\) got an unexpected keyword argument '(\w+)'", str(error))
    if not match or match[2] not in keywords or match[1] not in function.__globals__:
        return None
    return _no_keyword(match[2], inspect.signature(function.__globals__[match[1]]).parameters)


def _no_keyword(name: str, known: Collection[str]) -> str:
    return f"there is no keyword {name!r}.{keyword_hint(name, known)}"


def _unbound(
    usage: inspect.Signature, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> str | None:
    kinds = {name: p.kind for name, p in usage.parameters.items()}
    placed = [n for n, kind in kinds.items() if kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    named = [n for n, kind in kinds.items() if kind is inspect.Parameter.KEYWORD_ONLY]
    unknown = [name for name in keywords if name not in kinds]
    if unknown and inspect.Parameter.VAR_KEYWORD not in kinds.values():
        return _no_keyword(unknown[0], placed + named)
    required = [n for n in placed + named if usage.parameters[n].default is inspect.Parameter.empty]
    absent = [n for n in required if n not in keywords and n not in placed[: len(arguments)]]
    if len(arguments) > len(placed) and inspect.Parameter.VAR_POSITIONAL not in kinds.values():
        text = f"it takes {counted(len(placed), 'argument')} by position, not {len(arguments)}."
        if placed[-1:] == ["ne"] or absent == ["ne"]:
            return f"{text} Give the lengths together, as ne=(…)."
        if placed[:1] == ["command"]:
            return f"{text} Give the command's words together, as a list or a string."
        return f"{text} Name the rest, as in {(absent or named)[0]}=…." if named else text
    return f"it needs {listed(absent)}." if absent else None


def _choices(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _fits(value: Any, annotation: Any) -> bool:
    for choice in _choices(annotation):
        kind = typing.get_origin(choice) or choice
        if kind in (Any, inspect.Parameter.empty) or not isinstance(kind, type):
            return True
        if kind is collections.abc.Sequence:
            kind = collections.abc.Iterable  # as an array is
        if isinstance(value, _DUCKS.get(kind, kind)):
            return True
    return False


def _words(choice: Any) -> str:
    name = (typing.get_origin(choice) or choice).__name__
    return _WORDS.get(name, "an array" if name == "ndarray" else f"a {name}")


def _described(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST and text.isprintable() else type(value).__name__
