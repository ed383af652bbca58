"""ggml's binary interface, through ctypes."""

import ctypes as c
import os
from typing import Any

POINTER, SIZE = c.c_void_p, c.c_size_t


class Tensor(c.Structure):
    """The fields before the name, whose length differs between builds."""

    _fields_ = (
        ("type", c.c_int),
        ("buffer", POINTER),
        ("ne", c.c_int64 * 4),
        ("nb", SIZE * 4),
        ("op", c.c_int),
        ("op_params", c.c_int32 * 16),
        ("flags", c.c_int32),
        ("src", POINTER * 10),
        ("view_src", POINTER),
        ("view_offs", SIZE),
        ("data", POINTER),
    )


class ContextParams(c.Structure):
    _fields_ = (("size", SIZE), ("memory", POINTER), ("no_alloc", c.c_bool))


class GgufParams(c.Structure):
    _fields_ = (("no_alloc", c.c_bool), ("context", POINTER))


class Refusal(Exception):
    """Completes "The build …"."""


# Calls go through the global scope, where a preloaded library comes first.
SCOPE = c.CDLL(None)


def call(name: str, *arguments: Any, returns: Any = POINTER) -> Any:
    """Whole numbers and pointers are passed alike, as 64 bits."""
    try:
        function = getattr(SCOPE, name)
    except AttributeError:
        raise Refusal(f"has no {name}, so it is too old for ggnb") from None
    function.restype = returns
    return function(*(c.c_int64(a) if isinstance(a, int) else a for a in arguments))


def text(name: str, *arguments: Any) -> str:
    return str(call(name, *arguments, returns=c.c_char_p).decode(errors="replace"))


def library_of(address: int | None) -> str | None:
    """The loaded file that an address lies in."""
    info = (POINTER * 4)()
    found = call("dladdr", address or 0, info, returns=c.c_int)
    return os.fsdecode(c.string_at(info[0] or 0)) if found else None


def load(path: str) -> None:
    try:
        c.CDLL(path, c.RTLD_GLOBAL)
    except OSError as error:
        raise Refusal(f"cannot be loaded: {error}") from None


def address_of(function: Any) -> int | None:
    return c.cast(function, POINTER).value
