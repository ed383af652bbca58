"""A llama's weights and hyperparameters, from a GGUF or from a transformers folder."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnb import ops
from ggnb._core import Error, Tensor, Trace, printable

_TRANSFORMERS_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class Checkpoint:
    """Answers in GGUF's names, whichever the file uses."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    window: int | None = None  # of sliding-window attention
    rope: dict[str, Any]  # keywords for ops.rope
    rope_factors: Tensor | None = None

    def __init__(self, weights: Trace) -> None:
        if not isinstance(weights, Trace):
            raise Error(f"llama: weights come from gg.load, but got {type(weights).__name__}.")
        self._weights = weights
        self._used: set[str] = set()
        self._is_gguf = "general.architecture" in weights.metadata
        kind = weights.metadata.get("general.architecture" if self._is_gguf else "model_type")
        if kind is None:
            raise Error(
                f"llama: {weights.about.title} has no hyperparameters. "
                "Load a GGUF, or the model's folder with its config.json."
            )
        if kind not in ("llama", "mistral"):
            raise Error(
                f"llama: {weights.about.title} is a {kind!r} model. "
                "gg.record gives the graph of any architecture that llama.cpp runs."
            )
        try:
            (self._read_gguf if self._is_gguf else self._read_config)(weights.metadata)
        except KeyError as key:
            raise Error(f"llama: {weights.about.title} lacks the setting {key}.") from None
        except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
            raise Error(f"llama: {weights.about.title} has an unusable setting: {error}.") from None

    def optional(self, name: str) -> Tensor | None:
        stored = self._stored_name(name)
        if stored not in self._weights:
            return None
        self._used.add(stored)
        return ops.tensor(self._weights[stored])

    def weight(self, name: str) -> Tensor:
        if (tensor := self.optional(name)) is None:
            raise Error(f"llama: {self._weights.about.title} has no {self._stored_name(name)}.")
        return tensor

    def check_all_used(self) -> None:
        """A weight that the graph leaves out means that it computes some other model."""
        for value in self._weights:
            # Old checkpoints store RoPE's frequencies, which follow from the base.
            if value.name not in self._used and not value.name.endswith(".inv_freq"):
                raise Error(f"llama: a plain llama has no use for {printable(value.name)}.")

    def _stored_name(self, name: str) -> str:
        if self._is_gguf:
            return name
        *layer, module, suffix = name.split(".")
        prefix = re.sub(r"^blk", "model.layers", "".join(f"{part}." for part in layer))
        return f"{prefix}{_TRANSFORMERS_NAMES[module]}.{suffix}"

    def _read_gguf(self, metadata: Mapping[str, Any]) -> None:
        prefix = f"{metadata['general.architecture']}."

        def setting(key: str, default: Any = None) -> Any:
            key = prefix + key
            return metadata[key] if default is None else metadata.get(key, default)

        self.layers = int(setting("block_count"))
        self.heads = int(setting("attention.head_count"))
        self.kv_heads = int(setting("attention.head_count_kv", self.heads))
        width = setting("embedding_length")
        self.head_size = int(setting("attention.key_length", width // self.heads))
        self.eps = float(setting("attention.layer_norm_rms_epsilon"))
        self.rope = {
            "mode": "normal",
            "n_dims": int(setting("rope.dimension_count", self.head_size)),
            "freq_base": float(setting("rope.freq_base", 10000.0)),
        }
        self.rope_factors = self.optional("rope_freqs.weight")
        self._scale_rope(
            setting("rope.scaling.type", "linear"),
            setting("rope.scaling.factor", 0.0) or setting("rope.scale_linear", 0.0) or 1.0,
            setting("rope.scaling.original_context_length", setting("context_length", 0)),
        )

    def _read_config(self, config: Mapping[str, Any]) -> None:
        if config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"hidden_act is {config['hidden_act']!r}, not 'silu'")
        self.layers = int(config["num_hidden_layers"])
        self.heads = int(config["num_attention_heads"])
        self.kv_heads = int(config.get("num_key_value_heads") or self.heads)
        self.head_size = int(config.get("head_dim") or config["hidden_size"] // self.heads)
        self.eps = float(config["rms_norm_eps"])
        self.window = int(config.get("sliding_window") or 0) or None
        scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
        base = float(scaling.get("rope_theta", config.get("rope_theta", 10000.0)))
        # Q and K rows are not interleaved as in a GGUF, so each head rotates half against half.
        self.rope = {"mode": "neox", "n_dims": self.head_size, "freq_base": base}
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        longest = config.get("max_position_embeddings", 0)
        context = scaling.get("original_max_position_embeddings", longest)
        if kind == "llama3":
            # Long wavelengths slow down by `factor`, short ones stay, and a ramp joins the two.
            frequencies = base ** -(np.arange(0, self.head_size, 2) / self.head_size)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = np.clip((context * frequencies / math.tau - low) / (high - low), 0, 1)
            factors = 1 / ((1 - kept) / scaling["factor"] + kept)
            self.rope_factors = ops.tensor(factors, name="rope_freqs.weight")
            return
        self._scale_rope(kind, scaling.get("factor", 1.0), context)
        for key in ("beta_fast", "beta_slow"):
            if scaling.get(key):
                self.rope[key] = float(scaling[key])

    def _scale_rope(self, kind: str, factor: float, context: int) -> None:
        if kind not in ("none", "default", "linear", "yarn"):
            raise ValueError(f"RoPE scaling {kind!r} is not supported")
        if kind in ("linear", "yarn"):
            self.rope["freq_scale"] = 1 / factor
        if kind == "yarn":
            self.rope.update(ext_factor=1.0, n_ctx_orig=int(context), beta_fast=32.0, beta_slow=1.0)
