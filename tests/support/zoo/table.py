"""The zoo's architectures, as transformers configures them."""

VOCAB = 128
BASE = dict(
    vocab_size=VOCAB, hidden_size=64, intermediate_size=96, num_hidden_layers=3,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=256,
    pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=64)
LLAMA3 = YARN | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
MROPE = dict(
    rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[3, 3, 2]
)
MHA = dict(num_key_value_heads=4)
WIDE = dict(intermediate_size=256)  # for converters that assume 4 × hidden_size
MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
LOCAL = dict(num_local_experts=4, num_experts_per_tok=2)
MLA = MHA | dict(
    kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=16,
    n_routed_experts=8, n_shared_experts=1, num_experts_per_tok=2, moe_intermediate_size=32,
    first_k_dense_replace=1, routed_scaling_factor=2.5,
)  # fmt: skip
GEMMA = dict(head_dim=32, query_pre_attn_scalar=32, sliding_window=3)
GRANITE = dict(
    embedding_multiplier=3.0, residual_multiplier=0.4, attention_multiplier=0.1, logits_scaling=4.0
)
MAMBA2 = dict(mamba_n_heads=8, mamba_d_head=16, mamba_d_state=16, mamba_chunk_size=4)
NO_ATTENTION = dict(num_attention_heads=None, num_key_value_heads=None, intermediate_size=None)
DELTA = dict(
    head_dim=32, num_hidden_layers=4, linear_key_head_dim=16, linear_value_head_dim=16,
    linear_num_key_heads=2, linear_num_value_heads=4,
)  # fmt: skip

# name: (transformers class, what its configuration has besides BASE; None removes a key)
ZOO = {
    "llama": ("LlamaForCausalLM", {}),
    "llama3": ("LlamaForCausalLM", dict(rope_parameters=LLAMA3, tie_word_embeddings=True)),
    "mistral": ("MistralForCausalLM", {}),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", dict(head_dim=32)),
    "qwen3_yarn": ("Qwen3ForCausalLM", dict(head_dim=32, rope_parameters=YARN)),
    "phi2": ("PhiForCausalLM", MHA | WIDE),
    "phi3": ("Phi3ForCausalLM", dict(original_max_position_embeddings=256)),
    "gemma": ("GemmaForCausalLM", dict(head_dim=32)),
    "gemma2": ("Gemma2ForCausalLM", GEMMA | dict(
        num_hidden_layers=4, attn_logit_softcapping=5.0, final_logit_softcapping=3.0)),
    "gemma3": ("Gemma3ForCausalLM", GEMMA | dict(num_hidden_layers=6)),
    "gemma3n": ("Gemma3nForCausalLM", dict(  # llama.cpp fixes the last three
        head_dim=32, sliding_window=3, num_hidden_layers=5, num_kv_shared_layers=0,
        vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=256, laurel_rank=64,
        activation_sparsity_pattern=[0.95] * 5)),
    "gpt2": ("GPT2LMHeadModel", dict(intermediate_size=None, num_key_value_heads=None, n_ctx=256)),
    "gpt_neox": ("GPTNeoXForCausalLM", MHA),
    "falcon": ("FalconForCausalLM", dict(
        new_decoder_architecture=True, num_kv_heads=2, intermediate_size=None)),
    "bloom": ("BloomForCausalLM", MHA | WIDE),
    "starcoder2": ("Starcoder2ForCausalLM", {}),
    "olmo2": ("Olmo2ForCausalLM", {}),
    "cohere": ("CohereForCausalLM", dict(model_max_length=256)),
    "granite": ("GraniteForCausalLM", GRANITE),
    "stablelm": ("StableLmForCausalLM", dict(use_qkv_bias=True)),
    "glm4": ("Glm4ForCausalLM", dict(head_dim=16)),
    "smollm3": ("SmolLM3ForCausalLM", dict(num_hidden_layers=4)),
    "nemotron": ("NemotronForCausalLM", {}),
    "mpt": ("MptForCausalLM", dict(
        intermediate_size=None, num_key_value_heads=None,
        attn_config=dict(alibi=True, alibi_bias_max=8, clip_qkv=1.5))),
    "mixtral": ("MixtralForCausalLM", LOCAL),
    "qwen2_moe": ("Qwen2MoeForCausalLM", MOE | dict(shared_expert_intermediate_size=48)),
    "qwen3_moe": ("Qwen3MoeForCausalLM", MOE | dict(head_dim=32, norm_topk_prob=True)),
    "qwen3_moe_32": ("Qwen3MoeForCausalLM", MOE | dict(
        head_dim=32, norm_topk_prob=True, num_experts=32)),
    "olmoe": ("OlmoeForCausalLM", MHA | dict(num_experts=4, num_experts_per_tok=2)),
    "gpt_oss": ("GptOssForCausalLM", LOCAL | dict(
        head_dim=32, num_hidden_layers=4, sliding_window=3, rope_parameters=YARN)),
    "deepseek_v2": ("DeepseekV2ForCausalLM", MLA | dict(
        q_lora_rank=48, rope_parameters=YARN | dict(mscale=0.707, mscale_all_dim=0.707))),
    "deepseek_v3": ("DeepseekV3ForCausalLM", MLA | dict(
        q_lora_rank=48, n_group=2, topk_group=1, scoring_func="sigmoid",
        num_nextn_predict_layers=0)),
    "llama4": ("Llama4ForCausalLM", dict(
        head_dim=16, num_hidden_layers=4, num_local_experts=4, intermediate_size_mlp=128,
        interleave_moe_layer_step=2)),
    "mamba": ("MambaForCausalLM", NO_ATTENTION | dict(time_step_rank=8)),
    "mamba2": ("Mamba2ForCausalLM", NO_ATTENTION | dict(
        num_heads=8, head_dim=16, state_size=16, n_groups=1, chunk_size=4)),
    "falcon_h1": ("FalconH1ForCausalLM", MAMBA2 | dict(
        head_dim=16, mamba_d_ssm=128, mamba_rms_norm=True, mamba_norm_before_gate=False,
        embedding_multiplier=3.0, lm_head_multiplier=0.5, key_multiplier=0.6,
        attention_out_multiplier=0.8, ssm_in_multiplier=0.7, ssm_out_multiplier=0.4,
        mlp_multipliers=[0.9, 0.3], ssm_multipliers=[0.35, 0.25, 0.18, 0.5, 0.35])),
    "jamba": ("JambaForCausalLM", dict(
        num_hidden_layers=4, num_experts=4, attn_layer_period=2, attn_layer_offset=1,
        mamba_dt_rank=8, use_mamba_kernels=False)),
    "lfm2": ("Lfm2ForCausalLM", dict(
        num_hidden_layers=4, layer_types=["conv", "full_attention"] * 2,
        block_auto_adjust_ff_dim=False)),
    "qwen3_next": ("Qwen3NextForCausalLM", MOE | DELTA | dict(shared_expert_intermediate_size=48)),
    "qwen35_moe": ("Qwen3_5MoeForCausalLM", MOE | DELTA | dict(
        shared_expert_intermediate_size=48, rope_parameters=MROPE)),
    "bert": ("BertModel", dict(num_key_value_heads=None)),
}  # fmt: skip
# What the converter expects of a configuration, and transformers 5 has renamed.
LEGACY = {
    "gpt_neox": dict(rotary_pct=0.25),
    "mpt": dict(architectures=["MPTForCausalLM"]),
}
