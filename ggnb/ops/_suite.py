"""The case of llama.cpp's test-backend-ops that has a node's op, types and shapes.

The arguments are those of ggml 1.0's constructors. A case makes its own values and strides.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ggnb._core import Tensor
from ggnb.ops import _traits as traits
from ggnb.ops._constructors import literals, scale_mode, type_constant
from ggnb.ops._op import OPS

# For the cases that take the first operand's type and ne: the parameters that follow. V stands for
# whether the operand is strided, and I for whether the op runs in place.
_PLAIN = {
    **dict.fromkeys(("ARGMAX", "COS", "COUNT_EQUAL", "CROSS_ENTROPY_LOSS", "CUMSUM", "DIAG"), ""),
    **dict.fromkeys(("CONT", "DUP", "LOG", "MEAN", "SIGMOID_BACK", "SILU_BACK", "SIN"), ""),
    **dict.fromkeys(("SQR", "SQRT", "SUM", "SUM_ROWS", "XIELU"), ""),
    **dict.fromkeys(("OPT_STEP_ADAMW", "OPT_STEP_SGD"), ""),
    "ARGSORT": "order",
    "CLAMP": "min max",
    "GROUP_NORM": "n_groups eps",
    "L2_NORM": "eps V",
    "LEAKY_RELU": "negative_slope",
    "NORM": "V eps",
    "PAD_REFLECT_1D": "p0 p1",
    "RMS_NORM": "V eps I",
    "RMS_NORM_BACK": "eps",
    "SCALE": "s bias I",
    "SOFT_MAX_BACK": "scale max_bias",
    "SWIGLU_CLAMP": "V limit",
    "SWIGLU_OAI": "V alpha limit",
    "TIMESTEP_EMBEDDING": "dim max_period",
}


def suite_case(node: Tensor) -> str | None:
    """Such as "test_norm(GGML_TYPE_F32, {64, 5, 1, 1}, false, 1e-06f)"; None if there is none."""
    if not (node.src and all(source.layout.size for source in node.src if source)):
        return None
    if (found := _arguments(node)) is None:
        return None
    name, *arguments = found
    return f"test_{name}({', '.join(map(_text, arguments))})"


def _text(value: Any) -> str:
    if isinstance(value, Tensor):
        return type_constant(value.type)
    if isinstance(value, list | tuple):
        return "{" + ", ".join(map(_text, value)) + "}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _ratios(whole: Sequence[int], part: Sequence[int]) -> list[int]:
    return [n // m for n, m in zip(whole, part, strict=True)]


def _arguments(node: Tensor) -> list[Any] | None:
    """A tensor among them stands for its type."""
    src: list[Any] = [*node.src, *[None] * 7]
    a, b, p = src[0], src[1], literals(node)
    strided, in_place = not a.layout.contiguous, node.over is not None
    if node.op in _PLAIN:
        words = {**p, "V": strided, "I": in_place}
        return [node.op.lower(), a, a.ne, *(words[word] for word in _PLAIN[node.op].split())]
    if node.op in traits.GATED:
        first = [f"GGML_GLU_OP_{node.op}", a, a.ne, int(strided)]
        return ["glu_split", *first] if b else ["glu", *first, p["swapped"]]
    if OPS[node.op].variant:
        return ["unary", f"GGML_UNARY_OP_{node.op}", a, a.ne, int(strided)]
    if node.op in traits.ROTATION:
        numbers = [p[key] for key in ("freq_scale", "ext_factor", "attn_factor")]
        flags = [bool(src[2]), int(strided), node.op == "ROPE", in_place]
        return ["rope", a, a.ne, p["n_dims"], p["mode"], 512, *numbers, *flags]
    if node.op in ("ADD", "SUB", "MUL", "DIV"):
        first = ["bin_bcast", f"ggml_{node.op.lower()}", a, b.ne, _ratios(a.ne, b.ne)]
        return first if a.type == b.type else [*first, 1, False, False, b]
    cases = _layers(node, src, p) | _moves(node, src, p) | _images(node, src, p)
    return cases[node.op]() if node.op in cases else None


_Cases = dict[str, Callable[[], list[Any]]]


def _layers(node: Tensor, src: list[Any], p: dict[str, str]) -> _Cases:
    a, b, c, d, e = src[:5]

    def product(name: str, m: int, n: int, k: int) -> list[Any]:
        return [name, a, b, m, n, k, a.ne[2:], _ratios(b.ne[2:], a.ne[2:])]

    def soft_max() -> list[Any]:
        batch = b.ne[2:] if b else a.ne[2:]
        mask = [bool(b), bool(c), b or a, _ratios(a.ne[2:], batch)]
        return ["soft_max", a, (*a.ne[:2], *batch), *mask, p["scale"], p["max_bias"]]

    def attention() -> list[Any]:
        sizes = [b.ne[0], c.ne[0], b.ne[2], (a.ne[2] // b.ne[2], a.ne[3]), b.ne[1], a.ne[1]]
        options = [p["max_bias"], p["logit_softcap"], p.get("prec", "ggml_prec(0)")]
        return ["flash_attn_ext", *sizes, bool(d), bool(e), *options, b, c]

    def experts() -> list[Any]:
        sizes = [a.ne[1], b.ne[2], a.ne[0]]
        return ["mul_mat_id", a, b, a.ne[2], c.ne[0], b.ne[1] != c.ne[0], *sizes]

    def recurrence(name: str, state: Tensor) -> list[Any]:
        return [name, a, a.ne[1], a.ne[0], a.ne[2] // state.ne[1], state.ne[1]]

    def delta() -> list[Any]:
        sizes = [a.ne[1], a.ne[0], *c.ne[2:], c.ne[1] // a.ne[1]]
        return ["gated_delta_net", a, *sizes, False, d.ne[0] > 1, p["K"]]

    return {
        "ADD_ID": lambda: ["add_id", a, b, a.ne[0], b.ne[1], *a.ne[1:3]],
        "FLASH_ATTN_EXT": attention,
        "GATED_DELTA_NET": delta,
        "GATED_LINEAR_ATTN": lambda: recurrence("gla", e),
        "MUL_MAT": lambda: product("mul_mat", a.ne[1], b.ne[1], a.ne[0]),
        "MUL_MAT_ID": experts,
        "OUT_PROD": lambda: product("out_prod", a.ne[0], b.ne[0], a.ne[1]),
        "RWKV_WKV6": lambda: recurrence("rwkv_wkv6", src[5]),
        "RWKV_WKV7": lambda: recurrence("rwkv_wkv7", src[6]),
        "SOFT_MAX": soft_max,
        "SOLVE_TRI": lambda: ["solve_tri", a, a.ne, b.ne],
        "SSM_CONV": lambda: ["ssm_conv", a, a.ne, b.ne],
        "SSM_SCAN": lambda: ["ssm_scan", a, *a.ne[:3], e.ne[1], *b.ne[2:]],
    }


def _moves(node: Tensor, src: list[Any], p: dict[str, str]) -> _Cases:
    a, b, c = src[:3]

    def set_rows() -> list[Any]:
        shape = [(*c.ne[:2], *b.ne[1:3]), _ratios(a.ne[2:], b.ne[1:3]), a.ne[1]]
        return ["set_rows", a, c, b, *shape]

    return {
        "ACC": lambda: ["acc", a, a.ne, b.ne],
        "CONCAT": lambda: ["concat", a, a.ne, b.ne[node.params["dim"]], p["dim"]],
        "CPY": lambda: ["cpy", a, node, a.ne],
        "FILL": lambda: ["fill", p["c"], a, a.ne],
        "GET_ROWS": lambda: ["get_rows", a, *a.ne[:2], *b.ne[:3]],
        "GET_ROWS_BACK": lambda: ["get_rows_back", a, *node.ne[:2], b.ne[0]],
        "PAD": lambda: ["pad_ext", a, a.ne, *list(p.values())[:8], 0, p["circular"]],
        "REPEAT": lambda: ["repeat", a, a.ne, _ratios(node.ne, a.ne)],
        "REPEAT_BACK": lambda: ["repeat_back", a, node.ne, _ratios(a.ne, node.ne)],
        "ROLL": lambda: ["roll", *p.values(), False, a.ne],
        "SET_ROWS": set_rows,
        "TOP_K": lambda: ["top_k", a, a.ne, node.ne[0]],
        "TRI": lambda: ["tri", p["type"], a, a.ne],
    }


def _images(node: Tensor, src: list[Any], p: dict[str, str]) -> _Cases:
    a, b = src[:2]

    def named(words: str) -> list[str]:
        return [p[word] for word in words.split()]

    geometry = "s0 s1 p0 p1 d0 d1"
    return {
        "CONV_2D": lambda: ["conv_2d", b.ne, a.ne, a, *named(geometry)],
        "CONV_2D_DW": lambda: ["conv_2d_dw", b.ne, a.ne, a, *named("s0 p0 d0")],
        "CONV_TRANSPOSE_1D": lambda: ["conv_transpose_1d", b.ne, a.ne, *named("s0 p0 d0")],
        "CONV_TRANSPOSE_2D": lambda: ["conv_transpose_2d", b.ne, a.ne, p["stride"], a],
        "IM2COL": lambda: ["im2col", b, a, node, b.ne, a.ne, *named(f"{geometry} is_2D")],
        "POOL_1D": lambda: ["pool1d", p["op"], a, a.ne, *named("k0 s0 p0")],
        "POOL_2D": lambda: ["pool2d", p["op"], a, a.ne, *named("k0 k1 s0 s1 p0 p1")],
        "UPSCALE": lambda: [
            "interpolate",
            a,
            a.ne,
            node.ne,
            f"ggml_scale_mode({scale_mode(node)})",
        ],
    }
