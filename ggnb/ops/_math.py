"""Array code that several formulas share."""

from collections.abc import Sequence
from typing import Any

from ggnb.ops._namespace import Namespace


def sigmoid(xp: Namespace, x: Any) -> Any:
    return xp.with_slope(
        x, lambda x: 1 / (1 + xp.exp(-x)), lambda x: sigmoid(xp, x) * sigmoid(xp, -x)
    )


def softplus(xp: Namespace, x: Any) -> Any:
    return xp.with_slope(
        x, lambda x: xp.where(x > 20, x, xp.log1p(xp.exp(x))), lambda x: sigmoid(xp, x)
    )


def softmax(xp: Namespace, x: Any) -> Any:
    powers = xp.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def tiled(xp: Namespace, x: Any, shape: Sequence[int]) -> Any:
    """`x` repeated so that it broadcasts against `shape`: index i reads i % n, as in ggml."""
    repeats = [1 if n == 1 else whole // n for n, whole in zip(x.shape, shape, strict=True)]
    return x if max(repeats) == 1 else xp.tile(x, repeats)


def padded(xp: Namespace, x: Any, axis: int, multiple: int) -> Any:
    """`x` with zeros appended along `axis`, up to a multiple of `multiple`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return xp.pad(x, widths)


def panels(xp: Namespace, x: Any, height: int) -> Any:
    """Axis 2 cut into panels, for `xp.scan`; the last is filled up with zeros."""
    x = padded(xp, x, 2, height)
    return xp.moveaxis(x.reshape(*x.shape[:2], x.shape[2] // height, height, *x.shape[3:]), 2, 0)
