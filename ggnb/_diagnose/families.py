"""Ops by how they treat numbers, for the rules that hold across a family."""

from ggnb._core.tensor import Tensor


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


COPIES = _ops("CONT CPY DUP")
# Every result is an operand's value or a constant, converted to the result's type.
MOVES = COPIES | _ops(
    "CLAMP CONCAT DIAG DIAG_MASK_INF DIAG_MASK_ZERO FILL GET_REL_POS GET_ROWS IM2COL IM2COL_3D "
    "PAD PAD_REFLECT_1D REPEAT ROLL SET SET_ROWS TOP_K_MASK TRI WIN_PART WIN_UNPART"
)
WHOLE_STEPS = _ops("ABS CEIL FLOOR NEG RELU ROUND SGN STEP TRUNC")  # these round nothing either
BINARY = _ops("ADD ADD1 DIV MUL SUB")
GATED = _ops("GEGLU GEGLU_ERF GEGLU_QUICK REGLU SWIGLU SWIGLU_CLAMP SWIGLU_OAI")
ELEMENTWISE = (WHOLE_STEPS | BINARY | GATED) | _ops(
    "CLAMP COS ELU EXP EXPM1 GELU GELU_ERF GELU_QUICK HARDSIGMOID HARDSWISH LEAKY_RELU LOG SCALE "
    "SIGMOID SIGMOID_BACK SILU SILU_BACK SIN SOFTPLUS SQR SQRT TANH XIELU"
)
ROW_NORMS = _ops("L2_NORM NORM RMS_NORM")
NORMS = ROW_NORMS | {"GROUP_NORM"}
ROTATIONS = _ops("ROPE ROPE_BACK")
SELECTIONS = _ops("ARGMAX ARGSORT TOP_K")
PRODUCTS = _ops("MUL_MAT MUL_MAT_ID")  # weights in slot 0, activations in slot 1
CONVOLUTIONS = _ops("CONV_2D CONV_2D_DW CONV_3D CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D")
ATTENTION = "FLASH_ATTN_EXT"
MASK_SLOTS = {"SOFT_MAX": 1, ATTENTION: 3}


def on_gpu(node: Tensor) -> bool:
    """Whether the node was recorded on anything but ggml's CPU and BLAS backends."""
    return not (node.backend or "CPU").upper().startswith(("CPU", "BLAS"))
