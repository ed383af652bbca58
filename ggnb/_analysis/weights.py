"""Which leaves are a model's weights."""

from ggnb._core import Tensor


def named_like_weight(name: str) -> bool:
    return name.endswith((".weight", ".bias"))


def is_weight(tensor: Tensor) -> bool:
    """Whether a leaf is from a model file, is named as such are, or is a constant of the DSL."""
    if not tensor.is_leaf or "input" in tensor.flags:
        return False
    if "weight" in tensor.flags or named_like_weight(tensor.name):
        return True
    is_from_dsl = tensor.origin is not None and not tensor.origin.callers
    return tensor.data is not None and is_from_dsl and not tensor.layout.type.integer
