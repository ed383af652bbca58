"""Attention masks: rows that hide everything, and bad values that lie under them."""

import numpy as np

from ggnb._analysis.masks import mask_slot
from ggnb._core.store import Store
from ggnb._core.tensor import Tensor
from ggnb._core.types import Array
from ggnb._diagnose.pieces import chunks


def has_sinks(node: Tensor) -> bool:
    """Sinks take the weight of a row that sees nothing, which makes such a row well defined."""
    return any(node.src[(mask_slot(node) or 0) + 1 :][:1])


def blind_rows(store: Store, node: Tensor, *, scores: bool) -> Array | None:
    """The indices (n, 3) of the rows that see no cell; with `scores`, their -Inf count too."""
    hidden = _hidden(store, node)
    if scores:
        if (values := store.operand(node, 0)) is None:
            return None
        own = np.isneginf(values.numpy())
        hidden = own if hidden is None else own | _tiled(hidden, own.shape)
    return None if hidden is None else np.argwhere(hidden.all(axis=-1) & bool(hidden.shape[-1]))


def under_the_mask(store: Store, node: Tensor, slot: int) -> bool:
    """Whether every NaN and +Inf of the operand is in a cell that no query attends to."""
    operand = store.operand(node, slot)
    if operand is None or node.opaque:
        return False
    if node.op == "MUL_MAT" and slot == 0 and _is_attention_weights(node.reads[1]):
        weights = store.operand(node, 1)
        unused, axis = weights and (weights.numpy() == 0).all(axis=(0, 1, 2)), 3
    elif (node.op, slot) in (("SOFT_MAX", 0), ("FLASH_ATTN_EXT", 1), ("FLASH_ATTN_EXT", 2)):
        hidden = _hidden(store, node)
        unused = None if hidden is None else hidden.all(axis=(0, 1, 2))
        axis = 3 if node.op == "SOFT_MAX" else 2
    else:
        return False
    if unused is None or len(unused) != operand.layout.ne[3 - axis]:
        return False
    others = tuple({0, 1, 2, 3} - {axis})
    cells = np.concatenate(
        [at[3 - axis] + np.flatnonzero((~(x < np.inf)).any(others)) for at, x in chunks(operand)]
    )
    return bool(cells.size and unused[cells].all())


def _is_attention_weights(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.op == "SOFT_MAX"


def _hidden(store: Store, node: Tensor) -> Array | None:
    """Where the mask is -Inf, without the rows that only pad it."""
    mask, queries = store.operand(node, (mask_slot(node) or 0)), node.src[0]
    if mask is None or queries is None:
        return None
    return np.isneginf(mask.numpy()[:, :, : queries.ne[1]])


def _tiled(mask: Array, shape: tuple[int, ...]) -> Array:
    return np.tile(mask, [n // m for n, m in zip(shape, mask.shape, strict=True)])
