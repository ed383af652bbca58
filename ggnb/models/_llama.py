"""The llama architecture, node for node as llama.cpp builds it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnb import ops
from ggnb._base.calls import explained
from ggnb._core import Array, Error, Graph, Tensor, Trace
from ggnb.models._checkpoint import Checkpoint


class _Batch(NamedTuple):
    """The inputs that all layers share."""

    positions: Tensor
    mask: Tensor
    cache_type: str
    flash_attention: bool


@explained
def llama(
    weights: Trace,
    token_ids: Sequence[int] | Array,
    *,
    all_logits: bool = False,
    flash_attention: bool = True,
    cache_type: str = "f32",
) -> Graph:
    """The graph of a llama reading `token_ids`, with llama.cpp's node names.

    weights: from `gg.load`, under GGUF's names or transformers'.
    all_logits: compute `result_output` for every token, not just the last.
    flash_attention: one FLASH_ATTN_EXT a layer, in place of two matmuls and a softmax.
    cache_type: the type that keys and values are stored in. llama.cpp's default is "f16".
    """
    model = Checkpoint(weights)
    embeddings = model.weight("token_embd.weight")
    ids = _checked_ids(token_ids, vocabulary=embeddings.ne[1])
    positions = np.arange(len(ids))
    distance = positions[:, None] - positions
    visible = (distance >= 0) & (distance < (model.window or len(ids)))
    batch = _Batch(
        _input(positions, "inp_pos", "i32"),
        _input(np.where(visible, 0.0, -np.inf), "attn_inp_kq_mask", "f16"),
        cache_type,
        flash_attention,
    )

    x = ops.get_rows(embeddings, _input(ids, "inp_tokens", "i32")).named("embd")
    for n in range(model.layers):
        normed = _norm(model, x, f"blk.{n}.attn_norm", f"norm-{n}").named(f"attn_norm-{n}")
        attended = _attention(model, batch, normed, n)
        if n == model.layers - 1 and not all_logits:
            last = _input(positions[-1:], "inp_out_ids", "i32")
            attended, x = ops.get_rows(attended, last), ops.get_rows(x, last)
        x = (attended + x).named(f"ffn_inp-{n}")
        normed = _norm(model, x, f"blk.{n}.ffn_norm", f"norm-{n}").named(f"ffn_norm-{n}")
        x = (_feed_forward(model, normed, n) + x).named(f"l_out-{n}")
    x = _norm(model, x, "output_norm", "norm").named("result_norm")
    logits = ops.mul_mat(model.optional("output.weight") or embeddings, x).named("result_output")

    model.check_all_used()
    graph = Graph(logits)
    graph.metadata = weights.metadata
    return graph


def _attention(model: Checkpoint, batch: _Batch, x: Tensor, n: int) -> Tensor:
    tokens, size = x.ne[1], model.head_size

    def heads(letter: str, count: int) -> Tensor:
        name = f"{letter.upper()}cur-{n}"
        projected = _linear(model, f"blk.{n}.attn_{letter}", x, name)
        split = ops.reshape(projected, (size, count, tokens)).named(name)
        if letter == "v":
            return split
        return ops.rope(split, batch.positions, model.rope_factors, **model.rope).named(name)

    def cached(letter: str) -> Tensor:
        rows = ops.reshape(heads(letter, model.kv_heads), (size * model.kv_heads, tokens))
        empty = ops.tensor(np.zeros(rows.shape), name=f"cache_{letter}_l{n}", type=batch.cache_type)
        cache = ops.set_rows(empty, rows, batch.positions)
        return ops.permute(ops.reshape(cache, (size, model.kv_heads, tokens)), 0, 2, 1, 3)

    q, k, v = ops.permute(heads("q", model.heads), 0, 2, 1, 3), cached("k"), cached("v")
    if batch.flash_attention:
        mixed = ops.flash_attn_ext(q, k, v, batch.mask, scale=size**-0.5).named(f"__fattn__-{n}")
        merged = ops.reshape(mixed, (size * model.heads, tokens))
    else:
        scores = ops.mul_mat(k, q).named(f"kq-{n}")
        shares = ops.soft_max(scores, batch.mask, scale=size**-0.5).named(f"kq_soft_max-{n}")
        mixed = ops.mul_mat(ops.cont(ops.transpose(v)), shares).named(f"kqv-{n}")
        merged = ops.cont(ops.permute(mixed, 0, 2, 1, 3), ne=(size * model.heads, tokens))
    return _linear(model, f"blk.{n}.attn_output", merged.named(f"kqv_out-{n}"), f"attn_out-{n}")


def _feed_forward(model: Checkpoint, x: Tensor, n: int) -> Tensor:
    gate = _linear(model, f"blk.{n}.ffn_gate", x, f"ffn_gate-{n}")
    up = _linear(model, f"blk.{n}.ffn_up", x, f"ffn_up-{n}")
    gated = ops.swiglu(gate, up).named(f"ffn_swiglu-{n}")
    return _linear(model, f"blk.{n}.ffn_down", gated, f"ffn_out-{n}")


def _linear(model: Checkpoint, module: str, x: Tensor, name: str) -> Tensor:
    product = ops.mul_mat(model.weight(f"{module}.weight"), x).named(name)
    bias = model.optional(f"{module}.bias")
    return (product + bias).named(name) if bias else product


def _norm(model: Checkpoint, x: Tensor, module: str, name: str) -> Tensor:
    return ops.rms_norm(x, eps=model.eps).named(name) * model.weight(f"{module}.weight")


def _input(values: Array, name: str, type: str) -> Tensor:
    leaf = ops.tensor(values, name=name, type=type)
    leaf.flags |= {"input"}
    return leaf


def _checked_ids(token_ids: Any, vocabulary: int) -> Array:
    try:
        ids = np.asarray(token_ids)
    except (TypeError, ValueError):
        ids = np.empty(0)
    if ids.ndim == 2 and len(ids) == 1:  # a tokenizer's batch of one
        ids = ids[0]
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise Error(f"llama: token_ids is a list of one or more integers, but got {token_ids!r}.")
    if (wrong := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise Error(f"llama: token id {wrong[0]} is outside the vocabulary of {vocabulary}.")
    return ids
