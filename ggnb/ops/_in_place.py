"""The ops whose result may lie exactly on an operand."""

from ggnb._core import Tensor
from ggnb.ops import _traits as traits

# Besides the elementwise ones, ggml's allocator places these so, or they have an in-place form.
_BY_ROWS = {
    *("ACC", "ADD_ID", "ADD_REL_POS", "DIAG_MASK_INF", "DIAG_MASK_ZERO", "FILL"),
    *("RMS_NORM_BACK", "SET", "SOFT_MAX_BACK"),
}


def overwritten_slot(node: Tensor) -> int | None:
    """The operand that an in-place form, such as ggml_add_inplace, has its result in."""
    for slot, (source, owner) in enumerate(zip(node.src, node.reads, strict=True)):
        if source and source.layout == node.layout and owner is node.over:
            return None if node.op in traits.WRITE else slot
    return None


def runs_in_place(op: str) -> bool:
    kinds = (traits.ELEMENTWISE, traits.NORM, traits.ROTATION, traits.SOFTMAX, traits.COPY)
    return op in _BY_ROWS or any(op in kind for kind in kinds)
