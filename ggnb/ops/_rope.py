"""Rotary position embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggnb.ops._family import Array, Layout, Namespace, Op, Tensor, building
from ggnb.ops._params import COUNT, F32, I32, Bool, Enum, Ints, Param
from ggnb.ops._rules import floats, has_ne, indices, like, need
from ggnb.ops._traits import ROTATION

__all__ = ["rope", "rope_back"]

_MULTI = ("mrope", "vision", "imrope")  # the modes with four positions for each token
_PARAMS = [
    Param("n_dims", 1, COUNT),
    Param("mode", 2, Enum(normal=0, neox=2, mrope=8, vision=24, imrope=40), "normal"),
    Param("n_ctx_orig", 4, I32, 0),
    Param("freq_base", 5, F32, 10000.0),
    Param("freq_scale", 6, F32, 1.0),
    Param("ext_factor", 7, F32, 0.0),
    Param("attn_factor", 8, F32, 1.0),
    Param("beta_fast", 9, F32, 32.0),
    Param("beta_slow", 10, F32, 1.0),
    Param("sections", 11, Ints(4, COUNT, fill=0), (0, 0, 0, 0)),
    Param("n_offs", 15, COUNT, 0),
    Param("truncate", 3, Bool(inverted=True), True),
]


def _shape(a: Tensor, positions: Tensor, freq_factors: Tensor | None = None, **p: Any) -> Layout:
    floats(a, freq_factors)
    indices(positions)
    n_dims, n_offs, mode = p["n_dims"], p["n_offs"], p["mode"]
    count = a.ne[2] * (4 if mode in _MULTI else 1)
    if positions.ne != (count, 1, 1, 1):
        each = "four positions" if mode in _MULTI else "one position"
        rule = f"the operand is (head size, heads, tokens), and each token needs {each}"
        need(False, rule, a, positions)
    need(n_dims % 2 == n_offs % 2 == 0, f"n_dims and n_offs must be even, not {n_dims}, {n_offs}")
    need(n_offs + n_dims <= a.ne[0], f"rows must hold the {n_offs + n_dims} rotated channels", a)
    if mode in _MULTI:
        sections = p["sections"]
        need(any(sections[:3]), f"mode {mode!r} needs sections=, the pairs for each position")
        need(sum(sections) <= a.ne[0], f"rows must be as long as the sections {sections}", a)
    if mode == "vision":
        need(a.ne[0] == 2 * n_dims and not n_offs, "mode 'vision' needs n_dims = ne0 / 2", a)
    if freq_factors:
        pairs = n_dims if mode == "vision" else n_dims // 2
        has_ne(freq_factors, "freq_factors", max(pairs, freq_factors.ne[0]))
    return like(a)


def _streams(pairs: int, mode: str, sections: Sequence[int]) -> tuple[Array, Array]:
    """For each pair: which of a token's positions turns it, and the rank of its frequency."""
    rank = np.arange(pairs)
    if mode not in _MULTI:
        return np.zeros(pairs, int), rank
    sector = rank % sum(sections)
    if mode == "imrope":
        return np.where(sector < 3 * np.take(sections, sector % 3), sector % 3, 3), rank
    ends = np.cumsum(sections)
    stream = np.searchsorted(ends, sector, side="right")
    if mode == "vision":
        # Each section starts over at the highest frequency, unless an empty one precedes it.
        restarts = np.array([True, *(n > 0 for n in sections[:3])])[stream]
        rank = np.where(restarts, sector - (ends - sections)[stream], rank)
    return stream, rank


def _yarn(pairs: int, p: Mapping[str, Any]) -> tuple[Array, float]:
    """The factor of each pair's frequency, and that of the result's magnitude."""
    scale = np.float64(p["freq_scale"])
    if not p["ext_factor"]:
        return np.full(pairs, scale), p["attn_factor"]
    turns = 2 * np.pi * np.array([p["beta_fast"], p["beta_slow"]])
    low, high = p["n_dims"] * np.log(p["n_ctx_orig"] / turns) / (2 * np.log(p["freq_base"]))
    if p["truncate"]:
        low, high = np.floor(low), np.ceil(high)
    low, high = np.maximum(0, low), np.minimum(p["n_dims"] - 1, high)
    ramp = 1 - np.clip((np.arange(pairs) - low) / np.maximum(0.001, high - low), 0, 1)
    mix = ramp * p["ext_factor"]
    return scale * (1 - mix) + mix, float(p["attn_factor"] * (1 - 0.1 * np.log(scale)))


