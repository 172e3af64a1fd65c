model: {pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}
cluster: {device: cpu, devices_per_node: 3}
training:
  seq_len: 48
  global_batch_size: 4
  precision: fp32
  steps: 4
  checkpoint_every: 0
  output_dir: lora
  lora: {rank: 8}
optimizer: {name: adamw, lr: 2.0e-3}
data: {path: chat.jsonl, shuffle: false}
accelerator: {tp_size: 3}  # the model has 9 heads and 3 KV heads
