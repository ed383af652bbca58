"""Ops that are whole layers: recurrences, convolution and vision."""

from ggnb import ops
from support.op_table.case import (
    case,
    maybe,
)

# Recurrences


@case()
def ssm_conv(d):
    width, channels = d.int(1, 4), d.length(9)
    sx = d.normal([width - 1 + d.length(), channels, d.length()])
    return ops.ssm_conv(sx, d.normal([width, channels]))


@case("mamba1", "mamba2")
def ssm_scan(d, kind, snapshots=3):
    size, (dim, heads, tokens, seqs) = d.length(40), d.lengths(4)
    grouped = [size, *d.part([heads]), tokens, seqs]
    return ops.ssm_scan(
        d.normal([size, dim, heads, 3]),
        d.normal([dim, heads, tokens, seqs]),
        d.normal([heads, tokens, seqs]),
        d.uniform([size if kind == "mamba1" else 1, heads], -1, 0),
        d.normal(grouped),
        d.normal(grouped),
        d.indices([seqs], 3),
        K=1 if kind == "mamba1" else d.int(1, snapshots),
    )


@case(release="b9222")
def ssm_scan_before_k(d):
    return ssm_scan(d, "mamba2", snapshots=1)


@case("rwkv_wkv6", "gated_linear_attn", "rwkv_wkv7")
def linear_attention(d, name):
    size = 64 if name == "rwkv_wkv7" else d.length(20)  # Its kernel in ggml has no scalar tail.
    heads, seqs = d.length(3), d.int(1, 3)
    ne = [size, heads, seqs * d.length()]
    x, decay = [d.normal(ne, scale=0.3) for _ in range(5)], d.uniform(ne, 0, 1)
    state = d.normal([size * size * heads, seqs])
    if name == "rwkv_wkv6":
        return ops.rwkv_wkv6(*x[:3], d.normal(ne[:2]), decay, state)
    if name == "rwkv_wkv7":
        return ops.rwkv_wkv7(x[0], decay, *x[1:], state)
    return ops.gated_linear_attn(*x[:3], decay, state, scale=d.real())


@case()
def gated_delta_net(d, before_k=False):
    size, (heads, tokens, seqs), snapshots = d.length(20), d.lengths(3), d.int(1, 3)
    shared = [size, *d.part([heads]), tokens, *d.part([seqs])]
    return ops.gated_delta_net(
        d.normal(shared, scale=0.3),
        d.normal(shared, scale=0.3),
        d.normal([size, heads, tokens, seqs]),
        d.uniform([d.pick(1, size), heads, tokens, seqs], -1, 0),
        d.uniform([1, heads, tokens, seqs], 0, 1),
        d.normal([size * size * heads, snapshots, seqs] if before_k else [size, size, heads, seqs]),
        K=snapshots,
    )


@case(release="b9222")
def gated_delta_net_before_k(d):
    return gated_delta_net(d, before_k=True)


@case()
def dsv4_hc_comb(d):
    operands = d.normal([24, d.length()]), d.normal([3]), d.normal([24])
    return ops.dsv4_hc_comb(*operands, eps=1e-3, n_iter=d.pick(1, 2, 20))


@case()
def dsv4_hc_pre(d):
    x = d.normal(d.ne()[:3])
    if d.flag():
        return ops.dsv4_hc_pre(x, d.normal(x.ne), scale=d.real(), gated=True)
    return ops.dsv4_hc_pre(x, d.normal(x.ne[1:]))


@case()
def dsv4_hc_post(d):
    width, streams, tokens = d.ne()[:3]
    x, residual = d.normal([width, tokens]), d.normal([width, streams, tokens])
    comb = maybe(d, d.normal([streams, streams, tokens]))
    return ops.dsv4_hc_post(x, residual, d.normal([streams, tokens]), comb)


# Convolution


def sliding(d, rank):
    """The taps, the input's lengths, and the strides, padding and dilations in ggml's order."""
    bounds = {"s": (1, 3), "p": (0, 2), "d": (1, 2)}
    geometry = {f"{key}{axis}": d.int(*bounds[key]) for key in bounds for axis in range(rank)}
    taps = [d.int(1, 3) for _ in range(rank)]
    return taps, [2 * k + d.int(0, 4) for k in taps], geometry


def kernel_type(d):
    return d.pick("f32", "f16")


@case("1d", "2d")
def im2col(d, kind, dst_type=None):
    taps, lengths, geometry = sliding(d, int(kind[0]))
    channels = d.length()
    a, b = d.normal([*taps, channels, 2], "f16"), d.normal([*lengths, channels, d.length()])
    return ops.im2col(a, b, **geometry, is_2D=kind == "2d", dst_type=dst_type or kernel_type(d))


@case("1d", "2d")
def im2col_back(d, kind):
    forward = im2col(d, kind)
    geometry = {key: value for key, value in forward.params.items() if key != "dst_type"}
    return ops.im2col_back(d.normal(forward.ne), *forward.src, **geometry)