def _rotate(
    xp: Namespace, node: Tensor, a: Any, positions: Any, freq_factors: Any, **p: Any
) -> Any:
    mode, start = p["mode"], p["n_offs"]
    pairs = p["n_dims"] if mode == "vision" else p["n_dims"] // 2
    if not pairs:
        return a
    stream, rank = _streams(pairs, mode, p["sections"])
    with np.errstate(all="ignore"):
        factors, magnitude = _yarn(pairs, p)
        speeds = xp.asarray(factors * p["freq_base"] ** (-2.0 * rank / p["n_dims"]), xp.float)
    if freq_factors is not None:
        speeds = speeds / freq_factors.reshape(-1)[:pairs]
    turning = positions.reshape(-1, a.shape[1]).T.astype(xp.float)
    angles = ((turning[:, stream] if mode in _MULTI else turning) * speeds)[:, None]
    cos = xp.cos(angles) * magnitude
    sin = xp.sin(angles) * (magnitude if node.op == "ROPE" else -magnitude)

    part = a[..., start : start + 2 * pairs]
    adjacent = mode == "normal"
    x, y = (part[..., ::2], part[..., 1::2]) if adjacent else (part[..., :pairs], part[..., pairs:])
    turned = xp.stack([x * cos - y * sin, x * sin + y * cos], -1 if adjacent else -2)
    pieces = [a[..., :start], turned.reshape(part.shape), a[..., start + 2 * pairs :]]
    return xp.concatenate([piece for piece in pieces if piece.size], -1)


def _gradient(node: Tensor, grad: Tensor) -> list[Tensor]:
    return [ROPE_BACK(grad, *node.src[1:], **node.params)]


ROPE_BACK = Op("ROPE_BACK", _shape, _rotate, params=_PARAMS, traits=[ROTATION])
ROPE = Op("ROPE", _shape, _rotate, params=_PARAMS, gradient=_gradient, traits=[ROTATION])


def rope(
    a: Tensor,
    positions: Tensor,
    freq_factors: Tensor | None = None,
    *,
    n_dims: int | None = None,
    mode: str = "normal",
    n_ctx_orig: int = 0,
    freq_base: float = 10000.0,
    freq_scale: float = 1.0,
    ext_factor: float = 0.0,
    attn_factor: float = 1.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    sections: Sequence[int] = (0, 0, 0, 0),
    n_offs: int = 0,
    truncate: bool = True,
) -> Tensor:
    """Turn pair i by position · freq_scale · freq_base^(−2i / n_dims) / freq_factors[i].

    a: (head size, heads, tokens). `n_dims` channels turn, from `n_offs`; by default all the rest.
    mode: "normal" pairs neighbours, and "neox" the two halves. "mrope", "imrope" and "vision"
        take four positions for each token, and `sections` says how many pairs each one turns.
    ext_factor: other than 0, turns on YaRN, with `n_ctx_orig`, the betas and `truncate`.
    """
    given = locals()
    return _node(ROPE, a, positions, freq_factors, {p.name: given[p.name] for p in _PARAMS})


def rope_back(
    a: Tensor, positions: Tensor, freq_factors: Tensor | None = None, **options: Any
) -> Tensor:
    """`rope` with the same options, turning the other way."""
    return _node(ROPE_BACK, a, positions, freq_factors, options)


def _node(op: Op, a: Tensor, b: Tensor, c: Tensor | None, options: Mapping[str, Any]) -> Tensor:
    with building(op.name.lower(), a):
        if options.get("n_dims") is None:
            p = op.checked({**options, "n_dims": 0})
            n_dims = a.ne[0] // 2 if p["mode"] == "vision" else a.ne[0] - p["n_offs"]
            options = {**options, "n_dims": n_dims}
        return op(a, b, c, **options)
