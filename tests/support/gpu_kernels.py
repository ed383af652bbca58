"""ggml's GPU kernels in NumPy, with their roundings and their orders of summation.

A product takes weights as a `Strided` and activations as a matrix. Attention takes one head.
"""

import functools

import numpy as np

from ggnb._core import blocks


def half(x):
    return np.asarray(x).astype(np.float16).astype(np.float64)


def _bits(x, add, mask):
    words = np.ascontiguousarray(x, np.float32).view(np.uint32)
    return ((words + add(words)) & mask).view(np.float32).astype(np.float64)


def tf32(x):
    return _bits(x, lambda words: 0, 0xFFFFE000)


def bf16(x):
    return _bits(x, lambda words: 0x7FFF + (words >> 16 & 1), 0xFFFF0000)


def matrix(w):
    return w.numpy()[0, 0].astype(np.float64)


def _towards_zero(x):
    single = x.astype(np.float32)
    return np.where(np.abs(single) > np.abs(x), np.nextafter(single, np.float32(0)), single)


def _summed(w, x, step, rounded, total=0.0):
    for k in range(0, x.shape[1], step):
        total = rounded(total + x[:, k : k + step] @ w[:, k : k + step].T)
    return total


def _parts(w):
    """Scales and offsets, for every 16 weights, and codes, as kernels have them: unsigned."""
    type = w.layout.type
    scales, codes, offsets = blocks.unpack(np, type, w.elements()[0, 0])
    if offsets is None:
        centre = {"q4_0": 8, "q5_0": 16}.get(type.name, 0)
        codes, offsets = codes + centre, -centre * scales
    rows, runs = len(codes), type.block // scales.shape[-1] // 16
    scales, offsets = (a.reshape(rows, -1).repeat(runs, 1).astype(float) for a in (scales, offsets))
    return scales, codes.reshape(rows, -1, 16).astype(float), offsets


def _decoded_in_f16(w):
    if not w.layout.type.quantised:
        return half(matrix(w))
    scales, codes, offsets = _parts(w)
    return half(half(half(scales)[..., None] * codes) + half(offsets)[..., None]).reshape(
        len(codes), -1
    )


def _q8(x):
    """Steps and codes. GPUs divide approximately, so ties break by chance."""
    values = x.astype(np.float32).reshape(len(x), -1, 32)
    steps = np.abs(values).max(-1) / np.float32(127)
    slip = 1 + 2.0**-23 * np.random.default_rng(0).integers(-2, 3, values.shape)
    return steps.astype(float), np.round(values / np.where(steps, steps, 1)[..., None] * slip)


