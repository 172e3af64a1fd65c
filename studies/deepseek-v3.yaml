# DeepSeek-V3 on 2,048 H100s.
model:
  pretrained_model_name_or_path: deepseek-v3
cluster:
  device: h100-sxm-80gb
  nodes: 256
  devices_per_node: 8
training:
  seq_len: 4096
  global_batch_size: 8192
optimizer:
  name: adamw
  lr: 2.2e-4
