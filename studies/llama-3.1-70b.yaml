# Llama 3.1 70B on four nodes of eight H100s. Every plan key is left to the search.
model:
  pretrained_model_name_or_path: llama-3.1-70b
cluster:
  device: h100-sxm-80gb
  nodes: 4
  devices_per_node: 8
training:
  seq_len: 8192
  global_batch_size: 256
optimizer:
  name: adamw
  lr: 3.0e-4
