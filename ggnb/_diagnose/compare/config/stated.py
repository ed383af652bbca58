"""What a transformers configuration says that each GGUF key should be."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from statistics import NormalDist
from typing import Any, NamedTuple

from ggnb._core.provenance import without_provenance

Metadata = Mapping[str, Any]

GATINGS = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}  # the values of expert_gating_func

_TEXT_PARTS = ("thinker_config", "llm_config", "language_config", "text_config")
_LAYER_PARTS = ("attn_config", "ffn_config")
_MULTIPLIER = re.compile(r"multiplier|scal(e|ing)")
_NUMBER = re.compile(r"-?\d{1,20}(?:\.\d+)?(?:[eE][-+]?\d+)?", re.ASCII)
_MOST_BITS = 64
_LOG_STEP = 0.1  # YaRN's gain is 1 + 0.1 · mscale · ln(factor)

_EPSILONS = "rms_norm_eps norm_eps layer_norm_epsilon layer_norm_eps norm_epsilon layernorm_epsilon"
_WIDTH, _HEADS = "hidden_size n_embd d_model dim", "num_attention_heads n_head n_heads num_heads"
_HEAD_SIZE = "head_dim d_kv kv_channels attention_head_dim global_head_dim"
_LAYERS = "num_hidden_layers n_layer n_layers num_layers"
_ORIGINAL = "original_max_position_embeddings"
_ROTATED = "partial_rotary_factor rotary_pct rope_pct rope_percent rotary_emb_fraction"
# A key, without the architecture before it, and the names that may stand for it. Models use some of
# these for other things too, so a key is right if it agrees with any.
_NAMES = {
    "block_count": _LAYERS,
    "decoder_block_count": "num_decoder_layers",
    "nextn_predict_layers": "num_nextn_predict_layers mtp_num_hidden_layers",
    "context_length": "max_position_embeddings n_ctx n_positions max_seq_len seq_length "
    "max_sequence_length model_max_length max_context_length",
    "vocab_size": "vocab_size padded_vocab_size",
    "embedding_length": _WIDTH,
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "feed_forward_length": "intermediate_size intermediate_size_mlp dense_intermediate_size "
    "ffn_hidden_size n_inner d_ff hidden_dim shared_intermediate_size moe_intermediate_size",
    "use_parallel_residual": "use_parallel_residual",
    "decoder_start_token_id": "decoder_start_token_id",
    "embedding_scale": "embedding_multiplier scale_emb",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logit_scale logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.head_count": _HEADS,
    "attention.head_count_kv": "num_key_value_heads num_kv_heads n_kv_heads kv_n_heads n_head_kv "
    "multi_query_group_num num_global_key_value_heads swa_num_key_value_heads",
    "attention.key_length": _HEAD_SIZE,
    "attention.value_length": f"v_head_dim {_HEAD_SIZE}",
    "attention.value_length_mla": "v_head_dim",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.layer_norm_rms_epsilon": _EPSILONS,
    "attention.layer_norm_epsilon": _EPSILONS,
    "attention.scale": "attention_multiplier softmax_scale",
    "attention.clamp_kqv": "clip_qkv",
    "attention.sliding_window_pattern": "sliding_window_pattern _sliding_window_pattern",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "full_attention_interval": "full_attention_interval",
    "rope.freq_base_swa": "sliding_rope_theta rope_local_base_freq local_rope_theta swa_rope_theta",
    "rope.dimension_count": "qk_rope_head_dim rotary_dim",
    "rope.scaling.original_context_length": _ORIGINAL,
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_ext_factor": "extrapolation_factor",
    "rope.scaling.yarn_attn_factor": "attention_factor attn_factor",
    "rope.scaling.yarn_truncate": "truncate",
    "expert_count": "num_local_experts num_experts n_routed_experts moe_num_experts",
    "expert_used_count": "num_experts_per_tok num_experts_per_token top_k_experts moe_top_k moe_k",
    "expert_shared_count": "n_shared_experts num_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor route_scale",
    "expert_weights_norm": "norm_topk_prob route_norm",
    "expert_feed_forward_length": "moe_intermediate_size expert_intermediate_size "
    "intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "ssm.conv_kernel": "conv_kernel d_conv mamba_d_conv linear_conv_kernel_dim",
    "ssm.inner_size": "mamba_d_ssm d_inner",
    "ssm.state_size": "state_size d_state mamba_d_state ssm_state_size linear_key_head_dim",
    "ssm.group_count": "n_groups mamba_n_groups linear_num_key_heads",
    "ssm.time_step_rank": "mamba_n_heads mamba_num_heads linear_num_value_heads num_heads "
    "time_step_rank mamba_dt_rank dt_rank",
    "shortconv.l_cache": "conv_L_cache",
    "altup.active_idx": "altup_active_idx",
    "altup.num_inputs": "altup_num_inputs",
}


class Stated(NamedTuple):
    name: str  # in the configuration, or a formula in such names
    value: Any


class Configuration:
    """The settings of a text model, out of their nesting."""

    def __init__(self, metadata: Metadata) -> None:
        settings = without_provenance(metadata)
        for part in (*_TEXT_PARTS, *_LAYER_PARTS):
            settings |= _given(settings.get(part))
        rope = _given(settings.get("rope_parameters") or settings.get("rope_scaling"))
        settings["sliding_rope_theta"] = _given(rope.get("sliding_attention")).get("rope_theta")
        self.rope = _given(rope.get("full_attention", rope))
        self.rope_type = self.rope.get("rope_type") or self.rope.get("type") or "default"
        self.settings = _given(settings) | self.rope
        self.unset = settings.keys() - self.settings.keys()

    def stated(self, names: str) -> list[Stated]:
        found = ((name, self.settings.get(name)) for name in names.split())
        return [Stated(name, value) for name, value in found if _is_value(value)]

    def number(self, names: str) -> Any:
        """The first that is given; 0 if none is."""
        return next((s.value for s in self.stated(names) if _is_number(s.value)), 0)

    def listed(self, name: str) -> list[Any]:
        value = self.settings.get(name)
        return value if isinstance(value, list) else []

    @property
    def head_size(self) -> Any:
        width, heads = self.number(_WIDTH), self.number(_HEADS)
        return self.number(_HEAD_SIZE) or (heads and width // heads)

    def determined(self) -> dict[str, list[Stated]]:
        """By key, the values that it may have, the likeliest first."""
        found = {key: self.stated(names) for key, names in _NAMES.items()}
        for derive in _DERIVED:
            for key, name, value in derive(self):
                found.setdefault(key, []).append(Stated(name, value))
        return {key: values for key, values in found.items() if values}

    def multipliers(self) -> set[float]:
        """The factors that a converter may fold into weights."""
        names = (name for name in self.settings.keys() - self.rope if _MULTIPLIER.search(name))
        values = (x for name in names for x in self.listed(name) or [self.settings[name]])
        return {x for x in values if _is_number(x) and x}


Derived = Iterator[tuple[str, str, Any]]  # a key, the formula for it, and its value


def _sizes(c: Configuration) -> Derived:
    width, heads, layers = c.number(_WIDTH), c.number(_HEADS), c.number(_LAYERS)
    if extra := c.number(_NAMES["nextn_predict_layers"]):
        yield "block_count", "num_hidden_layers + num_nextn_predict_layers", layers + extra
    if width and not c.stated(_NAMES["feed_forward_length"]):
        yield "feed_forward_length", "4 × hidden_size", (c.number("expansion_ratio") or 4) * width
    if width and (expand := c.number("expand mamba_expand")):
        yield "ssm.inner_size", "expand × hidden_size", expand * width
    if size := c.number("linear_value_head_dim") * c.number("linear_num_value_heads"):
        yield "ssm.inner_size", "linear_value_head_dim × linear_num_value_heads", size
    if size := c.number("mamba_head_dim") * c.number("mamba_num_heads"):
        yield "ssm.inner_size", "mamba_head_dim × mamba_num_heads", size
    if width and heads and not c.stated(_HEAD_SIZE):
        for key in ("attention.key_length", "attention.value_length"):
            yield key, "hidden_size / num_attention_heads", width // heads
    if c.settings.get("multi_query"):
        yield "attention.head_count_kv", "multi_query", 1
    elif heads and not c.stated(_NAMES["attention.head_count_kv"]):
        yield "attention.head_count_kv", "num_attention_heads", heads


def _latent_attention(c: Configuration) -> Derived:
    """llama.cpp caches either the latent, as a single head, or whole keys and values."""
    if rank := c.number("kv_lora_rank"):
        rope = c.number("qk_rope_head_dim")
        whole = "qk_nope_head_dim + qk_rope_head_dim", c.number("qk_nope_head_dim") + rope
        yield "attention.key_length", "kv_lora_rank + qk_rope_head_dim", rank + rope
        yield "attention.key_length", *whole
        yield "attention.key_length_mla", *whole
        yield "attention.value_length", "kv_lora_rank", rank
        yield "attention.head_count_kv", "number of latents", 1


def _rope(c: Configuration) -> Derived:
    if "alpha" not in c.rope:  # which the converter folds into the base
        for name, value in c.stated("rope_theta global_rope_theta rotary_emb_base"):
            yield "rope.freq_base", name, value
    # Without either, the share that is rotated may be in the model's code.
    if (c.rope or c.stated(_ROTATED)) and c.head_size and not c.stated("qk_rope_head_dim"):
        share = c.number(_ROTATED) or 1
        name = "head_dim" if share == 1 else "head_dim × partial_rotary_factor"
        yield "rope.dimension_count", name, int(c.head_size * share)
    if c.rope_type in ("linear", "yarn") and c.number("factor"):
        yield "rope.scaling.type", "rope_type", c.rope_type
        yield "rope.scaling.factor", "factor", c.number("factor")
    elif c.rope and c.rope_type in ("default", "llama3"):
        yield from (("rope.scaling.type", "rope_type", name) for name in ("none", "linear"))
        yield "rope.scaling.factor", "factor", 1.0
    if gain := c.number("mscale_all_dim"):
        yield "rope.scaling.yarn_log_multiplier", "0.1 × mscale_all_dim", _LOG_STEP * gain
        yield "rope.scaling.yarn_log_multiplier", "mscale_all_dim", gain
    if sections := c.listed("mrope_section"):
        yield "rope.dimension_sections", "mrope_section", [*sections, 0, 0, 0, 0][:4]
    if len(turned := c.listed("no_rope_layers")) == c.number(_LAYERS) > 0:
        yield "attention.rope_pattern", "no_rope_layers", list(map(bool, turned))


def _attention(c: Configuration) -> Derived:
    windows = c.stated("sliding_window local_attention attention_chunk_size")
    types = c.listed("layer_types")
    unused = "sliding_window" in c.unset or c.settings.get("use_sliding_window") is False
    if unused or set(map(str, types)) == {"full_attention"}:
        yield "attention.sliding_window", "sliding_window", 0
    for name, window in windows:
        yield "attention.sliding_window", name, window
        if c.settings.get("use_bidirectional_attention") and type(window) is int:
            yield "attention.sliding_window", f"2 × ({name} - 1)", 2 * (window - 1)
    if types:
        sliding = [kind == "sliding_attention" for kind in types]
        yield "attention.sliding_window_pattern", "layer_types", sliding
        yield "attention.recurrent_layers", "layer_types", [t == "linear_attention" for t in types]
    if "full_attention" in types:
        period = types.index("full_attention") + 1 or len(types)
        yield "full_attention_interval", "period of layer_types", period
        later = (
            types[period:].index("full_attention") + 1 if types.count("full_attention") > 1 else 0
        )
        yield "attention.sliding_window_pattern", "period of layer_types", later or period
    if c.settings.get("alibi"):
        yield from (("attention.max_alibi_bias", *s) for s in c.stated("alibi_bias_max"))


def _others(c: Configuration) -> Derived:
    for name in ("scoring_func", "score_function", "score_func", "moe_router_activation_func"):
        if (gating := str(c.settings.get(name))) in GATINGS:
            yield "expert_gating_func", f"{name} ({gating})", GATINGS[gating]
    if shares := list(filter(_is_number, c.listed("activation_sparsity_pattern"))):
        cuts = [NormalDist().inv_cdf(p) if 0 < p < 1 else -math.inf for p in shares]
        yield "activation_sparsity_scale", "quantiles of activation_sparsity_pattern", cuts
    if c.stated("time_step_rank"):
        yield "ssm.dt_b_c_rms", "use of mixer_rms_eps", "mixer_rms_eps" in c.settings
    if "is_decoder" in c.settings or "is_causal" in c.settings:
        causal = any(
            str(name).endswith(("CausalLM", "LMHeadModel")) for name in c.listed("architectures")
        )
        causal = bool(c.settings.get("is_causal", causal or c.settings.get("is_decoder")))
        yield "attention.causal", "is_decoder", causal


_DERIVED: tuple[Callable[[Configuration], Derived], ...] = (
    _sizes,
    _latent_attention,
    _rope,
    _attention,
    _others,
)


def entries(configuration: Metadata) -> Iterator[tuple[str, Any]]:
    """The entries of a nested configuration, each under its own key."""
    stack: list[Metadata] = [without_provenance(configuration)]
    while stack:
        for key, value in stack.pop().items():
            if isinstance(value, Mapping):
                stack.append(value)
            else:
                yield str(key), value


def products(multipliers: set[float]) -> set[float]:
    """What one or two of them come to."""
    both = itertools.starmap(float.__mul__, itertools.combinations(map(float, multipliers), 2))
    return {*multipliers, *(1 / m for m in multipliers), *both}


def _given(part: Any) -> dict[str, Any]:
    if not isinstance(part, Mapping):
        return {}
    return {key: _meant(value) for key, value in part.items() if value is not None}


def _meant(value: Any) -> Any:
    """A number in quotes would go unchecked, and a vast integer would overflow as a float."""
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = float(value) if re.search("[.eE]", value) else int(value)
    if type(value) is int and value.bit_length() > _MOST_BITS:
        return math.inf
    return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_value(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return bool(values) and all(type(x) in (int, float, bool) for x in values)