@case("im2col_3d", "conv_3d", "conv_3d_direct")
def volume(d, name):
    taps, lengths, geometry = sliding(d, 3)
    channels, outputs, batch = d.int(1, 3), d.length(3), d.length(2)
    a = d.normal([*taps, channels * outputs], kernel_type(d), scale=0.3)
    b = d.normal([*lengths, channels * batch])
    if name == "im2col_3d":
        return ops.im2col_3d(a, b, IC=channels, dst_type=kernel_type(d), **geometry)
    if name == "conv_3d":
        return ops.conv_3d(a, b, IC=channels, **geometry), (
            name,
            a,
            b,
            channels,
            *geometry.values(),
        )
    return ops.conv_3d_direct(a, b, c=channels, n=batch, oc=outputs, **geometry)


@case("conv_1d", "conv_1d_dw", "conv_2d", "conv_2d_dw", "conv_2d_direct", "conv_2d_dw_direct")
def convolution(d, name):
    taps, lengths, geometry = sliding(d, int(name[5]))
    channels, batch = d.length(), 1 if name == "conv_1d_dw" else d.length(3)
    kernels = [*taps, 1, channels] if "dw" in name else [*taps, channels, d.length()]
    a, b = d.normal(kernels, kernel_type(d), scale=0.3), d.normal([*lengths, channels, batch])
    if name == "conv_2d_dw_direct":
        a, b = ops.cont(a), ops.cont(b)
    node = getattr(ops, name)(a, b, **geometry)
    return node if "direct" in name else (node, (name, a, b, *geometry.values()))


@case()
def window_that_overhangs(d):
    a, b = d.normal([2, 3, 2, d.length()]), d.normal([d.int(2, 9), 1, 2, 2])
    return ops.conv_2d_direct(a, b, s1=5, d1=d.int(1, 2))


@case()
def im2col_3d_with_one_kernel(d):
    return ops.im2col_3d(d.normal([2, 2, 2, 1]), d.normal([4, 3, 3, 6]), IC=3, dst_type="f32")


@case()
def depthwise_with_channels_first(d):
    taps, lengths, geometry = sliding(d, 2)
    channels = d.int(2, 20)
    a = ops.permute(ops.cont(d.normal([channels, 1, *taps])), 3, 2, 0, 1)
    b = ops.permute(ops.cont(d.normal([channels, *lengths, d.length(2)])), 2, 0, 1, 3)
    return ops.conv_2d_dw_direct(a, b, **geometry)


@case("1d", "2d")
def conv_transpose(d, kind):
    taps, channels = [d.int(1, 4) for _ in range(int(kind[0]))], d.length(9)
    a = d.normal([*taps, d.length(), channels], kernel_type(d))
    if kind == "1d":
        return ops.conv_transpose_1d(a, d.normal([d.length(7), channels]), s0=d.int(1, 3))
    b = d.normal([*d.lengths(2), channels, d.length(2)])
    return ops.conv_transpose_2d_p0(a, b, stride=d.int(1, 3))


@case()
def col2im_1d(d):
    oc = d.int(1, 4)
    a = d.normal([oc * d.int(3, 6), d.length(6)], d.float_type())
    return ops.col2im_1d(a, s0=d.int(1, 3), oc=oc, p0=d.int(0, 1))


# Images


def pooling(d, rank):
    bounds = {"k": (1, 4), "s": (1, 3), "p": (0, 1)}
    window = {f"{key}{axis}": d.int(*bounds[key]) for key in bounds for axis in range(rank)}
    return [d.int(4, 9), d.int(4, 9), *d.lengths(2)], window


@case("max", "avg")
def pool_1d(d, op):
    ne, window = pooling(d, 1)
    return ops.pool_1d(d.normal(ne, kernel_type(d)), op, **window)


@case("max", "avg")
def pool_2d(d, op):
    ne, window = pooling(d, 2)
    return ops.pool_2d(d.normal(ne), op, **window)


@case("max", "avg")
def pool_2d_back(d, op):
    forward = pool_2d(d, op)
    return ops.pool_2d_back(d.normal(forward.ne), *forward.src, **forward.params)


@case("nearest", exact=True)
@case("bilinear", "bicubic", "antialias")
def interpolate(d, mode):
    a = d.normal([d.int(1, 12), d.int(1, 12), d.int(1, 3), d.int(1, 2)])
    options = {"mode": "bilinear", "antialias": True} if mode == "antialias" else {"mode": mode}
    return ops.interpolate(a, [*d.lengths(2, 12), *d.lengths(2)], **options, align_corners=d.flag())


@case(exact=True)
def upscale(d):
    a, factor = d.normal(d.lengths(4)), d.int(2, 3)
    return ops.upscale(a, factor), ("upscale", a, factor, 0)


@case(exact=True)
def windows(d):
    a, w = d.normal(d.lengths(3, 7)), d.int(1, 4)
    parts = ops.win_part(a, w)
    return parts if d.flag() else ops.win_unpart(parts, *a.ne[1:3], w)


@case(exact=True)
def get_rel_pos(d):
    n = d.int(1, 5)
    return ops.get_rel_pos(d.normal([d.length(9), 2 * n - 1], "f16"), n, n)


@case()
def add_rel_pos(d):
    ne = d.lengths(4)
    return ops.add_rel_pos(d.normal([ne[0] ** 2, ne[1] * ne[2], ne[3]]), d.normal(ne), d.normal(ne))
