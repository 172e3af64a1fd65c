# Two processes on this machine learn to count. Each row of the data counts up from its own start.
model: {pretrained_model_name_or_path: tiny-llama}
cluster: {device: cpu, devices_per_node: 2}
training: {seq_len: 32, global_batch_size: 8, precision: fp32, steps: 30, output_dir: out}
optimizer: {name: adamw, lr: 3.0e-3}
data: {path: counting.jsonl}