def _integer(w, x, step=half, scale=np.asarray, both=np.asarray, raw_sums=False):
    scales, codes, offsets = _parts(w)
    steps, q = _q8(x)
    sums = half(x.reshape(q.shape).sum(-1) if raw_sums else steps * q.sum(-1))
    steps, q = step(steps).repeat(2, 1), q.reshape(len(x), -1, 16)
    total = 0
    for run in range(q.shape[1]):
        factors = both(np.outer(steps[:, run], scale(scales[:, run])))
        total = total + factors * (q[:, run] @ codes[:, run].T)
        if run % 2 == 0:
            total = total + both(np.outer(sums[:, run // 2], scale(offsets[:, run])))
    return total


def mmvq(w, x, raw_sums=False):
    """CUDA for a few tokens; Vulkan with integer dot products."""
    both = half if w.layout.type.name in ("q4_1", "q5_1") else np.asarray
    return _integer(w, x, both=both, raw_sums=raw_sums)


def mmq(w, x, raw_sums=False):
    """CUDA for many tokens."""
    if w.layout.type.name in ("q4_0", "q4_1", "q5_1", "q4_K", "q5_K"):
        return _integer(w, x, scale=half, raw_sums=raw_sums)
    return _integer(w, x, step=np.asarray)


def mmvf(w, x):
    """CUDA for f16 weights and a few tokens: 128 threads, each with two sums in f16."""
    w, x, total = matrix(w), half(x), 0
    for k in range(0, x.shape[1], 256):
        terms = x[:, None, k : k + 256] * w[:, k : k + 256]
        total = half(total + np.pad(terms, [(0, 0), (0, 0), (0, 256 - terms.shape[-1])]))
    return total.sum(-1)


def f16_sums(w, x, step=16):
    """cuBLAS with f16 sums; with a step of 1, Vulkan's matrix kernel."""
    return _summed(_decoded_in_f16(w), half(x), step, half)


def f16_sums_in_parts(w, x):
    w, x = np.split(_decoded_in_f16(w), 2, 1), np.split(half(x), 2, 1)
    return sum(_summed(*part, 1, half) for part in zip(w, x, strict=True))


def tensor_cores(w, x, short):
    """Short operands, and f32 sums that are truncated."""
    weights = _decoded_in_f16(w) if short is half else short(matrix(w))
    return _summed(weights, short(x), 8, _towards_zero)


def metal(w, x):
    """Metal for many tokens."""
    weights = matrix(w)
    if w.layout.type.name == "q4_K":
        scales, codes, offsets = _parts(w)
        d = w.elements()[0, 0, ..., :2].copy().view(np.float16).astype(float)[..., 0].repeat(16, 1)
        upper = np.arange(scales.shape[1]) // 2 % 2 == 1
        scales = np.where(upper, scales / np.where(d, d, 1) * half(d / 16) * 16, scales)
        weights = (scales[..., None] * codes + offsets[..., None]).reshape(weights.shape)
    return half(x) @ half(weights).T


def _online(scores, v, step, rounded=half, shares=half, headroom=2.08):
    """Rescales once for every 32 cells, and rounds its sum after every `step`."""
    top, total, mixed = np.full((len(scores), 1), -1e30), 0, 0
    for start in range(0, scores.shape[1], 32):
        block = scores[:, start : start + 32]
        higher = np.maximum(top, block.max(1, keepdims=True) + headroom)
        factor, powers, top = np.exp(top - higher), np.exp(block - higher), higher
        total = total * factor + powers.sum(1, keepdims=True)
        mixed = rounded(mixed * rounded(factor))
        mixed = _summed(v[start : start + 32].T, shares(powers), step, rounded, mixed)
    return mixed / total


def cuda_mma_attention(q, k, v, mask, scale):
    scores = half(half(q) * half(scale)) @ _decoded_in_f16(k).T
    return _online(scores + mask, _decoded_in_f16(v), 16)


def cuda_tile_attention(q, k, v, mask, scale):
    scores = half(half(q * scale)[:, None] * _decoded_in_f16(k)).sum(-1)
    return _online(scores + mask, _decoded_in_f16(v), 1)


def cuda_vector_attention(q, k, v, mask, scale):
    """On AMD's cards, which keep its sums in f16."""
    if k.layout.type.quantised:
        scores = _integer(k, q * scale, step=np.asarray, raw_sums=True)
    else:
        scores = half(half(q) * half(scale)) @ matrix(k).T
    return _online(scores + mask, _decoded_in_f16(v), 4)


def metal_attention(q, k, v, mask, scale):
    scores = half(q) @ half(matrix(k)).T * scale
    return _online(scores + mask, half(matrix(v)), 8, np.float32, np.float32, headroom=0)


def vulkan_attention(q, k, v, mask, scale, f16_scores=False):
    queries, keys = half(q * scale), _decoded_in_f16(k)
    scores = _summed(keys, queries, 1, half) if f16_scores else queries @ keys.T
    return half(_online(scores + mask, _decoded_in_f16(v), 1))


def but(kernel, **options):
    """The kernel with other options, and a name for the test."""
    changed = functools.partial(kernel, **options)
    values = (getattr(value, "__name__", f"{key}={value}") for key, value in options.items())
    changed.__name__ = f"{kernel.__name__}({','.join(values)})"
    return changed
