# How each trainer behaves. The fields are explained in engines.py and docs/cost-model.md.
torch: &fsdp2
  zero_stages: [0, 2, 3]
  schedules: [gpipe, 1f1b, interleaved_1f1b, interleaved_zero_bubble, zbv, dualpipev]
  cp_methods: [ulysses, gather_kv]
  replicates_kv_heads: true
  has_async_tp: false
  builds_mtp: false
  fused: []
  has_own_models: false
  has_tuned_attention: false
  launches_per_kernel: 1.0
  loops_over_experts: false
  keeps_fp8_inputs: false
  has_kernel_for_every_mixer: false
  selective: alternate_products
  recompute_stops_early: true
  regathers_inputs: false
  loss_kept_bytes: 0
  loss_scratch_bytes: 0
  loss_passes: 7
  eager_bytes_per_score: 6
  shards_master_weights: true
  gathers_each_micro_batch: false
  keeps_pipeline_buffers: false
  boundaries_in_flight: 2
  skips_idle_fsdp: true
  fp8_experts: false
  merges_expert_copies: false
  tp_backward_overlap: 0.0
  async_tp_overlap: 0.7
  cp_overlap: 0.0
  ep_overlap: 0.0
  pp_overlap: 0.5
  dp_overlap: 0.85
  allocator_slack: 0.06
torchtitan:
  <<: *fsdp2
  cp_methods: [gather_kv]
  replicates_kv_heads: false
  has_async_tp: true
  fused: [norm, activation, routing]
  async_tp_overlap: 0.62
  ep_overlap: 0.3
  has_own_models: true
  merges_expert_copies: true
  has_kernel_for_every_mixer: true
  loss_kept_bytes: 4
  loss_scratch_bytes: 6
  loss_passes: 16
  gathers_each_micro_batch: true
  keeps_pipeline_buffers: true
  boundaries_in_flight: 1
  skips_idle_fsdp: false
megatron:
  zero_stages: [0, 1, 2, 3]
  schedules: [1f1b, interleaved_1f1b]
  cp_methods: [gather_kv, ulysses]
  replicates_kv_heads: true
  has_async_tp: true
  builds_mtp: true
  fused: [norm, activation, rotary, dropout, residual, bias, softmax, routing, loss]
  has_own_models: true
  has_tuned_attention: true
  launches_per_kernel: 2.0
  loops_over_experts: true
  keeps_fp8_inputs: true
  has_kernel_for_every_mixer: true
  selective: attention_core
  recompute_stops_early: false
  regathers_inputs: true
  loss_kept_bytes: 4
  loss_scratch_bytes: 0
  loss_passes: 12
  eager_bytes_per_score: 2
  shards_master_weights: false
  gathers_each_micro_batch: false
  keeps_pipeline_buffers: false
  boundaries_in_flight: 0
  skips_idle_fsdp: false
  fp8_experts: true
  merges_expert_copies: true
  tp_backward_overlap: 0.8
  async_tp_overlap: 0.74
  cp_overlap: 0.8
  ep_overlap: 0.45
  pp_overlap: 0.6
  dp_overlap: 0.92
  allocator_slack: 0.04
