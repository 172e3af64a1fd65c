version: 1
model:
  pretrained_model_name_or_path: config.json
cluster:
  device: cpu
  devices_per_node: 2
training:
  seq_len: 8
  global_batch_size: 4
  micro_batch_size: 4
  precision: fp32
  steps: 4
  checkpoint_every: 2
  output_dir: run
optimizer:
  name: adamw
  lr: 0.01
data:
  path: rows.jsonl
accelerator:
  dp_size: 1
  dp_shard_size: 1
  zero_stage: 3
  tp_size: 2
  cp_size: 1
  cp_method: ulysses
  ep_size: 1
  pp_size: 1
  pp_schedule: 1f1b
  pp_virtual_stages: 1
  pp_split:
    layers:
    - 2
  sequence_parallel: false
  loss_parallel: true
  recompute: none
search:
  space: space.yaml
