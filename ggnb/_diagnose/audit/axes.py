"""What kernels call the places along each axis of an op's result and operands."""

from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

_PLAIN = ("column", "row", "plane", "batch")
_BY_TOKEN = ("channel", "head", "token", "sequence")
_SCORES = ("cell", "row", "head", "sequence")
_QUERIES = ("channel", "token", "head", "sequence")
_CACHE = ("channel", "cell", "head", "sequence")


def noun(op: str, axis: int, slot: int | None = None) -> str:
    """`axis` is ggml's. Without a `slot`, it is the result's."""
    return _nouns(op, slot)[axis]


def _nouns(op: str, slot: int | None) -> tuple[str, ...]:
    name = None if slot is None else list(OPS[op].slots)[slot]
    if op in traits.FLASH_ATTENTION:
        named = {None: _BY_TOKEN, "q": _QUERIES, "k": _CACHE, "v": _CACHE, "mask": _SCORES}
        return named.get(name, ("element", *_PLAIN[1:]))
    if op in traits.SOFTMAX:
        return _SCORES
    if op in traits.ROTATION:
        return ("element", *_PLAIN[1:]) if slot else _BY_TOKEN
    if op in traits.ROUTING and op in traits.PRODUCT:
        return ("column", "row", "expert" if slot == 0 else "token", "batch")
    if op in traits.PRODUCT:
        return ("column", "row", "head", "batch")
    if op in traits.RECURRENCE and slot is not None:
        return _BY_TOKEN
    return _PLAIN
