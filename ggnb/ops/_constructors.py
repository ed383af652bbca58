"""The C++ that makes a node with ggml's own constructors.

Most are `ggml_<op>(ctx, sources…, parameters…)`. Where there is a choice, the call is one that
older releases have too.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggnb._core import Tensor
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

# A number is a source slot, and anything else is a parameter.
_SIGNATURES = {
    "CONV_2D": "conv_2d_direct 0 1 s0 s1 p0 p1 d0 d1",
    "CONV_2D_DW": "conv_2d_dw_direct 0 1 s0 s1 p0 p1 d0 d1",
    "CONV_3D": "conv_3d_direct 0 1 s0 s1 s2 p0 p1 p2 d0 d1 d2 c n oc",
    "CONV_TRANSPOSE_2D": "conv_transpose_2d_p0 0 1 stride",
    "FLASH_ATTN_EXT": "flash_attn_ext 0 1 2 3 scale max_bias logit_softcap",
    "IM2COL_3D": "im2col_3d 0 1 IC s0 s1 s2 p0 p1 p2 d0 d1 d2 dst_type",
    "MUL_MAT": "mul_mat 0 1",
    "MUL_MAT_ID": "mul_mat_id 0 1 2",
    "REPEAT": "repeat_4d 0 ne",
    "RESHAPE": "reshape_4d 0 ne",
    "SET_ROWS": "set_rows 2 0 1",
    "SOFT_MAX": "soft_max_ext 0 1 scale max_bias",
    "SOFT_MAX_BACK": "soft_max_ext_back 0 1 scale max_bias",
    "WIN_PART": "win_part 0 w",
}
# The prefix in ggml.h of the constants that a parameter names; by op, where that matters.
_PREFIXES = {
    "ROPE mode": "ROPE_TYPE",
    "ROPE_BACK mode": "ROPE_TYPE",
    "TRI type": "TRI_TYPE",
    "UPSCALE mode": "SCALE_MODE",
    "dst_type": "TYPE",
    "hint": "HINT",
    "op": "OP_POOL",
    "order": "SORT_ORDER",
    "prec": "PREC",
    "src_prec": "PREC",
    "type": "TYPE",
}
# The constructors that have an _inplace twin in every release.
_IN_PLACE = {
    *("abs", "acc", "add", "add_rel_pos", "cos", "div", "elu", "exp", "gelu", "gelu_quick"),
    *("group_norm", "l2_norm", "log", "mul", "neg", "norm", "relu", "rms_norm", "rope_ext"),
    *("rope_multi", "scale", "scale_bias", "set", "sgn", "sigmoid", "silu", "sin", "sqr", "sqrt"),
    *("step", "sub", "tanh"),
}
_NULL = "nullptr"


def float_literal(value: float) -> str:
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.float32(value)!s}f"


def type_constant(name: str) -> str:
    return f"GGML_TYPE_{name.upper()}"


def literals(node: Tensor) -> dict[str, str]:
    """Its parameters as C++ has them. A tuple's items are spread."""
    return {name: _literal(node.op, name, value) for name, value in node.params.items()}


def _literal(op: str, name: str, value: Any) -> str:
    if isinstance(value, str):
        prefix = _PREFIXES.get(f"{op} {name}") or _PREFIXES[name]
        is_unnamed = (prefix, value) == ("ROPE_TYPE", "normal")  # until September 2025
        return "0" if is_unnamed else f"GGML_{prefix}_{value.upper()}"
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    return float_literal(value) if isinstance(value, float) else str(value).lower()


def statements(node: Tensor, name: str, operands: Sequence[str | None], old: bool) -> list[str]:
    """Declares `name`, given each operand's variable. `old`: for a release before 1.0."""
    slots = range(len(OPS[node.op].slots))
    src = [(operands[slot] if slot < len(operands) else None) or _NULL for slot in slots]
    p = literals(node)
    function, *arguments = _call(node, name, src, p, old)
    after = _setters(node, name, src, p)
    if node.over and node.op not in traits.WRITE:
        slot = next(s for s, owner in enumerate(node.reads) if owner is node.over)
        if slot == 0 and function in _IN_PLACE:
            function += "_inplace"
        else:
            after.insert(0, f"in_place({name}, {src[slot]});")
    call = f"ggml_tensor * {name} = ggml_{function}({', '.join(['ctx', *arguments])});"
    return [*_preparations(node, name, src, p), call, *after]


def _preparations(node: Tensor, name: str, src: list[str], p: Mapping[str, str]) -> list[str]:
    if node.op in traits.UPDATE:
        return [f"{src[0]}->flags |= GGML_TENSOR_FLAG_PARAM;"]
    if node.op in traits.ROTATION and any(node.params["sections"]):
        return [f"int {name}_sections[4] = {{{p['sections']}}};"]
    return [f"int64_t {name}_ne[4] = {{{p['ne']}}};"] if node.op == "IM2COL_BACK" else []


