"""Choosing the cells that a sparse attention may see."""

from typing import Any

import numpy as np

from ggnb.ops import _rules as rules
from ggnb.ops._family import Layout, Namespace, Packed, Tensor, declare
from ggnb.ops._math import tiled
from ggnb.ops._traits import MAKES_MASK, MOVE, TENSOR_CORES, USES_MASK

__all__ = ["lightning_indexer", "top_k_mask"]


def _indexer_shape(q: Tensor, k: Tensor, weights: Tensor, mask: Tensor) -> Layout:
    rules.floats(q, weights, mask)
    rules.weights(k)
    (size, heads, tokens, streams), cells = q.ne, k.ne[2]
    rules.has_ne(k, "the keys", size, 1, cells, streams)
    rules.has_ne(weights, "the weights", heads, tokens, 1, streams)
    rules.has_ne(mask, "the mask", cells, tokens, 1, mask.ne[3])
    rules.need(rules.divides(mask.ne[3:], [streams]), "the mask must repeat along axis 3", mask, q)
    return rules.result("f32", cells, tokens, 1, streams)


@declare(_indexer_shape, packed=(1,), traits=[USES_MASK, TENSOR_CORES])
def LIGHTNING_INDEXER(
    xp: Namespace, node: Tensor, q: Any, k: Packed, weights: Any, mask: Any
) -> Any:
    keys = Packed(k.type, k.data[:, :, 0])

    def add_head(total: Any, head: Any) -> tuple[Any, Any]:
        scores = xp.project(head[0], keys)
        return total + xp.where(scores > 0, scores, 0) * head[1][..., None], 0

    total = xp.zeros((*q.shape[:2], node.ne[0]), xp.float)
    if q.size:
        total = xp.scan(add_head, total, tuple(xp.moveaxis(x, 2, 0) for x in (q, weights[:, 0])))[0]
    return total + tiled(xp, mask[:, 0], total.shape)


def lightning_indexer(q: Tensor, k: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """mask + the sum over heads of weights · relu(q·k), for each token and cell.

    q: (d, heads, tokens). k: (d, 1, cells). weights: (heads, tokens). mask: (cells, tokens).
    """
    return LIGHTNING_INDEXER(q, k, weights, mask)


def _top_k_mask_shape(
    mask: Tensor,
    top_k: Tensor,
    score: Tensor | None = None,
    blocks: Tensor | None = None,
    extra: Tensor | None = None,
) -> Layout:
    rules.floats(mask, score)
    rules.indices(top_k, blocks, extra)
    rows = top_k.ne[1:]
    rules.need(
        rules.divides(mask.ne[1:], rows), "the mask must repeat to the rows of top_k", mask, top_k
    )
    if blocks:
        rules.has_ne(blocks, "blocks", *blocks.ne[:2])
    if score:
        rules.has_ne(score, "score", blocks.ne[1] if blocks else score.ne[0], *rows)
    if extra:
        rules.has_ne(extra, "extra", extra.ne[0], *rows)
    return rules.result(mask.type, mask.ne[0], *rows)


@declare(_top_k_mask_shape, partly_read=(0,), traits=[MOVE, MAKES_MASK])
def TOP_K_MASK(
    xp: Namespace, node: Tensor, mask: Any, picks: Any, score: Any, blocks: Any, extra: Any
) -> Any:
    shape, width = node.ne[::-1], node.ne[0]
    count = blocks.shape[2] if blocks is not None else width if score is None else score.shape[3]
    cells = picks[..., :0]
    if count:
        safe = xp.clip(picks, 0, count - 1)
        live = safe == picks
        if score is not None:
            live = live & (xp.take_along_axis(score, safe, -1) > -np.inf)
        members = safe[..., None] if blocks is None else blocks[0, 0][safe]
        cells = xp.where(live[..., None], members, -1).reshape(*shape[:3], members[0, 0, 0].size)
    if extra is not None:
        cells = xp.concatenate([cells, extra], -1)
    rows = node.layout.size // width
    cells = xp.where((cells >= 0) & (cells < width), cells, width).reshape(rows, cells.shape[3])
    index = (xp.arange(rows)[:, None], cells)
    kept = xp.scatter_rows(xp.zeros((rows, width + 1), bool), index, True)
    return xp.where(kept[:, :width].reshape(shape), tiled(xp, mask, shape), -np.inf)


def top_k_mask(
    mask: Tensor,
    top_k: Tensor,
    *,
    score: Tensor | None = None,
    blocks: Tensor | None = None,
    extra: Tensor | None = None,
) -> Tensor:
    """The mask at the cells that each row of `top_k` picks, and −inf elsewhere.

    score: a pick counts only where this is above −inf. blocks: (cells, picks), the cells that each
    pick stands for. extra: cells that are kept anyway. Picks and cells out of range are skipped.
    """
    return TOP_K_MASK(mask, top_k, score, blocks, extra)
