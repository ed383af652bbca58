"""The types in which `gg.to_jax` holds buffers: f32 so as not to round, and none of 64 bits."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax

from ggnb._backends.jax.namespace import JaxNamespace
from ggnb._backends.jax.views import Held
from ggnb._backends.plan import Plan
from ggnb._core import TYPES, ElementType, Error, Layout, Tensor, blocks
from ggnb._core.types import type_of_dtype
from ggnb.ops._namespace import Packed


def first_versions(nodes: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """For each write among `nodes`, the owner whose buffer they began with."""
    first: dict[Tensor, Tensor] = {}
    for node in nodes:
        if node.over:
            first[node] = first.get(node.over, node.over)
    return first


def held_types(
    plan: Plan,
    edits: Sequence[Tensor],
    outputs: Iterable[Tensor],
    unpacked: Collection[Tensor],
    rounding: str | None,
) -> Held:
    """`unpacked` are the given owners whose values come in another type than their own."""
    nodes = (*plan.steps, *edits)
    first = first_versions(nodes)
    layouts: dict[Tensor, list[Layout]] = {}  # over all versions of each buffer
    uses = [(owner, owner) for owner in (*plan.given, *nodes)] + [(t, t.owner) for t in outputs]
    for tensor, owner in (*uses, *(use for n in nodes for use in zip(n.src, n.reads, strict=True))):
        if tensor and owner:
            layouts.setdefault(first.get(owner, owner), []).append(tensor.layout)
    computed = {first.get(node, node) for node in nodes}

    held: dict[Tensor | None, ElementType] = {}
    for owner, seen in layouts.items():
        own = owner.layout.type
        is_plain = all(_addresses_values(layout, own) for layout in seen)
        if wide := [layout.type for layout in seen if _without_x64(layout.type) != layout.type]:
            if not is_plain:
                raise Error(
                    f"the bytes of {plan.graph.index.label(owner)} are read both as "
                    f"{wide[0].name} and as another type, which needs JAX's x64."
                )
            held[owner] = _without_x64(own)
        elif is_plain and not own.integer and own.bits < 32:
            is_new = owner in computed or owner in unpacked
            if is_new and (rounding is None or (owner in unpacked and not blocks.can_encode(own))):
                held[owner] = TYPES["f32"]
    return held | {node: held[owner] for node, owner in first.items() if owner in held}


def _addresses_values(layout: Layout, type: ElementType) -> bool:
    """Whether a layout means the same over a buffer that holds `type`'s values in another type."""
    in_rows = not type.quantised or layout.nb[0] == type.size or layout.blocks[0] <= 1
    return layout.type == type and in_rows


def _without_x64(type: ElementType) -> ElementType:
    return type_of_dtype(jax.dtypes.canonicalize_dtype(type.dtype)) or type


def converted(xp: JaxNamespace, array: Any, own: ElementType, held: ElementType) -> Any:
    """An array of numbers, or of blocks of type `own`, as the elements of type `held`."""
    if array.dtype == held.dtype:
        return array
    if own.quantised and array.dtype == own.dtype:
        array = xp.decode(Packed(own, array.reshape(*array.shape[:-1], -1, own.size)))
    return xp.encode(array, held).data
