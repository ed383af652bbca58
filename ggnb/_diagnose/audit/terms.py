"""A product or flash attention as sums of terms, in f64 arrays with NumPy's order of axes."""

from typing import NamedTuple

import numpy as np

from ggnb._backends.reference import NumPy
from ggnb._core import Array, Strided
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits
from ggnb.ops._matmul import grouped, ungrouped
from ggnb.ops._softmax import mask_term


class Terms(NamedTuple):
    """Result (…, n, i) is the sum over j of activations[…, n, j] · weights[…, i, j]."""

    weights: Array
    activations: Array
    experts: Array | None = None  # for each row of activations, which matrix it meets; or -1

    @staticmethod
    def of(product: Isolated) -> "Terms":
        weights, activations = finite(product[0].numpy()), finite(product[1].numpy())
        if product.op not in traits.ROUTING:
            return Terms(weights, activations)
        experts = product[2].numpy()[0]
        copies = experts.shape[-1] // activations.shape[2]
        return Terms(weights, np.tile(activations, (1, 1, copies, 1)), experts)

    def product(self, weights: Array, activations: Array) -> Array:
        """The sums of other values in the same arrangement."""
        if self.experts is None:
            stacked = grouped(activations, weights.shape[:2]) @ weights.mT
            out: Array = ungrouped(stacked, activations.shape)
            return out
        out = np.zeros((*activations.shape[:3], weights.shape[2]))
        for expert in np.unique(self.experts[self.experts >= 0]):
            rows = self.experts == expert
            out[rows] = activations[rows] @ weights[0, expert].T
        return out


class Attention(NamedTuple):
    """Arrays are (sequence, head, token, cell), and scores are -Inf where they are masked."""

    products: Terms  # of keys and queries, before the scale
    scores: Array
    values: Array  # (sequence, cache head, cell, element)
    sinks: Array  # (head, 1, 1); -Inf where there are none

    @staticmethod
    def of(node: Isolated, rounding: str = "none") -> "Attention":
        """`rounding` is that of the queries, as in `Isolated.compute`."""
        xp, params = NumPy(rounding), node.params
        keys, values = (_cells(node[slot], node.get(5)) for slot in (1, 2))
        queries = xp.round_to(finite(node[0].numpy()), node[1].layout.type.dot)
        products = Terms(keys, queries)
        scores = products.product(keys, queries) * params["scale"]
        if cap := params["logit_softcap"]:
            scores = cap * np.tanh(scores / cap)
        if mask := node.get(3):
            given = mask.numpy().astype(np.float64)
            scores = scores + mask_term(xp, given, scores.shape, params["max_bias"])
        if rows := node.get(5):
            scores = np.where(rows.numpy()[0, 0, :, None, None] < 0, -np.inf, scores)
        sinks = node.get(4)
        levels = sinks.numpy().astype(np.float64) if sinks else np.array(-np.inf)
        return Attention(products, scores, values, levels.reshape(-1, 1, 1))

    def shares(self) -> Array:
        """The probabilities."""
        top = finite(np.maximum(self.scores.max(axis=-1, keepdims=True), self.sinks))
        powers = finite(np.exp(self.scores - top))
        total = powers.sum(axis=-1, keepdims=True) + np.exp(self.sinks - top)
        shares: Array = powers / np.where(total > 0, total, 1)
        return shares


def finite(values: Array) -> Array:
    """In f64, with 0 for NaN and the infinities."""
    values = values.astype(np.float64)
    good = np.isfinite(values)
    return values if good.all() else np.where(good, values, 0)


def _cells(cache: Strided, rows: Strided | None) -> Array:
    values = finite(cache.numpy())
    return values[0][:, rows.numpy()[0, 0].clip(min=0)].swapaxes(0, 1) if rows else values
