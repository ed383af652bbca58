"""Nodes from files: their parameters by name, and whether ggnb can compute them."""

import functools
from collections.abc import Mapping
from typing import Any

from ggnb._core import LEAF, Error, Layout, printable, trimmed
from ggnb._core.tensor import Sources
from ggnb.ops._op import OPAQUE, OPS, Op
from ggnb.ops._params import OP_PARAMS_BYTES, encode

# A node's parameters, and why it is opaque (None if it is not).
Reading = tuple[dict[str, Any], str | None]


def interpret(
    desc: str, op_params: bytes, src: Sources, layout: Layout, ggml_version: str | None = None
) -> Reading:
    """Read a node that ggml made. Whatever the arguments hold, this raises nothing.

    The node keeps its recorded `layout`: only its type and `ne` must be what the shape rule says.
    """
    if desc not in OPS:
        return interpret_named(desc, {}, src, layout)
    op, raw = OPS[desc], bytes(op_params).ljust(OP_PARAMS_BYTES, b"\0")
    params, reason = _interpret(op, _read(op, raw), src, layout)
    if reason is None and (slot := _unknown_slot(op, raw, tuple(params.items()))) is not None:
        release = printable(f"ggml {ggml_version or ''}".strip())
        reason = f"{release} gave it a parameter that ggnb does not know, in op_params[{slot}]"
    return params, reason


def interpret_named(desc: str, params: Mapping[str, Any], src: Sources, layout: Layout) -> Reading:
    """As `interpret`, for parameters that are already named."""
    if desc == LEAF:
        return {}, None
    if desc not in OPS:
        return {}, OPAQUE.get(desc, f"ggnb does not know the op {printable(desc)}")
    return _interpret(OPS[desc], params, src, layout)


def _interpret(op: Op, given: Mapping[str, Any], src: Sources, layout: Layout) -> Reading:
    sources: list[Any] = list(src)
    while sources and sources[-1] is None:
        sources.pop()
    params: dict[str, Any] = {}
    try:
        op.check_sources(sources)
        given = {**given, **{p.name: p.recover(layout, sources) for p in op.params if p.recover}}
        if op.upgrade:
            given.update(op.upgrade(given, layout, sources))
        params = op.checked(given)
        if op.formula is None:
            layout.check("the view")  # A view is its layout; there is nothing to compute.
            return params, None
        layout.check("the result")
        expected = op.shape(*sources, **params)
        if expected[:2] != layout[:2]:
            raise Error(
                f"its operands give {expected.type.name} with ne {trimmed(expected.ne)}, "
                f"but it is {printable(layout.type.name)} with ne {trimmed(layout.ne)}."
            )
    except Error as error:
        return params, str(error).splitlines()[0].removesuffix(".")
    return params, None


@functools.lru_cache(maxsize=4096)
def _read(op: Op, raw: bytes) -> Mapping[str, Any]:
    return {param.name: param.read(raw) for param in op.params if param.slot is not None}


@functools.lru_cache(maxsize=4096)
def _unknown_slot(op: Op, raw: bytes, params: tuple[tuple[str, Any], ...]) -> int | None:
    """The first slot that holds something which `params` do not account for."""
    known = encode(op, dict(params)).ljust(len(raw), b"\0")
    ignored = (*op.ignored, 0) if op.variant else op.ignored
    for slot in range(len(raw) // 4):
        word = slice(4 * slot, 4 * slot + 4)
        if slot not in ignored and any(raw[word]) and raw[word] != known[word]:
            return slot
    return None
