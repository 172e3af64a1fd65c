"""A tiny config of each listed family, with its quirks. Each allows tp2 x cp2, and ep4 if it has experts."""

_TOKENS = {"vocab_size": 131, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
# The heads are together wider than the hidden state, except where the family derives their width.
_DERIVED = _TOKENS | {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_DENSE = _DERIVED | {"hidden_size": 48, "head_dim": 8}
_ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA = _DENSE | _ALTERNATING | {"query_pre_attn_scalar": 12, "tie_word_embeddings": True}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SHARED_EXPERT = _ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 40}
_GATED_DELTA = _DENSE | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 16,
    "num_attention_heads": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    }
}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}

_FIELDS = {
    "llama": _DENSE
    | {
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": _DENSE | {"sliding_window": 8},
    "qwen2": _DERIVED | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2},
    "qwen3": _DENSE | {"tie_word_embeddings": True},
    "phi3": _DERIVED | {"sliding_window": 8, "partial_rotary_factor": 0.75},
    # Caps this low bend the small scores and logits of a new model.
    "gemma2": _GEMMA | {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 0.5},
    "gemma3_text": _GEMMA,
    "granite": _DERIVED
    | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.5}
    | {"logits_scaling": 4.0, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "gpt2": _TOKENS
    | {"n_layer": 4, "n_embd": 64, "n_head": 8, "n_positions": 256, "scale_attn_by_inverse_layer_idx": True}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": _TOKENS
    | {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    | {"max_position_embeddings": 256, "rotary_pct": 0.25, "use_parallel_residual": True},
    "mixtral": _DENSE | {"intermediate_size": 40, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": _DENSE | _ROUTED | {"num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "deepseek_v3": _DERIVED
    | _ROUTED
    | {"hidden_size": 48, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
    | {"n_routed_experts": 8, "n_shared_experts": 1, "n_group": 2, "topk_group": 1}
    | {"routed_scaling_factor": 2.5, "num_attention_heads": 4, "num_key_value_heads": 4}
    | {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 12}
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "gpt_oss": _DENSE
    | _ALTERNATING
    | {"intermediate_size": 40, "num_local_experts": 8, "num_experts_per_tok": 2, "rope_parameters": _YARN},
    "qwen3_next": _GATED_DELTA | _SHARED_EXPERT | {"partial_rotary_factor": 0.25},
    "qwen3_5_text": _GATED_DELTA | _MROPE,
    "qwen3_5_moe_text": {
        key: value
        for key, value in (_GATED_DELTA | _SHARED_EXPERT | _MROPE).items()
        if key != "intermediate_size"
    },
    "nemotron_h": _DENSE
    | _ROUTED
    | {"hybrid_override_pattern": "M*E-", "mamba_num_heads": 8, "mamba_head_dim": 12, "n_groups": 4}
    | {"ssm_state_size": 8, "chunk_size": 8, "use_mamba_kernels": False, "routed_scaling_factor": 2.5}
    | {"n_routed_experts": 8, "moe_shared_expert_intermediate_size": 40, "n_group": 1, "topk_group": 1},
}

FAMILIES: dict[str, dict] = {name: {"model_type": name} | fields for name, fields in _FIELDS.items()}
