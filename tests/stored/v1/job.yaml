version: 1
model: {pretrained_model_name_or_path: config.json}
cluster: {device: cpu, devices_per_node: 2}
training: {seq_len: 8, global_batch_size: 4, precision: fp32, steps: 4, checkpoint_every: 2, output_dir: run}
optimizer: {name: adamw, lr: 0.01}
data: {path: rows.jsonl}
search: {space: space.yaml}
