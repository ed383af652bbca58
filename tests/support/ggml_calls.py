"""How ggml's own constructors make each node.

Most are called as `ggml_<op>(context, *sources, *params)`. The others are listed here.
"""

import numpy as np

from ggnb._core.types import TYPES
from ggnb.ops._op import OPS

# A number is a source slot; anything else is a parameter, and a tuple is spread.
SIGNATURES = {
    "ADD_REL_POS": "add_rel_pos 0 1 2",
    "CONV_2D": "conv_2d_direct 0 1 s0 s1 p0 p1 d0 d1",
    "CONV_2D_DW": "conv_2d_dw_direct 0 1 s0 s1 p0 p1 d0 d1",
    "CONV_3D": "conv_3d_direct 0 1 s0 s1 s2 p0 p1 p2 d0 d1 d2 c n oc",
    "CONV_TRANSPOSE_2D": "conv_transpose_2d_p0 0 1 stride",
    "IM2COL_3D": "im2col_3d 0 1 IC s0 s1 s2 p0 p1 p2 d0 d1 d2 dst_type",
    "REPEAT": "repeat_4d 0 ne",
    "RESHAPE": "reshape_4d 0 ne",
    "SCALE": "scale_bias 0 s bias",
    "SET_ROWS": "set_rows 2 0 1",
    "SOFT_MAX_BACK": "soft_max_ext_back 0 1 scale max_bias",
    "WIN_PART": "win_part 0 w",
}

# The prefix in ggml.h of the constants that an enum parameter names.
PREFIXES = {
    ("ARGSORT", "order"): "SORT_ORDER",
    ("ROPE", "mode"): "ROPE_TYPE",
    ("ROPE_BACK", "mode"): "ROPE_TYPE",
    ("TRI", "type"): "TRI_TYPE",
    ("UPSCALE", "mode"): "SCALE_MODE",
    "dst_type": "TYPE",
    "hint": "HINT",
    "op": "OP_POOL",
    "prec": "PREC",
    "src_prec": "PREC",
    "type": "TYPE",
}


def construct(call, constants, node, src):
    """Make `node` from `src` with `call(function, *arguments)`; a leading dot marks a setter."""
    p = {}
    for name, value in node.params.items():
        prefix = isinstance(value, str) and (PREFIXES.get((node.op, name)) or PREFIXES[name])
        p[name] = constants[f"{prefix}_{value.upper()}"] if prefix else value
    op = OPS[node.op]
    src = [*src, *[None] * (len(op.slots) - len(src))]
    if made := _special(call, constants, node, src, p):
        return made
    function, *words = SIGNATURES.get(node.op, node.op.lower()).split()
    arguments = [src[int(w)] if w.isdigit() else p[w] for w in words] or [*src, *p.values()]
    return call(function, *(x for a in arguments for x in (a if isinstance(a, tuple) else [a])))


def _special(call, constants, node, src, p):
    name = node.op.lower()

    def shaped(ne):
        return call("new_tensor_4d", TYPES["f32"].id, *ne)

    def hinted(made):
        if "prec" in p:
            call(".prec_set_acc", made, p["prec"])
        if "src_prec" in p:
            call(".prec_set_src", made, p["src_prec"], 1)
        if "hint" in p:
            call(".mul_mat_set_hint", made, p["hint"])
        return made

    match node.op:
        case "ADD" if p:
            return call("add_cast", *src, p["type"])
        case "CONT" if p:
            return call("cont_4d", *src, *p["ne"])
        case "CPY" if p:
            return call("cast", src[0], p["type"])
        case "VIEW":
            return call("view_4d", *src, *p["ne"], *p["nb"][1:], p["offset"])
        case "REPEAT_BACK" | "GET_ROWS_BACK":
            return call(name, *src, shaped(p["ne"]))
        case "MUL_MAT" | "MUL_MAT_ID":
            return hinted(call(name, *src))
        case "OPT_STEP_ADAMW" | "OPT_STEP_SGD":
            return call(name, call(".set_param", src[0]), *src[1:])
        case "LEAKY_RELU":
            return call(name, *src, *p.values(), False)
        case "XIELU":
            raw = np.log(np.expm1([p["alpha_n"] - p["beta"], p["alpha_p"]])).tolist()
            return call(name, *src, *raw, p["beta"], p["eps"])
        case "REGLU" | "GEGLU" | "SWIGLU" | "GEGLU_ERF" | "GEGLU_QUICK":
            suffix = "_split" if src[1] else "_swapped" if p["swapped"] else ""
            return call(name + suffix, *filter(None, src))
        case "SWIGLU_OAI" | "SWIGLU_CLAMP":
            return call(name, *src, *(value for key, value in p.items() if key != "swapped"))
        case "SOFT_MAX":
            return call(".soft_max_add_sinks", call("soft_max_ext", *src[:2], *p.values()), src[2])
        case "FLASH_ATTN_EXT":
            numbers = p["scale"], p["max_bias"], p["logit_softcap"]
            made = call(name + "_rows" * bool(src[5]), *src[:4], *filter(None, src[5:]), *numbers)
            if p["n_kv_max"]:
                call(".flash_attn_ext_set_n_kv_max", made, p["n_kv_max"])
            return hinted(call(".flash_attn_ext_add_sinks", made, src[4]))
        case "ROPE" | "ROPE_BACK":
            n_dims, *options, sections, n_offs, truncate = p.values()
            function = name.replace("rope", "rope_multi")
            made = call(function, *src, n_dims, np.int32(sections).tobytes(), *options)
            if n_offs:
                call(".rope_set_offset", made, n_offs)
            return made if truncate else call(".rope_set_truncate", made, False)
        case "PAD":
            *sides, circular = p.values()
            return call("pad_ext" + "_circular" * circular, *src, *sides)
        case "POOL_2D" | "POOL_2D_BACK":
            *whole, p0, p1 = p.values()
            return call(name, *src, *whole, float(p0), float(p1))
        case "IM2COL_BACK":
            *geometry, ne = p.values()
            return call(name, *src, np.int64(ne).tobytes(), *geometry)
        case "UPSCALE":
            flags = (constants[f"SCALE_FLAG_{k.upper()}"] for k, on in p.items() if on is True)
            return call("interpolate", *src, *p["ne"], p["mode"] + sum(flags))
        case "SOLVE_TRI":
            return call(name, *src, True, True, False)
        case "DSV4_HC_PRE" if p["gated"]:
            return call(name + "_gated", *src, p["scale"])
        case "DSV4_HC_PRE":
            return call(name, *src)
    return None
