"""Quantised blocks in array code, for any `xp` that is `numpy` or `jax.numpy`."""

from typing import Any

from ggnb._core.types import ElementType


def decode(xp: Any, type: ElementType, blocks: Any) -> Any:
    """Bytes shaped (…, blocks, size) as f32 values shaped (…, blocks * block)."""
    raise NotImplementedError


def encode(xp: Any, type: ElementType, values: Any) -> Any:
    """f32 values shaped (…, blocks * block) as bytes shaped (…, blocks, size)."""
    raise NotImplementedError


def round_to(xp: Any, type: ElementType, values: Any) -> Any:
    """The f32 values that ggml's CPU backend multiplies after rounding activations to `type`."""
    raise NotImplementedError
