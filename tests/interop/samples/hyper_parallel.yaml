model:
  model_name_or_path: /elsewhere/Tiny-Llama-Base
  config_overrides: {num_hidden_layers: 6}
training: {global_batch_size: 16, micro_batch_size: 2}
accelerator:
  tp_size: 2
  pp_size: 2
  pp_vpp: 2
  pp_micro_batch_num: 4
  sequence_parallel: true
fsdp_config: {dp_shard_size: 2}
activation_checkpoint:
  mode: full
  layers: {3-4: off}
dataset:
  data_transform: {max_seq_len: 128}
plan_overrides:
  - {match: "*.mlp", replace_module: {_target_: their.kernels.Fused}}
