"""The DSL: ggml's ops under their own names, with its operand order and its `ne` order."""

from ggnb.ops._arithmetic import (
    add as add,
    add1 as add1,
    clamp as clamp,
    div as div,
    mul as mul,
    scale as scale,
    sub as sub,
)
from ggnb.ops._attention import flash_attn_ext as flash_attn_ext
from ggnb.ops._conv import (
    conv_1d as conv_1d,
    conv_1d_dw as conv_1d_dw,
    conv_2d as conv_2d,
    conv_2d_direct as conv_2d_direct,
    conv_2d_dw as conv_2d_dw,
    conv_2d_dw_direct as conv_2d_dw_direct,
    conv_3d as conv_3d,
    conv_3d_direct as conv_3d_direct,
    conv_transpose_1d as conv_transpose_1d,
    conv_transpose_2d_p0 as conv_transpose_2d_p0,
)
from ggnb.ops._copies import (
    acc as acc,
    cast as cast,
    cont as cont,
    cpy as cpy,
    dup as dup,
    set as set,
)
from ggnb.ops._generated import (
    arange as arange,
    fill as fill,
    timestep_embedding as timestep_embedding,
)
from ggnb.ops._glu import (
    geglu as geglu,
    geglu_erf as geglu_erf,
    geglu_quick as geglu_quick,
    reglu as reglu,
    swiglu as swiglu,
    swiglu_clamp as swiglu_clamp,
    swiglu_oai as swiglu_oai,
)
from ggnb.ops._hyper_connections import (
    dsv4_hc_comb as dsv4_hc_comb,
    dsv4_hc_post as dsv4_hc_post,
    dsv4_hc_pre as dsv4_hc_pre,
)
from ggnb.ops._im2col import (
    col2im_1d as col2im_1d,
    im2col as im2col,
    im2col_3d as im2col_3d,
    im2col_back as im2col_back,
)
from ggnb.ops._leaves import input as input, tensor as tensor
from ggnb.ops._linear_attention import (
    gated_delta_net as gated_delta_net,
    gated_linear_attn as gated_linear_attn,
    rwkv_wkv6 as rwkv_wkv6,
    rwkv_wkv7 as rwkv_wkv7,
)
from ggnb.ops._matmul import mul_mat as mul_mat, mul_mat_id as mul_mat_id, out_prod as out_prod
from ggnb.ops._matrices import (
    diag as diag,
    diag_mask_inf as diag_mask_inf,
    diag_mask_zero as diag_mask_zero,
    solve_tri as solve_tri,
    tri as tri,
)
from ggnb.ops._norms import (
    group_norm as group_norm,
    l2_norm as l2_norm,
    norm as norm,
    rms_norm as rms_norm,
    rms_norm_back as rms_norm_back,
)
from ggnb.ops._pool import pool_1d as pool_1d, pool_2d as pool_2d, pool_2d_back as pool_2d_back
from ggnb.ops._rearrange import (
    concat as concat,
    pad as pad,
    pad_reflect_1d as pad_reflect_1d,
    roll as roll,
)
from ggnb.ops._reductions import (
    count_equal as count_equal,
    cumsum as cumsum,
    mean as mean,
    sum as sum,
    sum_rows as sum_rows,
)
from ggnb.ops._repeat import repeat as repeat, repeat_back as repeat_back
from ggnb.ops._rope import rope as rope, rope_back as rope_back
from ggnb.ops._rows import (
    add_id as add_id,
    get_rows as get_rows,
    get_rows_back as get_rows_back,
    set_rows as set_rows,
)
from ggnb.ops._softmax import (
    cross_entropy_loss as cross_entropy_loss,
    cross_entropy_loss_back as cross_entropy_loss_back,
    soft_max as soft_max,
    soft_max_back as soft_max_back,
)
from ggnb.ops._sorting import (
    argmax as argmax,
    argsort as argsort,
    argsort_top_k as argsort_top_k,
    top_k as top_k,
)
from ggnb.ops._sparse_attention import (
    lightning_indexer as lightning_indexer,
    top_k_mask as top_k_mask,
)
from ggnb.ops._ssm import ssm_conv as ssm_conv, ssm_scan as ssm_scan
from ggnb.ops._unary import (
    abs as abs,
    ceil as ceil,
    cos as cos,
    elu as elu,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    gelu as gelu,
    gelu_erf as gelu_erf,
    gelu_quick as gelu_quick,
    hardsigmoid as hardsigmoid,
    hardswish as hardswish,
    leaky_relu as leaky_relu,
    log as log,
    neg as neg,
    relu as relu,
    round as round,
    sgn as sgn,
    sigmoid as sigmoid,
    sigmoid_back as sigmoid_back,
    silu as silu,
    silu_back as silu_back,
    sin as sin,
    softplus as softplus,
    sqr as sqr,
    sqrt as sqrt,
    step as step,
    tanh as tanh,
    trunc as trunc,
    xielu as xielu,
)
from ggnb.ops._upscale import interpolate as interpolate, upscale as upscale
from ggnb.ops._views import (
    permute as permute,
    reshape as reshape,
    transpose as transpose,
    view as view,
)
from ggnb.ops._windowed_attention import (
    add_rel_pos as add_rel_pos,
    get_rel_pos as get_rel_pos,
    win_part as win_part,
    win_unpart as win_unpart,
)

# Type checkers go by the `as` above, and would take a computed `__all__` for an empty one.
globals()["__all__"] = [name for name in dir() if not name.startswith("_")]
