# What a trace cannot see, by the names that Transformers and most plain models give their modules.
# A block of Transformers' is split by tp only if all of its matrices are named here and it passes a trial run.
# In a user's own model, graph/flow.py finds those that these names miss.
attention:
  query: [q_proj, wq, q_b_proj, query, q]
  key_value: [k_proj, v_proj, wk, wv, key, value, k, v]
  # Their rows are whole heads, one after another.
  by_head: [kv_b_proj, gate_proj, g_proj, sinks]
  # For each KV head: its queries, its key, its value.
  grouped_qkv: [query_key_value]
  # All queries, then all keys, then all values.
  fused_qkv: [qkv_proj, c_attn, wqkv, qkv]
  output: [o_proj, out_proj, dense, c_proj, wo, proj, o]
  # Latent attention's projections down to the latent, which every head reads.
  replicated: [q_a_proj, kv_a_proj_with_mqa]
  # Attributes that count heads, or all heads' width, divided where they hold that figure.
  head_attrs: [num_heads, n_heads, n_head, num_attention_heads, config.num_attention_heads]
  kv_head_attrs: [num_key_value_heads, num_kv_heads, n_kv_heads]
  width_attrs: [split_size, embed_dim, inner_dim]
mlp:
  column: [gate_proj, up_proj, w1, w3, c_fc, fc1, fc_in, dense_h_to_4h, wi, wi_0, wi_1, up, gate]
  # All of the gate, then all of the up projection.
  fused_gate_up: [gate_up_proj, w13, input_linear]
  output: [down_proj, w2, c_proj, fc2, fc_out, dense_4h_to_h, wo, down, output_linear]
moe:
  router: [gate, router]
  shared_expert: [shared_expert, shared_experts, shared_mlp]
  # These scale a partial sum, so they may stay whole beside split experts.
  replicated: [shared_expert_gate]
# Functions of a family's modeling module that count as one op.
scans:
  torch_chunk_gated_delta_rule: {formula: delta_rule}
  mamba2_chunk_scan: {formula: mamba2}
# Config fields that declare multi-token-prediction layers, which Transformers does not build.
mtp_fields: [num_nextn_predict_layers, mtp_num_hidden_layers]
