# The models that torchtitan 0.3.0 registers, by the names of shapes.py.
llama3:
  debugmodel:
    {model_type: llama, num_hidden_layers: 6, hidden_size: 256, intermediate_size: 768, num_attention_heads: 16,
     num_key_value_heads: 16, vocab_size: 2048, max_position_embeddings: 131072, rms_norm_eps: 1.0e-5,
     rope_parameters: &llama_rope {rope_type: llama3, rope_theta: 500000.0, factor: 8.0, low_freq_factor: 1.0,
       high_freq_factor: 4.0, original_max_position_embeddings: 8192}}
  1B: &small_llama {preset: llama-3.2-1b, rope_parameters: *llama_rope}
  3B: {<<: *small_llama, num_hidden_layers: 28, hidden_size: 3072, num_attention_heads: 24, head_dim: 128}
  8B: {preset: llama-3.1-8b}
  70B: {preset: llama-3.1-70b}
  405B: {preset: llama-3.1-405b}
qwen3:
  0.6B: &small_qwen3
    {preset: qwen3-32b, num_hidden_layers: 28, hidden_size: 1024, intermediate_size: 3072, num_attention_heads: 16,
     tie_word_embeddings: true}
  1.7B: {<<: *small_qwen3, hidden_size: 2048, intermediate_size: 6144}
  4B: {<<: *small_qwen3, num_hidden_layers: 36, hidden_size: 2560, intermediate_size: 9728, num_attention_heads: 32}
  8B: {preset: qwen3-32b, num_hidden_layers: 36, hidden_size: 4096, intermediate_size: 12288, num_attention_heads: 32}
  14B: {preset: qwen3-32b, num_hidden_layers: 40, intermediate_size: 17408, num_attention_heads: 40}
  32B: {preset: qwen3-32b}
  30B-A3B: {preset: qwen3-30b-a3b}
  235B-A22B: {preset: qwen3-235b-a22b, rope_theta: 5000000.0}
deepseek_v3:
  16B:
    {preset: deepseek-v3, num_hidden_layers: 27, hidden_size: 2048, intermediate_size: 10944, vocab_size: 102400,
     num_attention_heads: 16, num_key_value_heads: 16, q_lora_rank: 0, first_k_dense_replace: 1, num_experts: 64,
     num_experts_per_tok: 6, n_shared_experts: 2, moe_intermediate_size: 1408, n_group: 1, topk_group: 1,
     num_nextn_predict_layers: 0, rms_norm_eps: 1.0e-5,
     rope_parameters: &yarn {rope_type: yarn, rope_theta: 10000.0, factor: 40.0, beta_fast: 32.0, beta_slow: 1.0,
       original_max_position_embeddings: 4096, mscale: 0.7, mscale_all_dim: 0.7}}
  236B:
    {preset: deepseek-v3, num_hidden_layers: 60, hidden_size: 5120, intermediate_size: 12288, vocab_size: 102400,
     first_k_dense_replace: 1, num_experts: 160, num_experts_per_tok: 6, n_shared_experts: 2,
     moe_intermediate_size: 1536, topk_group: 3, num_nextn_predict_layers: 0, rms_norm_eps: 1.0e-5,
     rope_parameters: &large_yarn {<<: *yarn, mscale: 1.0, mscale_all_dim: 1.0}}
  671B: {preset: deepseek-v3, rms_norm_eps: 1.0e-5, rope_parameters: *large_yarn}
gpt_oss:
  20b: {preset: gpt-oss-20b}
  120b: {preset: gpt-oss-20b, num_hidden_layers: 36, num_experts: 128}
