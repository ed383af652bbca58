"""Recurrences whose state is a square matrix for each head: RWKV, GLA and the delta rule."""

from collections.abc import Callable, Mapping
from typing import Any

from ggnb.ops._family import Layout, Namespace, Tensor, declare
from ggnb.ops._params import F32, Param
from ggnb.ops._recurrence import SNAPSHOTS, missing_snapshots, recur
from ggnb.ops._rules import divides, floats, has_ne, need, result, same_ne
from ggnb.ops._traits import RECURRENCE

__all__ = ["gated_delta_net", "gated_linear_attn", "rwkv_wkv6", "rwkv_wkv7"]


def _shape(state: Tensor, first: Tensor, *others: Tensor) -> Layout:
    floats(state, first, *others)
    (size, heads, tokens, _), seqs = first.ne, state.ne[1]
    has_ne(first, "the operands", size, heads, tokens)
    same_ne(first, *others)
    fits = state.layout.size == size * size * heads * seqs
    need(fits, f"the state needs ne ({size * size * heads}, seqs)", state)
    need(divides([seqs], [tokens]), "the sequences must share the tokens evenly", state, first)
    return result("f32", size * heads, tokens + size * seqs)


def _run(xp: Namespace, step: Callable[..., Any], state: Any, *inputs: Any) -> Any:
    """`step` gets states (seqs, heads, size, size), and inputs as rows (seqs, heads, 1, size)."""
    seqs, (_, tokens, heads, size) = state.shape[2], inputs[0].shape
    rows = [x.reshape(seqs, tokens // seqs, heads, 1, size) for x in inputs]
    return recur(xp, step, state.reshape(seqs, heads, size, size), rows)


def _wkv6_shape(k: Tensor, v: Tensor, r: Tensor, tf: Tensor, td: Tensor, state: Tensor) -> Layout:
    floats(tf)
    need(tf.layout.size == k.ne[0] * k.ne[1], "tf needs one value for each channel", tf, k)
    return _shape(state, k, v, r, td)


@declare(_wkv6_shape, traits=[RECURRENCE])
def RWKV_WKV6(
    xp: Namespace, node: Tensor, k: Any, v: Any, r: Any, tf: Any, td: Any, state: Any
) -> Any:
    bonus = tf.reshape(*k.shape[2:], 1)

    def step(state: Any, k: Any, v: Any, r: Any, decay: Any) -> tuple[Any, Any]:
        new = k.mT * v
        return state * decay.mT + new, (r.mT * (new * bonus + state)).sum(-2)

    return _run(xp, step, state, k, v, r, td)


def rwkv_wkv6(k: Tensor, v: Tensor, r: Tensor, tf: Tensor, td: Tensor, state: Tensor) -> Tensor:
    """For each token, y = r · (tf · k ⊗ v + s), and then s ← td · s + k ⊗ v.

    k, v, r, td: (size, heads, tokens). tf: (size, heads). state: (size² · heads, seqs).
    Gives (size · heads, tokens + size · seqs): y, then the new state.
    """
    return RWKV_WKV6(k, v, r, tf, td, state)


def _gla_shape(k: Tensor, v: Tensor, q: Tensor, g: Tensor, state: Tensor, **_: float) -> Layout:
    return _shape(state, k, v, q, g)


@declare(_gla_shape, params=[Param("scale", 0, F32)], traits=[RECURRENCE])
def GATED_LINEAR_ATTN(xp: Namespace, node: Tensor, *operands: Any, scale: float) -> Any:
    def step(state: Any, k: Any, v: Any, q: Any, g: Any) -> tuple[Any, Any]:
        state = state * g.mT + k.mT * v
        return state, (q.mT * scale * state).sum(-2)

    return _run(xp, step, operands[4], *operands[:4])


def gated_linear_attn(
    k: Tensor, v: Tensor, q: Tensor, g: Tensor, state: Tensor, *, scale: float
) -> Tensor:
    """For each token, s ← g · s + k ⊗ v, and y = scale · q · s. Shapes as for `rwkv_wkv6`."""
    return GATED_LINEAR_ATTN(k, v, q, g, state, scale=scale)


def _wkv7_shape(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor
) -> Layout:
    return _shape(state, r, w, k, v, a, b)


@declare(_wkv7_shape, traits=[RECURRENCE])
def RWKV_WKV7(xp: Namespace, node: Tensor, *operands: Any) -> Any:
    def step(state: Any, r: Any, w: Any, k: Any, v: Any, a: Any, b: Any) -> tuple[Any, Any]:
        state = state * w + v.mT * k + (state * a).sum(-1, keepdims=True) * b
        return state, (state * r).sum(-1)

    return _run(xp, step, operands[6], *operands[:6])


def rwkv_wkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor
) -> Tensor:
    """For each token, s ← s · w + v ⊗ k + (s · a) ⊗ b, and y = s · r. Shapes as for `rwkv_wkv6`."""
    return RWKV_WKV7(r, w, k, v, a, b, state)


def _delta_shape(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, *, K: int
) -> Layout:
    floats(q, k, v, g, beta, state)
    size, heads, tokens, seqs = v.ne
    for x in (q, k):
        fits = x.ne[::2] == v.ne[::2] and divides(x.ne[1::2], v.ne[1::2])
        need(fits, "q and k must be like v, or repeat to its heads and sequences", x, v)
    has_ne(g, "the gate", 1 if g.ne[0] == 1 else size, *v.ne[1:])
    has_ne(beta, "beta", 1, *v.ne[1:])
    if state.ne != (size * size * heads, K, seqs, 1):  # ggml 0.12's form
        has_ne(state, "the state", size, size, heads, seqs)
    return result("f32", size * heads, (tokens + K * size) * seqs)


def _delta_unwritten(node: Any) -> slice:
    v, state = node.src[2], node.src[5]
    oldest_first = state.layout.size > v.ne[0] ** 2 * v.ne[1] * v.ne[3]
    sizes = v.layout.size, node.layout.size
    return missing_snapshots(*sizes, v.ne[2], node.params["K"], oldest_first)


def _implicit_snapshots(params: Mapping[str, Any], layout: Layout, src: Any) -> dict[str, int]:
    """Before K was a parameter, the state had K slots, if it was not square."""
    v, state = src[2], src[5]
    return {"K": params.get("K") or (1 if state.ne[:2] == (v.ne[0],) * 2 else state.ne[1])}


@declare(
    _delta_shape,
    params=[SNAPSHOTS],
    unwritten=_delta_unwritten,
    upgrade=_implicit_snapshots,
    traits=[RECURRENCE],
)
def GATED_DELTA_NET(
    xp: Namespace, node: Tensor, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, *, K: int
) -> Any:
    seqs, _, heads, size = v.shape

    def step(state: Any, q: Any, k: Any, v: Any, decay: Any, beta: Any) -> tuple[Any, Any]:
        state = state * decay
        state = state + (v.mT - (state * k).sum(-1, keepdims=True)) * beta * k
        return state, (state * q).sum(-1) * size**-0.5

    q, k = (xp.tile(xp.repeat(x, seqs // len(x), 0), (heads // x.shape[2], 1)) for x in (q, k))
    given = state.reshape(seqs, -1, heads, size, size)
    rows = [x[..., None, :] for x in (q, k, v, xp.exp(g), beta)]
    return recur(xp, step, given[:, 0], rows, K, oldest_first=given.shape[1] > 1)


def gated_delta_net(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, *, K: int = 1
) -> Tensor:
    """For each token, s ← s · exp(g), then s ← s + β (v − s · k) ⊗ k, and y = s · q / √size.

    q, k, v: (size, heads, tokens, seqs). g: (1 or size, heads, tokens, seqs). beta: as a g of 1.
    state: (size, size, heads, seqs). Gives y, then the last `K` states, newest first. With a state
    in ggml 0.12's form, (size² · heads, K, seqs), slot 0 is read and the oldest comes first.
    """
    return GATED_DELTA_NET(q, k, v, g, beta, state, K=K)
