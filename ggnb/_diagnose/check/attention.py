"""Rows of attention that see no cell, and bad values that lie in cells which none sees."""

import numpy as np

from ggnb._analysis.masks import mask_slot
from ggnb._core import Array, Store, Tensor
from ggnb._diagnose.pieces import chunks
from ggnb.ops import _traits as traits
from ggnb.ops._op import slot_of


def mask_of(node: Tensor) -> Tensor | None:
    return _source(node, mask_slot(node))


def has_sinks(node: Tensor) -> bool:
    """Sinks take the weight of a row that sees nothing, which makes such a row well defined."""
    return _source(node, slot_of(node.op, "sinks")) is not None


def fully_masked_rows(store: Store, node: Tensor, *, scores: bool) -> Array | None:
    """The indices (n, 3) of the rows that see no cell; with `scores`, their -Inf count too."""
    if node.opaque:
        return None
    hidden = _hidden(store, node)
    if scores:
        if (values := store.operand(node, 0)) is None:
            return None
        own = np.isneginf(values.numpy())
        if hidden is not None:
            own |= np.tile(hidden, np.floor_divide(own.shape, hidden.shape))
        hidden = own
    return None if hidden is None else np.argwhere(hidden.all(axis=-1) & bool(hidden.shape[-1]))


def under_the_mask(store: Store, node: Tensor, slot: int) -> bool:
    """Whether every NaN and +Inf of the operand is in a cell that no query attends to."""
    operand = store.operand(node, slot)
    if operand is None or node.opaque:
        return False
    plain_product = node.op in traits.PRODUCT and node.op not in traits.ROUTING
    if plain_product and slot == 0 and (shares := node.reads[1]) and shares.op in traits.SOFTMAX:
        weights = store.operand(node, 1)
        hidden, axis = None if weights is None else weights.numpy() == 0, 3
    elif node.op in traits.SOFTMAX and slot == 0:
        hidden, axis = _hidden(store, node), 3
    elif node.op in traits.FLASH_ATTENTION and slot in (1, 2):
        hidden, axis = _hidden(store, node), 2
    else:
        return False
    if hidden is None or hidden.shape[3] != operand.layout.ne[3 - axis]:
        return False
    others = tuple({0, 1, 2, 3} - {axis})
    cells = np.concatenate(
        [at[3 - axis] + np.flatnonzero((~(x < np.inf)).any(others)) for at, x in chunks(operand)]
    )
    return bool(cells.size and hidden[..., cells].all())


def _source(node: Tensor, slot: int | None) -> Tensor | None:
    return node.src[slot] if slot is not None and slot < len(node.src) else None


def _hidden(store: Store, node: Tensor) -> Array | None:
    """Where the mask is -Inf, without the rows that only pad it. A finite mask removes no NaN."""
    mask, queries = store.operand(node, mask_slot(node) or 0), node.src[0]
    if mask is None or queries is None:
        return None
    return np.isneginf(mask.numpy()[:, :, : queries.ne[1]])
