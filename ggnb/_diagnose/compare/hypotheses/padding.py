"""Attention sees the empty cells with which its keys are padded."""

from collections.abc import Iterator

import numpy as np

from ggnb._analysis.masks import hidden, mask_slot
from ggnb._base.words import counted
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, hypothesis, on_operand
from ggnb._diagnose.compare.replay import Operands, Replay, Rule
from ggnb.ops import _traits as traits


# It has one change at most, and only where the padding is there to be seen.
@hypothesis("other masks", cost=1)
def unmasked_padding(failure: Failure) -> Iterator[Change]:
    for node in (node for node in failure.suspects if node.op in traits.ATTENTION):
        operands = failure.segment.operands(node)
        padding, mask = _padding(node, operands), _mask(node, operands)
        if mask is not None:
            padding = padding & ~hidden(mask).all(axis=(0, 1, 2))
        if count := int(padding.sum()):
            yield Change(
                Kind.MASK,
                {node: _hide_padding},
                f"it attends to {counted(count, 'padding cell')}, whose keys are zero; "
                "a mask that hides the padding",
                "Mask the padding, or leave it out of the views of K and V.",
                detail=("padding", count),
            )


def _padding(node: Tensor, operands: Operands) -> Array:
    """Which cells come after the last whose key is not zero. A softmax has only their scores."""
    if node.op in traits.FLASH_ATTENTION:
        used = operands[1].any(axis=(0, 1, 3))
    else:
        used = operands[0].any(axis=(0, 1, 2))
    last = int(np.flatnonzero(used)[-1]) if used.any() else len(used)
    return np.arange(len(used)) > last


def _mask(node: Tensor, operands: Operands) -> Array | None:
    slot = mask_slot(node) or 0
    return operands[slot] if slot < len(operands) else None


def _hide_padding(rule: Rule, replay: Replay, node: Tensor, operands: Operands) -> Array:
    padding, queries = _padding(node, operands), operands[0].shape[2]

    def mask(old: Array | None) -> Array:
        return np.where(padding, -np.inf, np.zeros((1, 1, queries, 1)) if old is None else old)

    return on_operand(mask_slot(node), mask)(rule, replay, node, operands)
