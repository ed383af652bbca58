"""Which tokens are in cells that no recorded evaluation wrote, such as those restored from a file.

In most models the first layer's V depends on the token alone. So it is computed for the whole
vocabulary, and each cell gets the token that comes nearest.
"""

import numpy as np

from ggnb._analysis import topology
from ggnb._analysis.caches import Cache
from ggnb._analysis.measures import type_noise
from ggnb._analysis.tokens import token_leaf
from ggnb._backends.run import run
from ggnb._core import Array, Error, Tensor, Trace
from ggnb.ops import _traits as traits, input as placeholder
from ggnb.ops._op import OPS

_AT_ONCE = 4096  # tokens
# Backends round activations to 8 bits each in their own way, which leaves an NMSE of up to 1e-3.
# Even tokens of like meaning are ten times further apart than this.
_SAME_TOKEN = 5e-3
_ROWWISE = traits.ELEMENTWISE | traits.ROW_NORM | traits.PRODUCT | traits.LOOKUP


def identified(trace: Trace, cache: Cache, cells: Array) -> list[int | None] | None:
    """Each cell's token, where one fits. None if the cache does not follow from tokens alone."""
    ids, source, owner = token_leaf(trace.graph), cache.write.src[0], cache.write.reads[0]
    while owner and owner.op in traits.COPY:
        source, owner = owner.src[0], owner.reads[0]
    if not (ids and source and owner and trace.store.has(cache.read)):
        return None
    many = placeholder("ids", ne=_AT_ONCE, type="i32")
    lookups = topology.consumers(trace.graph)[ids]
    size = min(table.ne[1] for node in lookups if (table := node.src[0]))
    start = source.layout.offset // source.layout.type.size  # of V, where Q, K and V are fused
    held = np.nan_to_num(cache.values(trace.store, cache.read, cells))
    energy = np.square(held, dtype=float).sum(axis=1)
    best, found = np.full(len(cells), np.inf), np.zeros(len(cells), int)
    try:
        result = _for_all(owner, {ids: many})
        for first in range(0, size, _AT_ONCE):
            tokens = np.minimum(first + np.arange(_AT_ONCE), size - 1)
            rows = run(result, {many: tokens}, keep=())[-1].numpy()[:, start : start + cache.width]
            apart = np.square(rows, dtype=float).sum(axis=1) - 2 * held @ rows.T + energy[:, None]
            nearer = apart.min(axis=1) < best
            best[nearer], found[nearer] = (
                apart.min(axis=1)[nearer],
                tokens[apart.argmin(axis=1)][nearer],
            )
    except (Error, ValueError):
        return None
    limit = _SAME_TOKEN + 2 * type_noise(cache.leaf.layout.type)
    return [
        int(id) if fits else None for id, fits in zip(found, best < limit * energy, strict=True)
    ]


def _for_all(tensor: Tensor, done: dict[Tensor, Tensor]) -> Tensor:
    """The same computation on another list of tokens; an Error if it needs more than tokens."""
    if tensor.is_leaf and tensor not in done and "input" not in tensor.flags:
        return tensor
    if tensor.alias and tensor.layout == tensor.alias.layout:
        tensor = tensor.alias
    if tensor not in done:
        if tensor.op not in _ROWWISE or tensor.opaque or tensor.over or len(tensor.shape) > 2:
            raise Error(f"{tensor.op} is not computed token by token.")
        sources = (_for_all(source, done) if source else None for source in tensor.src)
        done[tensor] = OPS[tensor.op](*sources, **tensor.params)
    return done[tensor]
