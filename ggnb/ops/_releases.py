"""What a node asks of a real ggml, beyond an op of its name.

A release ignores parameters and sources that came after it, and would compute something else.
Versions do not tell releases apart, so each later addition is known by a function that came with
it, or soon after.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ggnb._core import Tensor
from ggnb.ops._op import OPS
from ggnb.ops._params import encode

_OCTOBER_2025, _NOVEMBER_2025, _DECEMBER_2025 = "ggml_xielu", "ggml_cumsum", "ggml_pad_circular"
_RELEASE_1 = "ggml_prec_set_acc"

# The slots in which ggml's constructor takes only contiguous tensors. Kernels rely on that.
_CONTIGUOUS = {
    **dict.fromkeys(("ACC", "COL2IM_1D", "FILL", "PAD_REFLECT_1D", "TRI"), (0,)),
    **dict.fromkeys(("SOFT_MAX", "SOLVE_TRI"), (0, 1)),
    **dict.fromkeys(("ADD_REL_POS", "GATED_LINEAR_ATTN", "RWKV_WKV6", "RWKV_WKV7"), range(7)),
    "FLASH_ATTN_EXT": (3, 5),
    "GATED_DELTA_NET": (3, 4, 5),
    "SSM_SCAN": (0, 2, 3),
}


class Need(NamedTuple):
    what: str  # completes "This ggml has no …"
    function: str
    present: bool = True  # False for a form that was dropped when the function came


def needs(node: Tensor) -> Iterator[Need]:
    """The additions to its op that `node` uses."""
    for is_used, *need in _additions(node):
        if is_used:
            yield Need(*need)


def _additions(node: Tensor) -> list[tuple[Any, ...]]:  # noqa: C901
    p = node.params
    src: list[Any] = [*node.src, *[None] * 6]
    match node.op:
        case "ROPE" | "ROPE_BACK":
            return [
                (p["n_offs"], "RoPE with an offset", "ggml_rope_set_offset"),
                (not p["truncate"], "YaRN without truncation", "ggml_rope_set_truncate"),
                (p["mode"] == "imrope", "interleaved M-RoPE", _NOVEMBER_2025),
            ]
        case "FLASH_ATTN_EXT":
            return [
                (src[4], "attention sinks", "ggml_flash_attn_ext_add_sinks"),
                (src[5], "attention over chosen rows", "ggml_flash_attn_ext_rows"),
            ]
        case "SOFT_MAX":
            return [(src[2], "attention sinks", "ggml_soft_max_add_sinks")]
        case "SCALE":
            return [(p["bias"], "SCALE with a bias", "ggml_scale_bias")]
        case "PAD":
            return [
                (any(p[f"lp{axis}"] for axis in range(4)), "padding in front", "ggml_pad_ext"),
                (p["circular"], "circular padding", _DECEMBER_2025),
            ]
        case "UPSCALE":
            return [
                (p["mode"] == "bicubic", "bicubic scaling", _NOVEMBER_2025),
                (p["antialias"], "antialiasing", _DECEMBER_2025),
            ]
        case "SET_ROWS":
            return [(src[1].type == "i32", "SET_ROWS by i32 indices", _OCTOBER_2025)]
        case "TIMESTEP_EMBEDDING":
            return [(p["dim"] % 2, "timestep embedding of odd width", _OCTOBER_2025)]
        case "SSM_SCAN":
            return [(p["K"] > 1, "SSM_SCAN with several snapshots", _RELEASE_1)]
        case "GATED_DELTA_NET":
            (size, heads, _, sequences), state = src[2].ne, src[5].ne
            what = "GATED_DELTA_NET with a state of this shape"
            return [
                (state != (size * size * heads, p["K"], sequences, 1), what, _RELEASE_1),
                (state != (size, size, heads, sequences), what, _RELEASE_1, False),
            ]
    return []


def must_be_contiguous(op: str, slot: int) -> bool:
    return slot in _CONTIGUOUS.get(op, ())


def op_params(node: Tensor) -> bytes:
    """As ggml's constructor leaves them, but for the number of a UNARY's or a GLU's variant."""
    op = OPS[node.op]
    raw = bytearray(encode(op, node.params))
    for slot in op.ignored:  # each says whether the op runs in place
        raw[4 * slot] = node.over is not None
    return bytes(raw)