def _call(node: Tensor, name: str, src: list[str], p: dict[str, str], old: bool) -> list[str]:
    if node.op in traits.GATED:
        return _gated(node, src, p)
    if node.op in traits.ROTATION:
        n_dims, *options = list(p.values())[:9]
        back, is_multi = "_back" * (node.op == "ROPE_BACK"), any(node.params["sections"])
        sections = [f"{name}_sections"] if is_multi else []
        return [f"rope_{'multi' if is_multi else 'ext'}{back}", *src, n_dims, *sections, *options]
    if irregular := _irregular(node, name, src, p, old):
        return list(irregular)
    function, *words = _SIGNATURES.get(node.op, node.op.lower()).split()
    arguments = [src[int(word)] if word.isdigit() else p[word] for word in words]
    return [function, *(arguments or [*src, *p.values()])]


def _gated(node: Tensor, src: list[str], p: dict[str, str]) -> list[str]:
    function, numbers = node.op.lower(), [value for key, value in p.items() if key != "swapped"]
    if numbers:
        return [function, *src, *numbers]
    if src[1] != _NULL:
        return [f"{function}_split", *src]
    return [function + "_swapped" * node.params["swapped"], src[0]]


def _irregular(node: Tensor, name: str, src: list[str], p: dict[str, str], old: bool) -> Any:
    given, function, values = node.params, node.op.lower(), list(p.values())
    calls = {
        "ADD": lambda: p and ["add_cast", *src, *values],
        "CONT": lambda: p and ["cont_4d", *src, *values],
        "CPY": lambda: ["cast", src[0], *values] if p else None,
        "DSV4_HC_PRE": lambda: (
            [f"{function}_gated", *src, p["scale"]] if given["gated"] else [function, *src]
        ),
        "FLASH_ATTN_EXT": lambda: _attention(node, src, values),
        "GATED_DELTA_NET": lambda: old and [function, *src],
        "GET_ROWS_BACK": lambda: [function, *src, _shaped(p["ne"])],
        "IM2COL_BACK": lambda: [function, *src, f"{name}_ne", *values[:-1]],
        "LEAKY_RELU": lambda: [function, *src, *values, "false"],
        "PAD": lambda: _pad(node, src, values),
        "REPEAT_BACK": lambda: [function, *src, _shaped(p["ne"])],
        "SCALE": lambda: (
            ["scale_bias", *src, p["s"], p["bias"]] if given["bias"] else [function, *src, p["s"]]
        ),
        "SOLVE_TRI": lambda: [function, *src, "true", "true", "false"],
        "SSM_SCAN": lambda: old and [function, *src],
        "UPSCALE": lambda: ["interpolate", *src, p["ne"], scale_mode(node)],
        "XIELU": lambda: [function, *src, *_xielu_alphas(given), p["beta"], p["eps"]],
    }
    return calls[node.op]() if node.op in calls else None


def _attention(node: Tensor, src: list[str], values: list[str]) -> list[str]:
    if src[5] != _NULL:
        return ["flash_attn_ext_rows", *src[:4], src[5], *values[:3]]
    mask = _NULL if src[3] == _NULL else f"padded(ctx, {src[3]})"
    return ["flash_attn_ext", *src[:3], mask, *values[:3]]


def _pad(node: Tensor, src: list[str], values: list[str]) -> list[str]:
    sides, circular = values[:8], "_circular" * node.params["circular"]
    if set(sides[::2]) == {"0"}:
        return [f"pad{circular}", *src, *sides[1::2]]
    return [f"pad_ext{circular}", *src, *sides]


def _shaped(ne: str) -> str:
    return f"ggml_new_tensor_4d(ctx, GGML_TYPE_F32, {ne})"


def scale_mode(node: Tensor) -> str:
    flags = (f"GGML_SCALE_FLAG_{key.upper()}" for key, on in node.params.items() if on is True)
    return " | ".join([f"(int) {literals(node)['mode']}", *flags])


def _xielu_alphas(p: Mapping[str, Any]) -> list[str]:
    """The node holds them after a softplus."""
    with np.errstate(all="ignore"):
        return list(map(float_literal, np.log(np.expm1([p["alpha_n"] - p["beta"], p["alpha_p"]]))))


def _setters(node: Tensor, name: str, src: list[str], p: dict[str, str]) -> list[str]:
    given, function = node.params, node.op.lower()
    slots = {parameter.name: parameter.slot for parameter in OPS[node.op].params}
    sinks = dict(zip(OPS[node.op].slots, src, strict=True)).get("sinks", _NULL)
    is_swapped = given.get("swapped") and len(p) > 1  # which these constructors do not take
    setters = [
        (sinks != _NULL, f"ggml_{function}_add_sinks({name}, {sinks});"),
        # The function that sets this was renamed in ggml 1.0.
        ("prec" in p, f"{name}->op_params[{slots.get('prec')}] = {p.get('prec')};"),
        ("src_prec" in p, f"ggml_prec_set_src({name}, {p.get('src_prec')}, 1);"),
        ("hint" in p, f"ggml_mul_mat_set_hint({name}, {p.get('hint')});"),
        (given.get("n_kv_max"), f"ggml_{function}_set_n_kv_max({name}, {p.get('n_kv_max')});"),
        (given.get("n_offs"), f"ggml_rope_set_offset({name}, {p.get('n_offs')});"),
        (given.get("truncate") is False, f"ggml_rope_set_truncate({name}, false);"),
        (is_swapped, f"{name}->op_params[{slots.get('swapped')}] = 1;  // swapped"),
    ]
    return [statement for applies, statement in setters if applies]
