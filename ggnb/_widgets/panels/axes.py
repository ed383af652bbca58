"""Which of a tensor's axes go by tokens: those of the batch, or those of the vocabulary."""

import math

from ggnb._analysis.residuals import head_of, output_of
from ggnb._analysis.token_rows import token_rows
from ggnb._analysis.tokens import token_axes
from ggnb._analysis.topology import is_projection
from ggnb._core import Tensor, Trace
from ggnb._views import pytorch
from ggnb._widgets.scene import Json


def axes_of(trace: Trace, tensor: Tensor) -> Json:
    """In NumPy's order. `tokenRows` has each place's row in the batch, unless it is the same."""
    axis, picked = token_axes(trace.graph).get(tensor), None
    rows = None if tensor.is_leaf else token_rows(trace.graph).get(tensor)
    if rows and rows.picker:  # only the tokens that are output are left
        picked = rows.tokens(trace.store)
        whole = [d.axis for d in rows.digits if d.length == rows.count == tensor.ne[d.axis]]
        alone = [] if rows.digits else [n for n in (1, 2) if math.prod(tensor.ne[n:]) == 1]
        axis = next(iter(whole or alone), None) if picked else None
    has_words = _has_vocabulary(trace, tensor)
    return {
        "tokenAxis": None if axis is None else 3 - axis,
        "tokenRows": picked,
        "vocabularyAxis": 3 if has_words else None,
    }


def _has_vocabulary(trace: Trace, tensor: Tensor) -> bool:
    if tensor.is_leaf:
        return False
    if pytorch.is_pytorch(trace):
        value = pytorch.Modules(trace).logits
        return value is not None and value.tensor is tensor
    logits, head = output_of(trace.graph), head_of(trace.graph)
    if logits is None or tensor.ne != logits.ne:
        return False
    last = head.nodes[::-1] if head else [logits]
    projection = next((n for n, node in enumerate(last) if is_projection(node)), 0)
    return tensor.owner in last[: projection + 1]
